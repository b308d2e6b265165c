//! slurmd's own list of GPUs, which `sgpu setup` records and the daemon falls back on.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::hostlist;
use crate::exec;
use crate::model::GresConf;

pub const FILE: &str = "gpu-map.json";

#[derive(Serialize, Deserialize)]
pub struct Recorded {
    /// What the config said then. The record lapses when that changes.
    conf: String,
    /// The device file of each index.
    files: Vec<String>,
    /// sgpu worked out another list from that config.
    overrides: bool,
}

fn fingerprint(conf: &GresConf) -> String {
    let gpus = conf.gpus.iter().map(|gpu| {
        format!(
            "{}:{}",
            gpu.kind.as_deref().unwrap_or_default(),
            gpu.minor.map(|minor| minor.to_string()).unwrap_or_default()
        )
    });
    gpus.chain(conf.detect.map(|_| "detected".to_owned())).collect::<Vec<String>>().join(",")
}

impl Recorded {
    pub fn new(conf: &GresConf, files: Vec<String>, overrides: bool) -> Self {
        Self { conf: fingerprint(conf), files, overrides }
    }

    /// Empty unless the record still holds, and is needed.
    pub fn overriding(state_dir: &Path, conf: &GresConf) -> Vec<String> {
        let recorded: Option<Self> = std::fs::read(state_dir.join(FILE))
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok());
        recorded
            .filter(|own| own.overrides && own.conf == fingerprint(conf))
            .map(|own| own.files)
            .unwrap_or_default()
    }
}

/// None where there are MIG instances, which go by UUID. Not for the daemon: `slurmd -G` starts
/// Slurm's cgroup plugin, which may lift the caller's limits.
pub fn of_slurmd(bin_dir: Option<&Path>, conf: &Path) -> Result<Option<Vec<String>>> {
    let beside = bin_dir.map(|folder| folder.join("../sbin/slurmd")).filter(|path| path.exists());
    let mut command = Command::new("/bin/sh");
    command
        .args(["-c", "exec \"$0\" -G 2>&1"])
        .arg(beside.unwrap_or("slurmd".into()))
        .env("SLURM_CONF", conf);
    let output = exec::run(command, Duration::from_secs(60))?;
    let lines = output.lines().filter(|line| line.contains("Gres Name=gpu "));
    let lists: Vec<&str> = lines
        .filter_map(|line| line.split(' ').find_map(|pair| pair.strip_prefix("File=")))
        .collect();
    let files = hostlist::expand(&lists.join(","))?;
    Ok(Some(files).filter(|files| files.iter().all(|file| !file.contains("nvidia-caps"))))
}

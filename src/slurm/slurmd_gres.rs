//! slurmd's own list of GPUs, which `sgpu setup` records and the daemon falls back on.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::hostlist;
use crate::model::GresConf;
use crate::sys::exec;
use crate::sys::state_dir::GPU_MAP_FILE;

/// The last line of the output of a `slurmd -G` that failed.
const FAILED: &str = "sgpu-slurmd-failed";
const MAX_LINES_QUOTED: usize = 8;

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

    /// None unless there is a record, and it still holds.
    pub fn current(state_dir: &Path, conf: &GresConf) -> Option<Self> {
        let recorded: Self =
            serde_json::from_slice(&std::fs::read(state_dir.join(GPU_MAP_FILE)).ok()?).ok()?;
        (recorded.conf == fingerprint(conf)).then_some(recorded)
    }

    /// Empty unless the record still holds, and is needed.
    pub fn overriding(state_dir: &Path, conf: &GresConf) -> Vec<String> {
        let recorded = Self::current(state_dir, conf).filter(|own| own.overrides);
        recorded.map(|own| own.files).unwrap_or_default()
    }
}

/// None where there are MIG instances, which go by UUID. Not for the daemon: `slurmd -G` starts
/// Slurm's cgroup plugin, which may lift the caller's limits.
pub fn of_slurmd(bin_dir: Option<&Path>, conf: &Path) -> Result<Option<Vec<String>>> {
    let beside = bin_dir.map(|folder| folder.join("../sbin/slurmd")).filter(|path| path.exists());
    let mut command = Command::new("/bin/sh");
    // slurmd prints both its list and its errors to stderr, so its words are needed either way.
    command
        .args(["-c", &format!("\"$0\" -G 2>&1 || echo {FAILED}")])
        .arg(beside.unwrap_or("slurmd".into()))
        .env("SLURM_CONF", conf);
    let output = exec::run(command, Duration::from_secs(60))?;
    let lines = output.lines().filter(|line| line.contains("Gres Name=gpu "));
    let lists: Vec<&str> = lines
        .filter_map(|line| line.split(' ').find_map(|pair| pair.strip_prefix("File=")))
        .collect();
    let words: Vec<&str> = output.lines().filter(|line| *line != FAILED).collect();
    let last_words = words[words.len().saturating_sub(MAX_LINES_QUOTED)..].join("; ");
    ensure!(!output.trim_end().ends_with(FAILED), "it failed, and said: {last_words}");
    ensure!(!lists.is_empty(), "it listed no GPU's device file, and said: {last_words}");
    let files = hostlist::expand(&lists.join(","))?;
    Ok(Some(files).filter(|files| files.iter().all(|file| !file.contains("nvidia-caps"))))
}

//! slurmd's own list of GPUs, which `sgpu setup` records and the daemon falls back on.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{call_log, hostlist};
use crate::model::{DetectionOrder, GresConf, RsmiOrder};
use crate::sys::exec;
use crate::sys::state_dir::GPU_MAP_FILE;

/// The last line of the output of a `slurmd -G` that failed.
const FAILED: &str = "sgpu-slurmd-failed";
const MAX_LINES_QUOTED: usize = 8;

/// What `slurmd -G` listed when `sgpu setup` ran. It is stored in the state folder.
#[derive(Serialize, Deserialize)]
pub struct RecordedGpuMap {
    /// A fingerprint of the GRES config at that time. The record is ignored once that changes.
    conf: String,
    /// The device file of each index.
    files: Vec<String>,
    /// True if sgpu worked out a different list from that config, so that `files` must be used.
    overrides: bool,
    /// The order in which slurmd detects AMD's cards, if the list told the two orders apart. Unlike
    /// `files`, it stays true when the files' numbers change at a boot.
    #[serde(default)]
    rsmi_order: Option<RsmiOrder>,
}

/// How sgpu comes to the same list as slurmd.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MapCorrection {
    NoneNeeded,
    FollowFiles,
    FollowOrder(RsmiOrder),
}

fn fingerprint(conf: &GresConf) -> String {
    let mut parts = Vec::new();
    for gpu in &conf.gpus {
        let kind = gpu.kind.as_deref().unwrap_or_default();
        let minor = gpu.file.map(|file| file.minor.to_string()).unwrap_or_default();
        parts.push(format!("{kind}:{minor}"));
    }
    if conf.detect.is_some() {
        parts.push("detected".to_owned());
    }
    parts.join(",")
}

impl RecordedGpuMap {
    pub fn new(conf: &GresConf, files: Vec<String>, correction: MapCorrection) -> Self {
        let overrides = correction == MapCorrection::FollowFiles;
        let rsmi_order = match correction {
            MapCorrection::FollowOrder(order) => Some(order),
            MapCorrection::NoneNeeded | MapCorrection::FollowFiles => None,
        };
        Self { conf: fingerprint(conf), files, overrides, rsmi_order }
    }

    /// Returns None if there is no record.
    pub fn written_at(state_dir: &Path) -> Option<SystemTime> {
        state_dir.join(GPU_MAP_FILE).metadata().and_then(|file| file.modified()).ok()
    }

    /// Returns the record, if there is one and the config has not changed since it was made.
    pub fn current(state_dir: &Path, conf: &GresConf) -> Option<Self> {
        let path = state_dir.join(GPU_MAP_FILE);
        if !path.exists() {
            return None;
        }
        let read = || anyhow::Ok(serde_json::from_slice::<Self>(&std::fs::read(&path)?)?);
        match read() {
            Ok(recorded) => (recorded.conf == fingerprint(conf)).then_some(recorded),
            Err(error) => {
                tracing::debug!("cannot read {}: {error:#}", path.display());
                None
            }
        }
    }

    /// Puts the recorded order into `conf`. Returns slurmd's device files if they must replace
    /// sgpu's own order, or else an empty list.
    pub fn apply(self, conf: &mut GresConf) -> Vec<String> {
        if self.rsmi_order.is_some() {
            conf.detect = Some(DetectionOrder::Rsmi(self.rsmi_order));
        }
        if self.overrides { self.files } else { Vec::new() }
    }
}

/// Asks `slurmd -G` for the device file of each GPU, in Slurm's order. Returns None if the node
/// has MIG instances, which are identified by UUID.
///
/// The daemon must not call this: `slurmd -G` starts Slurm's cgroup plugin, which may lift the
/// caller's limits.
pub fn device_files(bin_dir: Option<&Path>, conf: &Path) -> Result<Option<Vec<String>>> {
    let output = call_log::timed("slurmd -G", || run_slurmd(bin_dir, conf))?;
    let lists: Vec<&str> = output
        .lines()
        .filter(|line| line.contains("Gres Name=gpu "))
        .filter_map(|line| line.split(' ').find_map(|pair| pair.strip_prefix("File=")))
        .collect();
    ensure!(!lists.is_empty(), "it listed no GPU's device file, and said: {}", last_lines(&output));
    let mut files = hostlist::expand(&lists.join(","))?;
    if files.iter().any(|file| file.contains("nvidia-caps")) {
        return Ok(None);
    }
    // `MultipleFiles` can give an AMD card these beside its render node.
    files.retain(|file| !file.starts_with("/dev/dri/card") && file != "/dev/kfd");
    ensure!(!files.is_empty(), "it listed no render node: use /dev/dri/renderDN in gres.conf");
    for (position, file) in files.iter().enumerate() {
        ensure!(
            !files[..position].contains(file),
            "it lists {file} more than once, as ROCm SMI 6.1 does for a card's partitions. Upgrade \
             ROCm, or give each GPU a `File` in gres.conf in place of AutoDetect"
        );
    }
    Ok(Some(files))
}

fn run_slurmd(bin_dir: Option<&Path>, conf: &Path) -> Result<String> {
    let in_sbin = bin_dir.map(|folder| folder.join("../sbin/slurmd")).filter(|path| path.exists());
    let mut command = Command::new("/bin/sh");
    // slurmd prints both its list and its errors to stderr, so that is needed in either case.
    command
        .args(["-c", &format!("\"$0\" -G 2>&1 || echo {FAILED}")])
        .arg(in_sbin.unwrap_or("slurmd".into()))
        .env("SLURM_CONF", conf);
    let output = exec::run(command, Duration::from_secs(60))?;
    ensure!(!output.trim_end().ends_with(FAILED), "it failed, and said: {}", last_lines(&output));
    Ok(output)
}

fn last_lines(output: &str) -> String {
    let lines: Vec<&str> = output.lines().filter(|line| *line != FAILED).collect();
    lines[lines.len().saturating_sub(MAX_LINES_QUOTED)..].join("; ")
}

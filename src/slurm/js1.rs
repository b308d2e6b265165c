//! Reads and writes Jobstats' summary of a job, which sites keep in `AdminComment`.
//! The format is `JS1:`, and then gzipped JSON in base64.

use std::collections::BTreeMap;
use std::io::{Read, Write};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};

use crate::model::{Metric, Mib, RunDetail};

const PREFIX: &str = "JS1:";
const MAX_BYTES: u64 = 4 << 20;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub nodes: BTreeMap<String, NodeSummary>,
    pub total_time: f64,
    gpus: u32,
}

/// Any key may be missing. Sizes are in bytes, and the maps are keyed by a GPU's minor number.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSummary {
    #[serde(skip_serializing_if = "Option::is_none")]
    cpus: Option<u32>,
    /// CPU seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_time: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub used_memory: Option<serde_json::Number>,
    #[serde(skip_serializing_if = "Option::is_none")]
    total_memory: Option<serde_json::Number>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub gpu_utilization: BTreeMap<String, Option<f64>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub gpu_used_memory: BTreeMap<String, serde_json::Number>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub gpu_total_memory: BTreeMap<String, serde_json::Number>,
}

pub fn mib(bytes: Option<&serde_json::Number>) -> Option<Mib> {
    Some(Mib::from_bytes(bytes?.as_f64()? as u64))
}

/// Returns None for a comment that holds no summary.
pub fn read(comment: &str) -> Result<Option<Summary>> {
    let Some(text) = comment
        .split([' ', ';'])
        .find_map(|word| word.strip_prefix(PREFIX))
        .filter(|text| !matches!(*text, "Short" | "None"))
    else {
        return Ok(None);
    };
    let read = || {
        let packed = BASE64_STANDARD.decode(text)?;
        let mut json = Vec::new();
        GzDecoder::new(packed.as_slice()).take(MAX_BYTES).read_to_end(&mut json)?;
        anyhow::Ok(serde_json::from_slice(&json)?)
    };
    read().map(Some).context("its JS1 summary is damaged")
}

pub fn write(detail: &RunDetail) -> Result<String> {
    let run = &detail.run;
    let job = &run.job;
    let bytes = |mib: Mib| serde_json::Number::from(mib.0 << 20);
    let mut nodes: BTreeMap<String, NodeSummary> = BTreeMap::new();
    // Slurm gives only the job's totals, so each node's part is known only where they divide
    // evenly.
    let node_count = job
        .nodes
        .as_deref()
        .and_then(|list| super::hostlist::expand(list).ok())
        .map_or(1, |all| all.len().max(1)) as u32;
    for host in &detail.hosts {
        let node = NodeSummary {
            cpus: job
                .cpus
                .filter(|cpus| cpus.is_multiple_of(node_count))
                .map(|cpus| cpus / node_count),
            total_time: host.cpu_time.map(|time| time.as_seconds()),
            used_memory: host.ram_peak.map(bytes),
            total_memory: job
                .memory
                .filter(|mib| mib.0 % i64::from(node_count) == 0)
                .map(|mib| bytes(Mib(mib.0 / i64::from(node_count)))),
            ..NodeSummary::default()
        };
        nodes.insert(host.node.clone(), node);
    }
    for hold in &detail.holds {
        let Some(device) = &hold.device else { continue };
        let Some(minor) = device.minor else { continue };
        let key = device
            .instance
            .map_or(minor.to_string(), |instance| format!("{minor}.{}", instance.gpu));
        let node = nodes.entry(hold.node.clone()).or_default();
        if let Some(percent) = hold.usage.percent(Metric::Utilization) {
            node.gpu_utilization.insert(key.clone(), Some((percent * 10.0).round() / 10.0));
        }
        if let Some(peak) = hold.peaks.memory {
            node.gpu_used_memory.insert(key.clone(), bytes(peak));
        }
        if let Some(total) = device.memory {
            node.gpu_total_memory.insert(key, bytes(total));
        }
    }
    if nodes.is_empty() {
        return Ok(format!("{PREFIX}None"));
    }
    let summary = Summary {
        nodes,
        total_time: run.elapsed.as_seconds().round(),
        gpus: job.gpus.unwrap_or_default(),
    };
    let mut json = serde_json::to_value(&summary)?;
    // Jobstats writes this as an integer.
    json["total_time"] = (summary.total_time as i64).into();
    let mut packer = GzEncoder::new(Vec::new(), Compression::default());
    packer.write_all(json.to_string().as_bytes())?;
    Ok(format!("{PREFIX}{}", BASE64_STANDARD.encode(packer.finish()?)))
}

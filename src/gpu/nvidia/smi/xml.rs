//! Reads the output of `nvidia-smi -q -x`.

use anyhow::{Context, Result};
use roxmltree::{Document, Node};

use super::{amount, celsius, mib, name};
use crate::model::{GpuIndex, GpuStatus, GpuUuid, LiveProcess, MigInstance, Vendor};

/// Where the power is in schemas 11, 12 and 13, which has two readings. The power of the module
/// and of the memory, which stand near it, are not the GPU's.
const POWER_DRAW_PATHS: [&str; 4] = [
    "power_readings/power_draw",
    "gpu_power_readings/power_draw",
    "gpu_power_readings/average_power_draw",
    "gpu_power_readings/instant_power_draw",
];
const POWER_LIMIT_PATHS: [&str; 2] =
    ["power_readings/power_limit", "gpu_power_readings/current_power_limit"];

/// Only direct children are followed: the same names occur deeper down, with other meanings.
fn find<'a, 'b>(node: Node<'a, 'b>, path: &str) -> Option<Node<'a, 'b>> {
    path.split('/')
        .try_fold(node, |node, tag| node.children().find(|child| child.has_tag_name(tag)))
}

fn text<'a>(node: Node<'a, '_>, path: &str) -> &'a str {
    find(node, path).and_then(|node| node.text()).unwrap_or_default().trim()
}

fn instance(node: Node) -> Option<MigInstance> {
    Some(MigInstance {
        gpu: text(node, "gpu_instance_id").parse().ok()?,
        compute: text(node, "compute_instance_id").parse().ok()?,
    })
}

/// `from_root` begins at the root element, so a DOCTYPE or a prompt before it is never read.
pub fn read(from_root: &str) -> Result<Vec<GpuStatus>> {
    let end = from_root
        .find("</nvidia_smi_log>")
        .context("its XML is cut short: save `nvidia-smi -q -x` again")?;
    let document = Document::parse(&from_root[..end + "</nvidia_smi_log>".len()])
        .context("its XML is malformed")?;
    let cards = document.root_element().children().filter(|node| node.has_tag_name("gpu"));
    Ok(cards.zip(0..).map(|(node, index)| card(node, GpuIndex(index))).collect())
}

fn card(node: Node, index: GpuIndex) -> GpuStatus {
    let device = |node: Node| GpuStatus {
        index,
        vendor: Some(Vendor::Nvidia),
        memory_used: mib(text(node, "fb_memory_usage/used")),
        memory_total: mib(text(node, "fb_memory_usage/total")),
        ..GpuStatus::default()
    };
    let process = |node: Node| {
        Some(LiveProcess {
            pid: text(node, "pid").parse().ok()?,
            kind: name(text(node, "type")),
            name: name(text(node, "process_name")),
            memory: mib(text(node, "used_memory")),
            instance: instance(node),
            ..LiveProcess::default()
        })
    };
    let watts = |paths: &[&str]| paths.iter().find_map(|path| amount(text(node, path), "W"));
    // Any other text, such as "N/A", means that the processes are unknown.
    let has_list = matches!(text(node, "processes"), "" | "None");
    let listed = if has_list { find(node, "processes") } else { None };
    let instances = find(node, "mig_devices")
        .into_iter()
        .flat_map(|list| list.children().filter(Node::is_element));
    GpuStatus {
        uuid: name(text(node, "uuid")).map(GpuUuid),
        minor: text(node, "minor_number").parse().ok(),
        name: name(text(node, "product_name")),
        utilization_percent: amount(text(node, "utilization/gpu_util"), "%"),
        fan_percent: amount(text(node, "fan_speed"), "%"),
        temperature: celsius(text(node, "temperature/gpu_temp")),
        power_watts: watts(&POWER_DRAW_PATHS),
        power_limit_watts: watts(&POWER_LIMIT_PATHS),
        processes: listed.map(|list| list.children().filter_map(process).collect()),
        instances: instances
            .map(|node| GpuStatus { instance: instance(node), ..device(node) })
            .collect(),
        ..device(node)
    }
}

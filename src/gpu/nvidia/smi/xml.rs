use anyhow::{Context, Result};
use roxmltree::{Document, Node};

use super::{amount, celsius, mib, name};
use crate::model::{GpuIndex, GpuStatus, GpuUuid, LiveProcess, MigInstance};

/// By schema: 11, 12, and the two of 13. The module's and the memory's power are not the GPU's.
const DRAW: [&str; 4] = [
    "power_readings/power_draw",
    "gpu_power_readings/power_draw",
    "gpu_power_readings/average_power_draw",
    "gpu_power_readings/instant_power_draw",
];
const LIMIT: [&str; 2] = ["power_readings/power_limit", "gpu_power_readings/current_power_limit"];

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
    let listed = find(node, "processes").filter(|_| matches!(text(node, "processes"), "" | "None"));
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
        power_watts: watts(&DRAW),
        power_limit_watts: watts(&LIMIT),
        processes: listed.map(|list| list.children().filter_map(process).collect()),
        instances: instances
            .map(|node| GpuStatus { instance: instance(node), ..device(node) })
            .collect(),
        ..device(node)
    }
}

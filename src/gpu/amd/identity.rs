//! Names an AMD card and its compute partitions, and works out each partition's share.

use std::io;

use super::sysfs::CardFolder;
use super::topology::{CardLayout, Family, KfdNode};
use crate::model::{DeviceIdentity, GpuUuid, MigInstance, Share};
use crate::sys::whoami::short_host_name;

pub struct Partition {
    pub node: KfdNode,
    pub identity: DeviceIdentity,
}

pub fn of_card(layout: &CardLayout, folder: &CardFolder) -> io::Result<DeviceIdentity> {
    // An MI300A has no memory of its own, and the topology says how much of the host's it may use.
    let in_topology = match &layout.nodes[..] {
        [whole_card] => whole_card.memory,
        _ => None,
    };
    Ok(DeviceIdentity {
        uuid: uuid(layout, folder)?,
        model: Some(folder.product_name().unwrap_or(format!("AMD {}", layout.architecture))),
        memory: folder.memory_total().ok().or(in_topology),
        instance: None,
        own_minor: None,
        share: Share::WHOLE,
    })
}

/// Names a card as the ROCm runtime does. One without an id of its own is named by its place.
fn uuid(layout: &CardLayout, folder: &CardFolder) -> io::Result<GpuUuid> {
    let Some(mut id) = layout.unique_id else {
        let host = short_host_name().unwrap_or_default();
        return Ok(GpuUuid(format!("GPU-{host}-{}", layout.address)));
    };
    // Newer kernels give each partition the id of its first die, and not that of the card.
    if folder.partition_mode()?.is_some_and(|mode| mode != "SPX") {
        id = folder.unique_id()?.unwrap_or(id);
    }
    Ok(GpuUuid(format!("GPU-{id:016x}")))
}

/// Returns no partition for a card that is whole.
pub fn partitions(
    layout: &CardLayout,
    folder: &CardFolder,
    card: &DeviceIdentity,
) -> io::Result<Vec<Partition>> {
    let mode = folder.partition_mode()?.unwrap_or("SPX".to_owned());
    // The topology can lack some partitions, so they are not simply counted.
    let count = match (mode.as_str(), layout.family) {
        ("SPX", _) => 1,
        ("DPX", _) => 2,
        ("TPX", _) => 3,
        ("QPX", _) | ("CPX", Family::Mi308x) => 4,
        ("CPX", Family::Mi300a) => 6,
        ("CPX", Family::EightDies) => 8,
        // Every known card has an even number of dies.
        ("CPX", _) => layout.nodes.last().map_or(1, |last| last.partition + 1).next_multiple_of(2),
        _ => return Err(io::Error::other(format!("its partition mode {mode:?} is unknown"))),
    };
    if layout.nodes.iter().any(|node| node.partition >= count) {
        return Err(io::Error::other(format!("it shows more partitions than mode {mode} has")));
    }
    if count == 1 {
        return Ok(Vec::new());
    }
    let partition = |node: &KfdNode| {
        let name = format!("{}{}", mode.to_lowercase(), node.partition);
        let identity = DeviceIdentity {
            // The mode is a part of the UUID, because another mode gives the number another share.
            uuid: GpuUuid(format!("{}-{name}", card.uuid.0)),
            model: card.model.as_ref().map(|model| format!("{model} {mode}")),
            memory: node.memory,
            instance: Some(MigInstance { gpu: node.partition, compute: 0 }),
            own_minor: Some(node.minor),
            share: share(node.partition, count),
        };
        Partition { node: node.clone(), identity }
    };
    Ok(layout.nodes.iter().map(partition).collect())
}

/// The shares of all partitions add up to exactly one card, also for thirds and sixths.
fn share(partition: u32, count: u32) -> Share {
    let up_to = |partitions: u32| Share::WHOLE.0 * i64::from(partitions) / i64::from(count);
    Share(up_to(partition + 1) - up_to(partition))
}

//! Detects a state folder that came with another machine's disk image. Its records are that
//! machine's, and using them here would count them twice.

use std::fs;

use anyhow::Result;

use super::identity::{Machine, NodeIdentity};
use crate::config::Config;
use crate::gpu::GpuReader;
use crate::model::{Device, GpuUuid};
use crate::slurm::conf::SlurmConf;
use crate::slurm::spool::Spool;
use crate::store::admin::damage::{self, Reason};
use crate::store::{DbLocation, Store};
use crate::sys::clock;
use crate::sys::state_dir::NODE_FILE;

/// Renames another machine's database and hooks, so that this node begins its own. Nothing is
/// deleted.
pub fn set_aside(
    config: &Config,
    conf: &SlurmConf,
    machine: &Machine,
    gpus: &mut GpuReader,
) -> Result<()> {
    let store = Store::open(&DbLocation::of_node(config), config.timezone)?;
    let (Some(old), Some(epoch)) = (NodeIdentity::stored(&store)?, store.epochs()?.pop()) else {
        return Ok(());
    };
    let new = NodeIdentity::resolve(Some(&old), config, conf, machine);
    if old.has_names_of(&new) && !old.was_on_another_host(machine) {
        return Ok(());
    }
    let devices = store.devices(epoch.id)?.into_iter();
    let stored_cards: Vec<GpuUuid> =
        devices.filter(Device::is_present).filter_map(|device| device.uuid).collect();
    let cards: Vec<GpuUuid> =
        gpus.first_round().cards.into_iter().map(|card| card.card.identity.uuid).collect();
    // The cards are the best evidence, because an image may bring its machine id along.
    let is_foreign = if stored_cards.is_empty() || cards.is_empty() {
        !old.has_names_of(&new) && has_another_machine_id(&old, machine)
    } else {
        !cards.iter().any(|card| stored_cards.contains(card))
    };
    if !is_foreign {
        return Ok(());
    }
    drop(store);

    // The hooks go first, because only the database shows that they are another machine's.
    set_hooks_aside(&Spool::new(&config.state_dir), &old, &new)?;
    let reason = Reason::FromNode(old.node.text);
    damage::set_aside(&config.state_dir.join(NODE_FILE), &reason, clock::wall())
}

fn has_another_machine_id(stored: &NodeIdentity, machine: &Machine) -> bool {
    let stored_id = stored.machine.as_ref().and_then(|stored| stored.id.as_ref());
    matches!((stored_id, &machine.id), (Some(stored_id), Some(id)) if stored_id != id)
}

fn set_hooks_aside(spool: &Spool, old: &NodeIdentity, new: &NodeIdentity) -> Result<()> {
    let boot_id = clock::boot_id();
    for path in spool.files()? {
        let is_foreign = Spool::read(&path).is_ok_and(|file| match file.node() {
            Some(node) if node != new.node.text => node == old.node.text,
            _ => file.boot_id != boot_id,
        });
        if is_foreign {
            fs::rename(&path, path.with_extension("foreign"))?;
        }
    }
    Ok(())
}

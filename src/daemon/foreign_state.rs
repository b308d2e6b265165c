//! A state folder that came with another machine's disk image. Its records are that machine's, and
//! taking them up would count them twice.

use std::fs;

use anyhow::Result;

use super::identity::{Machine, NodeIdentity};
use crate::config::Config;
use crate::gpu::GpuReader;
use crate::model::GpuUuid;
use crate::slurm::conf::SlurmConf;
use crate::slurm::spool::Spool;
use crate::store::admin::damage::{self, Reason};
use crate::store::{DbLocation, Store};
use crate::sys::clock;
use crate::sys::state_dir::NODE_FILE;

/// Renames another machine's database and hooks, so that this node begins its own. Nothing is deleted.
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
    let stored_cards: Vec<GpuUuid> = (store.devices(epoch.id)?.into_iter())
        .filter(|device| device.is_present())
        .filter_map(|device| device.uuid)
        .collect();
    let cards: Vec<GpuUuid> =
        gpus.first_round().cards.into_iter().map(|card| card.card.identity.uuid).collect();
    let is_foreign = if stored_cards.is_empty() || cards.is_empty() {
        let old_id = old.machine.as_ref().and_then(|old| old.id.as_ref());
        !old.has_names_of(&new)
            && old_id.zip(machine.id.as_ref()).is_some_and(|(old, new)| old != new)
    } else {
        !cards.iter().any(|card| stored_cards.contains(card))
    };
    if !is_foreign {
        return Ok(());
    }
    drop(store);

    // The hooks go first: once the database has gone, nothing tells whose they are.
    let boot_id = clock::boot_id();
    for file in Spool::new(&config.state_dir).files()? {
        let is_theirs = Spool::read(&file).is_ok_and(|note| match note.node() {
            Some(node) if node != new.node.text => node == old.node.text,
            _ => note.boot_id != boot_id,
        });
        if is_theirs {
            fs::rename(&file, file.with_extension("foreign"))?;
        }
    }
    let reason = Reason::FromNode(old.node.text);
    damage::set_aside(&config.state_dir.join(NODE_FILE), &reason, clock::wall())
}

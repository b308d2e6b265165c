//! Whether a configless controller can send the hook's scripts to its nodes.
//!
//! From Slurm 23.11 it sends a Prolog or an Epilog that is named without a path, and slurmd looks
//! for such a name beside its own slurm.conf. A slurmd that does not find it drains its node, so
//! the short names are used only where the running cluster shows that they are safe.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::client::{SlurmClient, SlurmCommand};
use super::conf::SlurmConf;
use super::{hook_config, hostlist, site};

const FIRST_RELEASE_THAT_SHIPS: (u32, u32) = (23, 11);
/// From this release on, a controller accepts no slurmd older than [`FIRST_RELEASE_THAT_SHIPS`].
const FIRST_WITHOUT_OLD_NODES: (u32, u32) = (25, 5);

pub enum Shipping {
    /// The site is not configless, so every host has its own slurm.conf or shares one.
    NotNeeded,
    /// The controller sends the scripts to its configless nodes.
    Ships,
    /// The site is configless, but its admin must copy the scripts, for this reason.
    Impossible(String),
}

impl SlurmClient {
    pub fn shipping(&self, conf_path: &Path, version: (u32, u32)) -> Result<Shipping> {
        let conf = SlurmConf::load(conf_path)?;
        let has_short_name =
            |kind: &&str| conf.values(kind).any(|value| value == hook_config::script_name(kind));
        // Going back to absolute paths would drain every node that has only the shipped scripts.
        if version >= FIRST_RELEASE_THAT_SHIPS && hook_config::HOOKS.iter().any(has_short_name) {
            return Ok(Shipping::Ships);
        }
        let parameters = conf.values("SlurmctldParameters").last().unwrap_or_default();
        if !parameters.to_lowercase().contains("enable_configless") {
            return Ok(Shipping::NotNeeded);
        }
        Ok(match self.check_shipping(conf_path, version) {
            Ok(()) => Shipping::Ships,
            Err(reason) => Shipping::Impossible(format!("{reason:#}")),
        })
    }

    fn check_shipping(&self, conf_path: &Path, version: (u32, u32)) -> Result<()> {
        ensure!(
            version >= FIRST_RELEASE_THAT_SHIPS,
            "Slurm sends scripts to its nodes only from 23.11 on"
        );
        let config =
            self.run("scontrol", &["show", "config"]).context("the controller does not answer")?;
        let setting = |key: &'static str| site::values(&config, key).next().unwrap_or_default();

        // The controller reads the scripts from the folder of the slurm.conf that it was given.
        let folder = |conf: &Path| conf.parent()?.canonicalize().ok();
        let running = setting("SLURM_CONF");
        ensure!(
            folder(conf_path).is_some_and(|local| folder(running.as_ref()) == Some(local)),
            "the controller reads {running}, which is in another folder"
        );

        if site::release(setting("SLURM_VERSION")) >= Some(FIRST_WITHOUT_OLD_NODES) {
            return Ok(());
        }
        let request = SlurmCommand::table("sinfo", &["--all", "--Node"], &["NodeList", "Version"]);
        let mut old_nodes = self.send(&request, |request, output| {
            request.rows(output, |row| {
                let is_new_enough =
                    site::release(row.get("Version")) >= Some(FIRST_RELEASE_THAT_SHIPS);
                (!is_new_enough).then(|| row.get("NodeList").to_owned())
            })
        })?;
        old_nodes.sort_unstable();
        old_nodes.dedup();
        ensure!(
            old_nodes.is_empty(),
            "the slurmd of {} is older than 23.11, or has never registered",
            hostlist::compress(&old_nodes)
        );
        Ok(())
    }
}

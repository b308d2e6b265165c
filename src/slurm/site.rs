//! The settings of the running controller and slurmdbd that matter to sgpu.

use anyhow::{Context, Result};

use super::SlurmClient;
use crate::model::SlurmSettings;

/// Returns the values of one key in the output of `show config`.
pub(super) fn values<'a>(text: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    // From 24.05 a list reads `Prolog[0]`.
    pairs
        .filter(move |(name, _)| name.trim().split('[').next() == Some(key))
        .map(|(_, value)| value.trim())
}

/// The year and month of a version such as `24.11.5`.
pub(super) fn release(version: &str) -> Option<(u32, u32)> {
    let mut parts = version.split('.').map(|part| part.parse().ok());
    parts.next()?.zip(parts.next()?)
}

pub(super) fn hides_jobs(private_data: &str) -> bool {
    let flags = private_data.to_ascii_lowercase();
    flags
        .split(',')
        .any(|flag| ["job", "usage", "all"].iter().any(|word| flag.trim().starts_with(word)))
}

/// The Prolog and Epilog settings of the running controller.
pub struct HookSettings {
    /// The Prolog programs, and then the Epilog programs.
    pub programs: [Vec<String>; 2],
    pub prolog_at_start: bool,
}

fn prolog_at_start(config: &str) -> bool {
    values(config, "PrologFlags").any(|flags| flags.contains("Alloc"))
}

impl SlurmClient {
    pub fn hooks(&self) -> Result<HookSettings> {
        let config = self.run("scontrol", &["show", "config"])?;
        let programs = |kind: &str| {
            values(&config, kind).filter(|value| *value != "(null)").map(str::to_owned).collect()
        };
        Ok(HookSettings {
            programs: super::hook_config::HOOKS.map(programs),
            prolog_at_start: prolog_at_start(&config),
        })
    }

    pub fn site(&self) -> Result<SlurmSettings> {
        let config = self.run("scontrol", &["show", "config"])?;
        let has_archive =
            values(&config, "AccountingStorageType").any(|plugin| plugin.ends_with("slurmdbd"));
        let mut private = values(&config, "PrivateData").map(hides_jobs).max();
        if has_archive && private == Some(false) {
            // sacctmgr prints the local slurm.conf's setting first, even if slurmdbd is down.
            // If the call fails, which is logged, the setting is unknown.
            let sacctmgr_output = self.run("sacctmgr", &["show", "config"]).ok();
            let sections = sacctmgr_output
                .as_deref()
                .and_then(|text| text.split_once("SlurmDBD configuration"));
            private =
                sections.and_then(|(_, text)| values(text, "PrivateData").map(hides_jobs).max());
        }
        let release = values(&config, "SLURM_VERSION").find_map(release);
        Ok(SlurmSettings {
            private,
            has_archive,
            prolog_at_start: prolog_at_start(&config),
            release,
        })
    }

    /// Returns the year and month of Slurm's release.
    pub fn version(&self) -> Option<(u32, u32)> {
        self.try_version().ok()
    }

    /// Like [`Self::version`], but an error includes what squeue printed.
    pub fn try_version(&self) -> Result<(u32, u32)> {
        let text = self.run("squeue", &["--version"])?;
        let version = text.split_whitespace().nth(1).and_then(release);
        version.with_context(|| format!("`squeue --version` printed {:?}", text.trim()))
    }
}

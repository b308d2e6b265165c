//! `sgpu admin check`, and its repairs.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::print_line;
use crate::accounting::timekeeper::MAX_SKEW;
use crate::config::Config;
use crate::slurm::SlurmClient;
use crate::store::{ClockDamage, DbLocation, Store};
use crate::sys::{clock, state_dir};

const READ_TIMEOUT: Duration = Duration::from_secs(86_400);
const SLURM_TIMEOUT: Duration = Duration::from_secs(5);

pub fn check(location: &DbLocation) -> Result<()> {
    let store = Store::open_read_only(location)?;
    let now = clock::wall();
    let read = || {
        let file_damage = store.file_damage()?;
        if !file_damage.is_empty() {
            return Ok((file_damage, Vec::new()));
        }
        Ok((store.check_records()?, store.clock_damage(now)?))
    };
    let (faults, damage) =
        store.read(READ_TIMEOUT, None, read).with_context(|| format!("cannot read {location}"))?;
    faults.iter().try_for_each(|fault| print_line(fault))?;
    damage.iter().try_for_each(|item| print_line(&item.describe(now)))?;
    if damage.iter().any(ClockDamage::can_be_repaired) {
        bail!(
            "{location} was damaged by a wrong clock. Make sure that this host's clock is right, \
             then run this command again with --repair"
        );
    }
    ensure!(
        faults.is_empty() && damage.is_empty(),
        "{location} has faults: see \"Backup and repair\" in docs/cluster.md"
    );
    print_line(&format!("{location} is sound."))
}

/// Makes a backup, repairs the store in one transaction, and then checks it.
pub fn repair(location: &DbLocation, config: &Config) -> Result<()> {
    let now = clock::wall();
    let reader = Store::open_read_only(location)?;
    let damage = reader.read(READ_TIMEOUT, None, || reader.clock_damage(now))?;
    if !damage.iter().any(ClockDamage::can_be_repaired) {
        return check(location);
    }
    // A repair trusts this host's clock, so that clock is compared with Slurm's if Slurm answers.
    if let Ok(slurm) = SlurmClient::new(&config.slurm, SLURM_TIMEOUT).read_clock() {
        let skew = clock::wall() - slurm.time;
        ensure!(
            skew.abs() <= MAX_SKEW,
            "this host's clock is {} Slurm's, so nothing was changed: correct the clock first",
            skew.to_lead_text()
        );
    }
    let is_node_store = reader.is_node_store()?;
    let backup_name = format!("before-repair-{now}");
    let (backup, _lock) = match location {
        DbLocation::File(path) => {
            let lock = if is_node_store { state_dir::keep_daemon_out(path)? } else { None };
            (path.with_added_extension(backup_name), lock)
        }
        DbLocation::Postgres(_) => (format!("collector.db.{backup_name}").into(), None),
    };
    reader.backup(&backup)?;
    print_line(&format!("Copied {location} to {}.", backup.display()))?;

    let mut store = Store::open(location, config.timezone)?;
    if is_node_store {
        store.start_journal()?;
    }
    let repaired = store.write(|| {
        let mut repaired: Vec<String> = Vec::new();
        loop {
            let damage = store.clock_damage(now)?;
            // What a repair has not cured is left for the check to report.
            let is_new = |item: &&ClockDamage| {
                item.can_be_repaired() && !repaired.contains(&item.describe(now))
            };
            let next: Vec<&ClockDamage> = damage.iter().filter(is_new).collect();
            if next.is_empty() {
                return Ok(repaired);
            }
            for item in next {
                store.repair(item, now)?;
                repaired.push(item.describe(now));
            }
        }
    })?;
    repaired.iter().try_for_each(|what| print_line(&format!("Repaired: {what}.")))?;
    check(location)
}

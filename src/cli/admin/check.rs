//! `sgpu admin check`, and its repairs.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::accounting::timekeeper::MAX_SKEW;
use crate::config::Config;
use crate::render::escape_control;
use crate::slurm::SlurmClient;
use crate::store::{ClockDamage, DbLocation, Store};
use crate::sys::{clock, state_dir};

const READ_DEADLINE: Duration = Duration::from_secs(86_400);
const SLURM_DEADLINE: Duration = Duration::from_secs(5);

fn say(text: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", escape_control(text))?)
}

pub fn check(place: &DbLocation) -> Result<()> {
    let store = Store::open_read_only(place)?;
    let now = clock::wall();
    let read = || {
        let faults = store.check()?;
        let is_readable = !faults.iter().any(|fault| fault.starts_with("the file is damaged"));
        Ok((faults, if is_readable { store.clock_damage(now)? } else { Vec::new() }))
    };
    let (faults, damage) =
        store.read(READ_DEADLINE, None, read).with_context(|| format!("cannot read {place}"))?;
    faults.iter().try_for_each(|fault| say(fault))?;
    damage.iter().try_for_each(|each| say(&each.describe(now)))?;
    if damage.iter().any(ClockDamage::can_be_repaired) {
        bail!(
            "{place} was damaged by a wrong clock. Make sure that this host's clock is right, then run this command again with --repair"
        );
    }
    ensure!(
        faults.is_empty() && damage.is_empty(),
        "{place} has faults: see \"Backup and repair\" in docs/cluster.md"
    );
    say(&format!("{place} is sound."))
}

/// Repairs all or nothing, after a backup, and then checks.
pub fn repair(place: &DbLocation, config: &Config) -> Result<()> {
    let now = clock::wall();
    let reader = Store::open_read_only(place)?;
    let damage = reader.read(READ_DEADLINE, None, || reader.clock_damage(now))?;
    if !damage.iter().any(ClockDamage::can_be_repaired) {
        return check(place);
    }
    // A repair goes by this host's clock, so it needs a second one wherever there is one.
    if let Ok(slurm) = SlurmClient::new(&config.slurm, SLURM_DEADLINE).read_clock() {
        let lead = clock::wall() - slurm.time;
        ensure!(
            lead.abs() <= MAX_SKEW,
            "this host's clock is {:+.0} s off Slurm's, so nothing was changed: set it right first",
            lead.as_seconds()
        );
    }
    let is_node_store = reader.is_node_store()?;
    let backup_name = format!("before-repair-{now}");
    let (backup, _lock) = match place {
        DbLocation::File(path) => {
            let lock = if is_node_store { state_dir::keep_daemon_out(path)? } else { None };
            (path.with_added_extension(backup_name), lock)
        }
        DbLocation::Postgres(_) => (format!("collector.db.{backup_name}").into(), None),
    };
    reader.backup(&backup)?;
    say(&format!("Copied {place} to {}.", backup.display()))?;

    let mut store = Store::open(place, config.timezone)?;
    if is_node_store {
        store.begin_life()?;
    }
    let repaired = store.write(|| {
        let mut repaired: Vec<String> = Vec::new();
        loop {
            let damage = store.clock_damage(now)?;
            // What a repair has not cured is left for the check to report.
            let is_new = |each: &&ClockDamage| {
                each.can_be_repaired() && !repaired.contains(&each.describe(now))
            };
            let next: Vec<&ClockDamage> = damage.iter().filter(is_new).collect();
            if next.is_empty() {
                return Ok(repaired);
            }
            for each in next {
                store.repair(each, now)?;
                repaired.push(each.describe(now));
            }
        }
    })?;
    repaired.iter().try_for_each(|what| say(&format!("Repaired: {what}.")))?;
    check(place)
}

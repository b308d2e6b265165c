//! Checks of the daemon and of what it reads: the driver, the disk, the clock and containers.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::{DAEMON_DEADLINE, Doctor, Outcome};
use crate::cli::setup::unit;
use crate::config::Config;
use crate::gpu;
use crate::gpu::GpuListing;
use crate::host::container;
use crate::model::query::GpusQuery;
use crate::model::{Agreement, NodeReport, ReadingSource, Vendor};
use crate::query::ask_within;
use crate::query::local_gpus::LocalGpuReader;

const MIN_FREE_MIB: u64 = 256;
const MAX_DRIVER_START: Duration = Duration::from_secs(30);
/// Within this time, the daemon has either read a card that was late or said that it hangs.
const MAX_LATE_CARD: Duration = Duration::from_secs(10);

/// Admins run the doctor straight after starting the daemon, and the driver can take many seconds
/// to start. So on a node that should have GPUs, this waits for the first readings.
pub(super) fn ask(config: &Config, expected_gpus: usize) -> Result<Option<NodeReport>> {
    let started = Instant::now();
    loop {
        let report = ask_within(config, &GpusQuery { scope: None }, DAEMON_DEADLINE)?.answer.pop();
        let should_wait = expected_gpus > 0 && is_starting(report.as_ref(), expected_gpus);
        let status = report.as_ref().and_then(|report| report.status.as_ref());
        let has_some_gpus = status.is_some_and(|status| !status.gpus.is_empty());
        let timeout = if has_some_gpus { MAX_LATE_CARD } else { MAX_DRIVER_START };
        if !should_wait || started.elapsed() >= timeout {
            return Ok(report);
        }
        std::thread::sleep(Duration::from_millis(500));
    }
}

/// True if the daemon shows fewer GPUs than it should, and knows of no lasting reason for that.
fn is_starting(report: Option<&NodeReport>, expected: usize) -> bool {
    let Some(status) = report.and_then(|report| report.status.as_ref()) else { return true };
    let mut driver_faults = status.faults.iter().filter(|(part, _)| part == "gpus");
    status.devices().count() < expected
        && driver_faults.all(|(_, fault)| fault.contains(gpu::STILL_STARTING))
}

/// Gives the worst figure of any card for each pair of sources, unless one of the two is wrong.
fn describe_agreement(cards: &[&Agreement]) -> String {
    use ReadingSource::{BusyCounter, EnergyCounter, Gauge, Gpm, Ring};

    let worst = |sources: &[ReadingSource], difference: fn(&Agreement) -> Option<f64>| {
        let trusted =
            cards.iter().filter(|card| !card.wrong.iter().any(|wrong| sources.contains(wrong)));
        trusted.filter_map(|card| difference(card)).map(f64::abs).reduce(f64::max)
    };
    let mut sentences = Vec::new();
    if let Some(points) = worst(&[Ring, Gpm], |card| card.ring_minus_gpm_points) {
        sentences.push(format!("utilization samples are within {points:.1} points of GPM"));
    }
    if let Some(points) = worst(&[Ring, Gauge], |card| card.ring_minus_gauge_points) {
        sentences
            .push(format!("utilization samples are within {points:.1} points of instant readings"));
    }
    if let Some(points) = worst(&[BusyCounter, Gauge], |card| card.counter_minus_gauge_points) {
        sentences.push(format!(
            "busy counters are within {points:.1} points of instant readings, after allowing for \
             bursts"
        ));
    }
    if let Some(error) = worst(&[EnergyCounter], |card| Some(card.counter_to_power_ratio? - 1.0)) {
        sentences.push(format!(
            "energy counters are within {:.1}% of power readings, after allowing for bursts",
            100.0 * error
        ));
    }
    sentences.join("; ")
}

impl Doctor<'_> {
    pub(super) fn daemon(&self) -> Outcome {
        if let Some(old) = unit::shadowing("/".as_ref()) {
            bail!(
                "systemd runs {}, which an earlier `sgpu setup` wrote, instead of the package's \
                 unit. Run `sgpu setup --apply`",
                old.display()
            );
        }
        let is_login_host = self.gres.is_none() && !self.is_node;
        // With a shared key, only the daemon can tell the collector who a user is.
        let needs_daemon = is_login_host && self.config.collector.key_file.is_some();
        match &self.daemon {
            Ok(Some(report)) => Ok(Some(format!("the daemon answers, as node {}", report.node))),
            Ok(None) if self.is_node => {
                bail!("the daemon has recorded nothing yet: look at its log")
            }
            Ok(None) => Ok(Some("the daemon answers, and has no GPUs to record here".to_owned())),
            Err(error) if self.is_node || needs_daemon => {
                bail!("{error:#}. `journalctl -u sgpu` shows its log")
            }
            Err(_) => Ok(None),
        }
    }

    pub(super) fn driver(&self) -> Outcome {
        if !self.is_node {
            return Ok(None);
        }
        if let Some(status) = self.status() {
            self.daemon_faults("dcgm", "")?;
            self.daemon_faults("gpus", "")?;
            let shown = status.devices().count();
            if let Some(listed) = self.slurm_gpus().filter(|listed| *listed > shown) {
                let vendor = status.gpus.iter().find_map(|gpu| gpu.vendor);
                let hint = vendor.map_or("errors in `dmesg`", Vendor::kernel_log_hint);
                bail!(
                    "gres.conf lists {listed} GPUs, and the driver shows {shown}: look for {hint}, \
                     or correct gres.conf"
                );
            }
            return Ok(Some(format!("the daemon reads {} GPUs", status.gpus.len())));
        }
        let GpuListing { gpus, warnings: problems } = LocalGpuReader::new(self.config).read();
        ensure!(problems.is_empty(), "{}", problems.join(". "));
        Ok(Some(format!("{} GPUs can be read", gpus.len())))
    }

    /// Says how well the sources of readings agree, and which of them are wrong.
    pub(super) fn agreement(&self) -> Outcome {
        let Some(status) = self.status().filter(|status| !status.gpus.is_empty()) else {
            return Ok(None);
        };
        let cards: Vec<&Agreement> = status.gpus.iter().map(|gpu| &gpu.details.agreement).collect();
        let summary = describe_agreement(&cards);
        match self.daemon_faults("agreement", &summary) {
            Err(fault) if !summary.is_empty() => bail!("{fault}. Apart from that, {summary}"),
            Ok(_) if summary.is_empty() => Ok(None),
            outcome => outcome,
        }
    }

    pub(super) fn disk(&self) -> Outcome {
        self.daemon_faults("store", "")?;
        let folder = &self.config.state_dir;
        let disk = folder
            .ancestors()
            .find_map(|path| nix::sys::statvfs::statvfs(path).ok())
            .context("cannot find the disk that holds `state_dir`")?;
        let free_mib = (disk.blocks_available() * disk.fragment_size()) >> 20;
        ensure!(
            free_mib >= MIN_FREE_MIB,
            "only {free_mib} MiB are free for {}: make room, or set another `state_dir`",
            folder.display()
        );
        Ok(Some(format!("{} GiB are free for {}", free_mib >> 10, folder.display())))
    }

    pub(super) fn clock(&self) -> Outcome {
        let outcome =
            self.daemon_faults("clock", "the times in the records agree with the system clock")?;
        let faults = self.collectors_clock_faults();
        ensure!(faults.is_empty(), "{}", faults.join(". "));
        Ok(outcome)
    }

    pub(super) fn containers(&self) -> Outcome {
        // The daemon's view comes first, because that is what gets recorded.
        let (count, problems) = match self.status() {
            Some(status) => (status.containers.len(), status.engine_problems.clone()),
            None => {
                let scan = container::scan(&self.config.containers);
                (scan.found.len(), scan.problems)
            }
        };
        ensure!(
            problems.is_empty(),
            "{}. To ignore containers, set `sockets = []` under [containers]",
            problems.join(". ")
        );
        Ok(Some(format!(
            "every container engine on this host answers. They have {count} containers"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_energy_counter_is_not_said_to_agree() {
        let trusted = Agreement { counter_to_power_ratio: Some(1.02), ..Agreement::default() };
        let stuck = Agreement {
            counter_to_power_ratio: Some(0.0),
            wrong: vec![ReadingSource::EnergyCounter],
            ..Agreement::default()
        };
        assert_eq!(describe_agreement(&[&stuck]), "");
        assert!(describe_agreement(&[&stuck, &trusted]).contains("within 2.0%"));
    }
}

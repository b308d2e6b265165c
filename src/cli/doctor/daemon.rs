//! Checks of the daemon and of what it reads: the driver, the disk, the clock and containers.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::{DAEMON_DEADLINE, Doctor, Outcome};
use crate::cli::setup::unit;
use crate::config::Config;
use crate::gpu;
use crate::host::container;
use crate::model::query::GpusQuery;
use crate::model::{Agreement, NodeReport};
use crate::query::ask_within;
use crate::query::local_gpus::LocalGpuReader;

const LEAST_FREE_MIB: u64 = 256;
const MAX_DRIVER_START: Duration = Duration::from_secs(30);
/// By then, the daemon has either read a card that was late or said that it hangs.
const MAX_LATE_CARD: Duration = Duration::from_secs(10);

/// Admins run the doctor straight after starting the daemon, and the driver can take many seconds
/// to start. So on a node that should have GPUs, this waits for the first readings.
pub(super) fn ask(config: &Config, expected_gpus: usize) -> Result<Option<NodeReport>> {
    let started = Instant::now();
    loop {
        let report = ask_within(config, &GpusQuery { scope: None }, DAEMON_DEADLINE)?.answer.pop();
        let should_wait = expected_gpus > 0 && is_starting(report.as_ref(), expected_gpus);
        let status = report.as_ref().and_then(|report| report.status.as_ref());
        let has_some = status.is_some_and(|status| !status.gpus.is_empty());
        let patience = if has_some { MAX_LATE_CARD } else { MAX_DRIVER_START };
        if !should_wait || started.elapsed() >= patience {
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

impl Doctor<'_> {
    pub(super) fn daemon(&self) -> Outcome {
        if let Some(old) = unit::shadowing("/".as_ref()) {
            bail!(
                "systemd runs {}, which an earlier setup wrote, in place of the package's unit: run `sgpu setup --apply`",
                old.display()
            );
        }
        let is_login_host = self.gres.is_none() && !self.is_node;
        let must_vouch = is_login_host && self.config.collector.key_file.is_some();
        match &self.daemon {
            Ok(Some(report)) => Ok(Some(format!("it answers, as node {}", report.node))),
            Ok(None) if self.is_node => {
                bail!("the daemon has recorded nothing yet: look at its log")
            }
            Ok(None) => Ok(Some("it answers, and has no GPUs to record here".to_owned())),
            Err(error) if self.is_node || must_vouch => {
                bail!("{error:#}; as a service: `systemctl enable --now sgpu`")
            }
            Err(_) => Ok(None),
        }
    }

    pub(super) fn driver(&self) -> Outcome {
        if !self.is_node {
            return Ok(None);
        }
        if let Some(status) = self.status() {
            self.told("dcgm", "")?;
            self.told("gpus", "")?;
            let seen = status.devices().count();
            if let Some(listed) = self.slurm_gpus().filter(|listed| *listed > seen) {
                bail!(
                    "gres.conf lists {listed} GPUs, and the driver shows {seen}: look for an XID in `dmesg`, or correct gres.conf"
                );
            }
            return Ok(Some(format!("{} GPUs are read", status.gpus.len())));
        }
        let (gpus, problems) = LocalGpuReader::new(self.config).read();
        ensure!(problems.is_empty(), "{}", problems.join(". "));
        Ok(Some(format!("{} GPUs can be read", gpus.len())))
    }

    /// Gives the worst figure of any card, for each pair of sources.
    pub(super) fn agreement(&self) -> Outcome {
        let Some(status) = self.status().filter(|status| !status.gpus.is_empty()) else {
            return Ok(None);
        };
        let worst = |figure: fn(&Agreement) -> Option<f64>| {
            status
                .gpus
                .iter()
                .filter_map(|gpu| figure(&gpu.details.agreement))
                .map(f64::abs)
                .reduce(f64::max)
        };
        let figures = [
            worst(|each| each.ring_minus_gpm_points)
                .map(|points| format!("utilization samples are within {points:.1} points of GPM")),
            worst(|each| each.ring_minus_gauge_points).map(|points| {
                format!("utilization samples are within {points:.1} points of instant readings")
            }),
            worst(|each| Some(100.0 * (each.counter_to_power_ratio? - 1.0))).map(|percent| {
                format!("energy counters are within {percent:.1}% of power readings")
            }),
        ];
        let figures = figures.into_iter().flatten().collect::<Vec<String>>().join("; ");
        match self.told("agreement", &figures) {
            Err(fault) if !figures.is_empty() => bail!("{fault}. On all cards, {figures}"),
            Ok(_) if figures.is_empty() => Ok(None),
            outcome => outcome,
        }
    }

    pub(super) fn disk(&self) -> Outcome {
        self.told("store", "")?;
        let folder = &self.config.state_dir;
        let disk = folder
            .ancestors()
            .find_map(|each| nix::sys::statvfs::statvfs(each).ok())
            .context("the state folder's disk cannot be found")?;
        let free_mib = (disk.blocks_available() * disk.fragment_size()) >> 20;
        ensure!(
            free_mib >= LEAST_FREE_MIB,
            "only {free_mib} MiB are free for {}: make room, or set another `state_dir`",
            folder.display()
        );
        Ok(Some(format!("{} GiB are free for {}", free_mib >> 10, folder.display())))
    }

    pub(super) fn clock(&self) -> Outcome {
        let own = self.told("clock", "the records keep the wall clock's time")?;
        let faults = self.collectors_clock_faults();
        ensure!(faults.is_empty(), "{}", faults.join(". "));
        Ok(own)
    }

    pub(super) fn containers(&self) -> Outcome {
        // The daemon's view is the one that is recorded.
        let (count, problems) = match self.status() {
            Some(status) => (status.containers.len(), status.engine_problems.clone()),
            None => {
                let survey = container::scan(&self.config.containers);
                (survey.found.len(), survey.problems)
            }
        };
        ensure!(
            problems.is_empty(),
            "{}. To do without it, set `sockets = []` under [containers]",
            problems.join(". ")
        );
        Ok(Some(format!("every engine that is here answers, with {count} containers")))
    }
}

//! `sgpu doctor`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::flags::{self, Output};
use super::probe::Probe;
use crate::api::client::{Collector, Source};
use crate::api::identity::Identity;
use crate::api::{GpusQuestion, LiveQuestion, Question, Reply};
use crate::config::Config;
use crate::mail::Mailer;
use crate::model::{
    Coverage, KnownBy, Millis, NodeReport, NodeStatus, RunFilter, Scope, Span, UnixMs,
};
use crate::output::doctor::{self, Check, Verdict};
use crate::slurm::conf::{self, Conf};
use crate::slurm::{Client, Hooks, wiring};
use crate::{clock, container, exec};

const DEADLINE: Duration = Duration::from_secs(5);
const LEAST_FREE_MIB: u64 = 256;
/// Hooks may come late for one run, but not for this many in a row.
const RUNS_JUDGED: u32 = 3;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
}

/// What is fine; None if there is nothing to check. An error names the fix.
type Outcome = Result<Option<String>>;

struct Doctor<'a> {
    config: &'a Config,
    daemon: Result<(String, NodeStatus)>,
    hooks: Result<Hooks>,
    /// Slurm gives it GPUs, or it has some.
    is_node: bool,
    /// Of a host that runs jobs, with GPUs or not.
    slurm_gpus: Option<usize>,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let daemon =
        Source::Service(config).ask(&GpusQuestion { scope: None }).and_then(|mut reply| {
            let NodeReport { node, status, .. } = reply
                .answer
                .pop()
                .context("the daemon has recorded nothing yet: look at its log")?;
            Ok((node, status.unwrap_or_default()))
        });
    let conf = Conf::of(&config.slurm).unwrap_or_default();
    let name = flags::slurm_node(config, &conf)?;
    let slurm_gpus = name.map(|node| conf.gres(&node, None).gpus.len());
    let has_gpus = slurm_gpus > Some(0) || Path::new("/dev/nvidia0").exists();
    let is_node = has_gpus
        || config.collector.urls().is_empty()
        || daemon.as_ref().is_ok_and(|(_, status)| !status.gpus.is_empty());
    let doctor = Doctor {
        config,
        daemon,
        hooks: Client::new(&config.slurm, DEADLINE).hooks(),
        is_node,
        slurm_gpus,
    };

    type Test = fn(&Doctor) -> Outcome;
    let tests: [(&str, Test); 13] = [
        ("daemon", |own| own.daemon()),
        ("driver", |own| own.driver()),
        ("slurm", |own| own.slurm()),
        ("hooks_wired", |own| own.wired()),
        ("prolog_flags", |own| own.flags()),
        ("hooks_firing", |own| own.firing()),
        ("gpu_map", |own| own.gpu_map()),
        ("disk", |own| own.disk()),
        ("clock", |own| own.told("clock", "the books keep the wall clock's time")),
        ("munge", |own| own.munge()),
        ("collector", |own| own.collector()),
        ("containers", |own| own.containers()),
        ("mail", |own| own.mail()),
    ];
    let check = |(name, test): (&'static str, Test)| match test(&doctor) {
        Ok(Some(detail)) => Check { name, verdict: Verdict::Fine, detail },
        Ok(None) => Check {
            name,
            verdict: Verdict::Skipped,
            detail: "nothing to check here, or not yet".to_owned(),
        },
        Err(error) => Check { name, verdict: Verdict::Fault, detail: format!("{error:#}") },
    };
    let checks: Vec<Check> = std::thread::scope(|threads| {
        tests.map(|each| threads.spawn(move || check(each))).map(exec::joined).into()
    });
    args.output
        .print(config.timezone, &Coverage::default(), |printer| doctor::print(printer, &checks))?;
    let faults: Vec<&str> = checks
        .iter()
        .filter(|check| check.verdict == Verdict::Fault)
        .map(|check| check.name)
        .collect();
    ensure!(faults.is_empty(), "there are faults in: {}", faults.join(", "));
    Ok(())
}

impl Doctor<'_> {
    fn status(&self) -> Option<&NodeStatus> {
        self.daemon.as_ref().ok().map(|(_, status)| status)
    }

    /// What the daemon says of one part.
    fn told(&self, part: &str, fine: &str) -> Outcome {
        let Some(status) = self.status() else { return Ok(None) };
        let faults: Vec<&str> = status
            .faults
            .iter()
            .filter(|(own, _)| own == part)
            .map(|(_, fault)| fault.as_str())
            .collect();
        ensure!(faults.is_empty(), "{}", faults.join(". "));
        Ok(Some(fine.to_owned()))
    }

    fn daemon(&self) -> Outcome {
        match &self.daemon {
            Ok((node, _)) => Ok(Some(format!("it answers, as node {node}"))),
            Err(error) if self.is_node || self.config.collector.key_file.is_some() => {
                bail!("{error:#}; as a service: `systemctl enable --now sgpu`")
            }
            Err(_) => Ok(None),
        }
    }

    fn driver(&self) -> Outcome {
        if !self.is_node {
            return Ok(None);
        }
        if let Some(status) = self.status() {
            self.told("dcgm", "")?;
            self.told("gpus", "")?;
            let seen = status.devices().count();
            if let Some(listed) = self.slurm_gpus.filter(|listed| *listed > seen) {
                bail!(
                    "gres.conf lists {listed} GPUs, and the driver shows {seen}: look for an XID in `dmesg`, or correct gres.conf"
                );
            }
            return Ok(Some(format!("{} GPUs are read", status.gpus.len())));
        }
        let (gpus, problems) = Probe::new().read();
        ensure!(problems.is_empty(), "{}", problems.join(". "));
        Ok(Some(format!("{} GPUs can be read", gpus.len())))
    }

    fn slurm(&self) -> Outcome {
        if let Err(error) = &self.hooks {
            bail!("{error:#}. Check that slurmctld runs, and `bin_dir` under [slurm]");
        }
        self.told("slurm", "")
            .context("the daemon may lack your PATH; see `bin_dir` under [slurm]")?;
        Ok(Some("the controller answers".to_owned()))
    }

    fn wired(&self) -> Outcome {
        let Some(hooks) =
            self.hooks.as_ref().ok().filter(|_| self.is_node || self.slurm_gpus.is_some())
        else {
            return Ok(None);
        };
        let conf = conf::find(&self.config.slurm).unwrap_or_default();
        for (kind, patterns) in wiring::HOOKS.iter().zip(&hooks.programs) {
            let patterns: Vec<_> =
                patterns.iter().map(|pattern| conf.with_file_name("").join(pattern)).collect();
            for pattern in &patterns {
                let programs = wiring::programs(pattern);
                let can_run = !programs.is_empty()
                    && programs
                        .iter()
                        .all(|path| path.metadata().is_ok_and(|file| file.mode() & 0o100 != 0));
                ensure!(
                    can_run,
                    "the {kind} {} is missing or cannot be run, and the next job will drain this node: run `sgpu setup --apply`, or `chmod +x` it",
                    pattern.display()
                );
            }
            ensure!(
                patterns.iter().any(|pattern| wiring::calls_sgpu(pattern)),
                "the {kind} in force does not call sgpu: run `sgpu setup --apply`, then `scontrol reconfigure`"
            );
        }
        Ok(Some("the Prolog and the Epilog call sgpu".to_owned()))
    }

    fn flags(&self) -> Outcome {
        let Ok(hooks) = &self.hooks else { return Ok(None) };
        ensure!(
            hooks.prolog_at_start,
            "the controller's PrologFlags lacks Alloc, so jobs are noticed late, and a slurmd that has it drains: run `sgpu setup --apply` there too, then `scontrol reconfigure`"
        );
        Ok(Some("the Prolog runs as a job starts".to_owned()))
    }

    /// By the newest runs since slurm.conf last changed.
    fn firing(&self) -> Outcome {
        let Ok((node, _)) = &self.daemon else { return Ok(None) };
        let changed = conf::find(&self.config.slurm)
            .and_then(|path| path.metadata().ok())
            .map(|file| UnixMs::from_seconds(file.mtime()));
        let since = changed.unwrap_or_default().max(clock::wall() - Millis(7 * Millis::DAY.0));
        let filter = RunFilter {
            scope: Scope { nodes: vec![node.clone()], ..Scope::default() },
            window: Some(Span::new(since, UnixMs::NEVER)),
            limit: Some(RUNS_JUDGED),
            ..RunFilter::default()
        };
        let mut runs = Source::Service(self.config).ask(&filter)?.answer;
        runs.retain(|run| run.start.at >= since && run.usage.imported == Millis::ZERO);
        let Some(newest) = runs.first() else { return Ok(None) };
        let ends: Vec<KnownBy> = runs.iter().filter_map(|run| Some(run.end?.by)).collect();
        let fired = [
            runs.iter().any(|run| run.start.by == KnownBy::Hook),
            ends.is_empty() || ends.contains(&KnownBy::Hook),
        ];
        if let Some((kind, _)) = wiring::HOOKS.iter().zip(fired).find(|(_, has_fired)| !has_fired) {
            bail!(
                "no {kind} told of job {} in time. The hook must find `sgpu`, come first in its script, and read this `state_dir` from /etc/sgpu/sgpu.toml; run `sgpu setup`",
                newest.job.shown_id()
            );
        }
        Ok(Some("they told of the newest jobs".to_owned()))
    }

    fn gpu_map(&self) -> Outcome {
        self.told("map", "")?;
        let Some(status) = self.status() else { return Ok(None) };
        if let Some(job) =
            status.devices().flat_map(|gpu| &gpu.holders).find(|holder| holder.is_in_doubt)
        {
            bail!(
                "job {} has a process on a GPU that it does not seem to hold, or gres.conf cannot be read. Unless the job strays on purpose, run `sgpu setup --apply`, or set `gpu_map` under [slurm]",
                job.id
            );
        }
        let proofs = status
            .gpus
            .iter()
            .flat_map(|card| card.processes.iter().flatten())
            .filter(|process| process.job.is_some())
            .count();
        Ok((proofs > 0)
            .then(|| format!("all {proofs} of jobs' processes are on those jobs' own GPUs")))
    }

    fn disk(&self) -> Outcome {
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

    fn munge(&self) -> Outcome {
        let settings = &self.config.collector;
        if settings.urls().is_empty() || settings.key_file.is_some() {
            return Ok(None);
        }
        let settings = settings.clone();
        let round_trip = crate::api::blocking(move || {
            let identity = Identity::new(&settings)?;
            identity.check("", &identity.sign("", &[], None)?).map(drop)
        });
        let outcome = exec::wait(async { tokio::time::timeout(DEADLINE, round_trip).await? });
        outcome.context("start munged, or set `key_file` under [collector]")?;
        Ok(Some("credentials can be made and read".to_owned()))
    }

    fn collector(&self) -> Outcome {
        self.told("collector", "")?;
        let settings = &self.config.collector;
        // Only root can read the key; the daemon has spoken for the others.
        if settings.urls().is_empty()
            || (settings.key_file.is_some() && !nix::unistd::geteuid().is_root())
        {
            return Ok(self
                .status()
                .filter(|_| !settings.urls().is_empty())
                .map(|_| "the daemon has no trouble with it".to_owned()));
        }
        let (collector, question) = (
            Collector::new(settings)?.context("it has no `url`")?,
            LiveQuestion { scope: Scope::default() },
        );
        let reply: Reply<<LiveQuestion as Question>::Answer> =
            exec::wait(collector.post(LiveQuestion::ROUTE, &question, None, DEADLINE)).context(
                "check `url` under [collector], and `systemctl status sgpu-collector` there",
            )?;
        let lacking = crate::output::lacking(&reply.coverage, self.config.timezone)
            .filter(|_| settings.listen.is_some() && !self.is_node);
        lacking.map_or(Ok(()), |lacking| {
            Err(anyhow::anyhow!("{lacking}: run `sgpu doctor` there, or `sgpu admin retire` them"))
        })?;
        Ok(Some(format!("it answers, for {} nodes", reply.answer.nodes.len())))
    }

    fn containers(&self) -> Outcome {
        // The daemon's view is the one that is recorded.
        let (count, problems) = match self.status() {
            Some(status) => (status.containers.len(), status.engine_problems.clone()),
            None => {
                let survey = container::survey(&self.config.containers);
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

    fn mail(&self) -> Outcome {
        let (config, report) = (self.config, &self.config.report);
        let has_mail = !report.mail_to.is_empty()
            || !report.accounts.is_empty()
            || config.idle.all().any(|rules| rules.warn_after.is_some());
        let is_sender = config.collector.urls().is_empty()
            || (config.collector.listen.is_some() && !self.is_node)
            || config.state_dir.join(crate::store::COLLECTOR_FILE).exists();
        if !has_mail || !is_sender {
            return Ok(None);
        }
        Mailer::new(&config.mail)?.check().map(Some)
    }
}

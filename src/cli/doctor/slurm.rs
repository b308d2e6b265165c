//! Checks of Slurm: the controller, the Prolog and Epilog, and which GPU is which.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{Doctor, Outcome};
use crate::cli::setup;
use crate::model::query::{RunFilter, Scope};
use crate::model::{KnownBy, Millis, Span, Uid, UnixMs};
use crate::query::Source;
use crate::slurm::conf::{self, SlurmConf};
use crate::slurm::hook_config;
use crate::slurm::slurmd_gres::RecordedGpuMap;
use crate::sys::clock;
use crate::sys::whoami::current_uid;

/// Hooks may come late for one run, but not for this many in a row.
const RUNS_JUDGED: u32 = 3;

impl Doctor<'_> {
    pub(super) fn slurm(&self) -> Outcome {
        if let Err(error) = &self.hooks {
            bail!("{error:#}. Check that slurmctld runs, and `bin_dir` under [slurm]");
        }
        // The daemon reads these files as root. Other users need not be able to.
        if current_uid() == Uid::ROOT {
            SlurmConf::of(&self.config.slurm)?;
        }
        self.told("slurm", "")
            .context("the daemon may lack your PATH; see `bin_dir` under [slurm]")?;
        Ok(Some("the controller answers".to_owned()))
    }

    pub(super) fn wired(&self) -> Outcome {
        let Ok(hooks) = &self.hooks else { return Ok(None) };
        if !self.is_node && self.gres.is_none() {
            return Ok(None);
        }
        let mut detail = "the Prolog and the Epilog call sgpu".to_owned();
        for (kind, names) in hook_config::HOOKS.iter().zip(&hooks.programs) {
            names.iter().try_for_each(|name| self.ensure_can_run(kind, name))?;
            let Some(at) =
                names.iter().position(|name| hook_config::calls_sgpu(&self.resolve(name)))
            else {
                bail!("the {kind} in force does not call sgpu: {}", self.wiring_fix());
            };
            if at == 0 {
                continue;
            }
            let late = format!(
                "sgpu's {kind} runs after {}, which can delay or skip it",
                names[..at].join(", ")
            );
            ensure!(!hook_config::is_script(kind, &names[at]), "{late}: {}", self.wiring_fix());
            // The site has wired it by hand, and may have its reasons for that order.
            detail += &format!(", but {late}");
        }
        Ok(Some(detail))
    }

    /// slurmd looks for a relative name beside slurm.conf.
    fn resolve(&self, name: &str) -> PathBuf {
        conf::find(&self.config.slurm).unwrap_or_default().with_file_name("").join(name)
    }

    fn ensure_can_run(&self, kind: &str, name: &str) -> Result<()> {
        let pattern = self.resolve(name);
        let programs = hook_config::programs(&pattern);
        if !programs.is_empty() && programs.iter().all(|program| hook_config::can_run(program)) {
            return Ok(());
        }
        let fix = if !hook_config::is_script(kind, name) {
            "restore it, `chmod +x` it, or take it out of slurm.conf".to_owned()
        } else if self.is_configless() {
            hook_config::how_to_get_script(name)
        } else {
            self.wiring_fix()
        };
        bail!(
            "the {kind} {} is missing or cannot be run, and the next job will drain this node: {fix}",
            pattern.display()
        )
    }

    fn is_configless(&self) -> bool {
        conf::find(&self.config.slurm).is_some_and(|path| conf::is_cache(&path))
    }

    /// This host's slurm.conf, unless that is only a copy that the controller sends.
    fn own_conf(&self) -> Option<PathBuf> {
        let path = std::path::absolute(conf::find(&self.config.slurm)?).ok()?;
        (!conf::is_cache(&path)).then_some(path)
    }

    fn setup_would_change(&self, conf: &Path) -> Result<bool> {
        let (files, _) = setup::hook_changes(conf, self.config)?;
        Ok(!files.is_empty())
    }

    /// How to bring the running controller's settings to what setup writes.
    fn wiring_fix(&self) -> String {
        let Some(conf) = self.own_conf() else {
            return "this host gets slurm.conf from the controller. There, run `scontrol reconfigure` if slurm.conf has changed, and otherwise `sgpu setup` first".to_owned();
        };
        match self.setup_would_change(&conf) {
            Ok(true) => "run `sgpu setup --apply`, then `scontrol reconfigure`".to_owned(),
            Ok(false) => format!(
                "{} is right, but the controller runs with other settings. See that its own copy is the same, and run `scontrol reconfigure`",
                conf.display()
            ),
            Err(error) => format!("{error:#}"),
        }
    }

    pub(super) fn flags(&self) -> Outcome {
        let Ok(hooks) = &self.hooks else { return Ok(None) };
        ensure!(
            hooks.prolog_at_start,
            "the controller's PrologFlags lacks Alloc, so jobs are noticed late, and a slurmd that has it drains: {}",
            self.wiring_fix()
        );
        Ok(Some("the Prolog runs as a job starts".to_owned()))
    }

    /// By the newest runs since slurm.conf last changed.
    pub(super) fn firing(&self) -> Outcome {
        let Some(report) = self.report() else { return Ok(None) };
        let changed = conf::find(&self.config.slurm)
            .and_then(|path| path.metadata().ok())
            .map(|file| UnixMs::from_seconds(file.mtime()));
        let since = changed.unwrap_or_default().max(clock::wall() - Millis(7 * Millis::DAY.0));
        let filter = RunFilter {
            scope: Scope { nodes: vec![report.node.clone()], ..Scope::default() },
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
        if let Some((kind, _)) =
            hook_config::HOOKS.iter().zip(fired).find(|(_, has_fired)| !has_fired)
        {
            let is_outdated =
                self.own_conf().is_some_and(|conf| self.setup_would_change(&conf).unwrap_or(false));
            let advice = if is_outdated { "; run `sgpu setup`" } else { "" };
            bail!(
                "no {kind} told of job {} in time. The hook must find `sgpu`, come first in its script, and read this `state_dir` from /etc/sgpu/sgpu.toml{advice}",
                newest.job.shown_id()
            );
        }
        Ok(Some("they told of the newest jobs".to_owned()))
    }

    pub(super) fn gpu_map(&self) -> Outcome {
        self.told("map", "")?;
        let Some(status) = self.status() else { return Ok(None) };
        if let Some(job) =
            status.devices().flat_map(|gpu| &gpu.holders).find(|holder| holder.is_in_doubt)
        {
            // Only root can see whether setup has checked the map already.
            let is_unchecked = current_uid() == Uid::ROOT
                && self.gres.as_ref().is_some_and(|gres| {
                    !gres.gpus.is_empty()
                        && RecordedGpuMap::current(&self.config.state_dir, gres).is_none()
                });
            let check = if is_unchecked {
                "run `sgpu setup --apply`, or"
            } else {
                "compare `slurmd -G` with `nvidia-smi`, and"
            };
            bail!(
                "job {} has a process on a GPU that it does not seem to hold, or gres.conf cannot be read. Unless the job strays on purpose, {check} set `gpu_map` under [slurm]",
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
}

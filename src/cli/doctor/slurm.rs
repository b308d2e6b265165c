//! Checks of Slurm: the controller, the Prolog and Epilog, and which GPU is which.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, bail, ensure};

use super::{Doctor, Outcome};
use crate::api::client::Source;
use crate::clock;
use crate::model::{KnownBy, Millis, RunFilter, Scope, Span, UnixMs};
use crate::slurm::{conf, wiring};

/// Hooks may come late for one run, but not for this many in a row.
const RUNS_JUDGED: u32 = 3;

impl Doctor<'_> {
    pub(super) fn slurm(&self) -> Outcome {
        if let Err(error) = &self.hooks {
            bail!("{error:#}. Check that slurmctld runs, and `bin_dir` under [slurm]");
        }
        self.told("slurm", "")
            .context("the daemon may lack your PATH; see `bin_dir` under [slurm]")?;
        Ok(Some("the controller answers".to_owned()))
    }

    pub(super) fn wired(&self) -> Outcome {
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

    pub(super) fn flags(&self) -> Outcome {
        let Ok(hooks) = &self.hooks else { return Ok(None) };
        ensure!(
            hooks.prolog_at_start,
            "the controller's PrologFlags lacks Alloc, so jobs are noticed late, and a slurmd that has it drains: run `sgpu setup --apply` there too, then `scontrol reconfigure`"
        );
        Ok(Some("the Prolog runs as a job starts".to_owned()))
    }

    /// By the newest runs since slurm.conf last changed.
    pub(super) fn firing(&self) -> Outcome {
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

    pub(super) fn gpu_map(&self) -> Outcome {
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
}

//! Checks of Slurm: the controller, the Prolog and Epilog, and which GPU is which.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{Doctor, Outcome};
use crate::cli::setup;
use crate::model::query::{RunFilter, Scope};
use crate::model::{GpuStatus, JobId, KnownBy, Millis, Span, Uid, UnixMs};
use crate::query::Source;
use crate::slurm::conf::{self, SlurmConf};
use crate::slurm::hook_config;
use crate::slurm::slurmd_gres::RecordedGpuMap;
use crate::sys::clock;
use crate::sys::whoami::current_uid;

/// A hook may come late for one run, but not for this many in a row.
const RUNS_CHECKED: u32 = 3;

fn has_process_on_unheld_device(card: &GpuStatus, job: JobId) -> bool {
    let mut processes = card.processes.iter().flatten().filter(|process| process.job == Some(job));
    processes.any(|process| {
        let instance = card.instances.iter().find(|device| device.instance == process.instance);
        instance.unwrap_or(card).holders.iter().all(|holder| holder.id != job)
    })
}

impl Doctor<'_> {
    pub(super) fn slurm(&self) -> Outcome {
        if let Err(error) = &self.hooks {
            bail!("{error:#}. Check that slurmctld runs, and `bin_dir` under [slurm]");
        }
        // The daemon reads these files as root. Other users need not be able to.
        if current_uid() == Uid::ROOT {
            SlurmConf::of(&self.config.slurm)?;
        }
        self.daemon_faults("slurm", "")
            .context("the daemon's PATH may differ from yours; see `bin_dir` under [slurm]")?;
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
            let Some(position) =
                names.iter().position(|name| hook_config::calls_sgpu(&self.resolve(name)))
            else {
                bail!("the {kind} that Slurm uses does not call sgpu: {}", self.setup_advice());
            };
            if position == 0 {
                continue;
            }
            let order_problem = format!(
                "sgpu's {kind} runs after {}, which can delay or skip it",
                names[..position].join(", ")
            );
            ensure!(
                !hook_config::is_script(kind, &names[position]),
                "{order_problem}: {}",
                self.setup_advice()
            );
            // The site has wired it by hand, and may have its reasons for that order.
            detail += &format!(", but {order_problem}");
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
            self.setup_advice()
        };
        bail!(
            "the {kind} {} is missing or cannot be run, and the next job will drain this node: \
             {fix}",
            pattern.display()
        )
    }

    fn is_configless(&self) -> bool {
        conf::find(&self.config.slurm).is_some_and(|path| conf::is_cache(&path))
    }

    /// The path of this host's slurm.conf. None if that is only a copy that the controller sends.
    fn local_conf(&self) -> Option<PathBuf> {
        let path = std::path::absolute(conf::find(&self.config.slurm)?).ok()?;
        (!conf::is_cache(&path)).then_some(path)
    }

    fn setup_would_change(&self, conf: &Path) -> Result<bool> {
        let (files, _) = setup::hook_changes(conf, self.config)?;
        Ok(!files.is_empty())
    }

    /// Says how to give the running controller the settings that `sgpu setup` writes.
    fn setup_advice(&self) -> String {
        let Some(conf) = self.local_conf() else {
            return "this host gets slurm.conf from the controller. There, run `scontrol \
                reconfigure` if slurm.conf has changed, and otherwise `sgpu setup` \
                first"
                .to_owned();
        };
        match self.setup_would_change(&conf) {
            Ok(true) => "run `sgpu setup --apply`, then `scontrol reconfigure`".to_owned(),
            Ok(false) => format!(
                "{} is right, but the controller runs with other settings. See that its own copy \
                 is the same, and run `scontrol reconfigure`",
                conf.display()
            ),
            Err(error) => format!("{error:#}"),
        }
    }

    pub(super) fn flags(&self) -> Outcome {
        let Ok(hooks) = &self.hooks else { return Ok(None) };
        ensure!(
            hooks.prolog_at_start,
            "the controller's PrologFlags lacks Alloc, so sgpu notices jobs late, and a node \
             whose own slurm.conf has Alloc is drained: {}",
            self.setup_advice()
        );
        Ok(Some("the Prolog runs as a job starts".to_owned()))
    }

    /// Checks that the hooks reported the newest runs since slurm.conf last changed.
    pub(super) fn firing(&self) -> Outcome {
        let Some(report) = self.report() else { return Ok(None) };
        let changed = conf::find(&self.config.slurm)
            .and_then(|path| path.metadata().ok())
            .map(|file| UnixMs::from_seconds(file.mtime()));
        let since = changed.unwrap_or_default().max(clock::wall() - Millis(7 * Millis::DAY.0));
        let filter = RunFilter {
            scope: Scope { nodes: vec![report.node.clone()], ..Scope::default() },
            window: Some(Span::new(since, UnixMs::NEVER)),
            limit: Some(RUNS_CHECKED),
            ..RunFilter::default()
        };
        let mut runs = Source::Service(self.config).ask(&filter)?.answer;
        runs.retain(|run| run.start.at >= since && run.usage.imported == Millis::ZERO);
        let Some(newest) = runs.first() else { return Ok(None) };
        let ends: Vec<KnownBy> = runs.iter().filter_map(|run| Some(run.end?.by)).collect();
        let prolog_fired = runs.iter().any(|run| run.start.by == KnownBy::Hook);
        let epilog_fired = ends.is_empty() || ends.contains(&KnownBy::Hook);
        let fired = [prolog_fired, epilog_fired];
        if let Some((kind, _)) =
            hook_config::HOOKS.iter().zip(fired).find(|(_, has_fired)| !has_fired)
        {
            let is_outdated = self
                .local_conf()
                .is_some_and(|conf| self.setup_would_change(&conf).unwrap_or(false));
            let advice = if is_outdated { "; run `sgpu setup`" } else { "" };
            bail!(
                "the {kind} did not report job {} in time. The hook must find `sgpu`, come first \
                 in its script, and read this `state_dir` from /etc/sgpu/sgpu.toml{advice}",
                newest.job.shown_id()
            );
        }
        Ok(Some("the Prolog and the Epilog reported the newest jobs".to_owned()))
    }

    pub(super) fn gpu_map(&self) -> Outcome {
        self.daemon_faults("map", "")?;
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
                "compare `slurmd -G` with `sgpu gpus --json`, and"
            };
            let id = job.id;
            ensure!(
                !status.gpus.iter().any(|card| has_process_on_unheld_device(card, id)),
                "job {id} has a process on a GPU that it does not seem to hold. Unless the job \
                 does that on purpose, {check} set `gpu_map` under [slurm]"
            );
            let detect = self.gres.as_ref().and_then(|gres| gres.detect);
            ensure!(
                detect.is_none(),
                "sgpu had to guess which GPUs job {id} holds, because the order in which slurmd \
                 detects this node's GPUs depends on its libraries. To learn that order, run \
                 `sgpu setup --apply` as root"
            );
            bail!(
                "sgpu had to guess which GPUs job {id} holds, because it found no gres.conf that \
                 has AutoDetect or a File for each GPU. Correct gres.conf, or {check} set \
                 `gpu_map` under [slurm]"
            );
        }
        let job_processes = status
            .gpus
            .iter()
            .flat_map(|card| card.processes.iter().flatten())
            .filter(|process| process.job.is_some())
            .count();
        if job_processes == 0 {
            return Ok(None);
        }
        Ok(Some(format!(
            "all {job_processes} GPU processes of jobs are on GPUs that their jobs hold"
        )))
    }
}

//! Collects what the nodes have reported of a run.

use anyhow::Result;

use super::Suspect;
use crate::model::query::{Live, LiveQuery, RunFilter, Scope};
use crate::model::{Job, UnixMs};
use crate::policy::idle::{GpuHistory, IdleEvidence, LiveReadings, OtherWork, PowerLimits};
use crate::query::{Source, reply};
use crate::scheduler::Tasks;

/// One snapshot of what is known about a run, except for Slurm's answer and the past actions.
pub(super) struct RunReadings {
    pub job: Job,
    pub live: LiveReadings,
    gpus: Vec<GpuHistory>,
    other_work: Vec<OtherWork>,
}

impl RunReadings {
    pub fn evidence(&self) -> IdleEvidence<'_> {
        IdleEvidence {
            job: &self.job,
            nodes: self.live.nodes.clone(),
            gpus: &self.gpus,
            other_work: &self.other_work,
            zero_since: self.live.zero_since,
            at: self.live.complete_until,
            until: UnixMs::NEVER,
            warning: None,
            slurm: None,
            decision: None,
        }
    }
}

impl Tasks<'_> {
    /// Returns None if the run has ended, or none of its GPUs is measured any longer.
    pub(super) fn read(&self, suspect: &Suspect) -> Result<Option<RunReadings>> {
        if self.is_daemon() {
            // A daemon reads its GPUs and stores the readings before it answers any query, so
            // this empty query makes the readings fresh.
            Source::Service(self.config)
                .ask(&RunFilter { limit: Some(0), ..RunFilter::default() })?;
        }
        let scope = Scope {
            clusters: vec![suspect.run.cluster.clone()],
            nodes: suspect.nodes.clone(),
            ..Scope::default()
        };
        self.in_one_snapshot(|context| {
            let mut live = reply(&LiveQuery { scope }, context)?;
            // The stored rows of a node that is still sending its backlog may be incomplete.
            let missing_nodes = live.coverage.missing_nodes;
            live.answer
                .nodes
                .retain(|report| missing_nodes.iter().all(|missing| missing.node != report.node));
            self.read_from(suspect, &live.answer)
        })
    }

    fn read_from(&self, suspect: &Suspect, live: &Live) -> Result<Option<RunReadings>> {
        let mut runs = live.runs.iter().map(|live_run| &live_run.run);
        // A job that has changed is considered again in the next round, under its new rules.
        let Some(run) = runs.find(|run| run.id == suspect.run.id && run.job == suspect.run.job)
        else {
            return Ok(None);
        };
        let stored_until = self.store.read_until(run)?;
        let Some(readings) = LiveReadings::of(run.job.raw_id, &suspect.nodes, live, &stored_until)
        else {
            return Ok(None);
        };
        let window = readings.sample_window(&suspect.rules.settings);
        let mut gpus = self.store.gpu_histories(run, window)?;
        let statuses = live.nodes.iter().filter_map(|report| report.status.as_ref());
        PowerLimits::of(statuses).fill_in(&mut gpus);
        Ok(Some(RunReadings {
            job: run.job.clone(),
            live: readings,
            gpus,
            other_work: self.store.other_work(run, window)?,
        }))
    }
}

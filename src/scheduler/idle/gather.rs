//! Collects what the nodes have reported of a run.

use anyhow::Result;

use super::Suspect;
use crate::model::query::{Live, LiveQuery, RunFilter, Scope};
use crate::model::{Job, Millis, NodeStatus, Span, UnixMs};
use crate::policy::idle::{
    GpuHistory, IdleEvidence, NodeEvidence, OtherWork, PowerLimits, measured_gpus,
};
use crate::query::{Source, reply};
use crate::scheduler::Duties;

/// The driver's samples of the last moments may not have reached a node's newest poll.
const DRIVER_LAG: Millis = Millis::SECOND;

/// One snapshot of what is known of a run, apart from Slurm's word and the earlier acts.
pub(super) struct Readings {
    pub job: Job,
    nodes: Vec<NodeEvidence>,
    gpus: Vec<GpuHistory>,
    other_work: Vec<OtherWork>,
    pub zero_since: UnixMs,
    at: UnixMs,
    /// The clock of the run's furthest-ahead node shows at least this now.
    pub latest_node_time: UnixMs,
    /// A line for each GPU, for people to read.
    pub lines: Vec<String>,
}

impl Readings {
    pub fn evidence(&self) -> IdleEvidence<'_> {
        IdleEvidence {
            job: &self.job,
            nodes: self.nodes.clone(),
            gpus: &self.gpus,
            other_work: &self.other_work,
            zero_since: self.zero_since,
            at: self.at,
            until: UnixMs::NEVER,
            warning: None,
            slurm: None,
            decision: None,
        }
    }
}

/// The time in which the processes of every GPU of a node were listed.
fn processes_listed(status: &NodeStatus) -> Option<Span> {
    status.devices().map(|gpu| gpu.processes_listed).reduce(|a, b| Some(a?.within(b?)))?
}

impl Duties<'_> {
    /// None if the run has ended, or none of its GPUs is measured any longer.
    pub(super) fn read(&self, suspect: &Suspect) -> Result<Option<Readings>> {
        if self.health.is_some() {
            // A daemon reads its GPUs and stores the readings before it answers any question.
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
            // The stored rows of a node that is still sending its backlog may lack something.
            let lacking = live.coverage.lacking;
            live.answer.nodes.retain(|report| lacking.iter().all(|lack| lack.node != report.node));
            self.read_from(suspect, &live.answer)
        })
    }

    fn read_from(&self, suspect: &Suspect, live: &Live) -> Result<Option<Readings>> {
        let mut runs = live.runs.iter().map(|each| &each.run);
        // A job that has changed is considered again in the next round, under its new rules.
        let Some(run) = runs.find(|run| run.id == suspect.run.id && run.job == suspect.run.job)
        else {
            return Ok(None);
        };
        let stored_until = self.store.read_until(run)?;
        let mut nodes = Vec::new();
        let mut lines = Vec::new();
        let mut zero_since = None;
        let mut latest_node_time = UnixMs::EPOCH;
        for name in &suspect.nodes {
            let mut node =
                NodeEvidence { name: name.clone(), read_until: None, processes_listed: None };
            if let Some(report) = live.nodes.iter().find(|report| report.node == *name)
                && let Some(status) = &report.status
                && let Some(&read_until) = stored_until.get(name)
            {
                node.read_until = Some(read_until);
                node.processes_listed = processes_listed(status);
                latest_node_time = latest_node_time.max(read_until + report.age);
                for (gpu, zero_for) in measured_gpus(status, run.job.raw_id) {
                    // The status can be newer than the stored readings.
                    let polled = gpu.processes_listed.map_or(read_until, |span| span.end);
                    zero_since = zero_since.max(Some(polled.max(read_until) - zero_for));
                    let uuid = gpu.uuid.as_ref().map_or("", |uuid| &uuid.0);
                    lines.push(format!(
                        "{name} GPU {} ({uuid}) at 0% for {}, as of {} ago",
                        gpu.label(),
                        zero_for.words(),
                        report.age.words()
                    ));
                }
            }
            nodes.push(node);
        }
        let read_until = nodes.iter().filter_map(|node| node.read_until).min();
        let Some((zero_since, read_until)) = zero_since.zip(read_until) else { return Ok(None) };

        let at = read_until - DRIVER_LAG;
        let settings = &suspect.rules.settings;
        let longest = settings.cancel_after.or(settings.warn_after).unwrap_or_default();
        let window = Span::new(at - longest, UnixMs::NEVER);
        let mut gpus = self.store.gpu_histories(run, window)?;
        let statuses = live.nodes.iter().filter_map(|report| report.status.as_ref());
        PowerLimits::of(statuses).fill_in(&mut gpus);
        Ok(Some(Readings {
            job: run.job.clone(),
            nodes,
            gpus,
            other_work: self.store.other_work(run, window)?,
            zero_since,
            at,
            latest_node_time,
            lines,
        }))
    }
}

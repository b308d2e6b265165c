//! The evidence that one node has of one run, and the record that follows from it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::replication::Owner;
use crate::model::{
    Boundary, ContainerName, Grant, Hold, Holder, HostUse, Job, JobState, KnownBy, MappedBy, Mib,
    Millis, Portion, Record, RecordId, Span, Stamp, UnixMs,
};

/// Slurm's times are whole seconds. A hook that is further from them than this came late.
pub const HOOK_SLACK: Millis = Millis::seconds(2);
/// How long a killed job may keep its GPUs after Slurm's EndTime; KillWait is 30 s by default.
pub const KILL_GRACE: Millis = Millis::seconds(300);

/// A job that starts more containers on one node has only this many on record.
const MAX_CONTAINERS: usize = 32;

/// Which part of Slurm to ask next about a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Follow {
    Controller,
    /// The controller no longer lists the run. slurmdbd may list it after a short delay.
    #[serde(rename = "Archive")]
    Slurmdbd {
        tries: u8,
    },
    Done,
}

/// This is stored as JSON while the run is followed. So a new field needs a default, and a renamed
/// field must keep its old name for serde.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunEvidence {
    pub id: RecordId,
    pub job: Job,
    pub holds: Vec<Hold>,
    pub portion: Option<Portion>,
    pub sluid: Option<String>,
    pub first_seen: Stamp,
    pub prolog: Option<Stamp>,
    pub epilog: Option<Stamp>,
    /// The last time that Slurm showed the run as running here.
    pub last_listed: UnixMs,
    /// The last time that the run had a step here.
    pub last_active: UnixMs,
    /// When the run was found to be over, other than by its Epilog.
    pub gone: Option<Stamp>,
    pub follow: Follow,
    /// The run may only be the result of a hook that ran twice. It is not shown until that is known.
    #[serde(rename = "doubtful")]
    pub may_be_duplicate: bool,
    /// The run turned out to be only the result of a hook that ran twice.
    #[serde(rename = "void")]
    pub is_duplicate: bool,
    pub host: HostTotals,
    #[serde(default)]
    pub containers: Vec<ContainerName>,
    /// When the run was first seen running again after Slurm had suspended it.
    #[serde(default)]
    pub resumed: UnixMs,
    /// The run is `gone` only because Slurm showed an unknown state, so it may still be running.
    #[serde(default)]
    pub is_presumed_gone: bool,
    /// This is set if the node was renamed during the run. The record under the old name has the
    /// count of GPUs, and this much CPU time.
    #[serde(default)]
    pub cpu_before_rename: Option<Millis>,
}

impl RunEvidence {
    pub fn new(id: RecordId, job: Job, seen: Stamp) -> Self {
        Self {
            id,
            job,
            holds: Vec::new(),
            portion: None,
            sluid: None,
            first_seen: seen,
            prolog: None,
            epilog: None,
            last_listed: UnixMs::EPOCH,
            last_active: UnixMs::EPOCH,
            gone: None,
            follow: Follow::Controller,
            may_be_duplicate: false,
            is_duplicate: false,
            host: HostTotals::default(),
            containers: Vec::new(),
            resumed: UnixMs::EPOCH,
            is_presumed_gone: false,
            cpu_before_rename: None,
        }
    }

    pub fn is_open(&self) -> bool {
        !self.is_duplicate && self.epilog.is_none() && self.gone.is_none()
    }

    /// False if all that has happened since `earlier` is that the run went on.
    pub fn has_changed_since(&self, earlier: &Self) -> bool {
        *self
            != Self {
                last_listed: self.last_listed,
                last_active: self.last_active,
                host: self.host.clone(),
                ..earlier.clone()
            }
    }

    /// True while Slurm should soon report the run's name or its final state.
    pub fn is_awaited(&self) -> bool {
        let has_shrunk = self.gone.is_some() && self.job.state.is_some_and(JobState::is_active);
        self.follow != Follow::Done && (self.job.name.is_none() || !(self.is_open() || has_shrunk))
    }

    /// Returns the same run, to be recorded under the node's new name.
    pub fn after_rename(self) -> Self {
        Self { cpu_before_rename: Some(self.host.cpu_time().unwrap_or_default()), ..self }
    }

    pub fn knows_indices(&self) -> bool {
        self.holds.iter().any(|hold| hold.grant.index.is_some())
    }

    pub fn has_indices_of(&self, grants: &[Grant]) -> bool {
        self.holds.iter().map(|hold| hold.grant.index).eq(grants.iter().map(|grant| grant.index))
    }

    /// Uses a list of GPUs only where it adds to what is known. After a shrink, an Epilog names
    /// the GPUs of another node.
    pub fn learn_grants(&mut self, grants: &[Grant]) {
        let adds_indices =
            !self.knows_indices() && grants.iter().any(|grant| grant.index.is_some());
        if adds_indices || self.holds.is_empty() {
            self.holds = vec![Hold::default(); grants.len()];
        } else if !self.has_indices_of(grants) {
            return;
        }
        for (hold, grant) in self.holds.iter_mut().zip(grants) {
            if hold.grant.visible_as.is_none() && hold.grant != *grant {
                let by_uuid = grant.uuid().is_some();
                hold.grant = grant.clone();
                if by_uuid {
                    hold.device = None;
                    hold.mapped_by = None;
                }
            }
        }
    }

    pub fn learn_container(&mut self, container: &ContainerName) {
        let has_room = self.containers.len() < MAX_CONTAINERS;
        match self.containers.iter_mut().find(|known| known.id == container.id) {
            Some(known) => known.clone_from(container),
            None if has_room || container.outlived_job => self.containers.push(container.clone()),
            None => {}
        }
    }

    pub fn holder(&self, now: UnixMs) -> Holder {
        Holder {
            id: self.job.shown_id(),
            raw_id: self.job.raw_id,
            uid: self.job.uid,
            user: self.job.user.clone(),
            account: self.job.account.clone(),
            partition: self.job.partition.clone(),
            held_for: now - self.start().at,
            devices: self.holds.len() as u32,
            running_for: if self.job.state == Some(JobState::Suspended) {
                Millis::ZERO
            } else {
                now - self.start().at.max(self.resumed)
            },
            is_in_doubt: self.holds.iter().any(|hold| hold.mapped_by == Some(MappedBy::Assumed)),
        }
    }

    pub fn start(&self) -> Boundary {
        match (self.prolog, self.job.slurm_start) {
            (Some(prolog), start) if start.is_none_or(|start| prolog.after(start) < HOOK_SLACK) => {
                Boundary { at: prolog.at, by: KnownBy::Hook }
            }
            (_, Some(start)) => Boundary {
                at: self.first_seen.at - self.first_seen.after(start),
                by: KnownBy::Slurm,
            },
            (_, None) => Boundary { at: self.first_seen.at, by: KnownBy::LastSeen },
        }
    }

    pub fn end(&self) -> Option<Boundary> {
        let noticed = self.epilog.into_iter().chain(self.gone).min_by_key(|stamp| stamp.at)?;
        let end = if let Some(epilog) = self.epilog
            && self.is_timely(epilog)
        {
            Boundary { at: epilog.at, by: KnownBy::Hook }
        } else if let Some(slurm_end) = self.job.slurm_end {
            // Slurm gives only the second. The run's last activity may place the end within it.
            let second = noticed.at - noticed.after(slurm_end);
            let within_second = self.last_active.clamp(second, second + Millis::SECOND);
            Boundary { at: within_second.max(self.last_listed), by: KnownBy::Slurm }
        } else {
            let last_seen = self.last_active.max(self.last_listed).max(self.first_seen.at);
            Boundary { at: last_seen, by: KnownBy::LastSeen }
        };
        Some(Boundary { at: end.at.max(self.start().at), ..end })
    }

    fn is_timely(&self, epilog: Stamp) -> bool {
        let is_overdue = self.gone.is_some_and(|gone| gone.at + HOOK_SLACK < epilog.at);
        let was_killed = self.job.state.is_some_and(JobState::is_killed);
        let slack = if was_killed { KILL_GRACE } else { HOOK_SLACK };
        !is_overdue && self.job.slurm_end.is_none_or(|end| epilog.after(end) < slack)
    }

    pub fn record(&self) -> Option<Record> {
        let is_proven =
            self.job.slurm_start.is_some() || (self.prolog.is_some() && self.epilog.is_some());
        if self.is_duplicate || (self.may_be_duplicate && !is_proven) {
            return None;
        }
        let end = self.end();
        let mut job = self.job.clone();
        job.state = match end {
            None => job.state.filter(|state| state.is_active()).or(Some(JobState::Running)),
            Some(_) => job.state.filter(|state| state.is_final()),
        };
        let counts_gpus =
            matches!(self.portion, None | Some(Portion::Whole)) && self.cpu_before_rename.is_none();
        let cpu_before = self.cpu_before_rename.unwrap_or_default();
        Some(Record {
            id: self.id,
            job,
            start: self.start(),
            end,
            confirmed: self.prolog.unwrap_or(self.first_seen).at,
            holds: self.holds.clone(),
            gpus: self.holds.iter().filter(|hold| counts_gpus && hold.share.is_some()).count()
                as u32,
            cpu_time: self.host.cpu_time().map(|time| time - cpu_before),
            ram_peak: self.host.ram_peak,
            containers: self.containers.clone(),
        })
    }
}

/// Returns the spans whose totals may change when a record changes from `old` to `new`.
pub fn affected(old: Option<&Record>, new: Option<&Record>) -> Vec<Span> {
    let (Some(old), Some(new)) = (old, new) else {
        return old.into_iter().chain(new).map(Record::span).collect();
    };
    let old_span = old.span();
    let new_span = new.span();
    let owner = |job: &Job| (Owner::from(job), job.qos.clone());
    if old.holds != new.holds || owner(&old.job) != owner(&new.job) {
        return vec![old_span, new_span];
    }
    let between = |a: UnixMs, b: UnixMs| Span::new(a.min(b), a.max(b));
    let spans = [
        between(old_span.start, new_span.start),
        between(old_span.end, new_span.end),
        between(old.confirmed, new.confirmed),
    ];
    spans.into_iter().filter(|span| !span.is_empty()).collect()
}

/// A run's CPU time and RAM on one node, from polls of steps that come and go.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostTotals {
    live_steps: BTreeMap<String, Millis>,
    ended_steps: Millis,
    cgroup_cpu: Option<Millis>,
    ram_peak: Option<Mib>,
}

impl HostTotals {
    pub fn add(&mut self, now: &HostUse) {
        let mut live = now.steps.clone();
        for (step, before) in std::mem::take(&mut self.live_steps) {
            match live.get_mut(&step) {
                // A step's CPU time drops when an orphaned process exits, so the maximum is kept.
                Some(time) => *time = before.max(*time),
                None => self.ended_steps += before,
            }
        }
        self.live_steps = live;
        self.cgroup_cpu = self.cgroup_cpu.max(now.cgroup_cpu);
        self.ram_peak = self.ram_peak.max(Some(now.ram));
    }

    fn cpu_time(&self) -> Option<Millis> {
        let steps = self.live_steps.values().fold(self.ended_steps, |sum, time| sum + *time);
        // The time of the steps is unknown, and not 0, until the first poll.
        let was_polled = self.ram_peak.is_some();
        if was_polled { Some(steps).max(self.cgroup_cpu) } else { self.cgroup_cpu }
    }
}

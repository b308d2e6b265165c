//! Follows the processes on the devices from poll to poll, and finds the owner of each.

use std::collections::BTreeMap;

use crate::accounting::reconciler::RunReconciler;
use crate::accounting::run_evidence::RunEvidence;
use crate::accounting::tenancy::Tenant;
use crate::host::container::ContainerRegistry;
use crate::host::process::{ProcessOwner, ProcessTable, Users, origin};
use crate::model::{
    Container, DeviceId, GpuProcess, HostUse, Millis, Pid, ProcessKind, ProcessOrigin, RawJobId,
    RecordedProcess, Span, UnixMs,
};

/// A device that has not been read for this long is taken to have lost its processes.
const MAX_UNREAD_TIME: Millis = Millis::seconds(60);
/// A longer time between two lists of a device's processes is a gap. Polls are at most 5 s apart.
const MAX_BETWEEN_LISTS: Millis = Millis::seconds(15);

/// `nvidia-cuda-mps-server`, as the kernel shortens it.
const MPS_SERVER: &str = "nvidia-cuda-mps";

struct TrackedProcess {
    process: RecordedProcess,
    /// The process is an MPS server or a display server, and so does not count as use of the GPU.
    is_service: bool,
    origin: ProcessOrigin,
    /// The owner comes from the process's container, and not from /proc.
    has_container_owner: bool,
}

impl TrackedProcess {
    fn new(device: DeviceId, pid: Pid, at: UnixMs) -> Self {
        let process = RecordedProcess {
            device,
            pid,
            seen: Span::new(at, at),
            uid: None,
            user: None,
            name: None,
            job: None,
            memory_peak: None,
        };
        Self { process, is_service: false, origin: origin(pid), has_container_owner: false }
    }

    fn set_owner(&mut self, owner: ProcessOwner, kind: ProcessKind) {
        // A display server draws on a workstation's GPU all day.
        let is_display_server = kind == ProcessKind::Graphics
            && owner.job.is_none()
            && self.origin.cgroup_id.is_none()
            && !owner.uid.is_human();
        self.is_service = owner.name == MPS_SERVER || is_display_server;
        self.process.uid = Some(owner.uid);
        self.process.name = Some(owner.name);
        self.process.job = owner.job;
    }
}

pub struct GpuProcesses {
    table: ProcessTable,
    users: Users,
    live: BTreeMap<(DeviceId, Pid), TrackedProcess>,
    /// The processes that have ended and are not yet stored.
    ended: Vec<RecordedProcess>,
    has_new_process: bool,
    listed_during: BTreeMap<DeviceId, Span>,
}

impl GpuProcesses {
    pub fn new() -> Self {
        Self {
            table: ProcessTable::new(),
            users: Users::start(),
            live: BTreeMap::new(),
            ended: Vec::new(),
            has_new_process: false,
            listed_during: BTreeMap::new(),
        }
    }

    pub fn host_use(&mut self) -> BTreeMap<RawJobId, HostUse> {
        self.table.scan()
    }

    /// Notes the processes that a device lists. One that it no longer lists stays known until
    /// [`Self::end_unlisted`].
    pub fn observe(
        &mut self,
        device: DeviceId,
        listed: &[GpuProcess],
        at: UnixMs,
        reconciler: &RunReconciler,
    ) {
        let unbroken = self.listed_during.entry(device).or_insert(Span::new(at, at));
        if !(Millis::ZERO..=MAX_BETWEEN_LISTS).contains(&(at - unbroken.end)) {
            unbroken.start = at;
        }
        unbroken.end = at;
        let job_by_sluid = |sluid: &str| {
            let run = reconciler.runs().find(|run| run.sluid.as_deref() == Some(sluid))?;
            Some(run.job.raw_id)
        };
        for seen in listed {
            let live = self.live.entry((device, seen.pid)).or_insert_with(|| {
                self.has_new_process = true;
                TrackedProcess::new(device, seen.pid, at)
            });
            live.process.seen.end = live.process.seen.end.max(at);
            live.process.memory_peak = live.process.memory_peak.max(seen.memory);
            if live.process.job.is_none()
                && !live.has_container_owner
                && let Some(owner) = self.table.owner(seen.pid, job_by_sluid)
            {
                live.set_owner(owner, seen.kind);
            }
            if live.process.user.is_none() {
                live.process.user = live.process.uid.and_then(|uid| self.users.name(uid));
            }
        }
    }

    /// Returns the newest unbroken time in which a device listed its processes.
    pub fn listed_during(&self, device: DeviceId) -> Option<Span> {
        self.listed_during.get(&device).copied()
    }

    /// Returns true if a new process has appeared since the last call.
    pub fn take_new_process_flag(&mut self) -> bool {
        std::mem::take(&mut self.has_new_process)
    }

    /// Assigns each process in a container to that container's owner and job. Returns the time from
    /// which that changes the ledger, or `UnixMs::NEVER`.
    pub fn assign_to_containers(&mut self, registry: &ContainerRegistry) -> UnixMs {
        let mut changed_from = UnixMs::NEVER;
        for TrackedProcess { process, origin, has_container_owner, .. } in self.live.values_mut() {
            let Some(Container { owner, raw_id, .. }) = registry.container_of(origin) else {
                continue;
            };
            let job = raw_id.or(process.job);
            if !*has_container_owner || process.uid != owner.uid || process.job != job {
                process.uid = owner.uid;
                process.user = owner.name;
                process.job = job;
                *has_container_owner = true;
                changed_from = changed_from.min(process.seen.start);
            }
        }
        changed_from
    }

    pub fn process(
        &self,
        device: DeviceId,
        pid: Pid,
    ) -> Option<(&RecordedProcess, &ProcessOrigin)> {
        self.live.get(&(device, pid)).map(|live| (&live.process, &live.origin))
    }

    /// Returns true if the run has a process on a device that it does not hold.
    pub fn has_process_on_unheld_device(&self, run: &RunEvidence) -> bool {
        let mut processes = self
            .live
            .values()
            .map(|live| &live.process)
            .filter(|process| process.job == Some(run.job.raw_id));
        processes.any(|process| run.holds.iter().all(|hold| hold.device != Some(process.device)))
    }

    pub fn is_used(&self, device: DeviceId) -> bool {
        self.live.iter().any(|((id, _), live)| *id == device && !live.is_service)
    }

    pub fn tenant(&self, device: DeviceId, pid: Pid) -> Tenant {
        let live = self.live.get(&(device, pid)).filter(|live| !live.is_service);
        match live.map(|live| &live.process) {
            Some(RecordedProcess { job: Some(job), .. }) => Tenant::Job(*job),
            Some(RecordedProcess { name: Some(_), .. }) => Tenant::Foreign,
            _ => Tenant::Unknown,
        }
    }

    /// Ends each process that was missing from its device's latest list. `listed_at` has the time
    /// of that list, for the devices that gave one in this poll.
    pub fn end_unlisted(&mut self, listed_at: &BTreeMap<DeviceId, UnixMs>, now: UnixMs) {
        let has_ended = |process: &RecordedProcess| {
            process.seen.end
                < listed_at.get(&process.device).copied().unwrap_or(now - MAX_UNREAD_TIME)
        };
        for (_, live) in self.live.extract_if(.., |_, live| has_ended(&live.process)) {
            if !live.is_service {
                self.ended.push(live.process);
            }
        }
    }

    pub fn unstored(&self) -> impl Iterator<Item = &RecordedProcess> {
        let live = self.live.values().filter(|live| !live.is_service);
        self.ended.iter().chain(live.map(|live| &live.process))
    }

    /// Adds the user names that were still being looked up at a process's last poll.
    pub fn complete_user_names(&mut self) {
        let live = self.live.values_mut().map(|live| &mut live.process);
        for process in live.chain(&mut self.ended).filter(|process| process.user.is_none()) {
            process.user = process.uid.and_then(|uid| self.users.name(uid));
        }
    }

    pub fn mark_stored(&mut self) {
        self.ended.clear();
    }
}

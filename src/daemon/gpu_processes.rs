//! Follows the processes on the devices from poll to poll, and says whose each is.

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

/// A device that has not been read for this long no longer vouches for its processes.
const UNSEEN: Millis = Millis::seconds(60);
/// A longer time between two lists of a device's processes is a gap. Polls are at most 5 s apart.
const MAX_BETWEEN_LISTS: Millis = Millis::seconds(15);

/// `nvidia-cuda-mps-server`, as the kernel shortens it.
const MPS_SERVER: &str = "nvidia-cuda-mps";

struct Listed {
    process: RecordedProcess,
    /// It only serves others, and so is no use of the GPU.
    serves: bool,
    origin: ProcessOrigin,
    /// Its container says whose it is.
    is_adopted: bool,
}

pub struct GpuProcesses {
    table: ProcessTable,
    users: Users,
    live: BTreeMap<(DeviceId, Pid), Listed>,
    /// Not yet stored.
    ended: Vec<RecordedProcess>,
    met_new: bool,
    listed_during: BTreeMap<DeviceId, Span>,
}

impl GpuProcesses {
    pub fn new() -> Self {
        Self {
            table: ProcessTable::new(),
            users: Users::start(),
            live: BTreeMap::new(),
            ended: Vec::new(),
            met_new: false,
            listed_during: BTreeMap::new(),
        }
    }

    pub fn host_use(&mut self) -> BTreeMap<RawJobId, HostUse> {
        self.table.scan()
    }

    /// Notes the processes that a device lists. Those that it no longer does can still be asked
    /// about until [`Self::forget_unlisted`].
    pub fn note(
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
        for each in listed {
            let new = || RecordedProcess {
                device,
                pid: each.pid,
                seen: Span::new(at, at),
                uid: None,
                user: None,
                name: None,
                job: None,
                memory_peak: None,
            };
            let Listed { process, serves, origin, is_adopted } =
                self.live.entry((device, each.pid)).or_insert_with(|| {
                    self.met_new = true;
                    Listed {
                        process: new(),
                        serves: false,
                        origin: origin(each.pid),
                        is_adopted: false,
                    }
                });
            process.seen.end = process.seen.end.max(at);
            process.memory_peak = process.memory_peak.max(each.memory);
            let by_sluid = |sluid: &str| {
                reconciler
                    .tracks()
                    .find(|track| track.sluid.as_deref() == Some(sluid))
                    .map(|track| track.job.raw_id)
            };
            if process.job.is_none()
                && !*is_adopted
                && let Some(ProcessOwner { uid, name, job }) = self.table.owner(each.pid, by_sluid)
            {
                // The display server draws on a workstation's GPU all day.
                *serves = name == MPS_SERVER
                    || (each.kind == ProcessKind::Graphics
                        && job.is_none()
                        && origin.cgroup_id.is_none()
                        && !uid.is_human());

                (process.uid, process.name, process.job) = (Some(uid), Some(name), job);
            }
            if process.user.is_none() {
                process.user = process.uid.and_then(|uid| self.users.name(uid));
            }
        }
    }

    /// The newest unbroken time in which a device listed its processes.
    pub fn listed_during(&self, device: DeviceId) -> Option<Span> {
        self.listed_during.get(&device).copied()
    }

    pub fn has_met_new(&mut self) -> bool {
        std::mem::take(&mut self.met_new)
    }

    /// Gives the processes in containers to those containers' owners and jobs. Gives the time from
    /// which that changes the books.
    pub fn adopt(&mut self, registry: &ContainerRegistry) -> UnixMs {
        let mut since = UnixMs::NEVER;
        for Listed { process, origin, is_adopted, .. } in self.live.values_mut() {
            let Some(Container { owner, raw_id, .. }) = registry.container_of(origin) else {
                continue;
            };
            if (process.uid, process.job) != (owner.uid, raw_id.or(process.job)) || !*is_adopted {
                (process.uid, process.user, process.job) =
                    (owner.uid, owner.name, raw_id.or(process.job));
                (*is_adopted, since) = (true, since.min(process.seen.start));
            }
        }
        since
    }

    pub fn process(
        &self,
        device: DeviceId,
        pid: Pid,
    ) -> Option<(&RecordedProcess, &ProcessOrigin)> {
        self.live.get(&(device, pid)).map(|listed| (&listed.process, &listed.origin))
    }

    /// True if the run has a process on a device that it does not hold.
    pub fn has_stray(&self, track: &RunEvidence) -> bool {
        let mut own = self
            .live
            .values()
            .map(|listed| &listed.process)
            .filter(|process| process.job == Some(track.job.raw_id));
        own.any(|process| track.holds.iter().all(|hold| hold.device != Some(process.device)))
    }

    pub fn is_used(&self, device: DeviceId) -> bool {
        self.live.iter().any(|(key, listed)| key.0 == device && !listed.serves)
    }

    pub fn tenant(&self, device: DeviceId, pid: Pid) -> Tenant {
        match self
            .live
            .get(&(device, pid))
            .filter(|listed| !listed.serves)
            .map(|listed| &listed.process)
        {
            Some(RecordedProcess { job: Some(job), .. }) => Tenant::Job(*job),
            Some(RecordedProcess { name: Some(_), .. }) => Tenant::Foreign,
            _ => Tenant::Unknown,
        }
    }

    /// Ends the processes that the devices in `listed` did not list at those times.
    pub fn forget_unlisted(&mut self, listed: &BTreeMap<DeviceId, UnixMs>, now: UnixMs) {
        let is_over = |process: &RecordedProcess| {
            process.seen.end < listed.get(&process.device).copied().unwrap_or(now - UNSEEN)
        };
        let over = self.live.extract_if(.., |_, listed| is_over(&listed.process));
        self.ended
            .extend(over.filter(|(_, listed)| !listed.serves).map(|(_, listed)| listed.process));
    }

    pub fn unstored(&self) -> impl Iterator<Item = &RecordedProcess> {
        self.ended
            .iter()
            .chain(self.live.values().filter(|listed| !listed.serves).map(|listed| &listed.process))
    }

    /// Names that were still being looked up at a process's last poll.
    pub fn complete_names(&mut self) {
        let live = self.live.values_mut().map(|listed| &mut listed.process);
        for process in live.chain(&mut self.ended).filter(|process| process.user.is_none()) {
            process.user = process.uid.and_then(|uid| self.users.name(uid));
        }
    }

    pub fn stored(&mut self) {
        self.ended.clear();
    }
}

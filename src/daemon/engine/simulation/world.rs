//! What is really happening: the true time, the node's clocks, its jobs and its GPUs.

use std::sync::{Arc, Mutex};

use fastrand::Rng;

use super::seconds;
use crate::accounting::timekeeper::MAX_SKEW;
use crate::daemon::engine::GpuSource;
use crate::gpu::{PollReason, Round};
use crate::model::*;
use crate::sys::clock::Clock;

pub const GPUS: u32 = 2;
/// This is far above the ids of any real job on this machine, whose processes the daemon can see.
const FIRST_JOB: u32 = 60_000_000;

#[derive(Debug)]
pub struct TrueJob {
    pub id: RawJobId,
    pub gpu: u32,
    pub held: Span,
}

pub struct DueHook {
    pub at: UnixMs,
    pub kind: HookKind,
    pub job: RawJobId,
    pub gpu: u32,
}

pub struct World {
    pub now: UnixMs,
    /// How far the node's wall clock is ahead.
    pub clock_error: Millis,
    /// If this is false, Slurm never reports its time, and the collector may be on the node itself.
    pub has_reference_clock: bool,
    pub jobs: Vec<TrueJob>,
    pub hooks: Vec<DueHook>,
    booted: UnixMs,
}

impl World {
    pub fn new(now: UnixMs, has_reference_clock: bool) -> Self {
        let booted = now - Millis::seconds(30);
        Self {
            now,
            clock_error: Millis::ZERO,
            has_reference_clock,
            jobs: Vec::new(),
            hooks: Vec::new(),
            booted,
        }
    }

    pub fn clocks(&self) -> Clocks {
        Clocks { wall: self.now + self.clock_error, boot: BootMs((self.now - self.booted).0) }
    }

    pub fn boot_id(&self) -> Option<String> {
        Some(self.booted.to_string())
    }

    /// MUNGE and the shared key both refuse a host whose clock is far off.
    pub fn passes_clock_check(&self) -> bool {
        self.clock_error.abs() <= MAX_SKEW
    }

    /// Starts a job on a free GPU. Each of its hooks comes on time, late, twice or never.
    pub fn submit(&mut self, random: &mut Rng, latest_end: UnixMs) {
        let gpu = random.u32(..GPUS);
        let free_since =
            self.jobs.iter().filter(|job| job.gpu == gpu).map(|job| job.held.end).max();
        let held = Span::new(self.now, self.now + seconds(random, 3..90));
        if free_since > Some(self.now - Millis::seconds(3)) || held.end > latest_end {
            return;
        }
        let id = RawJobId(FIRST_JOB + self.jobs.len() as u32);
        for (kind, at) in [(HookKind::Prolog, held.start), (HookKind::Epilog, held.end)] {
            let late = at + seconds(random, 3..20);
            let times = match random.u8(..8) {
                0 => vec![],
                1 => vec![late],
                2 => vec![at, late],
                _ => vec![at],
            };
            self.hooks.extend(times.into_iter().map(|at| DueHook { at, kind, job: id, gpu }));
        }
        self.jobs.push(TrueJob { id, gpu, held });
    }

    /// Simulates a power cut, which ends the running jobs with no Epilog.
    pub fn reboot(&mut self, takes: Millis) {
        self.jobs.iter_mut().for_each(|job| job.held.end = job.held.end.min(self.now));
        self.hooks.clear();
        self.now = self.now + takes;
        self.booted = self.now - Millis::seconds(10);
    }

    /// Returns what Slurm says of every job so far.
    pub fn job_reports(&self) -> Vec<SlurmJobReport> {
        let job_report = |job: &TrueJob| {
            let has_ended = job.held.end <= self.now;
            SlurmJobReport {
                job: Job {
                    raw_id: job.id,
                    restart: Some(0),
                    name: Some("train".to_owned()),
                    uid: Some(Uid(1000)),
                    user: Some("alice".to_owned()),
                    state: Some(if has_ended { JobState::Completed } else { JobState::Running }),
                    slurm_start: Some(job.held.start.floor(Millis::SECOND)),
                    slurm_end: has_ended.then(|| job.held.end.floor(Millis::SECOND)),
                    gpus: Some(1),
                    ..Job::default()
                },
                here: true,
                grants: vec![Grant { index: Some(SlurmIndex(job.gpu)), visible_as: None }],
                portion: Portion::Whole,
                sluid: None,
            }
        };
        self.jobs.iter().map(job_report).collect()
    }
}

impl Clock for Arc<Mutex<World>> {
    fn both(&self) -> Clocks {
        self.lock().unwrap().clocks()
    }

    fn boot_id(&self) -> Option<String> {
        self.lock().unwrap().boot_id()
    }
}

/// GPUs that always run at 50%.
pub struct SimulatedGpus {
    pub world: Arc<Mutex<World>>,
    pub last_read: BootMs,
}

impl GpuSource for SimulatedGpus {
    fn poll(&mut self, _reason: PollReason) -> Round {
        let at = self.world.boot();
        let since = std::mem::replace(&mut self.last_read, at);
        let card = |index: u32| CardReading {
            since,
            at,
            index: GpuIndex(index),
            vendor: Vendor::Nvidia,
            minor: Some(Minor(index)),
            card_number: None,
            has_shared_power: false,
            card: DeviceReading {
                identity: DeviceIdentity {
                    uuid: GpuUuid(format!("GPU-{index}")),
                    model: Some("H100".to_owned()),
                    memory: None,
                    instance: None,
                    own_minor: None,
                    share: Share::WHOLE,
                },
                means: vec![IntervalMean {
                    metric: Metric::Utilization,
                    from: since,
                    to: at,
                    value: 500.0,
                    gauge: false,
                }],
                instant: Peaks::default(),
                memory_free: None,
                is_part_of_instance: false,
                shared_memory_used: None,
                processes: Some(Vec::new()),
                process_use: None,
            },
            gauges: Gauges::default(),
            details: CardDetails::default(),
            has_gpm: false,
            instances: None,
            errors: Vec::new(),
        };
        Round { cards: (0..GPUS).map(card).collect(), complete: true, ..Round::default() }
    }

    fn has_tried(&self) -> bool {
        true
    }

    fn problems(&self) -> Vec<String> {
        Vec::new()
    }

    fn stop(&mut self) -> bool {
        true
    }
}

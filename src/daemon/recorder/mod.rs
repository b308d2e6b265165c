//! Everything that the daemon knows of its node, and how much of it is in the store.
//!
//! Data moves in three steps. A poll adds *readings* to a buffer in memory. A commit averages them
//! into *samples*, and stores those. A *full* commit also stores the runs, and sums the samples
//! into the *ledger* of quarter-hours.
//!
//! # Watermarks
//!
//! These times say how far each step has come. A commit moves them forward only if it succeeds.
//!
//! | Watermark | Meaning | Who moves it |
//! |---|---|---|
//! | `read_until` | Every reading up to here is in, or will never come | `observe`, forward |
//! | `samples_stored_until` | The stored samples end here | Each commit, to `read_until` |
//! | `epoch.known.end` | The ledger ends here | A full commit, to `read_until` |
//! | `last_expiry` | Old data was last deleted here | A full commit, hourly, to `read_until` |
//!
//! Two more say from where stored data must be computed again. They move *back* when news about
//! the past arrives, and a commit returns them to `read_until`:
//!
//! - `samples_stale_from` is moved back by `observe`, for readings that come late. Each commit
//!   resets it.
//! - `ledger_stale_from` is moved back by a commit that rewrites samples, by a change of the node's
//!   availability, and by a process that turns out to belong to a container. A full commit
//!   resets it.
//!
//! Their order is:
//!
//! ```text
//! last_expiry        <= epoch.known.end <= samples_stored_until <= read_until
//! ledger_stale_from  <= epoch.known.end
//! samples_stale_from <= read_until
//! ```
//!
//! There is one exception. A recorder that has just been opened has `samples_stored_until` and
//! `last_expiry` at 1970, so that its first commit is not skipped and its first full commit expires
//! old data. It also puts `ledger_stale_from` a minute before the ledger's end.
//!
//! A hook is applied only when `read_until` has passed it. When the daemon follows a small forward
//! step of the wall clock, `read_until` and `samples_stale_from` jump to the new time. After a
//! larger correction, or a change of name, the recorder is opened again.
//!
//! The ledger's *start*, `epoch.known.start`, is moved back by a full commit, to cover an adopted
//! run or to reach `backfill_from`. It is never moved to before `former_names_end`.
//!
//! - `backfill_from` is where the collector's records from an earlier database of this node end.
//!   The collector's acknowledgements move it back.
//! - `former_names_end` is where the records under this node's earlier names end. It is fixed while
//!   the recorder is open.
//!
//! `acked_seq` is not a time but the number of the last change that the collector has. Each
//! acknowledgement sets it, and expiry keeps what comes after it, up to `backlog_mib`.

mod commit;
mod containers;
mod dating;
mod gpu_map;
mod hardware;
mod naming;

use std::collections::BTreeMap;

use anyhow::Result;
use serde::de::DeserializeOwned;

use super::gpu_processes::GpuProcesses;
use super::identity::NodeIdentity;
use super::live_status::LiveStatus;
use crate::accounting::faults::FaultTracker;
use crate::accounting::hardware_events::LostCards;
use crate::accounting::inventory::Inventory;
use crate::accounting::reading_buffer::{MetricReading, ReadingBuffer};
use crate::accounting::reconciler::RunReconciler;
use crate::accounting::run_evidence::RunEvidence;
use crate::accounting::tenancy::Tenancy;
use crate::accounting::timebase::Timebase;
use crate::config::Config;
use crate::gpu::Round;
use crate::host::container::ContainerRegistry;
use crate::model::{
    Clocks, DaemonCounters, Device, DeviceId, DeviceReading, GpuStatus, GresConf, HardwareEvent,
    Millis, NodeStatus, RawJobId, RecordId, Share, Span, UnixMs, Uptime,
};
use crate::store::{DbLocation, NodeEpoch, Store};
pub use commit::CommitMode;
use dating::{BootTimebase, Dating, StartingTime};
pub use gpu_map::MigNumbering;

/// The ledger is committed this often, and also whenever something changes.
const LEDGER_INTERVAL: Millis = Millis::seconds(60);

pub struct Recorder {
    config: Config,
    store: Store,
    pub epoch: NodeEpoch,
    pub identity: NodeIdentity,
    /// Once stored evidence could not be read, nothing more may be written.
    pub failed_read: Option<anyhow::Error>,
    pub backlog_problem: Option<String>,

    pub timebase: Timebase,
    pub dating: Dating,
    /// The stored timebase is valid for as long as this boot lasts.
    boot_id: String,
    /// Hooks that ran before the last reboot are dated by this.
    pub previous_boot: Option<BootTimebase>,

    // The module's documentation explains these watermarks.
    read_until: UnixMs,
    samples_stored_until: UnixMs,
    samples_stale_from: UnixMs,
    ledger_stale_from: UnixMs,
    last_expiry: UnixMs,
    backfill_from: UnixMs,
    former_names_end: UnixMs,
    pub acked_seq: i64,

    pub reconciler: RunReconciler,
    inventory: Inventory,
    gres: GresConf,
    /// The admin's list of Slurm's GPUs, or slurmd's where that differs from gres.conf.
    gpu_map: Vec<String>,
    readings: ReadingBuffer,
    processes: GpuProcesses,
    registry: ContainerRegistry,
    /// The periods of availability since the last full commit. The last one is still going on.
    uptime: Vec<Uptime>,
    /// The hardware events that are not yet stored.
    events: Vec<HardwareEvent>,
    lost: LostCards,
    pub faults: FaultTracker,
    last_round_at: UnixMs,
    /// The GPUs as they were last read, without their holders or their processes' owners.
    gpus: Vec<GpuStatus>,

    // These copies of what the store has show a commit what has changed.
    stored_runs: BTreeMap<RecordId, RunEvidence>,
    stored_devices: Vec<Device>,
    stored_bindings_json: String,
}

impl Recorder {
    /// Reads the store, and writes nothing. `initial_identity` is used only for a new store.
    pub fn open(
        config: Config,
        store: Store,
        now: Clocks,
        boot_id: String,
        initial_identity: NodeIdentity,
    ) -> Result<Self> {
        let mut identity = NodeIdentity::stored(&store)?.unwrap_or(initial_identity);
        let epoch = store.epochs()?.pop().unwrap_or_else(|| {
            NodeEpoch::new(identity.cluster.text.clone(), identity.node.text.clone(), now.wall)
        });
        let acked_seq = store.setting("acked")?.and_then(|text| text.parse().ok()).unwrap_or(0);
        identity.was_accepted |= acked_seq > 0;

        // After a crash, the samples reach further than the ledger and the uptime do.
        let ledger_end = epoch.known.end;
        let recorded_until = store.samples_end()?.map_or(ledger_end, |end| end.max(ledger_end));
        let mut uptime = Vec::new();
        if let Some(mut last) = store.uptime(epoch.id, Span::new(ledger_end, UnixMs::NEVER))?.pop()
        {
            last.span.end = recorded_until;
            uptime.push(last);
        }

        let StartingTime { timebase, dating, previous_boot } =
            StartingTime::load(&store, now, &boot_id, recorded_until)?;
        let start = timebase.at(now.boot);
        uptime.push(next_uptime(uptime.last(), start));
        let open_faults = store.open_faults(epoch.id)?;

        let devices = store.devices(epoch.id)?;
        let stored_bindings_json = store.setting("containers")?.unwrap_or_default();
        let mut registry = ContainerRegistry::default();
        if !stored_bindings_json.is_empty() {
            registry.bindings =
                parse_setting("containers", &stored_bindings_json).unwrap_or_default();
        }
        let mut recorder = Self {
            reconciler: RunReconciler::new(store.last_record_id()?, epoch.created),
            inventory: Inventory { devices: devices.clone(), ..Inventory::default() },
            gres: GresConf::default(),
            gpu_map: Vec::new(),
            readings: ReadingBuffer::new(start, config.sampling.interval),
            processes: GpuProcesses::new(),
            registry,
            events: Vec::new(),
            lost: LostCards::default(),
            faults: FaultTracker::start(open_faults, epoch.token.clone(), boot_id.clone(), start),
            last_round_at: start,
            stored_runs: BTreeMap::new(),
            stored_devices: devices,
            stored_bindings_json,
            read_until: start,
            samples_stored_until: UnixMs::EPOCH,
            samples_stale_from: start,
            ledger_stale_from: ledger_end - LEDGER_INTERVAL,
            last_expiry: UnixMs::EPOCH,
            backfill_from: UnixMs::NEVER,
            former_names_end: store.end_of_former_names(epoch.id)?,
            acked_seq,
            failed_read: None,
            dating,
            identity,
            previous_boot,
            backlog_problem: None,
            gpus: Vec::new(),
            epoch,
            timebase,
            config,
            store,
            boot_id,
            uptime,
        };
        for job in recorder.store.followed_jobs()? {
            recorder.load_stored_runs(job);
        }
        Ok(recorder)
    }

    /// Reads the store again, after this recorder has rewritten its dates or names.
    pub fn reopen(&mut self, now: Clocks) -> Result<()> {
        // The new recorder reads through a second connection, so that this one keeps its own if
        // that fails. Then the new recorder takes over the connection that can write.
        let reader = Store::open_read_only(&DbLocation::of_node(&self.config))?;
        let mut new = Self::open(
            self.config.clone(),
            reader,
            now,
            self.boot_id.clone(),
            self.identity.clone(),
        )?;
        std::mem::swap(&mut new.store, &mut self.store);
        new.gpus = std::mem::take(&mut self.gpus);
        new.lost = std::mem::take(&mut self.lost);
        new.faults.continue_from(std::mem::take(&mut self.faults));
        *self = new;
        Ok(())
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn read_until(&self) -> UnixMs {
        self.read_until
    }

    pub fn former_names_end(&self) -> UnixMs {
        self.former_names_end
    }

    /// Call this before the reconciler gets news of a job id, or a run may be recorded twice.
    pub fn load_stored_runs(&mut self, job: RawJobId) {
        if self.reconciler.knows(job) {
            return;
        }
        match self.store.evidence_of_job(job) {
            Ok(runs) => {
                self.stored_runs.extend(runs.iter().map(|run| (run.id, run.clone())));
                self.reconciler.restore(job, runs);
            }
            Err(error) => self.failed_read = Some(error),
        }
    }

    /// Returns false on a host that has never had a GPU or a GPU job, such as a login host.
    pub fn is_node(&self) -> bool {
        !self.inventory.devices.is_empty() || self.reconciler.has_seen_runs()
    }

    pub fn live_status(&self, numbering: MigNumbering) -> NodeStatus {
        let live_status = LiveStatus {
            map: self.map(numbering),
            reconciler: &self.reconciler,
            processes: &self.processes,
            registry: &self.registry,
            readings: &self.readings,
            now: self.read_until,
        };
        let mut gpus = self.gpus.clone();
        for card in &mut gpus {
            live_status.complete(card);
        }
        NodeStatus { containers: self.registry.measure(&gpus), gpus, ..NodeStatus::default() }
    }

    pub fn counters(&self) -> DaemonCounters {
        let total_share = |run: &RunEvidence| {
            Share(run.holds.iter().filter_map(|hold| hold.share).map(|share| share.0).sum())
        };
        let is_card = |device: &&Device| device.is_present() && device.parent.is_none();
        let open_runs = self.reconciler.runs().filter(|run| run.is_open());
        DaemonCounters {
            cluster: self.epoch.cluster.clone(),
            node: self.epoch.node.clone(),
            cards: self.inventory.devices.iter().filter(is_card).count() as u32,
            holdings: open_runs
                .map(|run| (run.holder(self.read_until), total_share(run)))
                .collect(),
            parts: Vec::new(),
        }
    }

    /// The collector has records from an earlier database of this node, up to `end`. This one
    /// should account for the time since then. Returns true if that was not yet known.
    pub fn backfill_to(&mut self, end: UnixMs) -> bool {
        let is_earlier = end > UnixMs::EPOCH && end < self.backfill_from;
        if is_earlier {
            self.backfill_from = end;
            self.reconciler.adopt_since(end);
        }
        is_earlier
    }

    /// `since` is when the change is thought to have happened.
    pub fn set_available(&mut self, available: bool, reason: Option<&str>, since: UnixMs) {
        let reason = reason.filter(|_| !available).map(str::to_owned);
        let Some(current) = self.uptime.last_mut() else { return };
        if current.available == available && current.reason == reason {
            return;
        }
        let since = since.clamp(current.span.start, self.read_until.max(current.span.start));
        current.span.end = since;
        self.uptime.push(Uptime { span: Span::new(since, since), available, reason });
        self.ledger_stale_from = self.ledger_stale_from.min(since);
    }

    /// Adds one round of readings, after which everything up to `read_until` is known.
    pub fn observe(&mut self, round: &Round, now: UnixMs, read_until: UnixMs) {
        self.inventory.observe(
            &round.cards,
            round.cards_read(&self.gres),
            &self.gres,
            self.read_until,
        );
        self.inventory.apply_conf(&self.gres);
        self.record_hardware_events(round, now);
        self.gpus = self.statuses(round);
        let mut listed_at = BTreeMap::new();
        for card in &round.cards {
            let since_last_poll =
                Span::new(self.timebase.at(card.since), self.timebase.at(card.at));
            for reading in std::iter::once(&card.card).chain(card.instances.iter().flatten()) {
                let Some(device) = self.inventory.find(&reading.identity.uuid.0) else { continue };
                let device = device.id;
                self.add_reading(device, reading, since_last_poll);
                if reading.processes.is_some() {
                    listed_at.insert(device, since_last_poll.end);
                }
            }
        }
        self.processes.end_unlisted(&listed_at, now);
        self.read_until = self.read_until.max(read_until);
    }

    fn add_reading(&mut self, device: DeviceId, reading: &DeviceReading, since_last_poll: Span) {
        for mean in &reading.means {
            let piece = MetricReading {
                span: Span::new(self.timebase.at(mean.from), self.timebase.at(mean.to)),
                value: mean.value,
                gauge: mean.gauge,
            };
            if let Some(changed_from) = self.readings.add(device, mean.metric, piece) {
                self.samples_stale_from = self.samples_stale_from.min(changed_from);
            }
        }
        if let Some(listed) = &reading.processes {
            self.processes.observe(device, listed, since_last_poll.end, &self.reconciler);
            self.assign_container_processes();
        }
        let tenancy = Tenancy::of(reading, |pid| self.processes.tenant(device, pid));
        self.readings.add_poll(device, since_last_poll, reading.instant, tenancy);
        self.samples_stale_from = self.samples_stale_from.min(since_last_poll.start);
    }

    /// Reads the CPU time and RAM of each open run, and notes whether other jobs are on the node.
    pub fn scan_host(&mut self, now: UnixMs) {
        if self.reconciler.runs().any(RunEvidence::is_open) {
            let jobs = self.processes.host_use();
            self.reconciler.host_use(&jobs, now);
            let has_gpus =
                |job: &RawJobId| self.reconciler.runs().any(|run| run.job.raw_id == *job);
            if !jobs.keys().all(has_gpus) {
                self.readings.add_job_without_gpus(now);
            }
        }
    }

    /// Follows a step of the wall clock. Call this only while no GPU is held.
    pub fn rejoin_wall_clock(&mut self, now: Clocks, since_last_poll: Millis) -> Result<()> {
        let jumps_forward = self.timebase.lead(now).is_some_and(|lead| lead < Millis::ZERO);
        if jumps_forward {
            self.commit(CommitMode::Everything)?;
        }
        self.timebase.rejoin(now, since_last_poll);
        if jumps_forward {
            // The skipped time never passed for this node, so it is not uptime.
            let start = self.timebase.at(now.boot);
            self.uptime = vec![next_uptime(self.uptime.last(), start)];
            self.readings = ReadingBuffer::new(start, self.config.sampling.interval);
            self.read_until = start;
            self.samples_stale_from = start;
        }
        Ok(())
    }
}

/// Begins a period of uptime, in which the node is as available as it last was.
fn next_uptime(last: Option<&Uptime>, start: UnixMs) -> Uptime {
    Uptime {
        span: Span::new(start, start),
        available: last.is_none_or(|last| last.available),
        reason: last.and_then(|last| last.reason.clone()),
    }
}

/// Parses a JSON value from the `setting` table. One that cannot be read counts as absent.
pub fn parse_setting<T: DeserializeOwned>(key: &str, json: &str) -> Option<T> {
    serde_json::from_str(json)
        .inspect_err(|error| tracing::debug!("cannot read the stored setting `{key}`: {error}"))
        .ok()
}

//! All that the daemon knows of its node.

mod commit;
mod dating;
mod hardware;
mod naming;

use std::collections::BTreeMap;

use anyhow::Result;

use super::gpu_processes::GpuProcesses;
use super::identity::NodeIdentity;
use super::live_status::LiveStatus;
use crate::accounting::hardware_events::LostCards;
use crate::accounting::inventory::Inventory;
use crate::accounting::mapping::GpuMap;
use crate::accounting::reading_buffer::{Piece, ReadingBuffer};
use crate::accounting::reconciler::RunReconciler;
use crate::accounting::run_evidence::RunEvidence;
use crate::accounting::tenancy::Tenancy;
use crate::accounting::timebase::Timebase;
use crate::config::Config;
use crate::gpu::Round;
use crate::host::container::{self, ContainerRegistry, ContainerScan, LocalJob};
use crate::model::{
    Clocks, DaemonCounters, Device, GpuStatus, GresConf, HardwareEvent, Millis, NodeStatus,
    RawJobId, RecordId, Share, Span, UnixMs, Uptime,
};
use crate::slurm::slurmd_gres::RecordedGpuMap;
use crate::store::{DbLocation, NodeEpoch, Store};
use dating::{Dating, StartingTime};

/// Samples are committed each interval; the ledger follows this often, or when something happens.
const BOOK_EVERY: Millis = Millis::seconds(60);

pub struct Recorder {
    pub epoch: NodeEpoch,
    pub timebase: Timebase,
    pub reconciler: RunReconciler,
    pub dating: Dating,
    pub identity: NodeIdentity,
    /// The id and the timebase of the boot before, by which its last hooks are dated.
    pub previous_boot: Option<(String, Timebase)>,
    /// Once stored evidence could not be read, nothing more may be written.
    pub failed_read: Option<anyhow::Error>,
    /// Earlier time is booked under an earlier name of this node.
    floor: UnixMs,
    config: Config,
    store: Store,
    /// The stored timebase holds for as long as this boot lasts.
    boot_id: String,
    inventory: Inventory,
    gres: GresConf,
    /// The admin's list of Slurm's GPUs, or slurmd's where that differs from gres.conf.
    gpu_map: Vec<String>,
    trace: ReadingBuffer,
    watch: GpuProcesses,
    registry: ContainerRegistry,
    stored_registry: String,
    /// Every reading up to here is in, or will never come.
    horizon: UnixMs,
    /// The last is the current one.
    uptime: Vec<Uptime>,
    events: Vec<HardwareEvent>,
    lost: LostCards,
    last_round: UnixMs,
    stored_tracks: BTreeMap<RecordId, RunEvidence>,
    stored_devices: Vec<Device>,
    /// From here on, the stored samples and the ledger lack something that the trace has.
    uncut: UnixMs,
    unbooked: UnixMs,
    committed: UnixMs,
    tidied: UnixMs,
    /// The last change that the collector has.
    pub acked: i64,
    /// The books are to reach back to here.
    reach: UnixMs,
    pub backlog_problem: Option<String>,
    /// As last read, with nothing yet of holders or owners.
    gpus: Vec<GpuStatus>,
}

impl Recorder {
    /// Reads the store, and writes nothing. A new store takes the names in `first`.
    pub fn open(
        config: Config,
        store: Store,
        now: Clocks,
        boot_id: String,
        first: NodeIdentity,
    ) -> Result<Self> {
        let mut identity = NodeIdentity::stored(&store)?.unwrap_or(first);
        let new =
            || NodeEpoch::new(identity.cluster.text.clone(), identity.node.text.clone(), now.wall);
        let epoch = store.epochs()?.pop().unwrap_or_else(new);
        let acked = store.setting("acked")?.and_then(|text| text.parse().ok()).unwrap_or_default();
        identity.was_accepted |= acked > 0;

        // After a crash, the samples reach further than the ledger and the uptime do.
        let recorded = store.samples_end()?.map_or(epoch.known.end, |end| end.max(epoch.known.end));
        let mut uptime: Vec<Uptime> = store
            .uptime(epoch.id, Span::new(epoch.known.end, UnixMs::NEVER))?
            .pop()
            .into_iter()
            .collect();
        uptime.iter_mut().for_each(|last| last.span.end = recorded);
        let available = uptime.last().is_none_or(|last| last.available);

        let StartingTime { timebase, dating, previous_boot } =
            StartingTime::load(&store, now, &boot_id, recorded)?;
        let start = timebase.at(now.boot);
        uptime.push(Uptime { span: Span::new(start, start), available });

        let devices = store.devices(epoch.id)?;
        let (mut registry, stored_registry) =
            (ContainerRegistry::default(), store.setting("containers")?.unwrap_or_default());
        registry.bindings = serde_json::from_str(&stored_registry).unwrap_or_default();
        let mut recorder = Self {
            reconciler: RunReconciler::new(store.last_record_id()?, epoch.created),
            inventory: Inventory { devices: devices.clone(), missing: Vec::new() },
            gres: GresConf::default(),
            gpu_map: Vec::new(),
            trace: ReadingBuffer::new(start, config.sampling.interval),
            watch: GpuProcesses::new(),
            registry,
            stored_registry,
            horizon: start,
            events: Vec::new(),
            lost: LostCards::default(),
            last_round: start,
            stored_tracks: BTreeMap::new(),
            stored_devices: devices,
            uncut: start,
            unbooked: epoch.known.end - BOOK_EVERY,
            committed: UnixMs::EPOCH,
            tidied: UnixMs::EPOCH,
            floor: store.end_of_former_names(epoch.id)?,
            failed_read: None,
            acked,
            dating,
            identity,
            previous_boot,
            reach: UnixMs::NEVER,
            backlog_problem: None,
            gpus: Vec::new(),
            epoch,
            timebase,
            config,
            store,
            boot_id,
            uptime,
        };
        recorder.store.followed_jobs()?.into_iter().for_each(|job| recorder.recall(job));
        Ok(recorder)
    }

    pub fn horizon(&self) -> UnixMs {
        self.horizon
    }

    /// Starts over from what the store has now, after this recorder has rewritten that.
    pub fn reopen(&mut self, now: Clocks) -> Result<()> {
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
        *self = new;
        Ok(())
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn floor(&self) -> UnixMs {
        self.floor
    }

    /// Brings back what is stored of a job id, before the tracker is told of it.
    pub fn recall(&mut self, job: RawJobId) {
        if self.reconciler.knows(job) {
            return;
        }
        match self.store.tracks(job) {
            Ok(tracks) => {
                self.stored_tracks.extend(tracks.iter().map(|track| (track.id, track.clone())));
                self.reconciler.restore(job, tracks);
            }
            Err(error) => self.failed_read = Some(error),
        }
    }

    /// False on a login host.
    pub fn is_node(&self) -> bool {
        !self.inventory.devices.is_empty() || self.reconciler.has_tracked()
    }

    fn map(&self, mig_interleaved: bool) -> GpuMap<'_> {
        GpuMap {
            inventory: &self.inventory,
            conf: &self.gres,
            setting: &self.gpu_map,
            mig_interleaved,
        }
    }

    pub fn live_status(&self, mig_interleaved: bool) -> NodeStatus {
        let live_status = LiveStatus {
            map: self.map(mig_interleaved),
            reconciler: &self.reconciler,
            watch: &self.watch,
            registry: &self.registry,
            trace: &self.trace,
            now: self.horizon,
        };
        let mut gpus = self.gpus.clone();
        gpus.iter_mut().for_each(|card| live_status.complete(card));
        NodeStatus { containers: self.registry.measure(&gpus), gpus, ..NodeStatus::default() }
    }

    pub fn vitals(&self) -> DaemonCounters {
        let share = |track: &RunEvidence| {
            Share(track.holds.iter().filter_map(|hold| hold.share).map(|share| share.0).sum())
        };
        let open = self.reconciler.tracks().filter(|track| track.is_open());
        DaemonCounters {
            node: self.epoch.node.clone(),
            cards: self
                .inventory
                .devices
                .iter()
                .filter(|device| device.is_present() && device.parent.is_none())
                .count() as u32,
            holdings: open.map(|track| (track.holder(self.horizon), share(track))).collect(),
            parts: Vec::new(),
        }
    }

    /// True if a new process is on a GPU, or if a job's containers should have stopped in a span.
    pub fn wants_survey(&mut self, span: Span) -> bool {
        let is_due = |track: &RunEvidence| {
            track.end().is_some_and(|end| span.contains(end.at + container::STOP_GRACE_PERIOD))
        };
        self.watch.has_met_new() || self.reconciler.tracks().any(is_due)
    }

    /// Gives each container to its job, and each process to its container's owner.
    pub fn take_survey(&mut self, survey: ContainerScan, began: UnixMs) {
        let awaited = self.registry.bindings.values().filter(|known| !known.called.outlived_job);
        Vec::from_iter(awaited.map(|known| known.job.holder.raw_id))
            .into_iter()
            .for_each(|job| self.recall(job));
        let here = |track: &RunEvidence| {
            let devices = track.holds.iter().filter_map(|hold| self.inventory.get(hold.device?));
            Some(LocalJob {
                span: track.record()?.span(),
                holder: track.holder(began),
                gpus: devices.map(|device| GpuStatus::from(device).name()).collect(),
            })
        };
        let jobs: Vec<LocalJob> = self.reconciler.tracks().filter_map(here).collect();
        self.registry.update(survey, began, &self.live_status(false).gpus, &jobs);
        for known in self.registry.bindings.values() {
            let is_its = |track: &&mut RunEvidence| {
                track.job.raw_id == known.job.holder.raw_id
                    && track.start().at == known.job.span.start
            };
            self.reconciler
                .tracks_mut()
                .filter(is_its)
                .for_each(|track| track.learn_container(&known.called));
        }
        self.unbooked = self.unbooked.min(self.watch.adopt(&self.registry));
    }

    /// The entries of `gpu_map` that name no device of this node.
    pub fn unmapped(&self) -> Vec<&str> {
        let map = self.map(false);
        self.config
            .slurm
            .gpu_map
            .iter()
            .map(String::as_str)
            .filter(|name| !self.gpus.is_empty() && map.named(name).is_none())
            .collect()
    }

    /// The collector has this node's earlier life up to a moment. Gives true if that is news.
    pub fn continue_from(&mut self, floor: UnixMs) -> bool {
        let is_news = floor > UnixMs::EPOCH && floor < self.reach;
        if is_news {
            self.reach = floor;
            self.reconciler.adopt_since(floor);
        }
        is_news
    }

    pub fn set_gres(&mut self, gres: GresConf) {
        self.inventory.expect(&gres, self.horizon);
        self.inventory.mark_managed(&gres);
        let own = Some(self.config.slurm.gpu_map.clone()).filter(|list| !list.is_empty());
        self.gpu_map =
            own.unwrap_or_else(|| RecordedGpuMap::overriding(&self.config.state_dir, &gres));
        self.gres = gres;
    }

    /// `since` is when the change is thought to have happened.
    pub fn set_available(&mut self, available: bool, since: UnixMs) {
        let Some(current) = self.uptime.last_mut().filter(|current| current.available != available)
        else {
            return;
        };
        let since = since.clamp(current.span.start, self.horizon.max(current.span.start));
        current.span.end = since;
        self.uptime.push(Uptime { span: Span::new(since, since), available });
        self.unbooked = self.unbooked.min(since);
    }

    /// Takes one round of readings, after which everything up to `horizon` is known.
    pub fn observe(&mut self, round: &Round, now: UnixMs, horizon: UnixMs) {
        self.inventory.observe(&round.cards, round.complete, &self.gres, self.horizon);
        self.inventory.mark_managed(&self.gres);
        self.take_events(round, now);
        self.gpus = self.statuses(round);
        let (base, mut listed) = (self.timebase, BTreeMap::new());
        for card in &round.cards {
            let between = Span::new(base.at(card.since), base.at(card.at));
            for reading in [&card.card].into_iter().chain(card.instances.iter().flatten()) {
                let Some(device) =
                    self.inventory.find(&reading.identity.uuid.0).map(|device| device.id)
                else {
                    continue;
                };
                for level in &reading.levels {
                    let piece = Piece {
                        span: Span::new(base.at(level.from), base.at(level.to)),
                        value: level.value,
                        gauge: level.gauge,
                    };
                    self.uncut = self
                        .uncut
                        .min(self.trace.add(device, level.metric, piece).unwrap_or(UnixMs::NEVER));
                }
                if let Some(processes) = &reading.processes {
                    self.watch.note(device, processes, between.end, &self.reconciler);
                    self.unbooked = self.unbooked.min(self.watch.adopt(&self.registry));
                    listed.insert(device, between.end);
                }

                let tenancy = Tenancy::of(reading, |pid| self.watch.tenant(device, pid));
                self.trace.add_poll(device, between, reading.instant, tenancy);
                self.uncut = self.uncut.min(between.start);
            }
        }
        self.watch.forget_unlisted(&listed, now);
        self.horizon = self.horizon.max(horizon);
    }

    /// Takes each run's CPU time and RAM.
    pub fn scan_host(&mut self, now: UnixMs) {
        if self.reconciler.tracks().any(RunEvidence::is_open) {
            self.reconciler.host_use(&self.watch.host_use(), now);
        }
    }

    /// Finds the devices and shares that holds still lack.
    pub fn resolve(&mut self, mig_interleaved: bool) {
        let map = GpuMap {
            inventory: &self.inventory,
            conf: &self.gres,
            setting: &self.gpu_map,
            mig_interleaved,
        };
        let unsettled = |track: &RunEvidence| {
            self.stored_tracks.get(&track.id) != Some(track)
                || track.holds.iter().any(|hold| hold.device.is_none())
        };
        self.reconciler
            .tracks_mut()
            .filter(|track| unsettled(track))
            .for_each(|track| map.resolve(track));
    }

    /// Follows a wall clock that has stepped. Only for when nothing is held.
    pub fn rejoin_wall_clock(&mut self, now: Clocks, since_last: Millis) -> Result<()> {
        let leaps = self.timebase.lead(now).is_some_and(|lead| lead < Millis::ZERO);
        if leaps {
            self.commit(true)?;
        }
        self.timebase.rejoin(now, since_last);
        if leaps {
            // The node did not live through the time that is skipped.
            let start = self.timebase.at(now.boot);
            let available = self.uptime.last().is_none_or(|last| last.available);
            self.uptime = vec![Uptime { span: Span::new(start, start), available }];
            self.trace = ReadingBuffer::new(start, self.config.sampling.interval);
            (self.horizon, self.uncut) = (start, start);
        }
        Ok(())
    }
}

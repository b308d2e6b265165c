//! Reads the GPUs of every make that the machine has, and numbers them as one list.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::amd::topology;
use super::child_process::ReaderMode;
use super::infiniband::InfinibandReader;
use super::pci;
use super::protocol::PollReason;
use super::schedule::ReadingSchedule;
use super::vendor_reader::VendorReader;
use crate::config::{self, Config};
use crate::model::hardware::{HardwareState, InfinibandPort};
use crate::model::{CardDetails, CardReading, CardsRead, GpuIndex, GpuUuid, GresConf, Vendor, Xid};
use crate::sys::clock;

/// How long a command waits for the driver to start. The daemon never waits.
const MAX_WAIT: Duration = Duration::from_secs(15);

/// All that one poll found.
#[derive(Debug, Default)]
pub struct Round {
    pub cards: Vec<CardReading>,
    /// Every card that the drivers know was read.
    pub complete: bool,
    /// The makes of which that is true. On a node with both, one driver can fail alone.
    pub complete_makes: Vec<Vendor>,
    pub driver_has_no_cards: bool,
    pub lost: Vec<LostCard>,
    pub xids: Vec<Xid>,
    /// The address, driver and XIDs of each card that was ever read, even if it is lost now.
    pub known_details: HashMap<GpuUuid, CardDetails>,
    pub hardware: HashMap<GpuUuid, HardwareState>,
    pub infiniband: Vec<InfinibandPort>,
}

impl Round {
    pub fn cards_read(&self, conf: &GresConf) -> CardsRead {
        let is_the_only_one_used =
            |make: Vendor| Vendor::ALL.iter().all(|other| *other == make || !conf.may_use(*other));
        match self.complete_makes[..] {
            _ if self.complete => CardsRead::All,
            [make] if is_the_only_one_used(make) => CardsRead::AllOf(make),
            _ => CardsRead::OnlySome,
        }
    }

    /// Adds another make's round, whose cards are numbered from `first_index`.
    fn followed_by(mut self, mut other: Self, first_index: GpuIndex) -> Self {
        let read = other.cards.iter_mut().map(|card| &mut card.index);
        for index in read.chain(other.lost.iter_mut().map(|card| &mut card.index)) {
            index.0 += first_index.0;
        }
        self.complete = (self.complete || self.driver_has_no_cards) && other.complete;
        self.driver_has_no_cards &= other.driver_has_no_cards;
        self.complete_makes.extend(other.complete_makes);
        self.cards.extend(other.cards);
        self.lost.extend(other.lost);
        self.xids.extend(other.xids);
        self.known_details.extend(other.known_details);
        self.hardware.extend(other.hardware);
        self
    }
}

/// A card that the driver counts, and can no longer reach.
#[derive(Clone, Debug)]
pub struct LostCard {
    pub index: GpuIndex,
    pub vendor: Vendor,
    /// None if the card was lost before this child started.
    pub uuid: Option<GpuUuid>,
    /// False while the only sign is a short run of unknown errors.
    pub is_certain: bool,
}

/// Each make has a child process of its own, so that one driver's faults cost the other nothing.
pub struct GpuReader {
    nvidia: Option<VendorReader>,
    amd: Option<VendorReader>,
    /// AMD's cards keep their indexes by this, whether or not NVML has started.
    nvidia_cards_on_bus: u32,
    /// The generation of AMD's topology when the makes were last chosen.
    amd_generation: Option<u64>,
    settings: config::Gpu,
    mode: ReaderMode,
    schedule: ReadingSchedule,
    /// Only the daemon reads the ports.
    infiniband: Option<InfinibandReader>,
}

impl GpuReader {
    pub fn new(config: &Config) -> Self {
        Self::with_mode(config, ReaderMode::Daemon)
    }

    /// A reader for a command that runs without the daemon.
    pub fn for_command(config: &Config) -> Self {
        Self::with_mode(config, ReaderMode::Command)
    }

    fn with_mode(config: &Config, mode: ReaderMode) -> Self {
        let mut reader = Self {
            nvidia: None,
            amd: None,
            nvidia_cards_on_bus: 0,
            amd_generation: None,
            settings: config.gpu.clone(),
            mode,
            schedule: ReadingSchedule::new(config.sampling.interval),
            infiniband: (mode == ReaderMode::Daemon).then(InfinibandReader::start),
        };
        reader.choose_vendors();
        reader
    }

    fn choose_vendors(&mut self) {
        self.amd_generation = topology::generation();
        let vendors = pci::vendors();
        let new = |vendor: Vendor| VendorReader::new(vendor, &self.settings, self.mode);
        if vendors.contains(&Vendor::Amd) {
            self.amd = Some(new(Vendor::Amd));
            self.nvidia_cards_on_bus = pci::nvidia_card_count();
        }
        if vendors.contains(&Vendor::Nvidia) {
            self.nvidia.get_or_insert_with(|| new(Vendor::Nvidia));
        } else if let Some(mut unneeded) = self.nvidia.take_if(|reader| reader.most_cards == 0) {
            unneeded.stop();
        }
    }

    fn readers(&self) -> impl Iterator<Item = &VendorReader> {
        self.nvidia.iter().chain(&self.amd)
    }

    fn first_amd_index(&self) -> GpuIndex {
        let shown_by_nvml = self.nvidia.as_ref().map_or(0, |reader| reader.most_cards);
        GpuIndex(shown_by_nvml.max(self.nvidia_cards_on_bus))
    }

    pub fn poll(&mut self, reason: PollReason) -> Round {
        // AMD's driver can be loaded after the daemon has started.
        if self.amd.is_none() && topology::generation() != self.amd_generation {
            self.choose_vendors();
        }
        let plan = self.schedule.plan(reason, clock::wall());
        if let Some(infiniband) = &self.infiniband
            && plan.reads_traffic
        {
            infiniband.request_reading();
        }
        // AMD's cards come first, since NVIDIA's wait for their energy counters at a boundary.
        let amd = self.amd.as_mut().map(|reader| reader.poll(plan));
        let nvidia = self.nvidia.as_mut().map(|reader| reader.poll(plan));
        let mut round = match (nvidia, amd) {
            (Some(nvidia), Some(amd)) => nvidia.followed_by(amd, self.first_amd_index()),
            (nvidia, amd) => nvidia.or(amd).unwrap_or_default(),
        };
        if let Some(infiniband) = &mut self.infiniband {
            infiniband.add_readings(&mut round);
        }
        round
    }

    /// Waits for the drivers to start.
    pub fn first_round(&mut self) -> Round {
        let started = Instant::now();
        let mut round = self.poll(PollReason::Routine);
        while !self.has_tried() && started.elapsed() < MAX_WAIT {
            std::thread::sleep(Duration::from_millis(100));
            round = self.poll(PollReason::Routine);
        }
        round
    }

    /// False until each driver has had its chance to say which cards there are.
    pub fn has_tried(&self) -> bool {
        self.readers().all(VendorReader::has_tried)
    }

    /// Why readings are missing now.
    pub fn problems(&self) -> Vec<String> {
        let nvidia = self.nvidia.iter().flat_map(|reader| reader.problems(GpuIndex(0)));
        let amd = self.amd.iter().flat_map(|reader| reader.problems(self.first_amd_index()));
        nvidia.chain(amd).collect()
    }

    /// Lets go of the GPUs, and gives false if a child does not leave in a moment.
    pub fn stop(&mut self) -> bool {
        let has_left: Vec<bool> =
            self.nvidia.iter_mut().chain(&mut self.amd).map(VendorReader::stop).collect();
        !has_left.contains(&false)
    }
}

//! Reads one AMD card. Each reading can fail alone, and is then left out.

use std::io;
use std::path::Path;

use nix::errno::Errno;

use super::counters::{CounterOutcome, Counters, TableReading};
use super::identity::{self, Partition};
use super::power::PowerSensors;
use super::processes::KfdProcesses;
use super::sysfs::CardFolder;
use super::table::{self, TableError};
use super::topology::{CardLayout, Family};
use super::utilization::{BusyMeter, GaugeSum, ROUNDS_TO_ZERO};
use crate::gpu::energy::{EnergyMeter, NEAR_THE_CAP};
use crate::gpu::protocol::PollReason;
use crate::gpu::sysfs;
use crate::model::{
    BootMs, CardDetails, CardNumber, CardReading, DeviceIdentity, DeviceReading, Gauges, GpuIndex,
    IntervalMean, Metric, Mib, Millis, ReadingSource, Share, Vendor,
};
use crate::sys::clock;

/// Reading the error counts queries the hardware, so it is done this often, and at each hook.
const ECC_EVERY: Millis = Millis::seconds(60);
/// The mean of the dies may differ from the card's utilization by this many thousandths.
const MAX_DIE_ERROR: f64 = 50.0;
/// Only a driver that was installed apart from the kernel has this file.
const DRIVER_VERSION: &str = "/sys/module/amdgpu/version";

pub struct Card {
    pub layout: CardLayout,
    index: GpuIndex,
    folder: CardFolder,
    number: Option<CardNumber>,
    identity: DeviceIdentity,
    partitions: Vec<Partition>,
    temperature_file: Option<String>,
    power_sensors: Option<PowerSensors>,
    details: CardDetails,
    last_read: BootMs,
    next_gauge_reading: BootMs,
    next_ecc_reading: BootMs,
    counters: Counters,
    has_counters: bool,
    busy: BusyMeter,
    memory_gauge: GaugeSum,
    energy: EnergyMeter,
    /// Why some figures were missing at the last poll.
    pub problems: Vec<String>,
}

/// Returns true for an error after which no reading of the card can be trusted.
fn is_fatal(error: &io::Error) -> bool {
    let errno = error.raw_os_error().map(Errno::from_raw);
    matches!(errno, Some(Errno::EBUSY | Errno::EPERM | Errno::ENODEV))
}

/// Gives a mean over enough time for the steps of the energy counter not to matter, in milliwatts.
fn mean_milliwatts(power: &[IntervalMean]) -> Option<f64> {
    let longest = power.iter().max_by_key(|mean| mean.to - mean.from)?;
    (longest.to - longest.from >= Millis(500)).then_some(100.0 * longest.value)
}

/// Returns true if the partitions' utilization can explain the card's, which is in thousandths.
fn add_up_to(partitions: &[DeviceReading], of_card: f64) -> bool {
    let mut total = 0.0;
    let mut unseen_share = Share::WHOLE;
    for partition in partitions {
        let share = partition.identity.share;
        total += partition.means.first().map_or(0.0, |mean| mean.value) * share.fraction();
        unseen_share.0 -= share.0;
    }
    let at_most = total + 1000.0 * unseen_share.fraction();
    let misses_all_work = at_most == 0.0 && of_card >= ROUNDS_TO_ZERO;
    !misses_all_work && (total - MAX_DIE_ERROR..=at_most + MAX_DIE_ERROR).contains(&of_card)
}

impl Card {
    pub fn open(index: GpuIndex, layout: CardLayout) -> io::Result<Self> {
        let folder = CardFolder::of(layout.address);
        let identity = identity::of_card(&layout, &folder)?;
        let now = clock::boot();
        Ok(Self {
            index,
            number: folder.card_number(),
            partitions: identity::partitions(&layout, &folder, &identity)?,
            temperature_file: folder.temperature_file(),
            power_sensors: None,
            details: CardDetails {
                pci_bus_id: Some(layout.address.to_string()),
                driver: sysfs::read_text(Path::new(DRIVER_VERSION)).ok(),
                ..CardDetails::default()
            },
            last_read: now,
            next_gauge_reading: now,
            next_ecc_reading: now,
            counters: Counters::default(),
            has_counters: false,
            busy: BusyMeter::new(now),
            memory_gauge: GaugeSum::new(Metric::MemoryActivity),
            energy: EnergyMeter::for_fine_counter(now),
            problems: Vec::new(),
            identity,
            folder,
            layout,
        })
    }

    /// How long to wait before calling [`Self::between_polls`].
    pub fn pause(&self) -> Millis {
        let until_gauges = (self.next_gauge_reading - clock::boot()).max(Millis::ZERO);
        self.energy.pause().map_or(until_gauges, |pause| pause.min(until_gauges))
    }

    pub fn between_polls(&mut self) {
        if self.energy.pause().is_some()
            && let Some(sensors) = &self.power_sensors
        {
            self.energy.between_polls(sensors);
        }
        if clock::boot() >= self.next_gauge_reading {
            let is_asleep = self.folder.is_asleep();
            let gauge = if is_asleep { Some(0.0) } else { self.folder.busy_percent().ok() };
            let now = clock::boot();
            self.busy.between_polls(now, gauge);
            self.read_memory_gauge(now);
            self.next_gauge_reading = now + self.busy.gauge_pause();
        }
    }

    fn read_memory_gauge(&mut self, now: BootMs) {
        let percent = if self.has_counters {
            None
        } else if self.folder.is_asleep() {
            Some(0.0)
        } else {
            self.folder.memory_busy_percent().ok()
        };
        self.memory_gauge.add(now, percent);
    }

    /// An error means that the card is being reset, or has gone.
    pub fn read(
        &mut self,
        reason: PollReason,
        processes: Option<&KfdProcesses>,
    ) -> io::Result<CardReading> {
        if !self.folder.exists() {
            return Err(Errno::ENODEV.into());
        }
        self.problems.clear();
        // A card sleeps only while nothing uses it, and most reads would wake it.
        let is_asleep = self.folder.is_asleep();
        let table = if is_asleep { None } else { self.read_table()? };
        let at = table.as_ref().map_or_else(clock::boot, |table| table.answered);
        let counters = self.counters.advance(table);
        self.has_counters = !matches!(counters, CounterOutcome::Absent);
        let gauge = if is_asleep { Some(0.0) } else { self.read_gauge()? };
        self.read_memory_gauge(at);

        let mut gauges = Gauges::default();
        let power = self.read_power(reason, &mut gauges);
        let activity = self.activity(at, &counters, gauge, &power);
        // Wherever the counter gives a mean, that is shown in place of the gauge.
        if !activity.iter().any(|mean| mean.metric == Metric::Utilization && !mean.gauge) {
            let is_trusted = !self.busy.agreement().wrong.contains(&ReadingSource::Gauge);
            gauges.utilization_percent =
                if is_trusted && self.partitions.is_empty() { gauge } else { None };
        }

        let (mut card, partitions) = self.read_devices(activity, &counters, processes);
        let throttling = self.throttling(&counters, &power, &gauges);
        self.details.add_throttled_time(&throttling);
        card.means.extend(throttling);
        card.means.extend(power);
        card.means.extend(self.peer_traffic(&counters));
        if !is_asleep {
            let file = self.temperature_file.as_deref();
            card.instant.temperature = file.and_then(|file| self.folder.temperature(file));
            gauges.fan_percent = self.folder.fan_percent();
            self.read_ecc_errors(at, reason);
        }
        self.details.energy_millijoules = self.energy.total.map(|total| total.millijoules);
        self.details.agreement = self.energy.add_verdict(self.busy.agreement());
        Ok(CardReading {
            since: std::mem::replace(&mut self.last_read, at),
            at,
            index: self.index,
            vendor: Vendor::Amd,
            minor: self.layout.nodes.first().map(|node| node.minor),
            card_number: self.number,
            has_shared_power: matches!(self.layout.family, Family::Mi250 | Family::Mi300a),
            card,
            gauges,
            details: self.details.clone(),
            has_gpm: false,
            instances: Some(partitions),
            // The parent finds the new errors, since it outlives a failed reading or child.
            errors: Vec::new(),
        })
    }

    /// Many cards have no table, or one of another version. They are read by their gauges.
    fn read_table(&mut self) -> io::Result<Option<TableReading>> {
        let asked = clock::boot();
        let problem = match self.folder.metrics_table().map(|bytes| table::decode(&bytes)) {
            Ok(Ok(table)) => {
                return Ok(Some(TableReading { table, asked, answered: clock::boot() }));
            }
            Err(error) if is_fatal(&error) => return Err(error),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Ok(Err(TableError::UnknownVersion { format: 1, revision })) if revision > 9 => {
                format!("has version 1.{revision}, which needs a newer sgpu")
            }
            Ok(Err(TableError::UnknownVersion { .. })) => return Ok(None),
            Ok(Err(TableError::Malformed)) => "is cut short or malformed".to_owned(),
            Err(error) => format!("cannot be read ({error})"),
        };
        self.problems.push(format!(
            "its figures come from instant readings, because its gpu_metrics file {problem}"
        ));
        Ok(None)
    }

    fn read_gauge(&mut self) -> io::Result<Option<f64>> {
        match self.folder.busy_percent() {
            Ok(percent) => Ok(Some(percent)),
            Err(error) if is_fatal(&error) => Err(error),
            Err(error) => {
                if !self.has_counters {
                    self.problems.push(format!("no utilization: gpu_busy_percent: {error}"));
                }
                Ok(None)
            }
        }
    }

    fn read_power(&mut self, reason: PollReason, gauges: &mut Gauges) -> Vec<IntervalMean> {
        if self.power_sensors.is_none() {
            self.power_sensors = PowerSensors::of(&self.layout);
        }
        let Some(sensors) = &self.power_sensors else {
            let problem = "no power or energy: the other die of its MI250 module cannot be found";
            self.problems.push(problem.to_owned());
            return Vec::new();
        };
        let limit_milliwatts = sensors.limit_milliwatts();
        if let Some(limit) = limit_milliwatts {
            self.energy.set_limit(limit);
        }
        let means = self.energy.means(sensors, reason);
        gauges.power_watts = self.energy.milliwatts().map(|power| power / 1000.0);
        gauges.power_limit_watts = limit_milliwatts.map(|limit| limit / 1000.0);
        means
    }

    /// Gives the utilization and the memory activity of the whole card.
    fn activity(
        &mut self,
        at: BootMs,
        counters: &CounterOutcome,
        gauge: Option<f64>,
        power: &[IntervalMean],
    ) -> Vec<IntervalMean> {
        let fraction_of_limit =
            mean_milliwatts(power).zip(self.energy.limit_milliwatts).map(|(mean, max)| mean / max);
        let utilization = self.busy.mean(at, counters, gauge, fraction_of_limit);
        let memory_activity = match counters {
            CounterOutcome::Grown(growth) if utilization.is_some_and(|mean| !mean.gauge) => {
                growth.memory_activity()
            }
            _ => self.memory_gauge.take_mean(),
        };
        utilization.into_iter().chain(memory_activity).collect()
    }

    /// Gives the reading of the card, and those of its partitions.
    fn read_devices(
        &mut self,
        activity: Vec<IntervalMean>,
        counters: &CounterOutcome,
        processes: Option<&KfdProcesses>,
    ) -> (DeviceReading, Vec<DeviceReading>) {
        let with_processes = |identity: &DeviceIdentity, gpu_id| {
            let mut reading = DeviceReading::empty(identity.clone());
            reading.processes = processes.zip(gpu_id).and_then(|(all, id)| all.on(id));
            reading.set_memory_used(reading.process_memory());
            reading
        };
        if self.partitions.is_empty() {
            let gpu_id = self.layout.nodes.first().map(|node| node.gpu_id);
            let mut card = with_processes(&self.identity, gpu_id);
            card.means = activity;
            match self.folder.memory_used() {
                // An MI300A has no such file, and the processes' sum is all that is known.
                Err(_) if self.layout.family == Family::Mi300a => {}
                used => card.set_memory_used(used.ok().filter(|used| self.fits(*used))),
            }
            return (card, Vec::new());
        }

        // The dies' counters count only while the card's is trusted.
        let is_exact = |mean: &&IntervalMean| mean.metric == Metric::Utilization && !mean.gauge;
        let of_card = activity.iter().find(is_exact);
        let is_trusted = of_card.is_some();
        let mut readings = Vec::new();
        for Partition { node, identity } in &self.partitions {
            let mut reading = with_processes(identity, Some(node.gpu_id));
            if let CounterOutcome::Grown(growth) = counters
                && is_trusted
            {
                reading.means.extend(growth.partition_utilization(node));
            }
            readings.push(reading);
        }
        let lacks_dies = is_trusted && readings.iter().any(|reading| reading.means.is_empty());
        if lacks_dies || !self.has_counters {
            let problem = "its partitions have no utilization, because the driver gives no busy \
                counter for each die. That needs gpu_metrics 1.6 or later: upgrade the driver";
            self.problems.push(problem.to_owned());
        } else if of_card.is_some_and(|mean| !add_up_to(&readings, mean.value)) {
            let problem = "its partitions have no utilization, because the busy counters of its \
                dies do not add up to the card's. Upgrade the driver and the firmware";
            self.problems.push(problem.to_owned());
            readings.iter_mut().for_each(|reading| reading.means.clear());
        }
        (DeviceReading::empty(self.identity.clone()), readings)
    }

    /// The rates stay among the details until a poll has new ones.
    fn peer_traffic(&mut self, counters: &CounterOutcome) -> Option<IntervalMean> {
        let measured = match counters {
            CounterOutcome::Grown(growth) => growth.peer_traffic(),
            CounterOutcome::TooSoon => return None,
            _ => None,
        };
        self.details.peer_traffic = measured.map(|(traffic, _)| traffic);
        measured.map(|(_, mean)| mean)
    }

    fn fits(&self, used: Mib) -> bool {
        self.identity.memory.is_none_or(|total| used <= total)
    }

    /// The power cap counts only if the card was near it, as it does for NVIDIA's cards.
    fn throttling(
        &self,
        counters: &CounterOutcome,
        power: &[IntervalMean],
        gauges: &Gauges,
    ) -> Vec<IntervalMean> {
        let CounterOutcome::Grown(growth) = counters else { return Vec::new() };
        let mut means = growth.throttling();
        let instant = gauges.power_watts.map(|watts| 1000.0 * watts);
        let highest = mean_milliwatts(power).into_iter().chain(instant).reduce(f64::max);
        let Some((highest, limit)) = highest.zip(self.energy.limit_milliwatts) else {
            return means;
        };
        for mean in means.iter_mut().filter(|mean| mean.metric == Metric::PowerThrottle) {
            // A card that is capped for a part of the time is near its limit for that part only.
            if highest / limit < NEAR_THE_CAP * mean.value / 1000.0 {
                mean.value = 0.0;
            }
        }
        means
    }

    fn read_ecc_errors(&mut self, now: BootMs, reason: PollReason) {
        if now >= self.next_ecc_reading || reason == PollReason::HoldBoundary {
            self.details.ecc_errors = self.folder.ecc_errors();
            self.next_ecc_reading = now + ECC_EVERY;
        }
    }
}

//! Reads one card. Each reading can fail alone, and is then left out.

use std::collections::BTreeMap;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{
    Clock, EccCounter, MemoryError, MemoryLocation, Sampling, TemperatureSensor,
};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};

use super::calls::{Call, Calls};
use super::ffi::{Field, MAX_COUNTER};
use super::gpm::GpmMeter;
use super::ring::RingReading;
use super::throttle::{self, ThrottleMeter, ThrottleTotals};
use super::traffic::{self, CardTraffic, TrafficCounters};
use super::utilization::{GpmReading, UtilizationMeter, UtilizationSources};
use super::xids::CardsByHandle;
use super::{device, ffi, hardware};
use crate::gpu::energy::{EnergyMeter, Sensors};
use crate::gpu::hardware::HardwareReading;
use crate::gpu::schedule::PollPlan;
use crate::model::{
    BootMs, CardDetails, CardReading, Celsius, DeviceIdentity, DeviceReading, Gauges, GpuIndex,
    GpuUuid, IntervalMean, Metric, Millis, Minor, Pid, ReadingSource, Share, Vendor,
};
use crate::sys::clock;

const MAX_MILLIWATTS: u32 = 5_000_000;
const MAX_DEGREES: u32 = 200;
/// A fan can be told to run above its nominal speed.
const MAX_FAN_PERCENT: u32 = 200;

pub struct Card<'a> {
    nvml: &'a Nvml,
    device: Device<'a>,
    pub calls: Calls<'a>,
    index: GpuIndex,
    minor: Option<Minor>,
    identity: DeviceIdentity,
    /// None until the driver has answered whether the card has GPM.
    pub has_gpm: Option<bool>,
    details: CardDetails,
    last_read: BootMs,
    utilization: UtilizationMeter,
    memory_activity: UtilizationMeter,
    gpm: GpmMeter<'a>,
    energy: EnergyMeter,
    throttling: ThrottleMeter,
    traffic: TrafficCounters,
    last_watts: Option<f64>,
    /// Each MIG instance's total of uncorrected ECC errors at the last poll.
    pub instance_ecc_totals: Vec<(GpuUuid, Option<u64>)>,
    /// The newest timestamp of any process's utilization.
    last_process_sample: u64,
    /// The state of the memory and the links, if the last poll has read it.
    pub hardware: Option<HardwareReading>,
    hardware_read_at: Option<BootMs>,
}

struct PowerSensors<'a> {
    device: &'a Device<'a>,
    calls: &'a Calls<'a>,
    limit_milliwatts: Option<f64>,
}

impl Sensors for PowerSensors<'_> {
    fn millijoules(&self) -> Option<u64> {
        self.calls.read(
            Call::Energy,
            || self.device.total_energy_consumption(),
            |total| *total < MAX_COUNTER,
        )
    }

    fn milliwatts(&self) -> Option<f64> {
        // A card can draw more than its limit for a moment, and an admin can lower the limit.
        let max = self.limit_milliwatts.map_or(MAX_MILLIWATTS.into(), |limit| 3.0 * limit);
        self.calls.read(
            Call::Power,
            || self.device.power_usage().map(f64::from),
            |power| *power <= max,
        )
    }

    fn now(&self) -> BootMs {
        clock::boot()
    }

    fn sleep(&self, time: Millis) {
        std::thread::sleep(time.to_duration());
    }
}

fn number(value: &SampleValue) -> f64 {
    match *value {
        SampleValue::F64(value) => value,
        SampleValue::U32(value) => value.into(),
        SampleValue::U64(value) => value as f64,
        SampleValue::I64(value) => value as f64,
    }
}

fn power_limit(device: &Device, calls: &Calls) -> Option<f64> {
    let limit = calls.make(Call::Details, || device.enforced_power_limit()).ok()?;
    (1..=MAX_MILLIWATTS).contains(&limit).then_some(limit.into())
}

impl<'a> Card<'a> {
    /// Also gives the set in which the card's XIDs arrive, if the driver reports them.
    pub fn open(
        nvml: &'a Nvml,
        index: GpuIndex,
        calls: Calls<'a>,
        handles: &CardsByHandle,
    ) -> Result<(Self, Option<EventSet<'a>>), NvmlError> {
        let device = nvml.device_by_index(index.0)?;
        let identity = device::identify(nvml, &device, &calls, None, Share::WHOLE)?;
        // Each card has its own set, because a failed registration frees the whole set.
        let register = || {
            let set = nvml.create_event_set()?;
            device
                .register_events(EventTypes::CRITICAL_XID_ERROR, set)
                .map_err(|failed| failed.error)
        };
        handles.insert(ffi::handle_address(&device), identity.uuid.clone());
        let event_set = calls.make(Call::Xids, register).ok();

        let limit_milliwatts = power_limit(&device, &calls);
        let since = clock::boot();
        let card = Self {
            nvml,
            index,
            minor: device.minor_number().ok().map(Minor),
            has_gpm: None,
            details: CardDetails {
                pci_bus_id: device.pci_info().ok().map(|pci| pci.bus_id),
                driver: nvml.sys_driver_version().ok(),
                last_xid: event_set.as_ref().map(|_| 0),
                ..CardDetails::default()
            },
            last_read: since,
            utilization: UtilizationMeter::new(Metric::Utilization, since),
            memory_activity: UtilizationMeter::new(Metric::MemoryActivity, since),
            gpm: GpmMeter::default(),
            energy: EnergyMeter::new(
                identity.model.as_deref().unwrap_or_default(),
                limit_milliwatts,
                since,
            ),
            throttling: ThrottleMeter::default(),
            traffic: TrafficCounters::default(),
            last_watts: None,
            instance_ecc_totals: Vec::new(),
            last_process_sample: 0,
            hardware: None,
            hardware_read_at: None,
            identity,
            calls,
            device,
        };
        Ok((card, event_set))
    }

    /// How long to wait before calling [`Self::between_polls`]. None if it is not needed.
    pub fn pause(&self) -> Option<Millis> {
        self.energy.pause()
    }

    pub fn between_polls(&mut self) {
        let sensors = PowerSensors {
            device: &self.device,
            calls: &self.calls,
            limit_milliwatts: self.energy.limit_milliwatts,
        };
        self.energy.between_polls(&sensors);
    }

    /// An error means that the card cannot be reached, or that another card now has its index.
    pub fn read(&mut self, plan: PollPlan) -> Result<CardReading, NvmlError> {
        if self.device.uuid()? != self.identity.uuid.0 {
            return Err(NvmlError::NotFound);
        }
        self.calls.begin_poll();
        let is_in_mig_mode = match self.device.mig_mode() {
            Err(NvmlError::NotSupported) => Ok(false),
            mode => mode.map(|mode| mode.current == 1),
        };
        let limit_milliwatts = power_limit(&self.device, &self.calls);
        if let Some(limit) = limit_milliwatts {
            self.energy.set_limit(limit);
        }
        let at = clock::boot();
        // Energy is read first, since its timing matters most at a hold's boundary.
        let sensors = PowerSensors {
            device: &self.device,
            calls: &self.calls,
            limit_milliwatts: self.energy.limit_milliwatts,
        };
        let power = self.energy.means(&sensors, plan.reason);
        if self.has_gpm.is_none() {
            self.has_gpm = self.ask_for_gpm();
        }
        let mut gauges = self.power_and_fan(limit_milliwatts);
        self.instance_ecc_totals.clear();
        let (mut card, instances) = match is_in_mig_mode {
            Ok(true) => (DeviceReading::empty(self.identity.clone()), self.read_instances().ok()),
            Ok(false) => (self.read_whole_card(&mut gauges), Some(Vec::new())),
            Err(_) => (self.read_whole_card(&mut gauges), None),
        };
        card.instant.temperature = self.temperature();
        let is_split = matches!(is_in_mig_mode, Ok(true));
        if is_split {
            self.add_traffic(&mut card, CardTraffic::default());
        }
        let reads_traffic = plan.reads_traffic && self.has_gpm != Some(true) && !is_split;
        let (throttle_totals, traffic) = self.read_counters(reads_traffic);
        if let Some(traffic) = traffic {
            self.add_traffic(&mut card, traffic);
        }
        card.means.extend(self.throttling(throttle_totals, &power, &gauges));
        card.means.extend(power);
        self.read_details();
        if let Ok(is_in_mig_mode) = is_in_mig_mode
            && self.hardware_read_at.is_none_or(|read_at| at - read_at >= plan.hardware_interval)
        {
            self.read_hardware(is_in_mig_mode, at);
        }

        self.calls.ensure_card_is_reachable()?;
        Ok(CardReading {
            since: std::mem::replace(&mut self.last_read, at),
            at,
            index: self.index,
            vendor: Vendor::Nvidia,
            minor: self.minor,
            card_number: None,
            has_shared_power: false,
            card,
            gauges,
            details: self.details.clone(),
            has_gpm: self.has_gpm == Some(true),
            instances,
            // The parent finds the new errors, since it outlives a failed reading or child.
            errors: Vec::new(),
        })
    }

    /// After a failure, the next poll tries again.
    fn read_hardware(&mut self, is_in_mig_mode: bool, at: BootMs) {
        let call = || hardware::read(self.nvml, &self.device, is_in_mig_mode);
        self.hardware = self.calls.make(Call::Hardware, call).ok();
        self.hardware_read_at = self.hardware.as_ref().map(|_| at);
    }

    fn ask_for_gpm(&self) -> Option<bool> {
        let call = || match self.device.gpm_support() {
            // Drivers from before GPM lack even this call, which is no fault.
            Err(
                NvmlError::FailedToLoadSymbol(_)
                | NvmlError::FunctionNotFound
                | NvmlError::NotSupported,
            ) => Ok(false),
            answer => answer,
        };
        self.calls.make(Call::Gpm, call).ok()
    }

    fn power_and_fan(&self, limit_milliwatts: Option<f64>) -> Gauges {
        let fan = self.calls.make(Call::Details, || ffi::fan_percent(self.nvml, &self.device));
        Gauges {
            utilization_percent: None,
            fan_percent: fan.ok().filter(|percent| *percent <= MAX_FAN_PERCENT).map(f64::from),
            power_watts: self.energy.milliwatts().map(|power| power / 1000.0),
            power_limit_watts: limit_milliwatts.map(|limit| limit / 1000.0),
        }
    }

    fn temperature(&self) -> Option<Celsius> {
        let call = || self.device.temperature(TemperatureSensor::Gpu);
        let degrees =
            self.calls.read(Call::Temperature, call, |degrees| *degrees <= MAX_DEGREES)?;
        Some(Celsius(degrees.into()))
    }

    fn read_details(&mut self) {
        let Self { device, calls, details, .. } = self;
        let mhz = |clock| calls.make(Call::Details, || device.clock_info(clock)).ok();
        details.sm_clock_mhz = mhz(Clock::SM);
        details.memory_clock_mhz = mhz(Clock::Memory);
        details.ecc_errors = [MemoryError::Corrected, MemoryError::Uncorrected].map(|kind| {
            calls.read(
                Call::Ecc,
                || device.total_ecc_errors(kind, EccCounter::Volatile),
                |total| *total < MAX_COUNTER,
            )
        });
        details.energy_millijoules = self.energy.total.map(|total| total.millijoules);
        details.agreement = self.energy.add_verdict(self.utilization.agreement());
    }

    fn read_whole_card(&mut self, gauges: &mut Gauges) -> DeviceReading {
        let mut reading = device::read(self.nvml, &self.device, &self.calls, self.identity.clone());
        self.gpm.keep_only(|uuid| *uuid == self.identity.uuid);
        let mut gpm = GpmReading::Absent;
        if self.gpm.is_too_soon(&self.identity) {
            gpm = GpmReading::Later;
        } else if self.has_gpm == Some(true) {
            let means = self.gpm.means(self.nvml, &self.device, &self.identity, &self.calls);
            reading.means = means.activity;
            self.add_traffic(&mut reading, means.traffic);
        }
        if let Some(mean) = reading.means.iter().find(|mean| mean.metric == Metric::Graphics) {
            gpm = GpmReading::Graphics(*mean);
        }

        let rates = self.calls.read(
            Call::Gauge,
            || self.device.utilization_rates(),
            |rates| rates.gpu.max(rates.memory) <= 100,
        );
        let busy = rates.as_ref().map(|rates| rates.gpu);
        let memory_busy = rates.map(|rates| rates.memory);
        let sources = self.sources(Sampling::GpuUtilization, busy, gpm);
        let utilization = self.utilization.means(&sources);
        let sources = self.sources(Sampling::MemoryUtilization, memory_busy, GpmReading::Absent);
        let memory_activity = self.memory_activity.means(&sources);

        let wrong = self.utilization.cross_check.wrong_source();
        let lacks_graphics = self.utilization.cross_check.lacks_graphics();
        reading.means.retain(|mean| {
            wrong != Some(ReadingSource::Gpm)
                && !(lacks_graphics && mean.metric == Metric::Graphics)
        });
        if wrong == Some(ReadingSource::Gpm) {
            self.add_traffic(&mut reading, CardTraffic::default());
        }
        reading.means.extend(utilization);
        reading.means.extend(memory_activity);
        if wrong != Some(ReadingSource::Gauge) {
            gauges.utilization_percent = busy.map(f64::from);
        }
        reading.process_use = self.process_use();
        reading
    }

    fn sources(
        &self,
        sampling: Sampling,
        gauge: Option<u32>,
        gpm: GpmReading,
    ) -> UtilizationSources {
        let asked = clock::boot();
        // This asks for the whole ring, since a time to start from would be wrong after a step of
        // the ring's clock.
        let samples = match self.calls.make(Call::Ring, || self.device.samples(sampling, None)) {
            Ok(samples) => Some(
                samples.iter().map(|sample| (sample.timestamp, number(&sample.value))).collect(),
            ),
            Err(NvmlError::NotFound) => Some(Vec::new()),
            Err(_) => None,
        };
        let answered = clock::both();
        let ring = samples.map(|samples| RingReading { samples, asked, answered });
        UtilizationSources { now: answered.boot, ring, gauge: gauge.map(f64::from), gpm }
    }

    /// Each active process's mean utilization since the last poll, in thousandths. The driver dates
    /// these samples by the ring's clock.
    fn process_use(&mut self) -> Option<Vec<(Pid, f64)>> {
        let after = self
            .utilization
            .ring
            .clock
            .ring_time(self.last_read)
            .unwrap_or(self.last_process_sample);
        let samples = match self
            .calls
            .make(Call::ProcessUse, || self.device.process_utilization_stats(after))
        {
            Err(NvmlError::NotFound) => Vec::new(),
            samples => samples.ok()?,
        };
        let mut by_pid: BTreeMap<Pid, Vec<f64>> = BTreeMap::new();
        for sample in
            samples.iter().filter(|sample| sample.sm_util <= 100 && sample.timestamp >= after)
        {
            by_pid.entry(Pid(sample.pid)).or_default().push(f64::from(sample.sm_util) * 10.0);
        }
        self.last_process_sample =
            samples.iter().map(|sample| sample.timestamp).max().unwrap_or(after);
        let means = by_pid
            .into_iter()
            .map(|(pid, values)| (pid, values.iter().sum::<f64>() / values.len() as f64));
        Some(means.filter(|(_, mean)| *mean > 0.0).collect())
    }

    fn read_instances(&mut self) -> Result<Vec<DeviceReading>, NvmlError> {
        let slots = self.device.mig_device_count()?;
        let mut readings = Vec::new();
        for slot in 0..slots {
            let instance = match self.device.mig_device_by_index(slot) {
                Err(NvmlError::NotFound) => continue,
                instance => instance?,
            };
            readings.push(self.read_instance(&instance, slots)?);
        }
        self.gpm.keep_only(|uuid| readings.iter().any(|reading| reading.identity.uuid == *uuid));
        Ok(readings)
    }

    /// `slots` is the number of slices that the whole card has.
    fn read_instance(&mut self, instance: &Device, slots: u32) -> Result<DeviceReading, NvmlError> {
        let slices = instance.attributes()?;
        let share = Share::WHOLE
            .part(slices.compute_instance_slice_count.into(), slots.into())
            .ok_or(NvmlError::Unknown)?;
        let ids = ffi::instance(self.nvml, instance)?;
        let identity = device::identify(self.nvml, instance, &self.calls, Some(ids), share)?;
        let mut reading = device::read(self.nvml, instance, &self.calls, identity);
        // GPM sees a whole GPU instance, not the compute instances that it is split into.
        reading.is_part_of_instance =
            slices.compute_instance_slice_count < slices.gpu_instance_slice_count;
        if reading.is_part_of_instance {
            device::keep_own_memory(&mut reading);
        } else if self.has_gpm == Some(true) && !self.gpm.is_too_soon(&reading.identity) {
            reading.means =
                self.gpm.means(self.nvml, &self.device, &reading.identity, &self.calls).activity;
        }
        // Only some drivers count errors by instance, so a failure is no fault.
        let call = || {
            instance.memory_error_counter(
                MemoryError::Uncorrected,
                EccCounter::Volatile,
                MemoryLocation::SRAM,
            )
        };
        let total = self.calls.make(Call::Ecc, || Ok(call().ok())).ok().flatten();
        self.instance_ecc_totals.push((reading.identity.uuid.clone(), total));
        Ok(reading)
    }

    /// The rates stay among the details until the next reading of the traffic.
    fn add_traffic(&mut self, reading: &mut DeviceReading, traffic: CardTraffic) {
        self.details.peer_traffic = traffic.nvlink;
        self.details.pcie_traffic = traffic.pcie;
        reading.means.extend(traffic.means);
    }

    /// All the counters are read in one call, because each call must wait for its turn.
    fn read_counters(&mut self, reads_traffic: bool) -> (ThrottleTotals, Option<CardTraffic>) {
        let ids = throttle::field_ids(self.details.driver.as_deref());
        let mut fields: Vec<Field> = ids.iter().copied().map(Field::of_card).collect();
        if reads_traffic {
            fields.extend(traffic::FIELDS);
        }
        let call = || ffi::field_values(self.nvml, &self.device, &fields);
        let values = self.calls.make(Call::Fields, call).unwrap_or_default();
        let (throttled, carried) = values.split_at_checked(ids.len()).unwrap_or_default();
        let traffic = reads_traffic.then(|| self.traffic.advance(clock::boot(), carried));
        (ThrottleTotals::from_fields(throttled), traffic)
    }

    fn throttling(
        &mut self,
        totals: ThrottleTotals,
        power: &[IntervalMean],
        gauges: &Gauges,
    ) -> Vec<IntervalMean> {
        self.details.throttled_nanoseconds = [totals.power_cap, totals.heat];

        // The energy counter moves in steps, so a mean over a short time can show any power.
        let mean_watts = power
            .iter()
            .filter(|mean| mean.to - mean.from >= Millis::SECOND)
            .map(|mean| mean.value / 10.0);
        let last_watts = std::mem::replace(&mut self.last_watts, gauges.power_watts);
        let highest = mean_watts.chain(last_watts).chain(gauges.power_watts).reduce(f64::max);
        let fraction_of_limit =
            highest.zip(gauges.power_limit_watts).map(|(watts, limit)| watts / limit);

        self.throttling.means(totals, fraction_of_limit, clock::boot())
    }
}

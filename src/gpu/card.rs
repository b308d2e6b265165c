//! Reads one card. Each reading can fail alone, and is then left out.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{
    Clock, EccCounter, MemoryError, Sampling, TemperatureSensor,
};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::{
    NVML_FI_DEV_PERF_POLICY_POWER, NVML_FI_DEV_PERF_POLICY_THERMAL,
};
use nvml_wrapper::{Device, EventSet, GpmSample, Nvml, gpm};

use super::counter::{Counter, LONGEST};
use super::ffi;
use super::ring::Ring;
use crate::clock;
use crate::model::{
    BootMs, CardReading, Celsius, Details, DeviceReading, EventKind, Gauges, GpuIndex, GpuUuid,
    Identity, Instance, Level, Metric, Mib, Millis, Minor, Peaks, Pid, Share,
};

/// The energy and GPM counters move in steps of about this.
const COUNTER_STEP: Millis = Millis(100);
const MAX_XIDS_A_POLL: usize = 64;
const UNKNOWN_XID: i64 = 999;

pub struct Card<'a> {
    nvml: &'a Nvml,
    device: Device<'a>,
    index: GpuIndex,
    minor: Option<Minor>,
    identity: Identity,
    limit_mw: Option<u32>,
    has_gpm: bool,
    details: Details,
    xids: Option<EventSet<'a>>,
    since: BootMs,
    rings: [Ring; 2],
    /// The newest ring timestamp of the last poll.
    ring_time: Option<u64>,
    energy: Counter,
    throttles: [Counter; 2],
    ecc: [Option<u64>; 2],
    /// By UUID, since instance ids are used again after a change of layout.
    gpm: HashMap<GpuUuid, (BootMs, GpmSample<'a>)>,
}

fn number(value: &SampleValue) -> f64 {
    match *value {
        SampleValue::F64(value) => value,
        SampleValue::U32(value) => value.into(),
        SampleValue::U64(value) => value as f64,
        SampleValue::I64(value) => value as f64,
    }
}

fn identify(
    device: &Device,
    instance: Option<Instance>,
    share: Share,
) -> Result<Identity, NvmlError> {
    let memory = device.memory_info().ok().map(|memory| Mib::from_bytes(memory.total));
    Ok(Identity {
        uuid: GpuUuid(device.uuid()?),
        model: device.name().ok(),
        memory,
        instance,
        share,
    })
}

impl<'a> Card<'a> {
    pub fn open(nvml: &'a Nvml, index: GpuIndex) -> Result<Self, NvmlError> {
        let device = nvml.device_by_index(index.0)?;
        // A set for each card: a failed registration frees the whole set.
        let xids = nvml
            .create_event_set()
            .ok()
            .and_then(|set| device.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok());
        let since = clock::boot();
        Ok(Self {
            nvml,
            index,
            minor: device.minor_number().ok().map(Minor),
            identity: identify(&device, None, Share::WHOLE)?,
            limit_mw: device.enforced_power_limit().ok(),
            has_gpm: device.gpm_support().unwrap_or(false),
            details: Details {
                pci_bus_id: device.pci_info().ok().map(|pci| pci.bus_id),
                driver: nvml.sys_driver_version().ok(),
                last_xid: xids.as_ref().map(|_| 0),
                ..Details::default()
            },
            xids,
            since,
            rings: [Metric::Utilization, Metric::MemoryActivity]
                .map(|metric| Ring::new(metric, since)),
            ring_time: None,
            energy: Counter::default(),
            throttles: Default::default(),
            ecc: [None; 2],
            gpm: HashMap::new(),
            device,
        })
    }

    /// Also gives the reason if utilization is missing. An error means that the card is gone.
    pub fn read(&mut self, edge: bool) -> Result<(CardReading, Option<String>), NvmlError> {
        if self.device.uuid()? != self.identity.uuid.0 {
            return Err(NvmlError::GpuLost);
        }
        let split = match self.device.mig_mode() {
            Err(NvmlError::NotSupported) => Ok(false),
            mode => mode.map(|mode| mode.current == 1),
        };
        let (since, at) = (self.since, clock::boot());
        let (mut card, instances, problem) = if matches!(split, Ok(true)) {
            let card = DeviceReading {
                identity: self.identity.clone(),
                levels: Vec::new(),
                instant: Peaks::default(),
                processes: None,
                process_use: None,
                memory_free: None,
            };
            let problem = (!self.has_gpm)
                .then(|| "NVML has no utilization for MIG instances before Hopper".to_owned());
            (card, self.instances().ok(), problem)
        } else {
            let (card, problem) = self.whole();
            (
                card,
                split.ok().map(|_| Vec::new()),
                problem.map(|error| format!("no utilization: {error}")),
            )
        };
        card.instant.temperature = self
            .device
            .temperature(TemperatureSensor::Gpu)
            .ok()
            .map(|degrees| Celsius(degrees.into()));
        card.levels.extend(self.throttling());
        card.levels.extend(self.power(edge));
        self.since = at;
        let (gauges, events) = (self.gauges(), self.events());
        [self.details.sm_clock_mhz, self.details.memory_clock_mhz] =
            [Clock::SM, Clock::Memory].map(|clock| self.device.clock_info(clock).ok());
        let (index, minor, details, has_gpm) =
            (self.index, self.minor, self.details.clone(), self.has_gpm);
        Ok((
            CardReading {
                since,
                at,
                index,
                minor,
                card,
                gauges,
                details,
                has_gpm,
                instances,
                events,
            },
            problem,
        ))
    }

    fn gauges(&self) -> Gauges {
        let watts = |milliwatts: u32| f64::from(milliwatts) / 1000.0;
        Gauges {
            utilization_percent: self
                .device
                .utilization_rates()
                .ok()
                .map(|rates| rates.gpu.into())
                .filter(|percent| *percent <= 100.0),
            fan_percent: ffi::fan_percent(self.nvml, &self.device).ok().map(f64::from),
            power_watts: self.device.power_usage().ok().map(watts),
            power_limit_watts: self.device.enforced_power_limit().ok().map(watts),
        }
    }

    /// What a card and a MIG instance have alike.
    fn common(&self, device: &Device, identity: Identity) -> DeviceReading {
        let processes = ffi::processes(self.nvml, device).ok();
        // With unified memory there is no total, and the processes' sum is all that is known.
        let summed = || {
            processes
                .as_ref()?
                .iter()
                .map(|process| process.memory.map(|mib| mib.0))
                .sum::<Option<i64>>()
                .map(Mib)
        };
        let memory = device.memory_info();
        let memory_free = memory.as_ref().ok().map(|memory| Mib::from_bytes(memory.free));
        let memory = match memory {
            Err(NvmlError::NotSupported) => summed(),
            memory => memory.ok().map(|memory| Mib::from_bytes(memory.used)),
        };
        DeviceReading {
            identity,
            levels: Vec::new(),
            instant: Peaks { memory, temperature: None },
            memory_free,
            processes,
            process_use: None,
        }
    }

    fn whole(&mut self) -> (DeviceReading, Option<NvmlError>) {
        let mut reading = self.common(&self.device, self.identity.clone());
        reading.process_use = self.process_use();
        let mut problem = None;
        for (ring, sampling) in
            self.rings.iter_mut().zip([Sampling::GpuUtilization, Sampling::MemoryUtilization])
        {
            let is_main = sampling == Sampling::GpuUtilization;
            // The whole ring: a timestamp to start from would be wrong after a step of the clock.
            let samples: Option<Vec<(u64, f64)>> = match self.device.samples(sampling, None) {
                Err(NvmlError::NotFound) => Some(Vec::new()),
                samples => samples.ok().map(|all| {
                    all.iter().map(|each| (each.timestamp, number(&each.value))).collect()
                }),
            };
            if is_main {
                self.ring_time = samples.iter().flatten().map(|sample| sample.0).max();
            }
            reading.levels.extend(ring.levels(samples.as_deref(), clock::both(), || {
                match self.device.utilization_rates() {
                    Ok(rates) => Some(f64::from(if is_main { rates.gpu } else { rates.memory }))
                        .filter(|percent| *percent <= 100.0),
                    Err(error) => {
                        problem = problem.take().or(is_main.then_some(error));
                        None
                    }
                }
            }));
        }
        self.gpm.retain(|uuid, _| *uuid == self.identity.uuid);
        reading.levels.extend(self.activity(&reading.identity));
        (reading, problem)
    }

    fn process_use(&self) -> Option<Vec<(Pid, f64)>> {
        let last_poll = clock::wall() - (clock::boot() - self.since);
        let after = self.ring_time.unwrap_or(last_poll.0.unsigned_abs() * 1000);
        let samples = match self.device.process_utilization_stats(after) {
            Err(NvmlError::NotFound) => Vec::new(),
            samples => samples.ok()?,
        };
        let mut by_pid: BTreeMap<Pid, Vec<f64>> = BTreeMap::new();
        for sample in
            samples.iter().filter(|sample| sample.sm_util <= 100 && sample.timestamp >= after)
        {
            by_pid.entry(Pid(sample.pid)).or_default().push(f64::from(sample.sm_util) * 10.0);
        }
        let means = by_pid
            .into_iter()
            .map(|(pid, parts)| (pid, parts.iter().sum::<f64>() / parts.len() as f64));
        Some(means.filter(|(_, part)| *part > 0.0).collect())
    }

    fn instances(&mut self) -> Result<Vec<DeviceReading>, NvmlError> {
        let slots = self.device.mig_device_count()?;
        let mut readings = Vec::new();
        for slot in 0..slots {
            let device = match self.device.mig_device_by_index(slot) {
                Err(NvmlError::NotFound) => continue,
                device => device?,
            };
            let slices = device.attributes()?;
            let share = Share::WHOLE
                .part(slices.compute_instance_slice_count.into(), slots.into())
                .ok_or(NvmlError::Unknown)?;
            let mut reading = self.common(
                &device,
                identify(&device, Some(ffi::instance(self.nvml, &device)?), share)?,
            );
            // GPM sees a whole GPU instance, not the compute instances that it is split into.
            if slices.compute_instance_slice_count == slices.gpu_instance_slice_count {
                reading.levels = self.activity(&reading.identity);
            }
            readings.push(reading);
        }
        self.gpm.retain(|uuid, _| readings.iter().any(|reading| reading.identity.uuid == *uuid));
        Ok(readings)
    }

    /// GPM's means since the last poll. For a MIG instance they are the only utilization.
    fn activity(&mut self, of: &Identity) -> Vec<Level> {
        const METRICS: [(GpmMetricId, Metric); 5] = [
            (GpmMetricId::GraphicsUtil, Metric::Graphics),
            (GpmMetricId::SmUtil, Metric::Sm),
            (GpmMetricId::AnyTensorUtil, Metric::Tensor),
            (GpmMetricId::GraphicsUtil, Metric::Utilization),
            (GpmMetricId::DramBwUtil, Metric::MemoryActivity),
        ];
        let too_soon = self
            .gpm
            .get(&of.uuid)
            .is_some_and(|(at, _)| (clock::boot() - *at).0 < COUNTER_STEP.0 * 3 / 2);
        if !self.has_gpm || too_soon {
            return Vec::new();
        }
        let sample = of.instance.map_or_else(
            || self.device.gpm_sample(),
            |place| self.device.gpm_mig_sample(place.gpu),
        );
        let (Ok(sample), to) = (sample, clock::boot()) else { return Vec::new() };
        let wanted = &METRICS[..if of.instance.is_some() { 5 } else { 3 }];
        let mut levels = Vec::new();
        if let Some((from, before)) =
            self.gpm.get(&of.uuid).filter(|(from, _)| to - *from <= LONGEST)
        {
            let ids: Vec<GpmMetricId> = wanted.iter().map(|(id, _)| *id).collect();
            let results =
                gpm::gpm_metrics_get(self.nvml, before, &sample, &ids).unwrap_or_default();
            levels.extend(results.into_iter().zip(wanted).filter_map(|(result, (_, metric))| {
                let percent =
                    Some(result.ok()?.value).filter(|percent| (-0.01..=101.0).contains(percent))?;
                Some(Level {
                    metric: *metric,
                    from: *from,
                    to,
                    value: percent.clamp(0.0, 100.0) * 10.0,
                    gauge: false,
                })
            }));
        }
        self.gpm.insert(of.uuid.clone(), (to, sample));
        levels
    }

    fn throttling(&mut self) -> Vec<Level> {
        let fields = [NVML_FI_DEV_PERF_POLICY_POWER, NVML_FI_DEV_PERF_POLICY_THERMAL].map(FieldId);
        let (totals, to) =
            (self.device.field_values_for(&fields).unwrap_or_default(), clock::boot());
        let total =
            |nth: usize| Some(number(totals.get(nth)?.as_ref().ok()?.value.as_ref().ok()?) as u64);
        self.details.throttled_nanoseconds = [0, 1].map(total);
        let metrics =
            self.throttles.iter_mut().zip([Metric::PowerThrottle, Metric::ThermalThrottle]);
        let levels = self.details.throttled_nanoseconds.into_iter().zip(metrics).filter_map(
            |(total, (counter, metric))| {
                let (from, nanos) = counter.advance(to, total?)?;
                let (slowed, passed) = (nanos as f64 / 1e6, (to - from).0 as f64);
                let value = 1000.0 * (slowed / passed).min(1.0);
                (slowed <= passed + 1000.0).then_some(Level {
                    metric,
                    from,
                    to,
                    value,
                    gauge: false,
                })
            },
        );
        levels.collect()
    }

    fn power(&mut self, edge: bool) -> Option<Level> {
        let level = |from: BootMs, to: BootMs, milliwatts: f64, gauge: bool| Level {
            metric: Metric::Power,
            from,
            to,
            value: milliwatts / 100.0,
            gauge,
        };
        let first = self.device.total_energy_consumption();
        self.details.energy_millijoules = first.as_ref().ok().copied();
        let first = match first {
            Err(NvmlError::NotSupported) => {
                let (milliwatts, to) = (self.device.power_usage().ok()?, clock::boot());
                return (to - self.since <= LONGEST)
                    .then(|| level(self.since, to, milliwatts.into(), true));
            }
            total => total.ok()?,
        };
        // A step is 2.5% of a 4 s job, so at an edge the counter is read just as it moves.
        let (mut total, give_up) = (first, clock::boot() + COUNTER_STEP);
        while edge && total == first && clock::boot() < give_up {
            std::thread::sleep(Duration::from_millis(10));
            total = self.device.total_energy_consumption().ok()?;
        }
        if self.energy.is_at(total) {
            return None;
        }
        let to = clock::boot();
        let (from, millijoules) = self.energy.advance(to, total)?;
        let most = self.limit_mw.map_or(f64::MAX, |limit| {
            2.0 * f64::from(limit) * (to - from + COUNTER_STEP).as_seconds()
        });
        (millijoules as f64 <= most)
            .then(|| level(from, to, millijoules as f64 / (to - from).as_seconds(), false))
    }

    fn events(&mut self) -> Vec<(EventKind, i64)> {
        let waiting = std::iter::from_fn(|| self.xids.as_ref()?.wait(0).ok()).take(MAX_XIDS_A_POLL);
        let code = |xid: Option<XidError>| match xid {
            Some(XidError::Value(code)) => code.cast_signed(),
            _ => UNKNOWN_XID,
        };
        let mut events: Vec<(EventKind, i64)> =
            waiting.map(|event| (EventKind::Xid, code(event.event_data))).collect();
        for (_, code) in &events {
            self.details.last_xid = Some(*code);
            self.details.xids.insert(*code, clock::wall());
        }
        // A storm of one XID is one event for each poll.
        events.sort_unstable();
        events.dedup();
        let kinds = [
            (MemoryError::Corrected, EventKind::EccCorrected),
            (MemoryError::Uncorrected, EventKind::EccUncorrected),
        ];
        self.details.ecc_errors = kinds
            .each_ref()
            .map(|(error, _)| self.device.total_ecc_errors(*error, EccCounter::Volatile).ok());
        for ((last, total), (_, kind)) in
            self.ecc.iter_mut().zip(self.details.ecc_errors).zip(kinds)
        {
            if let Some(total) = total
                && let Some(before) = last.replace(total).filter(|before| total > *before)
            {
                events.push((kind, (total - before).cast_signed()));
            }
        }
        events
    }
}

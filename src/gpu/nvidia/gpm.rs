//! A device's activity from GPU Performance Monitoring (GPM), which Hopper and later cards have.
//! For a MIG instance it is the only source of utilization.

use std::collections::HashMap;

use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::{Device, GpmSample, Nvml, gpm};

use super::calls::{Call, Calls};
use super::traffic::CardTraffic;
use crate::gpu::counter::MAX_INTERVAL;
use crate::gpu::traffic;
use crate::model::{BootMs, DeviceIdentity, GpuUuid, IntervalMean, Metric, Millis};
use crate::sys::clock;

/// The counters move about every 100 ms, and two samples of one step give no figure.
const MIN_GAP: Millis = Millis(150);
const CARD_METRICS: [(GpmMetricId, Metric); 3] = [
    (GpmMetricId::GraphicsUtil, Metric::Graphics),
    (GpmMetricId::SmUtil, Metric::Sm),
    (GpmMetricId::AnyTensorUtil, Metric::Tensor),
];
/// A MIG instance also needs these, which a whole card has from its sample rings.
const INSTANCE_METRICS: [(GpmMetricId, Metric); 2] = [
    (GpmMetricId::GraphicsUtil, Metric::Utilization),
    (GpmMetricId::DramBwUtil, Metric::MemoryActivity),
];
/// Only a whole card has these. They are in MiB/s.
const TRAFFIC_METRICS: [GpmMetricId; 4] = [
    GpmMetricId::NvlinkTotalTxPerSec,
    GpmMetricId::NvlinkTotalRxPerSec,
    GpmMetricId::PcieTxPerSec,
    GpmMetricId::PcieRxPerSec,
];

#[derive(Default)]
pub struct GpmMeans {
    pub activity: Vec<IntervalMean>,
    pub traffic: CardTraffic,
}

/// Each device's last sample, by UUID, since instance ids are used again after a change of layout.
#[derive(Default)]
pub struct GpmMeter<'a>(HashMap<GpuUuid, (BootMs, GpmSample<'a>)>);

impl<'a> GpmMeter<'a> {
    pub fn is_too_soon(&self, device: &DeviceIdentity) -> bool {
        self.0.get(&device.uuid).is_some_and(|(at, _)| clock::boot() - *at < MIN_GAP)
    }

    pub fn keep_only(&mut self, is_present: impl Fn(&GpuUuid) -> bool) {
        self.0.retain(|uuid, _| is_present(uuid));
    }

    /// The means since the last sample of a card, or of one of its instances.
    pub fn means(
        &mut self,
        nvml: &'a Nvml,
        card: &Device<'a>,
        device: &DeviceIdentity,
        calls: &Calls,
    ) -> GpmMeans {
        let mut wanted = CARD_METRICS.to_vec();
        if device.instance.is_some() {
            wanted.extend(INSTANCE_METRICS);
        }
        let mut ids: Vec<GpmMetricId> = wanted.iter().map(|(id, _)| *id).collect();
        if device.instance.is_none() {
            ids.extend(TRAFFIC_METRICS);
        }
        let read = || {
            let sample = match device.instance {
                Some(instance) => card.gpm_mig_sample(instance.gpu)?,
                None => card.gpm_sample()?,
            };
            let to = clock::boot();
            let previous =
                self.0.remove(&device.uuid).filter(|(from, _)| to - *from <= MAX_INTERVAL);
            let results = previous.map(|(from, previous)| {
                Ok((from, to, gpm::gpm_metrics_get(nvml, &previous, &sample, &ids)?))
            });
            self.0.insert(device.uuid.clone(), (to, sample));
            results.transpose()
        };
        let Ok(Some((from, to, results))) = calls.make(Call::Gpm, read) else {
            return GpmMeans::default();
        };
        let value = |position: usize| Some(results.get(position)?.as_ref().ok()?.value);
        let link = |first: usize| Some((from, traffic::checked(value(first)?, value(first + 1)?)?));
        let traffic = CardTraffic::until(to, link(wanted.len()), link(wanted.len() + 2));
        let mut means = Vec::new();
        for (result, (_, metric)) in results.into_iter().zip(wanted) {
            let Some(percent) =
                result.ok().map(|result| result.value).filter(|value| !value.is_nan())
            else {
                continue;
            };
            if (-0.01..=101.0).contains(&percent) {
                means.push(IntervalMean {
                    metric,
                    from,
                    to,
                    value: percent.clamp(0.0, 100.0) * 10.0,
                    gauge: false,
                });
            } else {
                calls.note_impossible(Call::Gpm);
            }
        }
        GpmMeans { activity: means, traffic }
    }
}

//! A device's activity from GPM, on Hopper and later. For a MIG instance it is the only utilization.

use std::collections::HashMap;

use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::{Device, GpmSample, Nvml, gpm};

use super::calls::{Call, Calls};
use crate::gpu::counter::MAX_LENGTH;
use crate::model::{BootMs, DeviceIdentity, GpuUuid, IntervalMean, Metric, Millis};
use crate::sys::clock;

/// The counters move about every 100 ms, and two samples of one step give no figure.
const LEAST_GAP: Millis = Millis(150);
/// A whole card has the last two from its rings.
const METRICS: [(GpmMetricId, Metric); 5] = [
    (GpmMetricId::GraphicsUtil, Metric::Graphics),
    (GpmMetricId::SmUtil, Metric::Sm),
    (GpmMetricId::AnyTensorUtil, Metric::Tensor),
    (GpmMetricId::GraphicsUtil, Metric::Utilization),
    (GpmMetricId::DramBwUtil, Metric::MemoryActivity),
];

/// Each device's last sample, by UUID, since instance ids are used again after a change of layout.
#[derive(Default)]
pub struct GpmMeter<'a>(HashMap<GpuUuid, (BootMs, GpmSample<'a>)>);

impl<'a> GpmMeter<'a> {
    pub fn is_too_soon(&self, of: &DeviceIdentity) -> bool {
        self.0.get(&of.uuid).is_some_and(|(at, _)| clock::boot() - *at < LEAST_GAP)
    }

    pub fn keep_only(&mut self, is_present: impl Fn(&GpuUuid) -> bool) {
        self.0.retain(|uuid, _| is_present(uuid));
    }

    /// The means since the last sample of a card, or of one of its instances.
    pub fn levels(
        &mut self,
        nvml: &'a Nvml,
        card: &Device<'a>,
        of: &DeviceIdentity,
        calls: &Calls,
    ) -> Vec<IntervalMean> {
        let wanted = &METRICS[..if of.instance.is_some() { 5 } else { 3 }];
        let ids: Vec<GpmMetricId> = wanted.iter().map(|(id, _)| *id).collect();
        let read = || {
            let sample = match of.instance {
                Some(place) => card.gpm_mig_sample(place.gpu)?,
                None => card.gpm_sample()?,
            };
            let to = clock::boot();
            let before = self.0.remove(&of.uuid).filter(|(from, _)| to - *from <= MAX_LENGTH);
            let means = before.map(|(from, before)| {
                Ok((from, to, gpm::gpm_metrics_get(nvml, &before, &sample, &ids)?))
            });
            self.0.insert(of.uuid.clone(), (to, sample));
            means.transpose()
        };
        let Ok(Some((from, to, results))) = calls.make(Call::Gpm, read) else { return Vec::new() };
        let mut levels = Vec::new();
        for (result, (_, metric)) in results.into_iter().zip(wanted) {
            let Some(percent) =
                result.ok().map(|result| result.value).filter(|value| !value.is_nan())
            else {
                continue;
            };
            if (-0.01..=101.0).contains(&percent) {
                levels.push(IntervalMean {
                    metric: *metric,
                    from,
                    to,
                    value: percent.clamp(0.0, 100.0) * 10.0,
                    gauge: false,
                });
            } else {
                calls.note_impossible(Call::Gpm);
            }
        }
        levels
    }
}

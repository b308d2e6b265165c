//! FLOP utilization: the part of the tensor cores' peak rate that was used.
//!
//! It is tensor activity, times the SM clock, divided by the clock at which NVIDIA states that peak
//! rate. The method is that of arXiv 2605.20799.

use std::collections::BTreeMap;

use crate::model::{CardReading, IntervalMean, Metric};

/// No SM runs this fast.
const MAX_CLOCK_MHZ: u32 = 10_000;

/// NVML cannot give this clock. On an H100 it is below the highest SM clock, which is 1,980 MHz.
fn known_tensor_clock_mhz(model: &str) -> Option<u32> {
    let has = |wanted: &str| model.split([' ', '-']).any(|word| word == wanted);
    // The PCIe and NVL cards of these two models have other clocks.
    let is_h100_sxm = has("H100") && has("80GB") && has("HBM3");
    let is_h200_sxm = has("H200") && !has("NVL");
    if has("A100") {
        Some(1410)
    } else if is_h100_sxm || is_h200_sxm {
        Some(1830)
    } else {
        None
    }
}

/// Adds a mean of FLOP utilization for each mean of tensor activity. `settings` has clocks in MHz,
/// by model. Each interval is multiplied by its own clock, since the clock changes with the load.
pub fn add_flop_utilization(card: &mut CardReading, settings: &BTreeMap<String, u32>) {
    let Some(model) = &card.card.identity.model else { return };
    let top_clock = settings.get(model).copied().or_else(|| known_tensor_clock_mhz(model));
    let clock = card.details.sm_clock_mhz.filter(|mhz| (1..=MAX_CLOCK_MHZ).contains(mhz));
    let Some((clock, top_clock)) = clock.zip(top_clock) else { return };
    let speed = f64::from(clock) / f64::from(top_clock);
    for device in [&mut card.card].into_iter().chain(card.instances.iter_mut().flatten()) {
        let tensor = device.means.iter().filter(|mean| mean.metric == Metric::Tensor);
        let flops: Vec<IntervalMean> = tensor
            .map(|mean| IntervalMean {
                metric: Metric::Flops,
                value: (mean.value * speed).min(1000.0),
                ..*mean
            })
            .collect();
        device.means.extend(flops);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_with_a_similar_name_has_no_known_clock() {
        for (model, mhz) in [
            ("NVIDIA A100-SXM4-80GB", Some(1410)),
            ("NVIDIA A100 80GB PCIe", Some(1410)),
            ("NVIDIA H100 80GB HBM3", Some(1830)),
            ("NVIDIA H200", Some(1830)),
            ("NVIDIA RTX A1000", None),
            ("NVIDIA H100 PCIe", None),
            ("NVIDIA H100 NVL", None),
            ("NVIDIA H200 NVL", None),
            ("NVIDIA GH200 480GB", None),
        ] {
            assert_eq!(known_tensor_clock_mhz(model), mhz, "{model}");
        }
    }
}

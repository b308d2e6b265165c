//! How much of the time a card was slowed, and by what.

use crate::gpu::counter::Counter;
use crate::gpu::energy::NEAR_THE_CAP;
use crate::model::{BootMs, IntervalMean, Metric};

/// The counters can move in steps of a second, so one poll may see more than the time that passed.
const STEP_MILLIS: f64 = 1000.0;

/// The running totals, in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct ThrottleTotals {
    pub power_cap: Option<u64>,
    pub heat: Option<u64>,
    /// Drivers from 575 on have these three.
    pub software_heat: Option<u64>,
    pub hardware_heat: Option<u64>,
    pub power_brake: Option<u64>,
}

impl ThrottleTotals {
    /// Takes the values of the fields that [`field_ids`] names.
    pub fn from_fields(values: &[Option<u64>]) -> Self {
        let [power_cap, heat, software_heat, hardware_heat, power_brake] =
            std::array::from_fn(|position| *values.get(position)?);
        Self { power_cap, heat, software_heat, hardware_heat, power_brake }
    }
}

/// Returns NVML's numbers for the totals that a driver has, in the order of [`ThrottleTotals`].
/// Driver 580.82 gave the last three new numbers, and uses the old ones for other fields.
pub fn field_ids(driver: Option<&str>) -> &'static [u32] {
    let mut numbers = driver.unwrap_or_default().split('.').map(|part| part.parse::<u32>().ok());
    let version = (numbers.next().flatten(), numbers.next().flatten());
    if version >= (Some(580), Some(82)) {
        &[74, 75, 269, 270, 271]
    } else if version.0 >= Some(575) {
        &[74, 75, 251, 252, 253]
    } else {
        &[74, 75]
    }
}

#[derive(Debug, Default)]
struct ThrottleCounter {
    counter: Counter,
    /// Milliseconds that did not fit into the last interval.
    carried: f64,
}

impl ThrottleCounter {
    fn mean(&mut self, metric: Metric, total: Option<u64>, to: BootMs) -> Option<IntervalMean> {
        let carried = std::mem::take(&mut self.carried);
        let (from, nanoseconds) = self.counter.advance(to, total?)?;
        let growth = nanoseconds as f64 / 1e6;
        let passed = (to - from).0 as f64;
        if growth > passed + STEP_MILLIS {
            return None;
        }
        let slowed = (growth + carried).min(passed);
        self.carried = (growth + carried - slowed).min(STEP_MILLIS);
        Some(IntervalMean { metric, from, to, value: 1000.0 * slowed / passed, gauge: false })
    }
}

#[derive(Debug, Default)]
pub struct ThrottleMeter {
    power_cap: ThrottleCounter,
    heat: ThrottleCounter,
    software_heat: ThrottleCounter,
    hardware_heat: ThrottleCounter,
    power_brake: ThrottleCounter,
}

impl ThrottleMeter {
    /// `fraction_of_limit` is the highest power since the last call, divided by the limit.
    pub fn means(
        &mut self,
        totals: ThrottleTotals,
        fraction_of_limit: Option<f64>,
        now: BootMs,
    ) -> Vec<IntervalMean> {
        let Self { power_cap, heat, software_heat, hardware_heat, power_brake } = self;
        let mut capped = power_cap.mean(Metric::PowerThrottle, totals.power_cap, now);
        capped = capped.zip(fraction_of_limit).map(|(mean, fraction)| {
            if fraction >= NEAR_THE_CAP { mean } else { IntervalMean { value: 0.0, ..mean } }
        });
        // The two counters of each pair can run at the same time, so they are not added.
        let larger = |pair: [Option<IntervalMean>; 2]| {
            pair.into_iter().flatten().max_by(|a, b| a.value.total_cmp(&b.value))
        };
        let hot = larger([
            heat.mean(Metric::ThermalThrottle, totals.heat, now),
            software_heat.mean(Metric::ThermalThrottle, totals.software_heat, now),
        ]);
        let braked = larger([
            hardware_heat.mean(Metric::HardwareSlowdown, totals.hardware_heat, now),
            power_brake.mean(Metric::HardwareSlowdown, totals.power_brake, now),
        ]);
        [capped, hot, braked].into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cap_counts_only_near_the_limit_and_a_coarse_step_is_not_lost() {
        let mut meter = ThrottleMeter::default();
        let mut poll = |at: i64, total_millis: u64, fraction_of_limit: f64| {
            let totals = ThrottleTotals {
                power_cap: Some(total_millis * 1_000_000),
                ..ThrottleTotals::default()
            };
            meter.means(totals, Some(fraction_of_limit), BootMs(at)).first().map(|mean| mean.value)
        };
        assert_eq!(poll(0, 0, 1.0), None);
        assert_eq!(poll(15_000, 3900, 110.0 / 350.0), Some(0.0));
        assert_eq!(poll(15_500, 4900, 0.98), Some(1000.0));
        assert_eq!(poll(16_500, 4900, 0.98), Some(500.0));
    }
}

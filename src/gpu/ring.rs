//! Turns the driver's ring of recent samples into levels on our own clock.

use crate::model::{BootMs, Clocks, Level, Metric, Millis};

/// The driver promises this much of the past, and an instant reading stands for no more.
const REACH: Millis = Millis::seconds(10);
/// No card is known to sample more slowly.
const WIDEST_SPACING: Millis = Millis(1000);
/// Larger timestamps are Unix time; some drivers count from boot.
const YEAR_2000_US: u64 = 946_684_800_000_000;

#[derive(Debug)]
pub struct Ring {
    metric: Metric,
    covered: BootMs,
    spacing: Millis,
    /// Our clock minus the ring's, where that is not Unix time.
    offset: Option<i64>,
    /// It has been seen to take no samples while the GPU idles, as on GB10.
    sleeps: bool,
}

impl Ring {
    pub fn new(metric: Metric, now: BootMs) -> Self {
        Self { metric, covered: now, spacing: Millis(200), offset: None, sleeps: false }
    }

    /// What is new in the whole ring, given as microseconds and percent; `None` if there is no
    /// ring. The instant reading `gauge` fills in for a ring that has stopped.
    pub fn levels(
        &mut self,
        ring: Option<&[(u64, f64)]>,
        now: Clocks,
        gauge: impl FnOnce() -> Option<f64>,
    ) -> Vec<Level> {
        let samples = self.anchor(ring.unwrap_or_default(), now);
        let mut gaps: Vec<Millis> = samples.windows(2).map(|pair| pair[1].0 - pair[0].0).collect();
        gaps.sort_unstable();
        // The lower third, since a ring that sleeps has long gaps too.
        self.spacing = gaps
            .get(gaps.len() / 3)
            .map_or(self.spacing, |gap| (*gap).clamp(Millis(1), WIDEST_SPACING));

        let mut levels = Vec::new();
        let mut before: Option<BootMs> = None;
        for &(at, percent) in &samples {
            let from = before
                .filter(|before| (at - *before).0 <= 2 * self.spacing.0)
                .unwrap_or(at - self.spacing);
            if self.sleeps {
                self.push(&mut levels, now.boot - REACH, from, 0.0, true);
            }
            self.push(&mut levels, from, at, percent, false);
            before = Some(at);
        }
        if before.is_none_or(|newest| (now.boot - newest).0 > 3 * self.spacing.0)
            && let Some(percent) = gauge()
        {
            self.sleeps |= ring.is_some() && percent == 0.0;
            self.push(&mut levels, now.boot - REACH, now.boot, percent, true);
        }
        levels
    }

    fn anchor(&mut self, ring: &[(u64, f64)], now: Clocks) -> Vec<(BootMs, f64)> {
        let millis = |micros: u64| (micros / 1000).cast_signed();
        let Some(newest) = ring.iter().map(|sample| sample.0).max() else { return Vec::new() };
        let offset = if newest > YEAR_2000_US {
            now.boot.0 - now.wall.0
        } else {
            // The least lag ever seen is the truest; the extra millisecond follows a drift.
            let lag = now.boot.0 - millis(newest);
            *self.offset.insert(self.offset.map_or(lag, |least| lag.min(least + 1)))
        };
        let mut samples: Vec<(BootMs, f64)> = (ring.iter())
            .map(|(at, percent)| (BootMs(millis(*at) + offset), *percent))
            .filter(|(at, percent)| *at <= now.boot + Millis(2) && (0.0..=100.0).contains(percent))
            .collect();
        samples.sort_by_key(|sample| sample.0);
        samples
    }

    fn push(
        &mut self,
        levels: &mut Vec<Level>,
        from: BootMs,
        to: BootMs,
        percent: f64,
        gauge: bool,
    ) {
        // Two polls place one sample a millisecond apart, which is no gap.
        let from = if (from - self.covered).0 <= 2 { self.covered } else { from };
        if from >= to {
            return;
        }
        self.covered = to;
        match levels.last_mut() {
            Some(last) if (last.to, last.value, last.gauge) == (from, percent * 10.0, gauge) => {
                last.to = to
            }
            _ => levels.push(Level { metric: self.metric, from, to, value: percent * 10.0, gauge }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::UnixMs;

    const WALL: i64 = 1_800_000_000_000;

    /// Samples are milliseconds since boot, and percent.
    fn poll(
        ring: &mut Ring,
        epoch: i64,
        samples: Option<&[(i64, f64)]>,
        now: i64,
        gauge: f64,
    ) -> String {
        let samples = samples.map(|all| {
            all.iter()
                .map(|(at, percent)| ((epoch + at) as u64 * 1000, *percent))
                .collect::<Vec<_>>()
        });
        let levels = ring.levels(
            samples.as_deref(),
            Clocks { wall: UnixMs(WALL + now), boot: BootMs(now) },
            || Some(gauge),
        );
        let show = |level: &Level| {
            format!(
                "{}-{}:{}{}",
                level.from,
                level.to,
                level.value / 10.0,
                if level.gauge { "g" } else { "" }
            )
        };
        levels.iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn each_sample_counts_once_for_the_time_before_it() {
        for epoch in [WALL, 77_000] {
            let mut ring = Ring::new(Metric::Utilization, BootMs(100));
            let samples = [
                (0, 9.0),
                (200, 50.0),
                (400, 50.0),
                (600, 0.0),
                (800, 7.0),
                (2000, 8.0),
                (2200, 255.0),
            ];
            assert_eq!(
                poll(&mut ring, epoch, Some(&samples[..4]), 600, 1.0),
                "100-400:50 400-600:0"
            );
            assert_eq!(
                poll(&mut ring, epoch, Some(&samples), 2200, 1.0),
                "600-800:7 1800-2000:8",
                "a gap is unmeasured"
            );
        }
    }

    #[test]
    fn the_gauge_stands_in_for_a_missing_or_sleeping_ring() {
        let mut ring = Ring::new(Metric::Utilization, BootMs(0));
        assert_eq!(poll(&mut ring, WALL, None, 5000, 40.0), "0-5000:40g");
        assert_eq!(poll(&mut ring, WALL, None, 65_000, 40.0), "55000-65000:40g");
        assert_eq!(poll(&mut ring, WALL, Some(&[]), 70_000, 0.0), "65000-70000:0g");
        let woke = [(74_800, 90.0), (75_000, 90.0)];
        assert_eq!(
            poll(&mut ring, WALL, Some(&woke), 75_000, 90.0),
            "70000-74600:0g 74600-75000:90"
        );
    }

    #[test]
    fn samples_from_before_a_clock_step_are_left_out() {
        let mut ring = Ring::new(Metric::Utilization, BootMs(0));
        let samples = [(3_600_200, 100.0), (3_600_400, 100.0), (600, 5.0), (800, 5.0)];
        assert_eq!(poll(&mut ring, WALL, Some(&samples), 800, 1.0), "400-800:5");
    }
}

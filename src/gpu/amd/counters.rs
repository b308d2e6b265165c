//! Turns two readings of a card's metrics table into means over the time between them.

use super::table::{MetricsTable, Total, XgmiTotals};
use super::topology::KfdNode;
use crate::gpu::counter::MAX_INTERVAL;
use crate::gpu::traffic;
use crate::model::hardware::Traffic;
use crate::model::{BootMs, IntervalMean, Metric, Millis};

/// In table 1.3, no source confirms the scale of the busy counters.
const FIRST_REVISION_WITH_KNOWN_SCALE: u8 = 4;
const FIRMWARE_TIME_PER_TICK: f64 = 100_000.0;
/// The driver keeps a table for a moment, so readings this close together may be the same.
const MIN_INTERVAL: Millis = Millis(100);
/// The card's clock may differ from ours by these two together.
const MAX_CLOCK_ERROR: Millis = Millis(250);
const MAX_CLOCK_ERROR_FRACTION: f64 = 0.02;
/// The counters are rounded, and are not all updated in the same tick.
const MAX_EXCESS_TICKS: f64 = 5.0;
const MAX_EXCESS_FRACTION: f64 = 0.01;

/// A table, and the two moments between which the firmware made it.
#[derive(Clone, Debug)]
pub struct TableReading {
    pub table: MetricsTable,
    pub asked: BootMs,
    pub answered: BootMs,
}

impl TableReading {
    fn has_busy_counter(&self) -> bool {
        let table = &self.table;
        let has_clock = table.ticks.or(table.firmware_time).is_some();
        table.revision >= FIRST_REVISION_WITH_KNOWN_SCALE && table.busy.is_some() && has_clock
    }
}

/// What the counters say of the time since the last poll.
pub enum CounterOutcome {
    /// The card has no busy counter that sgpu can use.
    Absent,
    /// There is no recent earlier reading to compare with.
    Starting,
    /// The last reading was a moment ago, so the next poll will cover this time.
    TooSoon,
    /// The card's clock disagrees with ours, as it does across a reset.
    WrongClock,
    Grown(Box<Growth>),
}

#[derive(Debug, Default)]
pub struct Counters {
    last: Option<TableReading>,
}

impl Counters {
    pub fn advance(&mut self, reading: Option<TableReading>) -> CounterOutcome {
        let Some(later) = reading.filter(TableReading::has_busy_counter) else {
            self.last = None;
            return CounterOutcome::Absent;
        };
        if self.last.as_ref().is_some_and(|last| later.answered - last.answered < MIN_INTERVAL) {
            return CounterOutcome::TooSoon;
        }
        match self.last.replace(later.clone()) {
            Some(earlier) if later.answered - earlier.answered <= MAX_INTERVAL => {
                match Growth::between(earlier, later) {
                    Some(growth) => CounterOutcome::Grown(Box::new(growth)),
                    None => CounterOutcome::WrongClock,
                }
            }
            _ => CounterOutcome::Starting,
        }
    }
}

/// Two tables whose clock agrees with ours.
pub struct Growth {
    earlier: MetricsTable,
    later: MetricsTable,
    from: BootMs,
    to: BootMs,
    ticks: f64,
}

fn growth(earlier: Option<Total>, later: Option<Total>) -> Option<f64> {
    Some(later?.growth_since(earlier?) as f64)
}

/// A link that is in neither table does not exist. One that is in only one makes the sum unknown.
fn xgmi_bytes(earlier: XgmiTotals, later: XgmiTotals) -> Option<f64> {
    let mut links = earlier.into_iter().zip(later).filter(|link| *link != (None, None)).peekable();
    links.peek()?;
    links.map(|(earlier, later)| Some(1024.0 * growth(earlier, later)?)).sum()
}

impl Growth {
    fn between(earlier: TableReading, later: TableReading) -> Option<Self> {
        let firmware_time = growth(earlier.table.firmware_time, later.table.firmware_time);
        let ticks = growth(earlier.table.ticks, later.table.ticks)
            .or(firmware_time.map(|time| time / FIRMWARE_TIME_PER_TICK))?;
        let shortest = (later.asked - earlier.answered).0 as f64;
        let longest = (later.answered - earlier.asked).0 as f64;
        let error = MAX_CLOCK_ERROR.0 as f64 + MAX_CLOCK_ERROR_FRACTION * longest;
        if ticks < 1.0 || ticks < shortest - error || ticks > longest + error {
            return None;
        }
        Some(Self {
            from: earlier.answered,
            to: later.answered,
            earlier: earlier.table,
            later: later.table,
            ticks,
        })
    }

    /// Gives None if the counter has grown faster than is possible.
    fn mean(&self, metric: Metric, active_ticks: f64) -> Option<IntervalMean> {
        if active_ticks > (1.0 + MAX_EXCESS_FRACTION) * self.ticks + MAX_EXCESS_TICKS {
            return None;
        }
        let value = 1000.0 * (active_ticks / self.ticks).min(1.0);
        Some(IntervalMean { metric, from: self.from, to: self.to, value, gauge: false })
    }

    pub fn utilization(&self) -> Option<IntervalMean> {
        self.mean(Metric::Utilization, growth(self.earlier.busy, self.later.busy)? / 100.0)
    }

    pub fn memory_activity(&self) -> Option<IntervalMean> {
        let percent_ticks = growth(self.earlier.memory_busy, self.later.memory_busy)?;
        self.mean(Metric::MemoryActivity, percent_ticks / 100.0)
    }

    /// A partition's utilization is the mean of its dies'.
    pub fn partition_utilization(&self, node: &KfdNode) -> Option<IntervalMean> {
        let dies = |table: &MetricsTable| table.busy_by_die.of_partition(node.partition, node.dies);
        let mut sum = 0.0;
        for (earlier, later) in dies(&self.earlier)?.into_iter().zip(dies(&self.later)?) {
            let active_ticks = later.growth_since(earlier) as f64 / 100.0;
            sum += self.mean(Metric::Utilization, active_ticks)?.value;
        }
        let value = sum / f64::from(node.dies);
        Some(IntervalMean { value, ..self.mean(Metric::Utilization, 0.0)? })
    }

    /// Gives the traffic over all xGMI links: as rates, and as the mean that is stored.
    pub fn peer_traffic(&self) -> Option<(Traffic, IntervalMean)> {
        let sent = xgmi_bytes(self.earlier.xgmi_written, self.later.xgmi_written)?;
        let received = xgmi_bytes(self.earlier.xgmi_read, self.later.xgmi_read)?;
        let traffic = traffic::of_bytes([sent, received], self.to - self.from)?;
        Some((traffic, traffic.to_mean(Metric::PeerTraffic, self.from, self.to)))
    }

    /// Gives the part of the time in which the card was slowed, for each cause that is known.
    pub fn throttling(&self) -> Vec<IntervalMean> {
        let earlier = self.earlier.throttled;
        let later = self.later.throttled;
        let part = |metric, earlier, later| self.mean(metric, growth(earlier, later)?);
        // Several parts can be too hot at the same time, so their counters are not added.
        let heat = (earlier.heat.into_iter().zip(later.heat))
            .filter_map(|(earlier, later)| part(Metric::ThermalThrottle, earlier, later))
            .max_by(|a, b| a.value.total_cmp(&b.value));
        let power = part(Metric::PowerThrottle, earlier.power, later.power);
        let signal = part(Metric::HardwareSlowdown, earlier.external_signal, later.external_signal);
        [power, heat, signal].into_iter().flatten().collect()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// A reading of table 1.8 at a moment of our clock. Both counters have 32 bits.
    pub fn reading(at: i64, ticks: u64, busy: u64) -> Option<TableReading> {
        let total = |value: u64| Some(Total { value: value % (1 << 32), bits: 32 });
        let table = MetricsTable {
            revision: 8,
            ticks: total(ticks),
            busy: total(busy),
            ..MetricsTable::default()
        };
        Some(TableReading { table, asked: BootMs(at), answered: BootMs(at) })
    }

    #[test]
    fn a_wrap_is_counted_and_a_reset_is_not() {
        let wrap = 1 << 32;
        let mut counters = Counters::default();
        let mut poll = |at, ticks, busy| match counters.advance(reading(at, ticks, busy)) {
            CounterOutcome::Grown(growth) => format!("{:?}", growth.utilization().map(|m| m.value)),
            CounterOutcome::Absent => "absent".to_owned(),
            CounterOutcome::Starting => "starting".to_owned(),
            CounterOutcome::TooSoon => "too soon".to_owned(),
            CounterOutcome::WrongClock => "wrong clock".to_owned(),
        };
        assert_eq!(poll(0, wrap - 2000, wrap - 1000), "starting");
        assert_eq!(poll(20, wrap - 2000, wrap - 1000), "too soon");
        assert_eq!(poll(5000, wrap + 3000, wrap + 149_000), "Some(300.0)");
        assert_eq!(poll(10_000, 800, 40_000), "wrong clock", "the card was reset");
        assert_eq!(poll(15_000, 5800, 30_000), "None", "the busy counter went backwards");
        assert_eq!(poll(20_000, 5800, 30_000), "wrong clock", "the table is frozen");
        assert_eq!(poll(90_000, 75_800, 30_000), "starting");
    }
}

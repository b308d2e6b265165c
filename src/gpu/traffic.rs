//! Rates of traffic, from a link's counters of data sent and received.

use super::counter::Counter;
use crate::model::hardware::Traffic;
use crate::model::{BootMs, Millis};

const BYTES_PER_MIB: f64 = 1024.0 * 1024.0;
/// This is several times the speed of the fastest link. A counter that grows faster has jumped.
const MAX_MIB_PER_SECOND: f64 = 8.0 * 1024.0 * 1024.0;

/// Takes rates in MiB/s, and gives None unless a real link could have them.
pub fn checked(sent: f64, received: f64) -> Option<Traffic> {
    let is_possible = |rate: f64| (0.0..=MAX_MIB_PER_SECOND).contains(&rate);
    (is_possible(sent) && is_possible(received)).then_some(Traffic { sent, received })
}

/// Takes the bytes that were sent and received in some time.
pub fn of_bytes(bytes: [f64; 2], time: Millis) -> Option<Traffic> {
    let [sent, received] = bytes.map(|bytes| bytes / BYTES_PER_MIB / time.as_seconds());
    checked(sent, received)
}

#[derive(Debug)]
pub struct TrafficMeter {
    bytes_per_count: f64,
    sent: Counter,
    received: Counter,
}

impl TrafficMeter {
    pub fn new(bytes_per_count: f64) -> Self {
        Self { bytes_per_count, sent: Counter::default(), received: Counter::default() }
    }

    /// Gives the time of the last reading, and the mean rates since then. A counter that fell has
    /// wrapped or was reset. The two cannot be told apart, so that interval is unknown.
    pub fn advance(&mut self, now: BootMs, sent: u64, received: u64) -> Option<(BootMs, Traffic)> {
        let growths = [self.sent.advance(now, sent), self.received.advance(now, received)];
        let [Some((since, sent)), Some((_, received))] = growths else { return None };
        let bytes = [sent, received].map(|count| count as f64 * self.bytes_per_count);
        Some((since, of_bytes(bytes, now - since)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reset_or_a_jump_gives_no_rate() {
        let mut meter = TrafficMeter::new(1024.0);
        for (case, second, kib, expected) in [
            ("the first reading", 0, 1024, None),
            ("50 MiB in 10 s", 10, 51 * 1024, Some(5.0)),
            ("a reset", 20, 0, None),
            ("no traffic", 30, 0, Some(0.0)),
            ("a jump", 40, 1 << 60, None),
        ] {
            let traffic = meter.advance(BootMs(second * 1000), kib, 0);
            assert_eq!(traffic.map(|(_, traffic)| traffic.sent), expected, "{case}");
        }
    }
}

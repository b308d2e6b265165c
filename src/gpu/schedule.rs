//! Decides which polls also take the readings that cost too much for every poll.

use serde::{Deserialize, Serialize};

use super::protocol::PollReason;
use crate::model::{Millis, UnixMs};

/// Counters of traffic are read once for each stored sample, and at least this often.
const MAX_TRAFFIC_INTERVAL: Millis = Millis::seconds(10);
/// With the default settings, this makes one reading of the hardware's state each minute.
const TRAFFIC_READINGS_PER_STATE: i64 = 6;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PollPlan {
    pub reason: PollReason,
    pub reads_traffic: bool,
    /// A card reads its hardware's state if its last such reading is this old.
    pub hardware_interval: Millis,
}

pub struct ReadingSchedule {
    traffic_interval: Millis,
    /// The start of the interval in which the last poll was.
    last_interval: Option<UnixMs>,
}

impl ReadingSchedule {
    pub fn new(sampling_interval: Millis) -> Self {
        Self { traffic_interval: sampling_interval.min(MAX_TRAFFIC_INTERVAL), last_interval: None }
    }

    /// Traffic is read by the first poll of each interval, which completes the sample before it. It
    /// is also read when a job starts or ends, so that the job gets only its own.
    pub fn plan(&mut self, reason: PollReason, now: UnixMs) -> PollPlan {
        let interval = Some(now.floor(self.traffic_interval));
        let is_new_interval = std::mem::replace(&mut self.last_interval, interval) != interval;
        PollPlan {
            reason,
            reads_traffic: is_new_interval || reason == PollReason::HoldBoundary,
            hardware_interval: Millis(TRAFFIC_READINGS_PER_STATE * self.traffic_interval.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::PollReason::{HoldBoundary, Routine};
    use super::*;

    #[test]
    fn traffic_is_read_once_in_each_interval_and_at_the_edges_of_jobs() {
        let mut schedule = ReadingSchedule::new(Millis::seconds(10));
        let polls = [
            (500, Routine),
            (5500, Routine),
            (7000, HoldBoundary),
            (7500, Routine),
            (10_500, Routine),
        ];
        let reads = polls.map(|(at, reason)| schedule.plan(reason, UnixMs(at)).reads_traffic);
        assert_eq!(reads, [true, false, true, false, true]);
    }
}

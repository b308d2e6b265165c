//! When to ask Slurm's controller, which the whole site shares: soon after a change, in one
//! round, with jitter, and less often when it is slow or down.

use crate::model::{BootMs, Millis};

const LEAST_GAP: Millis = Millis::seconds(2);
const NOT_SOON: Millis = Millis(3650 * Millis::DAY.0);
const MAX_BACKOFF: Millis = Millis::seconds(30);

#[derive(Debug)]
pub struct PollSchedule {
    interval: Millis,
    relieved: bool,
    /// `None` while a question is out.
    next: Option<BootMs>,
    /// Not before this, whatever happens.
    earliest: BootMs,
    changed_meanwhile: bool,
    /// Grows while answers fail, or do not bring what is awaited.
    patience: Millis,
}

impl PollSchedule {
    pub fn new(interval: Millis, now: BootMs) -> Self {
        Self {
            interval,
            relieved: false,
            next: Some(now),
            earliest: now,
            changed_meanwhile: false,
            patience: LEAST_GAP,
        }
    }

    pub fn next(&self) -> Option<BootMs> {
        self.next
    }

    /// While `relieved`, someone else watches for changes, and only those are a reason to ask.
    pub fn relieve(&mut self, relieved: bool, now: BootMs) {
        if std::mem::replace(&mut self.relieved, relieved) && !relieved {
            self.next = self.next.map(|next| next.min((now + self.interval).max(self.earliest)));
        }
    }

    pub fn asked(&mut self) {
        (self.next, self.changed_meanwhile) = (None, false);
    }

    pub fn changed(&mut self, now: BootMs) {
        let soon = (now + Millis(fastrand::i64(100..600))).max(self.earliest);
        self.next = self.next.map(|next| next.min(soon));
        self.changed_meanwhile = true;
    }

    /// `took` is the time of one call. `awaited` means that some run still lacks its name or its final state.
    pub fn answered(&mut self, now: BootMs, took: Millis, succeeded: bool, awaited: bool) {
        let jitter = |time: Millis| Millis(time.0 * fastrand::i64(85..=115) / 100);
        if succeeded && (self.changed_meanwhile || !awaited) {
            self.patience = LEAST_GAP;
        }
        let gap = if succeeded {
            Millis(10 * took.0).max(LEAST_GAP.min(self.interval))
        } else {
            self.patience
        };
        let wanted = if succeeded && !awaited && !self.changed_meanwhile {
            if self.relieved { NOT_SOON } else { self.interval }
        } else {
            self.patience.min(self.interval)
        };
        self.earliest = now + gap.min(MAX_BACKOFF);
        self.next = Some(self.earliest.max(now + jitter(wanted)));
        if awaited || !succeeded {
            self.patience = Millis(2 * self.patience.0).min(MAX_BACKOFF);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(poll_schedule: &mut PollSchedule, took: i64, succeeded: bool, awaited: bool) -> i64 {
        poll_schedule.asked();
        poll_schedule.answered(BootMs(0), Millis(took), succeeded, awaited);
        poll_schedule.next().unwrap().0
    }

    #[test]
    fn a_slow_or_failing_controller_is_asked_less_often() {
        let mut poll_schedule = PollSchedule::new(Millis::seconds(10), BootMs(0));
        assert!((8500..=11_500).contains(&wait(&mut poll_schedule, 20, true, false)));
        poll_schedule.changed(BootMs(0));
        assert_eq!(poll_schedule.next(), Some(BootMs(2000)), "a burst of hooks is one question");
        assert!(wait(&mut poll_schedule, 20, true, true) <= 2300);
        assert_eq!(wait(&mut poll_schedule, 2500, true, false), 25_000);
        let waits = [(); 6].map(|()| wait(&mut poll_schedule, 20, false, false));
        assert!(waits.is_sorted() && waits[0] <= 2300 && waits[5] == 30_000, "{waits:?}");
        poll_schedule.changed(BootMs(0));
        assert_eq!(poll_schedule.next(), Some(BootMs(30_000)));
    }
}

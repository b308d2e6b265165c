//! The collector's time. It stores no dates of its own, so a correction only moves the clock by
//! which it answers, reports and expires.

use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::Result;
use tokio::sync::watch;

use crate::accounting::timebase::Timebase;
use crate::accounting::timekeeper::{
    ClockReading, Confidence, SAME_TIME, ServiceTime, Timekeeper, Witness,
};
use crate::config::Config;
use crate::model::replication::Batch;
use crate::model::{BootMs, Clocks, Millis, UnixMs};
use crate::slurm::controller_clock;
use crate::store::Store;
use crate::sys::clock;

/// Slurm's clock is read this often while it is needed.
const READ_SLURM_EVERY: Millis = Millis::seconds(15);

pub struct CollectorTime {
    timebase: Timebase,
    keeper: Timekeeper,
    pub boot_id: Option<String>,
    slurm_requests: Sender<()>,
    slurm_readings: Receiver<ClockReading>,
    slurm_due: BootMs,
    published: watch::Sender<ServiceTime>,
}

impl CollectorTime {
    /// The store's newest record is the first witness: a clock far from it is in doubt.
    pub fn start(config: &Config, store: &Store) -> Result<Self> {
        let now = clock::both();
        let jump = store.last_sign_of_life()?.map_or(Millis::ZERO, |last| now.wall - last);
        let (readings, slurm_readings) = mpsc::channel();
        let forward = move |reading: Option<ClockReading>| {
            if let Some(reading) = reading {
                let _ = readings.send(reading);
            }
        };
        let mut time = Self {
            timebase: Timebase::start(now, UnixMs::EPOCH),
            keeper: Timekeeper::new(Confidence::default().after_jump(jump, now.boot), now),
            boot_id: clock::boot_id(),
            slurm_requests: controller_clock::start_reader(&config.slurm, forward),
            slurm_readings,
            slurm_due: now.boot,
            published: watch::Sender::default(),
        };
        time.review();
        Ok(time)
    }

    pub fn subscribe(&self) -> watch::Receiver<ServiceTime> {
        self.published.subscribe()
    }

    pub fn now(&self) -> UnixMs {
        self.timebase.at(clock::boot())
    }

    /// A batch is let in only if its sender's wall clock is within five minutes of ours.
    pub fn hear(&mut self, batch: &Batch, let_in: Clocks) {
        if batch.boot_id != self.boot_id {
            self.keeper.hear(ClockReading {
                witness: Witness::Peer,
                time: let_in.wall,
                read_at: let_in.boot,
                is_another_host: true,
            });
        }
    }

    pub fn review(&mut self) {
        self.slurm_readings.try_iter().for_each(|reading| self.keeper.hear(reading));
        let now = clock::both();
        let wall_lead = now.wall - self.timebase.at(now.boot);
        if let Some(correction) = self.keeper.review(self.timebase, now) {
            tracing::warn!("the collector's time moves by {:+.0} s", correction.by.as_seconds());
            self.timebase.origin = self.timebase.origin + correction.by;
            // If a witness has confirmed it, the next review clears the doubt.
            self.keeper.confidence = self.keeper.confidence.after_jump(correction.by, now.boot);
        } else if wall_lead.abs() <= SAME_TIME {
            self.timebase = Timebase::start(now, UnixMs::EPOCH);
        }
        if now.boot >= self.slurm_due && self.keeper.needs_slurm(self.timebase, now) {
            self.slurm_due = now.boot + READ_SLURM_EVERY;
            let _ = self.slurm_requests.send(());
        }
        let time = self.keeper.describe(self.timebase, now, "the collector");
        if time.faults.len() > self.published.borrow().faults.len() {
            time.faults.iter().for_each(|fault| tracing::warn!("{fault}"));
        }
        self.published.send_replace(time);
    }
}

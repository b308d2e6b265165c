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
const SLURM_CLOCK_INTERVAL: Millis = Millis::seconds(15);

pub struct CollectorTime {
    timebase: Timebase,
    timekeeper: Timekeeper,
    pub boot_id: Option<String>,
    slurm_requests: Sender<()>,
    slurm_readings: Receiver<ClockReading>,
    next_slurm_read: BootMs,
    published: watch::Sender<ServiceTime>,
}

impl CollectorTime {
    /// The clock is first compared with the store's newest record. If they are far apart, the time
    /// is in doubt.
    pub fn start(config: &Config, store: &Store) -> Result<Self> {
        let now = clock::both();
        let jump = store.last_batch_time()?.map_or(Millis::ZERO, |last| now.wall - last);
        let (readings, slurm_readings) = mpsc::channel();
        let forward = move |reading: Option<ClockReading>| {
            if let Some(reading) = reading {
                let _ = readings.send(reading);
            }
        };
        let mut time = Self {
            timebase: Timebase::start(now, UnixMs::EPOCH),
            timekeeper: Timekeeper::new(Confidence::default().after_jump(jump, now.boot), now),
            boot_id: clock::boot_id(),
            slurm_requests: controller_clock::start_reader(&config.slurm, forward),
            slurm_readings,
            next_slurm_read: now.boot,
            published: watch::Sender::default(),
        };
        time.check_clock();
        Ok(time)
    }

    pub fn subscribe(&self) -> watch::Receiver<ServiceTime> {
        self.published.subscribe()
    }

    pub fn now(&self) -> UnixMs {
        self.timebase.at(clock::boot())
    }

    /// A batch passes authentication only if its sender's wall clock is within five minutes of the
    /// collector's. So a batch from another host confirms the collector's clock.
    pub fn note_batch(&mut self, batch: &Batch, received_at: Clocks) {
        if batch.boot_id != self.boot_id {
            self.timekeeper.add_reading(ClockReading {
                witness: Witness::Peer,
                time: received_at.wall,
                read_at: received_at.boot,
                is_another_host: true,
            });
        }
    }

    /// Compares the clocks, corrects the time if necessary, and publishes it.
    pub fn check_clock(&mut self) {
        for reading in self.slurm_readings.try_iter() {
            self.timekeeper.add_reading(reading);
        }
        let now = clock::both();
        let wall_lead = now.wall - self.timebase.at(now.boot);
        if let Some(correction) = self.timekeeper.compare_clocks(self.timebase, now) {
            tracing::warn!(
                "the collector's time was {} the right time, and has been corrected",
                (Millis::ZERO - correction.by).to_lead_text()
            );
            self.timebase.origin = self.timebase.origin + correction.by;
            // If another host has confirmed the step, the next check clears the doubt.
            self.timekeeper.confidence =
                self.timekeeper.confidence.after_jump(correction.by, now.boot);
        } else if wall_lead.abs() <= SAME_TIME {
            self.timebase = Timebase::start(now, UnixMs::EPOCH);
        }
        if now.boot >= self.next_slurm_read && self.timekeeper.needs_slurm(self.timebase, now) {
            self.next_slurm_read = now.boot + SLURM_CLOCK_INTERVAL;
            let _ = self.slurm_requests.send(());
        }
        let time = self.timekeeper.describe(self.timebase, now, "the collector");
        if time.faults.len() > self.published.borrow().faults.len() {
            for fault in &time.faults {
                tracing::warn!("{fault}");
            }
        }
        self.published.send_replace(time);
    }
}

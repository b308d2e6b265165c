//! Records why jobs wait, from the listings of the queue that the service makes anyway.

use std::sync::mpsc::{self, Receiver, SyncSender};

use anyhow::Result;

use super::Tasks;
use crate::accounting::queue_waits::UnsavedWaits;
use crate::model::waiting::QueueListing;
use crate::model::{BootMs, Clocks, Millis};

const SAVE_INTERVAL: Millis = Millis::seconds(300);
/// While the scheduler is busy with a report, this many listings wait for it. Later ones are lost.
const MAX_UNREAD_LISTINGS: usize = 64;

/// Makes the channel on which the thread that polls Slurm passes its listings to the scheduler.
pub fn listing_channel() -> (SyncSender<QueueListing>, Receiver<QueueListing>) {
    mpsc::sync_channel(MAX_UNREAD_LISTINGS)
}

pub(super) struct WaitRecorder {
    listings: Receiver<QueueListing>,
    unsaved: UnsavedWaits,
    next_save: BootMs,
}

impl WaitRecorder {
    pub fn new(listings: Receiver<QueueListing>, interval: Millis) -> Self {
        Self { listings, unsaved: UnsavedWaits::new(interval), next_save: BootMs(0) }
    }

    pub fn record(&mut self, tasks: &Tasks) -> Result<()> {
        let now = tasks.tick_began;
        for QueueListing { at, waiting } in self.listings.try_iter() {
            self.unsaved.add(Clocks { wall: now.wall + (at - now.boot), boot: at }, waiting);
        }
        if now.boot < self.next_save || self.unsaved.watched().is_empty() {
            return Ok(());
        }
        tasks.store.write(|| match tasks.listed_cluster()? {
            Some(cluster) => tasks.store.add_queue_waits(&cluster, &self.unsaved),
            None => Ok(()),
        })?;
        self.unsaved.clear();
        // The first saves come sooner, so that a new installation has something to show.
        self.next_save = now.boot + SAVE_INTERVAL.min(now.boot - tasks.started);
        Ok(())
    }
}

impl Tasks<'_> {
    /// The cluster whose queue this service lists.
    fn listed_cluster(&self) -> Result<Option<String>> {
        if self.is_daemon() {
            return Ok(self.store.epochs()?.pop().map(|epoch| epoch.cluster));
        }
        Ok(self.collector_cluster())
    }
}

//! The messages that other threads send to the recording loop.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::Result;

use crate::accounting::timekeeper::ClockReading;
use crate::daemon::workers::container_scanner::ScanResult;
use crate::daemon::workers::slurm_poller::PollResult;
use crate::model::health::ProblemId;
use crate::model::replication::Ack;
use crate::model::{BootMs, SlurmSettings};
use crate::slurm::conf::SlurmConf;

const REFRESH_TIMEOUT: Duration = Duration::from_millis(300);

pub enum Event {
    /// A Prolog or an Epilog has written a file in the spool.
    HookWritten,
    SlurmPolled {
        result: Box<PollResult>,
    },
    /// `reading` is `None` if the controller's clock could not be read.
    SlurmClockRead {
        reading: Option<ClockReading>,
    },
    SlurmSettingsRead {
        settings: SlurmSettings,
    },
    SlurmConfChanged {
        conf: SlurmConf,
    },
    ContainersScanned {
        result: Box<ScanResult>,
    },
    /// Poll the GPUs, unless that was just done, and then reply on `done`.
    Refresh {
        scope: RefreshScope,
        done: Sender<()>,
    },
    /// The collector has answered a batch. `received_at` is by this node's boot clock.
    BatchAcknowledged {
        ack: Box<Ack>,
        received_at: BootMs,
    },
    PushFailed {
        reason: String,
    },
    /// The collector's history of the epoch with this token is not this node's history of it.
    EpochDiverged {
        token: String,
    },
    /// Close the GPUs, so that an admin can reset or repartition them.
    ReleaseGpus {
        done: Sender<Result<()>>,
    },
    ResumeGpus {
        done: Sender<Result<()>>,
    },
    /// An admin has acknowledged this many occurrences of each of these faults.
    AcknowledgeFaults {
        faults: Vec<(ProblemId, i64)>,
        done: Sender<()>,
    },
    /// A query has found the database damaged.
    DatabaseDamaged,
    Stop,
}

#[derive(Clone, Copy, PartialEq)]
pub enum RefreshScope {
    Readings,
    /// Also commit the ledger up to the new readings.
    ReadingsAndLedger,
}

/// Asks the loop for a refresh, and returns when it is done or after a short timeout.
pub fn refresh(engine: &Sender<Event>, scope: RefreshScope) {
    let (done, finished) = mpsc::channel();
    // If the loop is busy or has ended, the caller goes on with what was published before.
    let _ = engine.send(Event::Refresh { scope, done });
    let _ = finished.recv_timeout(REFRESH_TIMEOUT);
}

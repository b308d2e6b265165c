//! The thread that waits for the container engines, so that the recording never does.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use crate::config::Containers;
use crate::daemon::engine::Event;
use crate::host::container::{ContainerScan, ContainerScanner};
use crate::model::BootMs;
use crate::sys::clock;

const INTERVAL: Duration = Duration::from_secs(30);
/// A burst of reasons, or of users' questions, is one survey.
const LEAST_GAP: Duration = Duration::from_secs(1);

/// Asks for a survey. Whoever holds the other end learns when the daemon has taken it.
pub type Nudge = Option<Sender<()>>;

pub struct Surveyed {
    pub survey: ContainerScan,
    pub began: BootMs,
    pub waiting: Vec<Nudge>,
}

pub fn start(settings: Containers, signals: Sender<Event>) -> Sender<Nudge> {
    let (nudges, incoming) = mpsc::channel();
    std::thread::spawn(move || {
        let mut surveyor = ContainerScanner::default();
        let mut first: Nudge = None;
        loop {
            let (waiting, began, last) = (
                [first].into_iter().chain(incoming.try_iter()).collect(),
                clock::boot(),
                Instant::now(),
            );
            let surveyed = Surveyed { survey: surveyor.scan(&settings), began, waiting };
            first = match signals
                .send(Event::Containers(Box::new(surveyed)))
                .map(|()| incoming.recv_timeout(INTERVAL))
            {
                Err(_) | Ok(Err(RecvTimeoutError::Disconnected)) => return,
                Ok(nudge) => nudge.ok().flatten(),
            };
            std::thread::sleep(LEAST_GAP.saturating_sub(last.elapsed()));
        }
    });
    nudges
}

/// Returns when the daemon's list is new, or that takes too long.
pub fn freshen(nudges: &Sender<Nudge>) {
    let (done, taken) = mpsc::channel();
    let _ = nudges.send(Some(done));
    let _ = taken.recv_timeout(2 * LEAST_GAP);
}

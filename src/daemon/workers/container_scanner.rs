//! The thread that waits for the container engines, so that the recording loop never does.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use crate::config::Containers;
use crate::daemon::engine::Event;
use crate::host::container::{ContainerScan, ContainerScanner};
use crate::model::BootMs;
use crate::sys::clock;

const INTERVAL: Duration = Duration::from_secs(30);
/// Scans begin at least this far apart, so that a burst of requests causes only one.
const MIN_GAP: Duration = Duration::from_secs(1);

pub struct ScanRequest {
    /// The recording loop replies here when it has applied the scan.
    pub done: Option<Sender<()>>,
}

pub struct ScanResult {
    pub scan: ContainerScan,
    pub started: BootMs,
    /// The requests that this scan answers.
    pub requests: Vec<ScanRequest>,
}

pub fn start(settings: Containers, events: Sender<Event>) -> Sender<ScanRequest> {
    let (requests, incoming) = mpsc::channel();
    std::thread::spawn(move || run(&settings, &incoming, &events));
    requests
}

fn run(settings: &Containers, incoming: &Receiver<ScanRequest>, events: &Sender<Event>) {
    let mut scanner = ContainerScanner::default();
    let mut requests = Vec::new();
    loop {
        requests.extend(incoming.try_iter());
        let started = clock::boot();
        let timer = Instant::now();
        let result = Box::new(ScanResult { scan: scanner.scan(settings), started, requests });
        if events.send(Event::ContainersScanned { result }).is_err() {
            return;
        }
        requests = match incoming.recv_timeout(INTERVAL) {
            Ok(request) => vec![request],
            Err(RecvTimeoutError::Timeout) => Vec::new(),
            Err(RecvTimeoutError::Disconnected) => return,
        };
        std::thread::sleep(MIN_GAP.saturating_sub(timer.elapsed()));
    }
}

/// Asks for a scan, and returns when the daemon has applied it or after a short timeout.
pub fn refresh(requests: &Sender<ScanRequest>) {
    let (done, applied) = mpsc::channel();
    // If the scan is slow, the caller goes on with the containers that are already known.
    let _ = requests.send(ScanRequest { done: Some(done) });
    let _ = applied.recv_timeout(2 * MIN_GAP);
}

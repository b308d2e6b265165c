//! The state and the counters of the node's InfiniBand ports.
//!
//! Each read asks the adapter's firmware, and can take a minute if that has failed. So a thread of
//! its own reads them, and nothing waits for it.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};

use super::error_counter::ErrorCounter;
use super::sysfs::{entries, read_from_start, read_text, to_number, to_text};
use super::traffic::TrafficMeter;
use crate::model::hardware::InfinibandPort;
use crate::model::{BootMs, Millis};
use crate::sys::clock;

const ADAPTERS: &str = "/sys/class/infiniband";
const LIST_PORTS_EVERY: Millis = Millis::seconds(60);
/// The state of the ports is unknown if the thread has not answered for this long.
const MAX_AGE: Millis = Millis::seconds(30);
/// The counters of data count words of four bytes.
const BYTES_PER_WORD: f64 = 4.0;
/// A counter does not wrap, but stays at its highest value. Only old adapters stop counting data.
const FULL_DATA_COUNTER: u64 = u32::MAX as u64;
const FULL_LINK_DOWNED: u64 = u8::MAX as u64;
const FULL_SYMBOL_ERROR: u64 = u16::MAX as u64;

struct PortsReading {
    at: BootMs,
    ports: Vec<InfinibandPort>,
}

pub struct InfinibandReader {
    requests: SyncSender<()>,
    readings: Receiver<PortsReading>,
    latest: Option<PortsReading>,
}

impl InfinibandReader {
    /// The thread ends when the reader is dropped.
    pub fn start() -> Self {
        let (requests, incoming) = mpsc::sync_channel(1);
        let (answers, readings) = mpsc::channel();
        std::thread::spawn(move || {
            let mut ports = Ports::new(Path::new(ADAPTERS));
            for () in incoming {
                // Nobody listens only when no more requests can come.
                let _ = answers.send(ports.read(clock::boot()));
            }
        });
        Self { requests, readings, latest: None }
    }

    pub fn request_reading(&self) {
        // One waiting request is enough for a thread that is hung.
        let _ = self.requests.try_send(());
    }

    /// Returns the ports as they were last read.
    pub fn ports(&mut self) -> Vec<InfinibandPort> {
        self.latest = self.readings.try_iter().last().or(self.latest.take());
        let fresh = self.latest.as_ref().filter(|reading| clock::boot() - reading.at <= MAX_AGE);
        fresh.map(|reading| reading.ports.clone()).unwrap_or_default()
    }
}

struct Ports {
    folder: PathBuf,
    listed_at: Option<BootMs>,
    /// The ports, by their adapter's name and their number.
    ports: BTreeMap<(String, u32), Port>,
}

impl Ports {
    fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), listed_at: None, ports: BTreeMap::new() }
    }

    /// Ethernet ports are in the same folder, and are left out.
    fn list(&mut self) {
        let mut known = std::mem::take(&mut self.ports);
        for (adapter, folder) in entries(&self.folder) {
            for (number, folder) in entries(&folder.join("ports")) {
                let Ok(number) = number.parse() else { continue };
                let name = (adapter.clone(), number);
                if let Some(port) = known.remove(&name).or_else(|| Port::open(&folder)) {
                    self.ports.insert(name, port);
                }
            }
        }
    }

    fn read(&mut self, now: BootMs) -> PortsReading {
        if self.listed_at.is_none_or(|at| now - at >= LIST_PORTS_EVERY) {
            self.list();
            self.listed_at = Some(now);
        }
        let ports = self.ports.iter_mut().map(|((adapter, number), port)| InfinibandPort {
            adapter: adapter.clone(),
            number: *number,
            ..port.read(now)
        });
        PortsReading { at: now, ports: ports.collect() }
    }
}

/// A file that stays open, since opening it costs more than reading it.
struct PortFile {
    path: PathBuf,
    file: Option<File>,
}

impl PortFile {
    fn read(&mut self) -> Option<Vec<u8>> {
        // After a failure the file is opened again, because the driver may have replaced it.
        let file = self.file.take().or_else(|| File::open(&self.path).ok())?;
        let bytes = read_from_start(&file).ok()?;
        self.file = Some(file);
        Some(bytes)
    }

    /// A counter that is `full` no longer counts, so it is unknown.
    fn count(&mut self, full: u64) -> Option<u64> {
        to_number(&self.read()?).ok().filter(|count| *count != full)
    }
}

struct Port {
    state: PortFile,
    sent: PortFile,
    received: PortFile,
    link_downed: PortFile,
    symbol_error: PortFile,
    was_active: bool,
    traffic: TrafficMeter,
    link_failures: ErrorCounter,
    symbol_errors: ErrorCounter,
}

impl Port {
    fn open(folder: &Path) -> Option<Self> {
        if read_text(&folder.join("link_layer")).ok()? != "InfiniBand" {
            return None;
        }
        let file = |name: &str| PortFile { path: folder.join(name), file: None };
        Some(Self {
            state: file("state"),
            sent: file("counters/port_xmit_data"),
            received: file("counters/port_rcv_data"),
            link_downed: file("counters/link_downed"),
            symbol_error: file("counters/symbol_error"),
            was_active: false,
            traffic: TrafficMeter::new(BYTES_PER_WORD),
            link_failures: ErrorCounter::default(),
            symbol_errors: ErrorCounter::default(),
        })
    }

    /// The file has a number and a name, such as `4: ACTIVE`. State 5 is a brief part of state 4.
    fn is_active(&mut self) -> Option<bool> {
        let state = to_text(&self.state.read()?);
        let number: u32 = state.split_once(':')?.0.parse().ok()?;
        Some(matches!(number, 4 | 5))
    }

    fn read(&mut self, now: BootMs) -> InfinibandPort {
        let is_active = self.is_active();
        self.was_active |= is_active == Some(true);
        let mut port =
            InfinibandPort { is_active, was_active: self.was_active, ..InfinibandPort::default() };
        // The counters of a port that is not in use are not worth their cost.
        if !self.was_active {
            return port;
        }
        let words = self.sent.count(FULL_DATA_COUNTER).zip(self.received.count(FULL_DATA_COUNTER));
        let traffic = words.and_then(|(sent, received)| self.traffic.advance(now, sent, received));
        port.traffic = traffic.map(|(_, traffic)| traffic);
        port.link_downed =
            self.link_failures.observe(now, self.link_downed.count(FULL_LINK_DOWNED));
        port.symbol_errors =
            self.symbol_errors.observe(now, self.symbol_error.count(FULL_SYMBOL_ERROR));
        port
    }
}

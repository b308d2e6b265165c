//! The state and the counters of the node's InfiniBand ports.
//!
//! Each read asks the adapter's firmware, and can take a minute if that has failed. So a thread of
//! its own reads them, and nothing waits for it.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};

use super::Round;
use super::counter::Counter;
use super::error_counter::ErrorCounter;
use super::sysfs::{entries, read_from_start, read_text, to_number, to_text};
use super::traffic::TrafficMeter;
use crate::model::hardware::InfinibandPort;
use crate::model::{BootMs, IntervalMean, Metric, MetricUnit, Millis};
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
    /// The traffic and the errors of all ports together, since the reading before.
    means: Vec<IntervalMean>,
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

    /// Adds the ports as they were last read. The node's new means go with its first card.
    pub fn add_readings(&mut self, round: &mut Round) {
        let mut first_card = round.cards.iter_mut().min_by_key(|card| card.index);
        for reading in self.readings.try_iter() {
            if let Some(card) = &mut first_card {
                card.card.means.extend(&reading.means);
            }
            self.latest = Some(reading);
        }
        if let Some(latest) = &self.latest
            && clock::boot() - latest.at <= MAX_AGE
        {
            round.infiniband.clone_from(&latest.ports);
        }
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
        let mut ports = Vec::new();
        let mut rates_in_use = Vec::new();
        for ((adapter, number), port) in &mut self.ports {
            let (port, rates) = port.read(now);
            // A port whose state cannot be read may be carrying traffic.
            if port.was_active || port.is_active.is_none() {
                rates_in_use.push(rates);
            }
            ports.push(InfinibandPort { adapter: adapter.clone(), number: *number, ..port });
        }
        let traffic = sum_of_ports(rates_in_use.iter().map(|rates| rates.traffic));
        let errors = sum_of_ports(rates_in_use.iter().map(|rates| rates.errors));
        PortsReading { at: now, ports, means: traffic.into_iter().chain(errors).collect() }
    }
}

#[derive(Default)]
struct PortRates {
    traffic: Option<IntervalMean>,
    errors: Option<IntervalMean>,
}

/// The node's mean is unknown unless each port has one for the same time.
fn sum_of_ports(mut means: impl Iterator<Item = Option<IntervalMean>>) -> Option<IntervalMean> {
    let first = means.next()??;
    means.try_fold(first, |sum, mean| {
        let mean = mean.filter(|mean| mean.from == sum.from)?;
        Some(IntervalMean { value: sum.value + mean.value, ..sum })
    })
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
    /// The sum of those two.
    errors: Counter,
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
            errors: Counter::default(),
        })
    }

    /// The file has a number and a name, such as `4: ACTIVE`. State 5 is a brief part of state 4.
    fn is_active(&mut self) -> Option<bool> {
        let state = to_text(&self.state.read()?);
        let number: u32 = state.split_once(':')?.0.parse().ok()?;
        Some(matches!(number, 4 | 5))
    }

    fn read(&mut self, now: BootMs) -> (InfinibandPort, PortRates) {
        let is_active = self.is_active();
        self.was_active |= is_active == Some(true);
        let mut port =
            InfinibandPort { is_active, was_active: self.was_active, ..InfinibandPort::default() };
        // The counters of a port that is not in use are not worth their cost.
        if !self.was_active {
            return (port, PortRates::default());
        }
        let words = self.sent.count(FULL_DATA_COUNTER).zip(self.received.count(FULL_DATA_COUNTER));
        let traffic = words.and_then(|(sent, received)| self.traffic.advance(now, sent, received));
        port.traffic = traffic.map(|(_, traffic)| traffic);
        port.link_downed =
            self.link_failures.observe(now, self.link_downed.count(FULL_LINK_DOWNED));
        port.symbol_errors =
            self.symbol_errors.observe(now, self.symbol_error.count(FULL_SYMBOL_ERROR));

        let total_errors = port.link_downed.zip(port.symbol_errors);
        let new_errors = total_errors.and_then(|(downed, symbol)| {
            self.errors.advance(now, downed.total.saturating_add(symbol.total))
        });
        let rates = PortRates {
            traffic: traffic
                .map(|(since, traffic)| traffic.to_mean(Metric::InfinibandTraffic, since, now)),
            errors: new_errors.map(|(since, count)| IntervalMean {
                metric: Metric::InfinibandErrors,
                from: since,
                to: now,
                value: count as f64 * MetricUnit::ONE_EVENT / (now - since).as_seconds(),
                gauge: false,
            }),
        };
        (port, rates)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const WORDS_PER_MIB: u64 = 1 << 18;

    /// `counts` are the words sent, the words received, `link_downed` and `symbol_error`.
    fn write_port(folder: &Path, adapter: &str, layer: &str, state: &str, counts: [u64; 4]) {
        let port = folder.join(adapter).join("ports/1");
        fs::create_dir_all(port.join("counters")).unwrap();
        fs::write(port.join("link_layer"), format!("{layer}\n")).unwrap();
        fs::write(port.join("state"), format!("{state}\n")).unwrap();
        let names = ["port_xmit_data", "port_rcv_data", "link_downed", "symbol_error"];
        for (name, count) in names.into_iter().zip(counts) {
            fs::write(port.join("counters").join(name), format!("{count}\n")).unwrap();
        }
    }

    #[test]
    fn the_node_has_the_sum_of_its_ports_in_use_or_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        write_port(folder, "no_cable", "InfiniBand", "1: DOWN", [0; 4]);
        write_port(folder, "ethernet", "Ethernet", "4: ACTIVE", [0; 4]);
        let mut ports = Ports::new(folder);
        let mib = WORDS_PER_MIB;
        let full = FULL_DATA_COUNTER;
        // Both ports in use have the same counts, which are read every 10 s.
        let cases = [
            ("the first reading", [mib, mib, 7, 900], None, None),
            ("traffic", [101 * mib, 51 * mib, 7, 900], Some(30.0), Some(0.0)),
            ("errors", [101 * mib, 51 * mib, 8, 904], Some(0.0), Some(1.0)),
            ("a reset", [0; 4], None, None),
            ("after it", [10 * mib, 0, 0, 0], Some(2.0), Some(0.0)),
            ("full counters", [full, 0, 0, FULL_SYMBOL_ERROR], None, None),
        ];
        for ((case, counts, traffic, errors_per_second), step) in cases.into_iter().zip(0..) {
            for adapter in ["mlx5_0", "mlx5_1"] {
                write_port(folder, adapter, "InfiniBand", "4: ACTIVE", counts);
            }
            let reading = ports.read(BootMs(10_000 * step));
            let value = |metric: Metric| {
                reading.means.iter().find(|mean| mean.metric == metric).map(|mean| mean.value)
            };
            assert_eq!(value(Metric::InfinibandTraffic), traffic, "{case}");
            let errors = value(Metric::InfinibandErrors);
            assert_eq!(
                errors.map(|rate| rate / MetricUnit::ONE_EVENT),
                errors_per_second,
                "{case}"
            );
        }

        write_port(folder, "mlx5_1", "InfiniBand", "1: DOWN", [0; 4]);
        let ports = ports.read(BootMs(60_000)).ports;
        let states: Vec<_> = ports.iter().map(|port| (&*port.adapter, port.went_down())).collect();
        assert_eq!(states, [("mlx5_0", false), ("mlx5_1", true), ("no_cable", false)]);
    }
}

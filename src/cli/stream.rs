//! `sgpu stream`.

use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::{flags, warn};
use crate::config::Config;
use crate::gpu::GpuListing;
use crate::model::{GpuStatus, NodeStatus, Zone};
use crate::query::local_gpus::{LocalGpuReader, from_daemon};
use crate::render::Cell;
use crate::render::metrics::{self, FIELDS, Field};
use crate::sys::whoami::short_host_name;
use crate::sys::{clock, signals};

const TELEGRAF_PORT: u16 = 8094;

#[derive(clap::Args)]
pub struct Args {
    /// Seconds between readings
    #[arg(short, long, default_value = "10", value_name = "SECONDS", value_parser = flags::interval)]
    interval: Duration,
    /// Send by UDP to this host, in place of printing [default with a port: localhost]
    #[arg(short = 't', long, value_name = "HOST")]
    publish_hostname: Option<String>,
    /// The UDP port [default: 8094, which is Telegraf's]. Fluentd's is 24225
    #[arg(short, long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    publish_port: Option<u16>,
    /// Only these fields, by number or name, such as 203 or gpu_utilization
    #[arg(short, long, value_delimiter = ',', value_name = "IDS", value_parser = field)]
    field_ids: Vec<&'static Field>,
    /// End after this many readings
    #[arg(short, long, value_name = "N")]
    count: Option<u64>,
}

fn field(text: &str) -> Result<&'static Field, String> {
    FIELDS.iter().find(|field| text.trim().parse() == Ok(field.id) || text == field.tag).ok_or_else(
        || {
            let known: Vec<String> =
                FIELDS.iter().map(|field| format!("{} ({})", field.id, field.tag)).collect();
            format!("sgpu has no such field; it has {}", known.join(", "))
        },
    )
}

/// Opens a connected UDP socket, so that a missing receiver shows as an error.
fn connect(host: &str, port: u16) -> io::Result<UdpSocket> {
    let address = (host, port)
        .to_socket_addrs()?
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or(io::ErrorKind::NotFound)?;
    let socket = UdpSocket::bind(if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.connect(address).map(|()| socket)
}

struct NodeReading {
    node: String,
    gpus: Vec<GpuStatus>,
    warnings: Vec<String>,
}

/// Returns the daemon's latest readings, or the driver's if no daemon answers. The driver is
/// released when a daemon answers again.
fn read(config: &Config, reader: &mut Option<LocalGpuReader>) -> Result<NodeReading> {
    if let Some(reply) = from_daemon(config) {
        *reader = None;
        let gpus = reply.answer.status.unwrap_or_default().gpus;
        return Ok(NodeReading { node: reply.answer.node, gpus, warnings: reply.warnings });
    }
    let GpuListing { mut gpus, warnings } =
        reader.get_or_insert_with(|| LocalGpuReader::new(config)).read();
    let node = NodeStatus { gpus: gpus.clone(), ..NodeStatus::default() };
    for card in &mut gpus {
        card.guess_holders(&node);
        card.instances.iter_mut().for_each(|instance| instance.guess_holders(&node));
    }
    Ok(NodeReading { node: short_host_name()?, gpus, warnings })
}

/// Where the lines go.
enum Destination {
    Stdout,
    Udp { socket: UdpSocket, address: String },
}

impl Destination {
    fn open(args: &Args) -> Result<Self> {
        if args.publish_hostname.is_none() && args.publish_port.is_none() {
            return Ok(Self::Stdout);
        }
        let host = args.publish_hostname.as_deref().unwrap_or("localhost");
        let port = args.publish_port.unwrap_or(TELEGRAF_PORT);
        let socket = connect(host, port)
            .with_context(|| format!("cannot send to {host}: correct --publish-hostname"))?;
        Ok(Self::Udp { socket, address: format!("{host}:{port}") })
    }

    /// Returns a warning if nothing receives the lines.
    fn send(&self, lines: &[String]) -> io::Result<Option<String>> {
        let Self::Udp { socket, address } = self else {
            for line in lines {
                io::stdout().write_all(line.as_bytes())?;
            }
            return Ok(None);
        };
        let mut failure = None;
        for line in lines {
            failure = socket.send(line.as_bytes()).err().or(socket.take_error()?).or(failure);
        }
        Ok(failure.map(|error| {
            format!(
                "nothing receives the readings at {address} ({error}). sgpu keeps sending them: \
                 start the receiver, or correct --publish-hostname and --publish-port"
            )
        }))
    }
}

/// Returns one line of JSON for each card, MIG instance and AMD partition.
fn json_lines(reading: &NodeReading, fields: &[&Field], zone: Zone) -> Result<Vec<String>> {
    let time = Cell::Instant(clock::wall()).json(zone);
    let mut lines = Vec::new();
    for entity in metrics::entities(&reading.gpus) {
        let object = entity.object(fields, &reading.node, time.clone());
        lines.push(serde_json::to_string(&object)? + "\n");
    }
    Ok(lines)
}

/// Waits until `due`, and returns true if a stop signal comes first.
fn is_stopped_before(due: Instant, stopped: &Receiver<()>) -> bool {
    let wait = due.saturating_duration_since(Instant::now());
    stopped.recv_timeout(wait) != Err(RecvTimeoutError::Timeout)
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let (stop, stopped) = mpsc::channel();
    signals::on_stop_signal(move || stop.send(()).unwrap_or_default());
    let fields: Vec<&Field> =
        if args.field_ids.is_empty() { FIELDS.iter().collect() } else { args.field_ids.clone() };
    let destination = Destination::open(args)?;

    let mut reader = None;
    let mut shown_warnings = Vec::new();
    let mut due = Instant::now();
    for round in 1..=args.count.unwrap_or(u64::MAX) {
        let reading = read(config, &mut reader)?;
        let has_no_source = reading.gpus.is_empty() && reader.is_some();
        if round == 1 && has_no_source {
            bail!("{}", reading.warnings.join("\n"));
        }
        let lines = json_lines(&reading, &fields, config.timezone)?;
        let mut warnings = reading.warnings;
        warnings.extend(destination.send(&lines)?);
        warn(warnings.iter().filter(|warning| !shown_warnings.contains(*warning)).cloned());
        shown_warnings = warnings;

        due = (due + args.interval).max(Instant::now());
        if Some(round) == args.count || is_stopped_before(due, &stopped) {
            break;
        }
    }
    Ok(())
}

//! Activity from one long-lived `dcgmi dmon`, for cards that have no GPM.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::process::Command;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::config;
use crate::gpu::Round;
use crate::model::{
    BootMs, CardReading, DeviceReading, GpuUuid, IntervalMean, Metric, Millis, Vendor,
};
use crate::sys::{clock, exec};

/// The UUID comes last, since a value that DCGM lacks leaves no mark in its row.
const FIELDS: &str = "1001,1002,1004,1005,54";

/// Under MIG, DCGM gives a fully busy instance somewhat more than 1.
const MAX_ACTIVITY: f64 = 2.0;
const PERIOD: Millis = Millis::SECOND;
const MAX_SILENCE: Duration = Duration::from_secs(15);

/// A card, or one of its GPU instances.
#[derive(Clone, PartialEq, Eq, Hash)]
struct DcgmEntity {
    card: GpuUuid,
    gpu_instance: Option<u32>,
}

/// One line of `dcgmi dmon`. Each activity is from 0 to 1.
struct DmonRow {
    entity: DcgmEntity,
    at: BootMs,
    graphics: Option<f64>,
    sm: Option<f64>,
    tensor: Option<f64>,
    memory: Option<f64>,
}

enum DmonEvent {
    Started(exec::KillGuard),
    DmonRow(DmonRow),
    Failed(String),
}

pub struct DcgmReader {
    settings: config::Dcgm,
    events: Option<Receiver<DmonEvent>>,
    /// Dropping this ends `dcgmi`.
    running: Option<exec::KillGuard>,
    /// The MIG instances that there were when `dcgmi` was started.
    layout: Vec<GpuUuid>,
    last_output: Instant,
    last_row_at: HashMap<DcgmEntity, BootMs>,
    pub problem: Option<String>,
}

impl DcgmReader {
    pub fn new(settings: &config::Dcgm) -> Self {
        Self {
            settings: settings.clone(),
            events: None,
            running: None,
            layout: Vec::new(),
            last_output: Instant::now(),
            last_row_at: HashMap::new(),
            problem: None,
        }
    }

    pub fn stop(&mut self) {
        self.events = None;
        self.running = None;
        self.problem = None;
    }

    /// Adds to the cards what DCGM has printed since the last call.
    pub fn add_readings(&mut self, round: &mut Round) {
        let Some(host) = self.settings.host.clone() else { return };
        let cards = &mut round.cards;
        // A cluster may give all its nodes one config, so DCGM can be set on a node with AMD cards.
        let nvidia_cards = || cards.iter().filter(|card| card.vendor == Vendor::Nvidia);
        if nvidia_cards().next().is_none() {
            return;
        }
        let layout: Vec<GpuUuid> = nvidia_cards()
            .flat_map(|card| card.instances.iter().flatten())
            .map(|instance| instance.identity.uuid.clone())
            .collect();
        let is_silent = self.last_output.elapsed() > MAX_SILENCE;
        if is_silent && self.events.is_some() && self.problem.is_none() {
            self.problem = Some("`dcgmi dmon` prints nothing".to_owned());
        }
        let has_all_cards = round.complete_makes.contains(&Vendor::Nvidia);
        if self.events.is_none() || is_silent || (has_all_cards && layout != self.layout) {
            self.restart(host, layout);
        }
        while let Some(event) = self.events.as_ref().and_then(|events| events.try_recv().ok()) {
            match event {
                DmonEvent::Started(kill_guard) => self.running = Some(kill_guard),
                DmonEvent::Failed(reason) => self.problem = Some(reason),
                DmonEvent::DmonRow(row) => self.add_row(&row, cards),
            }
        }
    }

    fn restart(&mut self, host: String, layout: Vec<GpuUuid>) {
        let (sender, events) = mpsc::channel();
        let program = self.settings.program.clone();
        let has_instances = !layout.is_empty();
        std::thread::spawn(move || {
            let command = |words: &[&str]| {
                let mut command = Command::new(&program);
                command.args(words).args(["--host", &host]);
                command
            };
            if let Err(error) = watch(command, has_instances, &sender) {
                // Nobody listens if this `dcgmi` was ended on purpose.
                let _ = sender.send(DmonEvent::Failed(format!("{error:#}")));
            }
        });
        self.events = Some(events);
        self.running = None;
        self.layout = layout;
        self.last_output = Instant::now();
    }

    fn add_row(&mut self, row: &DmonRow, cards: &mut [CardReading]) {
        let DmonRow { entity, at, .. } = row;
        self.last_output = Instant::now();
        self.problem = None;
        // A value is the mean of one period, however long ago the row before it came.
        let from = match self.last_row_at.insert(entity.clone(), *at) {
            Some(previous) if *at - previous <= PERIOD + PERIOD => previous,
            _ => *at - PERIOD,
        };
        let Some(device) = find_device(entity, cards) else { return };
        let mut values = vec![
            (Metric::Graphics, row.graphics),
            (Metric::Sm, row.sm),
            (Metric::Tensor, row.tensor),
        ];
        // A whole card has these two from its sample rings.
        if entity.gpu_instance.is_some() {
            values.push((Metric::MemoryActivity, row.memory));
            values.push((Metric::Utilization, row.graphics));
        }
        device.means.extend(values.into_iter().filter_map(|(metric, value)| {
            Some(IntervalMean { metric, from, to: *at, value: value? * 1000.0, gauge: false })
        }));
    }
}

/// The newest reading of a device that needs DCGM's figures.
fn find_device<'a>(
    entity: &DcgmEntity,
    cards: &'a mut [CardReading],
) -> Option<&'a mut DeviceReading> {
    let card =
        cards.iter_mut().rfind(|card| card.card.identity.uuid == entity.card && !card.has_gpm)?;
    let mut devices = [&mut card.card].into_iter().chain(card.instances.iter_mut().flatten());
    devices
        .find(|device| device.identity.instance.map(|ids| ids.gpu) == entity.gpu_instance)
        // The activity of a GPU instance is not that of each compute instance in it.
        .filter(|device| !device.is_part_of_instance)
}

/// Reads `dcgmi discovery -c`, and gives each GPU instance by DCGM's own id.
fn parse_instances(hierarchy: &str) -> HashMap<String, DcgmEntity> {
    let mut instances = HashMap::new();
    let mut card = None;
    for line in hierarchy.lines() {
        let words: Vec<&str> =
            line.split([' ', '|', '(', ')']).filter(|word| !word.is_empty()).collect();
        match words[..] {
            ["GPU", _, "GPU", uuid, ..] => card = Some(GpuUuid(uuid.to_owned())),
            ["->", "I", path, .., "EntityID:", id] => {
                let gpu_instance = path.split_once('/').and_then(|(_, id)| id.parse().ok());
                if let Some(card) = card.clone()
                    && gpu_instance.is_some()
                {
                    instances.insert(id.to_owned(), DcgmEntity { card, gpu_instance });
                }
            }
            _ => {}
        }
    }
    instances
}

fn parse_row(line: &str, instances: &HashMap<String, DcgmEntity>) -> Option<DmonRow> {
    let words: Vec<&str> = line.split_whitespace().collect();
    let [kind, id, graphics, sm, tensor, memory, uuid] = words[..] else { return None };
    let entity = match kind {
        "GPU" => DcgmEntity { card: GpuUuid(uuid.to_owned()), gpu_instance: None },
        "GPU-I" => instances.get(id)?.clone(),
        _ => return None,
    };
    let [graphics, sm, tensor, memory] = [graphics, sm, tensor, memory].map(parse_activity);
    Some(DmonRow { entity, at: clock::boot(), graphics, sm, tensor, memory })
}

fn parse_activity(text: &str) -> Option<f64> {
    let value: f64 = text.parse().ok()?;
    (0.0..=MAX_ACTIVITY).contains(&value).then_some(value.min(1.0))
}

fn watch(
    command: impl Fn(&[&str]) -> Command,
    has_instances: bool,
    events: &Sender<DmonEvent>,
) -> Result<()> {
    let instances = if has_instances {
        parse_instances(&exec::run(command(&["discovery", "-c"]), MAX_SILENCE)?)
    } else {
        HashMap::new()
    };
    let mut dmon = command(&["dmon", "-e", FIELDS, "-d", &PERIOD.to_string()]);
    if has_instances {
        dmon.args(["-i", "*,*/*"]);
    }
    let mut output = exec::OutputStream::start(dmon, Duration::MAX)?;
    // If nobody listens any more, the `KillGuard` is dropped here, which ends `dcgmi`.
    let _ = events.send(DmonEvent::Started(output.kill_guard()));
    // `dcgmi` prints its errors among the rows.
    let mut last_error = String::new();
    for line in BufReader::new(&mut output).lines().map_while(Result::ok) {
        match parse_row(&line, &instances) {
            Some(row) => {
                let _ = events.send(DmonEvent::DmonRow(row));
            }
            None if line.contains("rror") => last_error = line,
            None => {}
        }
    }
    let ending = output.finish().err().map(|error| error.to_string());
    bail!("{} {last_error}", ending.unwrap_or("`dcgmi dmon` has ended".to_owned()))
}

//! Activity from one long-lived `dcgmi dmon`, for cards that have no GPM.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::process::Command;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::config;
use crate::model::{BootMs, CardReading, GpuUuid, IntervalMean, Metric, Millis};
use crate::sys::{clock, exec};

/// The UUID comes last, since a value that DCGM lacks leaves no mark in its row.
const FIELDS: &str = "1001,1002,1004,1005,54";
const METRICS: [Metric; 4] = [Metric::Graphics, Metric::Sm, Metric::Tensor, Metric::MemoryActivity];
/// Under MIG, DCGM gives a fully busy instance somewhat more than 1.
const MAX_ACTIVITY: f64 = 2.0;
const PERIOD: Millis = Millis::SECOND;
const SILENCE: Duration = Duration::from_secs(15);

/// A card, and one of its GPU instances.
type DcgmEntity = (GpuUuid, Option<u32>);

struct Row {
    place: DcgmEntity,
    at: BootMs,
    /// Each from 0 to 1.
    values: [Option<f64>; 4],
}

enum News {
    Started(exec::Ender),
    Row(Row),
    Failed(String),
}

pub struct Dcgm {
    settings: config::Dcgm,
    news: Option<Receiver<News>>,
    /// Dropping it ends `dcgmi`.
    running: Option<exec::Ender>,
    /// The instances for which it was started.
    layout: Vec<GpuUuid>,
    heard: Instant,
    last: HashMap<DcgmEntity, BootMs>,
    pub problem: Option<String>,
}

impl Dcgm {
    pub fn new(settings: &config::Dcgm) -> Self {
        Self {
            settings: settings.clone(),
            news: None,
            running: None,
            layout: Vec::new(),
            heard: Instant::now(),
            last: HashMap::new(),
            problem: None,
        }
    }

    pub fn stop(&mut self) {
        (self.news, self.running, self.problem) = (None, None, None);
    }

    /// Adds what DCGM has said since the last call.
    pub fn complete(&mut self, cards: &mut [CardReading], is_whole: bool) {
        let Some(host) = self.settings.host.clone().filter(|_| !cards.is_empty()) else { return };
        let layout: Vec<GpuUuid> = cards
            .iter()
            .flat_map(|card| card.instances.iter().flatten())
            .map(|each| each.identity.uuid.clone())
            .collect();
        let is_silent = self.heard.elapsed() > SILENCE;
        if self.news.is_none() || is_silent || (is_whole && layout != self.layout) {
            self.problem = self.problem.take().or((is_silent && self.news.is_some())
                .then(|| "`dcgmi dmon` prints nothing".to_owned()));
            let ((sender, news), program, is_split) =
                (mpsc::channel(), self.settings.program.clone(), !layout.is_empty());
            std::thread::spawn(move || {
                let command = |words: &[&str]| {
                    let mut command = Command::new(&program);
                    command.args(words).args(["--host", &host]);
                    command
                };
                watch(command, is_split, &sender)
                    .or_else(|error| sender.send(News::Failed(format!("{error:#}"))))
            });
            (self.news, self.running, self.layout, self.heard) =
                (Some(news), None, layout, Instant::now());
        }
        loop {
            match self.news.as_ref().map_or(Err(TryRecvError::Empty), Receiver::try_recv) {
                Ok(News::Started(ender)) => self.running = Some(ender),
                Ok(News::Failed(why)) => self.problem = Some(why),
                Ok(News::Row(row)) => self.take(row, cards),
                Err(_) => return,
            }
        }
    }

    fn take(&mut self, Row { place, at, values }: Row, cards: &mut [CardReading]) {
        (self.heard, self.problem) = (Instant::now(), None);
        // A value is the mean of one period, however long ago the row before it came.
        let from = self
            .last
            .insert(place.clone(), at)
            .filter(|last| at - *last <= PERIOD + PERIOD)
            .unwrap_or(at + Millis(-PERIOD.0));
        let Some(card) =
            cards.iter_mut().rfind(|card| card.card.identity.uuid == place.0 && !card.has_gpm)
        else {
            return;
        };
        let own = [&mut card.card]
            .into_iter()
            .chain(card.instances.iter_mut().flatten())
            .find(|each| each.identity.instance.map(|place| place.gpu) == place.1);
        // The activity of a GPU instance is not that of each compute instance in it.
        let Some(device) = own.filter(|device| !device.is_part_of_instance) else { return };
        let extra = place.1.map(|_| (Metric::Utilization, values[0]));
        let wanted = METRICS
            .into_iter()
            .zip(values)
            .take(if place.1.is_some() { 4 } else { 3 })
            .chain(extra);
        device.levels.extend(wanted.filter_map(|(metric, value)| {
            Some(IntervalMean { metric, from, to: at, value: value? * 1000.0, gauge: false })
        }));
    }
}

/// The place of each GPU instance, by DCGM's own id, from `dcgmi discovery -c`.
fn instances(hierarchy: &str) -> HashMap<String, DcgmEntity> {
    let mut card = None;
    let read = |line: &str| {
        let words: Vec<&str> =
            line.split([' ', '|', '(', ')']).filter(|word| !word.is_empty()).collect();
        match words[..] {
            ["GPU", _, "GPU", uuid, ..] => card = Some(GpuUuid(uuid.to_owned())),
            ["->", "I", place, .., "EntityID:", id] => {
                return Some((
                    id.to_owned(),
                    (card.clone()?, Some(place.split_once('/')?.1.parse().ok()?)),
                ));
            }
            _ => {}
        }
        None
    };
    hierarchy.lines().filter_map(read).collect()
}

fn row(line: &str, instances: &HashMap<String, DcgmEntity>) -> Option<Row> {
    let words: Vec<&str> = line.split_whitespace().collect();
    let [kind, id, graphics, sm, tensor, memory, uuid] = words[..] else { return None };
    let place = match kind {
        "GPU" => (GpuUuid(uuid.to_owned()), None),
        "GPU-I" => instances.get(id)?.clone(),
        _ => return None,
    };
    let values = [graphics, sm, tensor, memory].map(|text| {
        Some(
            text.parse::<f64>().ok().filter(|value| (0.0..=MAX_ACTIVITY).contains(value))?.min(1.0),
        )
    });
    Some(Row { place, at: clock::boot(), values })
}

fn watch(command: impl Fn(&[&str]) -> Command, is_split: bool, news: &Sender<News>) -> Result<()> {
    let known = if is_split {
        instances(&exec::run(command(&["discovery", "-c"]), SILENCE)?)
    } else {
        HashMap::new()
    };
    let mut dmon = command(&["dmon", "-e", FIELDS, "-d", &PERIOD.to_string()]);
    dmon.args(is_split.then_some(["-i", "*,*/*"]).into_iter().flatten());
    let mut output = exec::OutputStream::start(dmon, Duration::MAX)?;
    news.send(News::Started(output.ender())).ok();
    // It prints its errors among the rows.
    let mut said = String::new();
    for line in BufReader::new(&mut output).lines().map_while(Result::ok) {
        match row(&line, &known) {
            Some(row) => drop(news.send(News::Row(row))),
            None if line.contains("rror") => said = line,
            None => {}
        }
    }
    let ending = output.finish().err().map(|error| error.to_string());
    bail!("{} {said}", ending.unwrap_or("`dcgmi dmon` has ended".to_owned()))
}

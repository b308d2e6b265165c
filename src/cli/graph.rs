//! `sgpu graph`, also called `gpu-graph`. Threads fetch, so that the keys never wait for a GPU or
//! for the network.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use super::flags;
use crate::config::Config;
use crate::gpu::GpuListing;
use crate::model::query::{GpusQuery, TimelineQuery, TimelineSubject};
use crate::query::Source;
use crate::query::local_gpus::{LocalGpuReader, from_daemon};
use crate::sys::signals;

use crate::model::query::Scope;
use crate::model::{GpuStatus, Millis, NodeReport, NodeStatus, Span, Timeline, TimelineMetrics};
use crate::render::tui::{self, Pane, Screen};
use crate::sys::clock;

/// The window is this many intervals long.
const STEPS: u32 = 300;
/// Readings that come through a daemon do not change more often than this.
const DAEMON_POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, clap::Args)]
pub struct Args {
    /// How often to read the GPUs. The plots are 300 intervals long
    #[arg(short, long, default_value = "1", value_name = "SECONDS", value_parser = flags::interval)]
    interval: Duration,
    /// Follow one job on all its nodes
    #[arg(short, long, value_name = "ID", value_parser = flags::job_id)]
    job: Option<flags::JobArgument>,
    /// Show other nodes
    #[arg(short = 'w', long, value_name = "NODES", conflicts_with = "job")]
    nodelist: Vec<String>,
    /// The job's or the nodes' cluster, if the collector has several
    #[arg(short = 'M', long, alias = "cluster", value_name = "CLUSTER")]
    clusters: Option<String>,
}

enum Message {
    Screen(Screen),
    Input(Event),
    Quit,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    ensure!(
        io::stdout().is_terminal(),
        "the graph needs a terminal: for a script, use `sgpu gpus --json`"
    );
    let scope = Scope { nodes: flags::nodes(&args.nodelist)?, ..Scope::default() };
    let job = args.job.as_ref().map(|job| job.id(config)).transpose()?;
    let subject = match job {
        Some(id) => Some(TimelineSubject::Job(id)),
        None if !scope.nodes.is_empty() => Some(TimelineSubject::Nodes(scope)),
        None => None,
    };
    let length = Millis::from(args.interval * STEPS);
    let interval =
        if subject.is_some() { args.interval.max(DAEMON_POLL_INTERVAL) } else { args.interval };
    let mut feed = match subject {
        Some(subject) => {
            remote_feed(config.clone(), subject, args.clusters.iter().cloned().collect(), length)
        }
        None => local_feed(config.clone(), length, interval)?,
    };
    let first = feed()?;

    let (messages, incoming) = mpsc::channel();
    let forward = |mut next: Box<dyn FnMut() -> Message + Send>| {
        let messages: Sender<Message> = messages.clone();
        std::thread::spawn(move || while messages.send(next()).is_ok() {});
    };
    let mut last = first.clone();
    forward(Box::new(move || {
        std::thread::sleep(interval);
        // The plots stay while their source is away, and say why they have stopped.
        last = feed()
            .unwrap_or_else(|error| Screen { note: Some(format!("{error:#}")), ..last.clone() });
        Message::Screen(last.clone())
    }));
    let quit = messages.clone();
    signals::on_stop_signal(move || quit.send(Message::Quit).unwrap_or_default());

    let shown = ratatui::try_init().and_then(|terminal| {
        forward(Box::new(|| event::read().map_or(Message::Quit, Message::Input)));
        show(terminal, first, length, &incoming)
    });
    Ok(ratatui::try_restore().and(shown)?)
}

fn show(
    mut terminal: DefaultTerminal,
    mut screen: Screen,
    length: Millis,
    incoming: &Receiver<Message>,
) -> io::Result<()> {
    let mut page = 0;
    let mut pages = 1;
    loop {
        let now = clock::wall();
        terminal
            .draw(|frame| pages = tui::draw(frame, &screen, Span::new(now - length, now), page))?;
        match incoming.recv().unwrap_or(Message::Quit) {
            Message::Screen(next) => screen = next,
            Message::Input(Event::Key(key)) => match key.code {
                KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c' | 'd' | 'z') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                    return Ok(());
                }
                KeyCode::Char(' ') | KeyCode::PageDown | KeyCode::Down | KeyCode::Right => {
                    page = (page + 1) % pages
                }
                KeyCode::PageUp | KeyCode::Up | KeyCode::Left => page = (page + pages - 1) % pages,
                _ => {}
            },
            Message::Input(_) => {}
            Message::Quit => return Ok(()),
        }
    }
}

type Feed = Box<dyn FnMut() -> Result<Screen> + Send>;

fn fetch_timelines(
    config: &Config,
    subject: TimelineSubject,
    clusters: Vec<String>,
    length: Millis,
) -> Result<Vec<Timeline>> {
    let now = clock::wall();
    Ok(Source::Service(config)
        .ask(&TimelineQuery {
            subject,
            clusters,
            window: Span::new(now - length, now),
            steps: STEPS,
            metrics: TimelineMetrics::UtilizationAndMemory,
        })?
        .answer)
}

fn devices(reports: &[NodeReport]) -> impl Iterator<Item = (&String, &GpuStatus)> {
    reports.iter().flat_map(|report| {
        report.status.iter().flat_map(NodeStatus::devices).map(|gpu| (&report.node, gpu))
    })
}

/// A card that was lost before NVML started has only its index.
fn is_same(a: &GpuStatus, b: &GpuStatus) -> bool {
    if a.uuid.is_some() && b.uuid.is_some() { a.uuid == b.uuid } else { a.label() == b.label() }
}

/// The readings come straight from NVML. The daemon, if there is one, adds the past and the holders.
fn local_feed(config: Config, length: Millis, interval: Duration) -> Result<Feed> {
    let mut reader = LocalGpuReader::new(&config);
    let mut panes: Vec<Pane> = Vec::new();
    let mut reports: Vec<NodeReport> = Vec::new();
    let mut recorded = Vec::new();
    if config.socket.exists() {
        match fetch_timelines(&config, TimelineSubject::Here, Vec::new(), length) {
            Ok(timelines) => recorded = timelines,
            Err(error) => tracing::debug!("cannot get past readings from the daemon: {error:#}"),
        }
    }
    let (holders, report_receiver) = mpsc::channel();
    std::thread::spawn(move || {
        while holders.send(Vec::from_iter(from_daemon(&config).map(|reply| reply.answer))).is_ok() {
            std::thread::sleep(DAEMON_POLL_INTERVAL.max(interval));
        }
    });
    Ok(Box::new(move || {
        let GpuListing { gpus, warnings: problems } = reader.read();
        let now = clock::wall();
        if let Some(latest) = report_receiver.try_iter().last() {
            reports = latest;
        }
        let status = NodeStatus { gpus, ..NodeStatus::default() };
        for gpu in status
            .devices()
            .filter(|gpu| panes.iter().all(|pane| !is_same(&pane.gpu, gpu)))
            .collect::<Vec<&GpuStatus>>()
        {
            let points = recorded
                .iter()
                .find(|line| line.device.uuid == gpu.uuid)
                .map(Timeline::points)
                .unwrap_or_default();
            panes.push(Pane { node: None, gpu: gpu.clone(), points });
        }
        for pane in &mut panes {
            let read = status.devices().find(|gpu| is_same(gpu, &pane.gpu)).cloned();
            // A lost card no longer says its name.
            let read =
                read.map(|gpu| GpuStatus { name: gpu.name.or(pane.gpu.name.clone()), ..gpu });
            pane.gpu = read.unwrap_or(GpuStatus {
                utilization_percent: None,
                memory_used: None,
                ..pane.gpu.clone()
            });
            match devices(&reports).find(|(_, known)| known.uuid == pane.gpu.uuid) {
                Some((_, known)) => pane.gpu.take_holders(known),
                None => pane.gpu.guess_holders(&status),
            }
            pane.points.push((now, pane.gpu.utilization_percent));
            pane.points.retain(|(at, _)| *at >= now - length - Millis::from(interval));
        }
        ensure!(
            !panes.is_empty(),
            "{}\nOn a login node, name a job with -j or a node with -w",
            problems.join("\n")
        );
        Ok(Screen { panes: panes.clone(), note: problems.into_iter().next() })
    }))
}

fn remote_feed(
    config: Config,
    subject: TimelineSubject,
    clusters: Vec<String>,
    length: Millis,
) -> Feed {
    Box::new(move || {
        let timelines = fetch_timelines(&config, subject.clone(), clusters.clone(), length)?;
        let mut nodes: Vec<String> = timelines.iter().map(|line| line.node.clone()).collect();
        nodes.dedup();
        let nothing = match &subject {
            TimelineSubject::Job(id) => {
                anyhow!("no GPU of job {id} is recorded that you may see: look at `sgpu -j {id}`")
            }
            _ => {
                anyhow!("no daemon reports here for that node: `sgpu gpus -a` lists those that do")
            }
        };
        ensure!(!nodes.is_empty(), nothing);
        let reply = Source::Service(&config).ask(&GpusQuery {
            scope: Some(Scope { nodes, clusters: clusters.clone(), ..Scope::default() }),
        })?;
        let is_subject = |gpu: &&GpuStatus| match &subject {
            TimelineSubject::Job(id) => gpu.holders.iter().any(|holder| holder.has_id(*id)),
            _ => true,
        };
        let is_split = |line: &Timeline| {
            timelines
                .iter()
                .any(|other| other.node == line.node && other.device.parent == Some(line.device.id))
        };
        let pane = |line: &Timeline| {
            let now = devices(&reply.answer)
                .find(|(node, gpu)| **node == line.node && gpu.uuid == line.device.uuid)
                .map(|(_, gpu)| gpu);
            Pane {
                node: Some(line.node.clone()),
                gpu: now.filter(is_subject).cloned().unwrap_or_else(|| (&line.device).into()),
                points: line.points(),
            }
        };
        let age = reply
            .coverage
            .age
            .map(|age| format!("readings are up to {:.0} s old", age.as_seconds()));
        let job_has_ended = matches!(subject, TimelineSubject::Job(_))
            && !devices(&reply.answer).any(|(_, gpu)| is_subject(&gpu));
        let note = crate::render::missing_records_warning(&reply.coverage, config.timezone)
            .or(job_has_ended.then(|| "the job holds no GPU now".to_owned()))
            .or(age);
        Ok(Screen {
            panes: timelines.iter().filter(|line| !is_split(line)).map(pane).collect(),
            note,
        })
    })
}

//! `sgpu graph`, also called `gpu-graph`. Threads fetch, so that the keys never wait for a GPU or
//! for the network.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use super::flags;
use crate::config::Config;
use crate::gpu::GpuListing;
use crate::model::query::{GpusQuery, Reply, Scope, TimelineQuery, TimelineSubject};
use crate::model::{
    GpuStatus, Millis, NodeReport, NodeStatus, Span, Timeline, TimelineMetrics, UnixMs,
};
use crate::query::Source;
use crate::query::local_gpus::{LocalGpuReader, from_daemon};
use crate::render::missing_records_warning;
use crate::render::tui::{self, Pane, Plot, Screen};
use crate::slurm::hostlist;
use crate::sys::{clock, signals};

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
    /// What to plot. All but utilization need a daemon
    #[arg(long, value_enum, default_value = "utilization")]
    plot: Plot,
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
    let length = Millis::from(args.interval * STEPS);
    let mut interval = args.interval;
    let mut feed: Box<dyn Feed> = match subject(args, config)? {
        Some(subject) => {
            interval = interval.max(DAEMON_POLL_INTERVAL);
            let clusters = Vec::from_iter(args.clusters.clone());
            Box::new(RemoteFeed {
                config: config.clone(),
                subject,
                clusters,
                length,
                plot: args.plot,
            })
        }
        None => Box::new(LocalFeed::start(config, length, interval)),
    };
    let first = feed.next_screen()?;

    let (messages, incoming) = mpsc::channel();
    start_fetching(feed, first.clone(), interval, messages.clone());
    let quit = messages.clone();
    signals::on_stop_signal(move || quit.send(Message::Quit).unwrap_or_default());

    let shown = ratatui::try_init().and_then(|terminal| {
        start_reading_keys(messages);
        show(terminal, first, length, &incoming)
    });
    Ok(ratatui::try_restore().and(shown)?)
}

/// Returns the job or the nodes that the flags name, or None to read this machine's GPUs directly.
fn subject(args: &Args, config: &Config) -> Result<Option<TimelineSubject>> {
    let nodes = flags::nodes(&args.nodelist)?;
    if let Some(job) = &args.job {
        return Ok(Some(TimelineSubject::Job(job.id(config)?)));
    }
    if nodes.is_empty() {
        return Ok((args.plot != Plot::Utilization).then_some(TimelineSubject::Here));
    }
    Ok(Some(TimelineSubject::Nodes(Scope { nodes, ..Scope::default() })))
}

fn start_fetching(
    mut feed: Box<dyn Feed>,
    mut screen: Screen,
    interval: Duration,
    messages: Sender<Message>,
) {
    std::thread::spawn(move || {
        loop {
            std::thread::sleep(interval);
            match feed.next_screen() {
                Ok(next) => screen = next,
                // The plots stay while their source is away, and say why they have stopped.
                Err(error) => screen.note = Some(format!("{error:#}")),
            }
            if messages.send(Message::Screen(screen.clone())).is_err() {
                break;
            }
        }
    });
}

fn start_reading_keys(messages: Sender<Message>) {
    std::thread::spawn(move || {
        while messages.send(event::read().map_or(Message::Quit, Message::Input)).is_ok() {}
    });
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

/// Where the plots come from.
trait Feed: Send {
    fn next_screen(&mut self) -> Result<Screen>;
}

fn fetch_timelines(
    config: &Config,
    subject: TimelineSubject,
    clusters: Vec<String>,
    length: Millis,
    plot: Plot,
) -> Result<Vec<Timeline>> {
    let now = clock::wall();
    Ok(Source::Service(config)
        .ask(&TimelineQuery {
            subject,
            clusters,
            window: Span::new(now - length, now),
            steps: STEPS,
            metrics: match plot {
                Plot::Utilization => TimelineMetrics::UtilizationAndMemory,
                _ => TimelineMetrics::All,
            },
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
struct LocalFeed {
    reader: LocalGpuReader,
    panes: Vec<Pane>,
    /// What the daemon had recorded when the command started.
    recorded: Vec<Timeline>,
    /// The daemon's latest report. It is empty while no daemon answers.
    reports: Vec<NodeReport>,
    new_reports: Receiver<Vec<NodeReport>>,
    /// Points are kept for one interval longer than the window, so that the plots reach its start.
    keep: Millis,
}

impl LocalFeed {
    fn start(config: &Config, length: Millis, interval: Duration) -> Self {
        let reader = LocalGpuReader::new(config);
        let mut recorded = Vec::new();
        if config.socket.exists() {
            match fetch_timelines(
                config,
                TimelineSubject::Here,
                Vec::new(),
                length,
                Plot::Utilization,
            ) {
                Ok(timelines) => recorded = timelines,
                Err(error) => {
                    tracing::debug!("cannot get past readings from the daemon: {error:#}")
                }
            }
        }
        let (sender, new_reports) = mpsc::channel();
        let config = config.clone();
        std::thread::spawn(move || {
            while sender
                .send(Vec::from_iter(from_daemon(&config).map(|reply| reply.answer)))
                .is_ok()
            {
                std::thread::sleep(DAEMON_POLL_INTERVAL.max(interval));
            }
        });
        let keep = length + Millis::from(interval);
        Self { reader, panes: Vec::new(), recorded, reports: Vec::new(), new_reports, keep }
    }

    fn add_panes_for_new_gpus(&mut self, status: &NodeStatus) {
        let is_new = |gpu: &&GpuStatus| self.panes.iter().all(|pane| !is_same(&pane.gpu, gpu));
        let new_gpus: Vec<&GpuStatus> = status.devices().filter(is_new).collect();
        for gpu in new_gpus {
            let past = self.recorded.iter().find(|line| line.device.uuid == gpu.uuid);
            let points = past.map(Timeline::points).unwrap_or_default();
            self.panes.push(Pane { node: None, gpu: gpu.clone(), points });
        }
    }

    fn add_readings(&mut self, status: &NodeStatus, now: UnixMs) {
        for pane in &mut self.panes {
            match status.devices().find(|gpu| is_same(gpu, &pane.gpu)) {
                Some(gpu) => {
                    // A lost card no longer says its name.
                    let name = gpu.name.clone().or(pane.gpu.name.take());
                    pane.gpu = GpuStatus { name, ..gpu.clone() };
                }
                None => {
                    pane.gpu.utilization_percent = None;
                    pane.gpu.memory_used = None;
                }
            }
            match devices(&self.reports).find(|(_, known)| known.uuid == pane.gpu.uuid) {
                Some((_, known)) => pane.gpu.take_holders(known),
                None => pane.gpu.guess_holders(status),
            }
            pane.points.push((now, pane.gpu.utilization_percent));
            pane.points.retain(|(at, _)| *at >= now - self.keep);
        }
    }
}

impl Feed for LocalFeed {
    fn next_screen(&mut self) -> Result<Screen> {
        let GpuListing { gpus, warnings } = self.reader.read();
        let now = clock::wall();
        if let Some(latest) = self.new_reports.try_iter().last() {
            self.reports = latest;
        }
        let status = NodeStatus { gpus, ..NodeStatus::default() };
        self.add_panes_for_new_gpus(&status);
        self.add_readings(&status, now);
        ensure!(
            !self.panes.is_empty(),
            "{}\nOn a login node, name a job with -j or a node with -w",
            warnings.join("\n")
        );
        Ok(Screen {
            panes: self.panes.clone(),
            note: warnings.into_iter().next(),
            plot: Plot::Utilization,
        })
    }
}

/// The readings of a job or of other nodes, as the daemon or the collector has recorded them.
struct RemoteFeed {
    config: Config,
    subject: TimelineSubject,
    clusters: Vec<String>,
    length: Millis,
    plot: Plot,
}

impl RemoteFeed {
    /// Asks for the present state of the nodes that have a timeline.
    fn fetch_status(&self, timelines: &[Timeline]) -> Result<Reply<Vec<NodeReport>>> {
        let mut nodes: Vec<String> = timelines.iter().map(|line| line.node.clone()).collect();
        nodes.dedup();
        if nodes.is_empty() {
            match &self.subject {
                TimelineSubject::Job(id) => bail!(
                    "job {id} has no recorded GPUs, or it is private: see its state with \
                     `sgpu -j {id}`"
                ),
                TimelineSubject::Nodes(scope) => bail!(
                    "no daemon reports here for {}: `sgpu gpus -a` lists the nodes that report",
                    hostlist::compress(&scope.nodes)
                ),
                TimelineSubject::Here => bail!("no daemon reports here for this node"),
            }
        }
        let scope = Scope { nodes, clusters: self.clusters.clone(), ..Scope::default() };
        Source::Service(&self.config).ask(&GpusQuery { scope: Some(scope) })
    }

    fn belongs_to_subject(&self, gpu: &GpuStatus) -> bool {
        match self.subject {
            TimelineSubject::Job(id) => gpu.holders.iter().any(|holder| holder.has_id(id)),
            _ => true,
        }
    }

    fn pane(&self, line: &Timeline, reports: &[NodeReport]) -> Pane {
        let current = devices(reports)
            .find(|(node, gpu)| **node == line.node && gpu.uuid == line.device.uuid);
        let gpu = match current {
            Some((_, gpu)) if self.belongs_to_subject(gpu) => gpu.clone(),
            _ => (&line.device).into(),
        };
        let steps = line.points().into_iter().enumerate();
        let points = steps.map(|(step, (at, _))| (at, line.mean(step, self.plot.metric())));
        Pane { node: Some(line.node.clone()), gpu, points: points.collect() }
    }

    fn note(&self, reply: &Reply<Vec<NodeReport>>) -> Option<String> {
        if let Some(warning) = missing_records_warning(&reply.coverage, self.config.timezone) {
            return Some(warning);
        }
        let job_has_ended = matches!(self.subject, TimelineSubject::Job(_))
            && !devices(&reply.answer).any(|(_, gpu)| self.belongs_to_subject(gpu));
        if job_has_ended {
            return Some("the job holds no GPU now".to_owned());
        }
        let age = reply.coverage.age?;
        Some(format!("readings are up to {:.0} s old", age.as_seconds()))
    }
}

/// A node's own readings come with one of its GPUs, which need not always be the same.
fn one_for_each_node(panes: &[Pane]) -> Vec<Pane> {
    let join = |of_node: &[Pane]| {
        let mut joined = of_node[0].clone();
        for pane in of_node {
            for (point, (_, value)) in joined.points.iter_mut().zip(&pane.points) {
                point.1 = point.1.or(*value);
            }
        }
        joined
    };
    panes.chunk_by(|a, b| a.node == b.node).map(join).collect()
}

impl Feed for RemoteFeed {
    fn next_screen(&mut self) -> Result<Screen> {
        let timelines = fetch_timelines(
            &self.config,
            self.subject.clone(),
            self.clusters.clone(),
            self.length,
            self.plot,
        )?;
        let reply = self.fetch_status(&timelines)?;
        let mut panes = Vec::new();
        for line in &timelines {
            let has_mig_instances = timelines.iter().any(|other| {
                other.node == line.node && other.device.parent == Some(line.device.id)
            });
            if !has_mig_instances || self.plot == Plot::Infiniband {
                panes.push(self.pane(line, &reply.answer));
            }
        }
        let mut note = self.note(&reply);
        if self.plot != Plot::Utilization && !panes.iter().any(Pane::is_measured) {
            note = Some("not measured in this time".to_owned());
        }
        if self.plot == Plot::Infiniband {
            panes = one_for_each_node(&panes);
        }
        Ok(Screen { panes, note, plot: self.plot })
    }
}

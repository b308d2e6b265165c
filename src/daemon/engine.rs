//! The recording loop: decides when to poll, to ask Slurm and to commit.

use std::collections::BTreeSet;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;

use super::asker::{self, Answer, Question};
use super::inbox::{Inbox, Letter};
use super::pace::Pace;
use super::recorder::Recorder;
use crate::accounting::track::{Follow, Track};
use crate::api::server::Health;
use crate::clock;
use crate::config::Config;
use crate::gpu::Reader;
use crate::model::{Millis, RawJobId, Stamp, UnixMs};
use crate::slurm::conf::Conf;
use crate::slurm::{Client, Site, SlurmNode};
use crate::store::{Store, Stream};

/// The sample ring is this far behind, so a moment is booked only once a poll is this far past it.
const LAG: Millis = Millis(250);
/// The driver promises ten seconds of ring.
const LONGEST_POLL: Millis = Millis::seconds(5);
/// NVML's calls take the driver's lock, and a burst of hooks must not stall the GPUs' users.
const SHORTEST_POLL: Millis = Millis(120);
/// A new run is polled each second for this long, so that a short one shows its processes.
const YOUNG: Millis = Millis::seconds(10);

pub enum Signal {
    /// A hook has written a file.
    Bell,
    Answer(Box<Answer>),
    Site(Site),
    Conf(Conf),
    /// A query waits for the books to catch up.
    Freshen(Sender<()>),
    Stop,
}

pub struct Engine {
    config: Config,
    recorder: Recorder,
    reader: Reader,
    inbox: Inbox,
    boot_id: Option<String>,
    last_poll: UnixMs,
    /// A hold has begun or ended since the last poll.
    edge: bool,
    questions: Sender<Question>,
    pace: Pace,
    /// It waits for the hooks that came before it.
    answer: Option<Box<Answer>>,
    conf: Conf,
    site: Option<Site>,
    listed: Option<(SlurmNode, UnixMs)>,
    mig_interleaved: bool,
    slurm_problem: Option<String>,
    store_problem: Option<String>,
    health: watch::Sender<Health>,
}

impl Engine {
    pub fn start(
        config: Config,
        store: Store,
        signals: &Sender<Signal>,
        health: watch::Sender<Health>,
    ) -> Result<Self> {
        let conf = asker::read_conf(&config.slurm).unwrap_or_else(|error| {
            tracing::warn!("{error:#}; Slurm's GPU numbers are taken to be NVML's");
            Conf::default()
        });
        let version = Client::new(&config.slurm, Duration::from_secs(2)).version();
        let (host, boot_id) =
            (nix::unistd::gethostname()?.to_string_lossy().into_owned(), clock::boot_id());
        let names = |old: Option<&Stream>| {
            let cluster =
                config.cluster.clone().or(conf.cluster()).or(old.map(|old| old.cluster.clone()));
            let node = config
                .node
                .clone()
                .or(conf.node_of_host(&host))
                .or(old.map(|old| old.node.clone()));
            (
                cluster.unwrap_or("default".to_owned()),
                node.unwrap_or(host.split('.').next().unwrap_or_default().to_owned()),
            )
        };
        let mut recorder = Recorder::open(
            config.clone(),
            store,
            (clock::both(), boot_id.clone().unwrap_or_default()),
            names,
        )?;
        recorder.set_gres(conf.gres(&recorder.stream.node, None));
        tracing::info!(
            "this is node {} of cluster {}",
            recorder.stream.node,
            recorder.stream.cluster
        );

        asker::watch_site(config.slurm.clone(), conf.clone(), signals.clone());
        Ok(Self {
            recorder,
            reader: Reader::default(),
            inbox: Inbox::open(&config.state_dir, signals.clone()),
            boot_id,
            last_poll: UnixMs::EPOCH,
            edge: false,
            questions: asker::start(&config.slurm, signals.clone()),
            pace: Pace::new(config.slurm.interval, clock::boot()),
            answer: None,
            conf,
            site: None,
            listed: None,
            mig_interleaved: version.is_some_and(|version| version < (23, 2)),
            slurm_problem: None,
            store_problem: None,
            health,
            config,
        })
    }

    pub fn run(mut self, signals: &Receiver<Signal>) -> Result<()> {
        loop {
            if self.now() >= self.next_poll() {
                self.poll();
            }
            self.ask();
            self.publish_health();
            let next_question =
                self.pace.next().map_or(UnixMs::NEVER, |at| self.recorder.timebase.at(at));
            let wait = self.next_poll().min(next_question) - self.now();
            match signals.recv_timeout(wait.to_duration()) {
                Ok(Signal::Bell) => self.collect(),
                Ok(Signal::Answer(answer)) => {
                    self.answer = Some(answer);
                    self.collect();
                    self.settle();
                }
                Ok(Signal::Site(site)) => {
                    if !site.prolog_at_start
                        && self.site.is_none_or(|before| before.prolog_at_start)
                    {
                        tracing::warn!(
                            "slurm.conf lacks PrologFlags=Alloc, so some runs are noticed late and timed only to the second"
                        );
                    }
                    self.site = Some(site);
                }
                Ok(Signal::Conf(conf)) => {
                    self.conf = conf;
                    self.load_gres();
                }
                Ok(Signal::Freshen(done)) => {
                    if !self.recorder.is_booked() && self.store_problem.is_none() {
                        self.commit(true);
                    }
                    self.publish_health();
                    let _ = done.send(());
                }
                Ok(Signal::Stop) => return self.stop(),
                Err(_) => {}
            }
        }
    }

    fn stop(mut self) -> Result<()> {
        self.poll();
        self.reader.stop();
        self.recorder.commit(true)
    }

    fn now(&self) -> UnixMs {
        self.recorder.timebase.at(clock::boot())
    }

    fn next_poll(&self) -> UnixMs {
        let young = self
            .recorder
            .tracker
            .tracks()
            .any(|track| track.is_open() && self.last_poll - track.start().at < YOUNG);
        let period =
            if young { Millis::SECOND } else { self.config.sampling.interval.min(LONGEST_POLL) };
        let regular = (self.last_poll - LAG).floor(period) + period + LAG;
        let for_hook =
            if self.edge { Some(self.last_poll) } else { self.inbox.oldest().map(|at| at + LAG) };
        for_hook.map_or(regular, |at| at.max(self.last_poll + SHORTEST_POLL).min(regular))
    }

    fn collect(&mut self) {
        let (base, now) = (self.recorder.timebase, self.now());
        self.edge |= self.inbox.collect(|note| {
            let wall = note.clocks.wall;
            let same_boot = note.boot_id.is_some() && note.boot_id == self.boot_id;
            let stamp = if same_boot { base.stamp(note.clocks) } else { Stamp { at: wall, wall } };
            Stamp { at: stamp.at.min(now + Millis::SECOND), ..stamp }
        });
    }

    fn poll(&mut self) {
        self.collect();
        let (started, before) = (self.now(), self.last_poll);
        let round = self.reader.poll(std::mem::take(&mut self.edge));
        self.recorder.observe(&round, started, started - LAG);
        self.last_poll = started;
        self.settle();

        let now = clock::both();
        let idle = self.inbox.oldest().is_none()
            && self.pace.next().is_some()
            && !self.recorder.tracker.tracks().any(Track::is_open);
        if idle
            && self.recorder.timebase.lead(now).is_some()
            && self.recorder.rejoin_wall_clock(now, (started - before).min(LONGEST_POLL)).is_ok()
        {
            self.last_poll = self.now();
        }
    }

    /// Applies the hooks that the readings have passed, then Slurm's answer, and commits.
    fn settle(&mut self) {
        for letter in self.inbox.take_until(self.recorder.horizon()) {
            self.take_hook(&letter);
        }
        let answered =
            self.answer.as_ref().map(|answer| self.recorder.timebase.at(answer.answered));
        if self.inbox.oldest().is_none_or(|hook| Some(hook) > answered)
            && let Some(answer) = self.answer.take()
        {
            self.take_answer(*answer);
        }
        // Until the driver has spoken, the devices are those of before a reboot.
        if self.reader.has_tried() {
            self.recorder.resolve(self.mig_interleaved);
        }
        self.commit(false);
    }

    fn commit(&mut self, book: bool) {
        let result = self.recorder.commit(book);
        self.store_problem = result.as_ref().err().map(|error| {
            format!(
                "cannot write to {}: {error:#}; the daemon keeps what is new, and tries again",
                self.config.state_dir.display()
            )
        });
        if result.is_ok() {
            self.inbox.discard_taken();
        }
    }

    fn take_hook(&mut self, Letter { note, hook, stamp, .. }: &Letter) {
        // slurmd knows its own name better than a host name does.
        let stream = &mut self.recorder.stream;
        if let Some(cluster) = note
            .cluster()
            .filter(|_| self.config.cluster.is_none() && self.conf.cluster().is_none())
        {
            stream.cluster = cluster;
        }
        if let Some(node) = note.node().filter(|node| {
            self.config.node.is_none() && self.listed.is_none() && *node != stream.node
        }) {
            tracing::info!("slurmd calls this node {node}");
            stream.node = node;
            self.load_gres();
        }
        self.recorder.recall(hook.job.raw_id);
        if self.recorder.tracker.hook(hook, *stamp) {
            self.pace.changed(clock::boot());
        }
    }

    fn load_gres(&mut self) {
        self.recorder.set_gres(
            self.conf.gres(&self.recorder.stream.node, self.listed.as_ref().map(|(node, _)| node)),
        );
    }

    fn ask(&mut self) {
        if self.pace.next().is_none_or(|at| at > clock::boot()) {
            return;
        }
        let tracks = || self.recorder.tracker.tracks();
        let ids = |wanted: fn(Follow) -> bool| -> Vec<RawJobId> {
            let ids: BTreeSet<RawJobId> = tracks()
                .filter(|track| wanted(track.follow))
                .map(|track| track.job.raw_id)
                .collect();
            ids.into_iter().collect()
        };
        let question = Question {
            node: self.recorder.stream.node.clone(),
            followed: ids(|follow| follow == Follow::Controller),
            known: tracks()
                .filter(|track| track.is_open() && track.knows_indices())
                .map(|track| track.job.clone())
                .collect(),
            lost: self
                .site
                .map(|_| ids(|follow| matches!(follow, Follow::Archive { .. })))
                .unwrap_or_default(),
            has_archive: self.site.is_some_and(|site| site.has_archive),
        };
        self.pace.asked();
        let _ = self.questions.send(question);
    }

    fn take_answer(&mut self, answer: Answer) {
        let asked = self.recorder.timebase.stamp(answer.asked);
        self.slurm_problem = answer.sightings.as_ref().err().map(|error| {
            format!("Slurm cannot be asked, so names and final states may be missing: {error:#}")
        });
        if let Ok(sightings) = &answer.sightings {
            sightings.iter().for_each(|sighting| self.recorder.recall(sighting.job.raw_id));
            self.recorder.tracker.controller(&answer.question.followed, sightings, asked);
        }
        self.recorder.tracker.archive(&answer.question.lost, answer.archived.as_deref(), asked);
        if let Some(node) = answer.node {
            // A drain has a time of its own, between the last look and this one.
            let last_look = self.listed.as_ref().map_or(UnixMs::EPOCH, |(_, at)| *at);
            let drained = node
                .reason_since
                .filter(|_| !node.available)
                .map(|since| (asked.at - asked.after(since)).max(last_look));
            self.recorder.set_available(node.available, drained.unwrap_or(asked.at));
            if self.listed.replace((node, asked.at)).is_none() {
                self.load_gres();
            }
        }
        let awaited = self.recorder.tracker.tracks().any(Track::is_awaited);
        self.pace.answered(
            clock::boot(),
            answer.answered - answer.asked.boot,
            answer.sightings.is_ok(),
            awaited,
        );

        // A run that Slurm has closed is booked to its end before anyone sees it so.
        let unread =
            |track: &Track| track.end().is_some_and(|end| end.at > self.recorder.horizon());
        if self.recorder.tracker.tracks().any(unread) {
            let (round, now) = (self.reader.poll(false), self.now());
            self.recorder.observe(&round, now, now - LAG);
        }
    }

    fn publish_health(&self) {
        let stepped = self.recorder.timebase.lead(clock::both()).map(|lead| {
            format!("the wall clock has stepped: recorded times are {:+.0} s off it until this node is idle, and durations are right", lead.as_seconds())
        });
        let mut problems = self.reader.problems();
        problems.extend(
            [self.slurm_problem.clone(), self.store_problem.clone(), stepped].into_iter().flatten(),
        );
        let private = if self.conf.hides_jobs() {
            Some(true)
        } else {
            self.site.and_then(|site| site.private)
        };
        let before = self.health.send_replace(Health {
            private: self.config.private_data.or(private),
            problems: problems.clone(),
        });
        problems
            .iter()
            .filter(|problem| !before.problems.contains(problem))
            .for_each(|problem| tracing::warn!("{problem}"));
        if problems.is_empty() && !before.problems.is_empty() {
            tracing::info!("everything is being recorded again");
        }
    }
}

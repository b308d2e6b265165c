//! The threads that wait for Slurm, so that the recording never does.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::config;
use crate::daemon::engine::Event;
use crate::host::process::ProcessTable;
use crate::model::{BootMs, Clocks, Job, Millis, RawJobId, SlurmJobReport};
use crate::slurm::conf::SlurmConf;
use crate::slurm::{AllocationCache, NodeJobsQuery, SlurmClient, SlurmNode};
use crate::sys::clock;

/// squeue itself gives up on a dead controller after about ten seconds.
const DEADLINE: Duration = Duration::from_secs(15);
const ARCHIVE_DEADLINE: Duration = Duration::from_secs(5);
const NODE_EVERY: Duration = Duration::from_secs(5);
const CONF_EVERY: Duration = Duration::from_secs(30);
const SITE_EVERY: Duration = Duration::from_secs(300);

/// How to find the jobs that no hook told of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    /// The collector finds them, or the last search was a moment ago.
    Nothing,
    /// Among the jobs that have a step running on this node.
    Processes,
    /// In the controller's list of all jobs. This is for a daemon that has no collector.
    AllJobs,
}

pub struct PollRequest {
    pub node: String,
    /// False while the collector tells the node's state.
    pub wants_state: bool,
    /// The job ids to ask the controller about, wherever they now are. The most urgent come first.
    pub followed: Vec<RawJobId>,
    pub search: Search,
    /// The runs whose GPUs are known.
    pub known: Vec<Job>,
    /// The job ids to ask slurmdbd about.
    pub lost: Vec<RawJobId>,
    pub has_archive: bool,
}

pub struct PollResult {
    /// Its `followed` keeps only the ids that were asked about.
    pub question: PollRequest,
    /// The jobs that were left for the next question.
    pub postponed: BTreeSet<RawJobId>,
    pub asked: Clocks,
    pub answered: BootMs,
    /// How long the controller took over one call.
    pub call_time: Millis,
    pub job_reports: Result<Vec<SlurmJobReport>>,
    pub node: Option<SlurmNode>,
    pub archived: Option<Vec<SlurmJobReport>>,
}

pub fn start(settings: &config::Slurm, signals: Sender<Event>) -> Sender<PollRequest> {
    let mut slurm_poller = SlurmPoller {
        controller: SlurmClient::new(settings, DEADLINE),
        archive: SlurmClient::new(settings, ARCHIVE_DEADLINE),
        grants: AllocationCache::default(),
        node_asked: None,
        processes: ProcessTable::new(),
        checked_jobs: BTreeSet::new(),
    };
    let (questions, incoming) = mpsc::channel::<PollRequest>();
    std::thread::spawn(move || {
        for question in incoming {
            if signals.send(Event::Answer(Box::new(slurm_poller.answer(question)))).is_err() {
                break;
            }
        }
    });
    questions
}

struct SlurmPoller {
    controller: SlurmClient,
    archive: SlurmClient,
    grants: AllocationCache,
    node_asked: Option<Instant>,
    processes: ProcessTable,
    /// The jobs with a step here that a search has already asked about.
    checked_jobs: BTreeSet<RawJobId>,
}

impl SlurmPoller {
    fn answer(&mut self, mut question: PollRequest) -> PollResult {
        let asked = clock::both();
        let mut jobs = question.followed.clone();
        let found = self.search_processes(&question);
        jobs.extend(&found);
        let inquiry = NodeJobsQuery {
            node: &question.node,
            jobs: &jobs,
            lists_all_jobs: question.search == Search::AllJobs,
            known: &question.known,
        };
        let has_called = inquiry.lists_all_jobs || !jobs.is_empty();
        let round = self.controller.job_reports(&inquiry, &mut self.grants);
        let answered = clock::boot();

        let mut postponed = BTreeSet::new();
        let mut call_time = answered - asked.boot;
        let mut job_reports = round.map(|round| {
            question.followed.retain(|id| !round.postponed.contains(id));
            self.checked_jobs.extend(found.iter().filter(|id| !round.postponed.contains(id)));
            postponed = round.postponed;
            call_time = round.call_time.into();
            round.seen
        });
        let mut node = None;
        if job_reports.is_ok() {
            match self.node_if_due(&question) {
                Ok(listed) => node = listed,
                // This was the only call, so it alone can show that the controller is down.
                Err(error) if !has_called => job_reports = Err(error),
                Err(_) => {}
            }
        }
        let archived = question.has_archive.then(|| {
            let rows = self.archive.archived(&question.node, &question.lost);
            rows.inspect_err(|error| tracing::warn!("{error:#}")).unwrap_or_default()
        });
        PollResult { question, postponed, asked, answered, call_time, job_reports, node, archived }
    }

    /// The jobs with a step on this node that nobody has asked about yet.
    fn search_processes(&mut self, question: &PollRequest) -> Vec<RawJobId> {
        if question.search != Search::Processes {
            return Vec::new();
        }
        let running = self.processes.scan();
        self.checked_jobs.retain(|id| running.contains_key(id));
        let is_new = |id: &RawJobId| {
            !self.checked_jobs.contains(id)
                && !question.followed.contains(id)
                && !question.known.iter().any(|job| job.raw_id == *id && job.slurm_end.is_none())
        };
        running.into_keys().filter(is_new).collect()
    }

    fn node_if_due(&mut self, question: &PollRequest) -> Result<Option<SlurmNode>> {
        if self.node_asked.is_some_and(|at| !question.wants_state || at.elapsed() < NODE_EVERY) {
            return Ok(None);
        }
        let node = self.controller.nodes(Some(&question.node))?.pop();
        if node.is_some() {
            self.node_asked = Some(Instant::now());
        }
        Ok(node)
    }
}

/// Follows Slurm's config files and its running settings, which change rarely. Unless it `repeats`, it
/// asks for those only at the start and when the files change.
pub fn watch_site(
    settings: config::Slurm,
    mut conf: SlurmConf,
    repeats: bool,
    signals: Sender<Event>,
) {
    let client = SlurmClient::new(&settings, DEADLINE);
    std::thread::spawn(move || -> Option<()> {
        let (mut due, mut retry) = (Instant::now(), Duration::from_secs(1));
        loop {
            if due <= Instant::now() {
                let site = client.site().ok();
                let known = site.is_some_and(|site| site.private.is_some());
                retry = (2 * retry).min(CONF_EVERY);
                due = Instant::now()
                    + match (known, repeats) {
                        (false, _) => retry,
                        (true, true) => SITE_EVERY,
                        (true, false) => Duration::from_secs(u32::MAX.into()),
                    };
                site.map_or(Ok(()), |site| signals.send(Event::Site(site))).ok()?;
            }
            std::thread::sleep(due.saturating_duration_since(Instant::now()).min(CONF_EVERY));
            if let Some(changed) = SlurmConf::of(&settings).ok().filter(|now| *now != conf) {
                (conf, due) = (changed.clone(), Instant::now());
                signals.send(Event::Conf(changed)).ok()?;
            }
        }
    });
}

//! The threads that wait for Slurm, so that the recording loop never does.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Sender, SyncSender};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::config;
use crate::daemon::engine::Event;
use crate::host::process::ProcessTable;
use crate::model::waiting::QueueListing;
use crate::model::{BootMs, Clocks, Job, Millis, RawJobId, SlurmJobReport};
use crate::slurm::conf::SlurmConf;
use crate::slurm::{AllocationCache, NodeJobsQuery, SlurmClient, SlurmNode};
use crate::sys::clock;

/// squeue itself gives up on a dead controller after about ten seconds.
const TIMEOUT: Duration = Duration::from_secs(15);
const ARCHIVE_TIMEOUT: Duration = Duration::from_secs(5);
const NODE_STATE_INTERVAL: Duration = Duration::from_secs(5);
const CONF_INTERVAL: Duration = Duration::from_secs(30);
const SETTINGS_INTERVAL: Duration = Duration::from_secs(300);

/// How to find the jobs that no hook reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobSearch {
    /// The collector finds them, or the last search was a moment ago.
    Nothing,
    /// Search among the jobs that have a step running on this node.
    Processes,
    /// Search the controller's list of all jobs. This is for a daemon that has no collector.
    AllJobs,
}

pub struct PollRequest {
    pub node: String,
    /// This is false while the collector reports the node's state.
    pub wants_state: bool,
    /// The job ids to ask the controller about, wherever they now are. The most urgent come first.
    pub followed: Vec<RawJobId>,
    pub search: JobSearch,
    /// The runs whose GPUs are known.
    pub known: Vec<Job>,
    /// The job ids to ask slurmdbd about.
    pub archived_ids: Vec<RawJobId>,
    pub has_archive: bool,
}

pub struct PollResult {
    /// The request, whose `followed` keeps only the ids that were asked about.
    pub request: PollRequest,
    /// The jobs that were left for the next poll.
    pub postponed: BTreeSet<RawJobId>,
    pub asked: Clocks,
    pub answered: BootMs,
    /// How long the controller took over one call.
    pub call_time: Millis,
    pub job_reports: Result<Vec<SlurmJobReport>>,
    pub node: Option<SlurmNode>,
    pub archived: Option<Vec<SlurmJobReport>>,
}

pub fn start(
    settings: &config::Slurm,
    events: Sender<Event>,
    listings: SyncSender<QueueListing>,
) -> Sender<PollRequest> {
    let mut slurm_poller = SlurmPoller {
        controller: SlurmClient::new(settings, TIMEOUT),
        archive: SlurmClient::new(settings, ARCHIVE_TIMEOUT),
        grants: AllocationCache::default(),
        node_polled_at: None,
        processes: ProcessTable::new(),
        checked_jobs: BTreeSet::new(),
        listings,
    };
    let (requests, incoming) = mpsc::channel::<PollRequest>();
    std::thread::spawn(move || {
        for request in incoming {
            let result = Box::new(slurm_poller.poll(request));
            if events.send(Event::SlurmPolled { result }).is_err() {
                break;
            }
        }
    });
    requests
}

struct SlurmPoller {
    controller: SlurmClient,
    archive: SlurmClient,
    grants: AllocationCache,
    node_polled_at: Option<Instant>,
    processes: ProcessTable,
    /// The jobs with a step here that a search has already asked about.
    checked_jobs: BTreeSet<RawJobId>,
    listings: SyncSender<QueueListing>,
}

impl SlurmPoller {
    fn poll(&mut self, mut request: PollRequest) -> PollResult {
        let asked = clock::both();
        let mut jobs = request.followed.clone();
        let found = self.search_processes(&request);
        jobs.extend(&found);
        let query = NodeJobsQuery {
            node: &request.node,
            jobs: &jobs,
            lists_all_jobs: request.search == JobSearch::AllJobs,
            known: &request.known,
        };
        let has_called = query.lists_all_jobs || !jobs.is_empty();
        let round = self.controller.job_reports(&query, &mut self.grants);
        let answered = clock::boot();

        let mut postponed = BTreeSet::new();
        let mut call_time = answered - asked.boot;
        let mut job_reports = match round {
            Ok(round) => {
                request.followed.retain(|id| !round.postponed.contains(id));
                self.checked_jobs.extend(found.iter().filter(|id| !round.postponed.contains(id)));
                postponed = round.postponed;
                call_time = round.call_time.into();
                if let Some(waiting) = round.waiting {
                    // This fails if a collector records the waits, or if the scheduler is behind.
                    let _ = self.listings.try_send(QueueListing { at: answered, waiting });
                }
                Ok(round.seen)
            }
            Err(error) => Err(error),
        };
        let mut node = None;
        if job_reports.is_ok() {
            match self.poll_node_if_due(&request) {
                Ok(listed) => node = listed,
                // This was the only call, so it alone can show that the controller is down.
                Err(error) if !has_called => job_reports = Err(error),
                Err(error) => tracing::debug!("cannot read the node's state from Slurm: {error:#}"),
            }
        }
        let mut archived = None;
        if request.has_archive {
            let rows = self.archive.archived(&request.node, &request.archived_ids);
            archived = Some(rows.unwrap_or_else(|error| {
                tracing::warn!("{error:#}");
                Vec::new()
            }));
        }
        PollResult { request, postponed, asked, answered, call_time, job_reports, node, archived }
    }

    /// Returns the jobs with a step on this node that nobody has asked about yet.
    fn search_processes(&mut self, request: &PollRequest) -> Vec<RawJobId> {
        if request.search != JobSearch::Processes {
            return Vec::new();
        }
        let running = self.processes.scan();
        self.checked_jobs.retain(|id| running.contains_key(id));
        let is_new = |id: &RawJobId| {
            !self.checked_jobs.contains(id)
                && !request.followed.contains(id)
                && !request.known.iter().any(|job| job.raw_id == *id && job.slurm_end.is_none())
        };
        running.into_keys().filter(is_new).collect()
    }

    fn poll_node_if_due(&mut self, request: &PollRequest) -> Result<Option<SlurmNode>> {
        if self
            .node_polled_at
            .is_some_and(|at| !request.wants_state || at.elapsed() < NODE_STATE_INTERVAL)
        {
            return Ok(None);
        }
        let node = self.controller.nodes(Some(&request.node))?.pop();
        if node.is_some() {
            self.node_polled_at = Some(Instant::now());
        }
        Ok(node)
    }
}

/// Says when to read the controller's running settings again, once they are known.
#[derive(Clone, Copy)]
pub enum SettingsRefresh {
    /// Read them regularly, and also when Slurm's config files change.
    Periodic,
    /// This is enough with a collector, which reads them regularly for all nodes.
    WhenConfChanges,
}

/// Starts the thread that follows Slurm's config files and its running settings.
pub fn watch_settings(
    config: config::Slurm,
    mut conf: SlurmConf,
    refresh: SettingsRefresh,
    events: Sender<Event>,
) {
    let client = SlurmClient::new(&config, TIMEOUT);
    let interval = match refresh {
        SettingsRefresh::Periodic => SETTINGS_INTERVAL,
        SettingsRefresh::WhenConfChanges => Duration::from_secs(u32::MAX.into()),
    };
    std::thread::spawn(move || {
        let mut next_read = Instant::now();
        let mut retry = Duration::from_secs(1);
        loop {
            if next_read <= Instant::now() {
                let mut is_complete = false;
                match client.site() {
                    Ok(settings) => {
                        is_complete = settings.private.is_some();
                        if events.send(Event::SlurmSettingsRead { settings }).is_err() {
                            return;
                        }
                    }
                    Err(error) => tracing::debug!("cannot read Slurm's settings: {error:#}"),
                }
                retry = (2 * retry).min(CONF_INTERVAL);
                next_read = Instant::now() + if is_complete { interval } else { retry };
            }
            let until_next_read = next_read.saturating_duration_since(Instant::now());
            std::thread::sleep(until_next_read.min(CONF_INTERVAL));
            match SlurmConf::of(&config) {
                Ok(current) if current == conf => {}
                Ok(current) => {
                    conf = current.clone();
                    next_read = Instant::now();
                    if events.send(Event::SlurmConfChanged { conf: current }).is_err() {
                        return;
                    }
                }
                Err(error) => tracing::debug!("cannot read slurm.conf again: {error:#}"),
            }
        }
    });
}

//! The threads that wait for Slurm, so that the recording never does.

use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::engine::Signal;
use crate::clock;
use crate::config;
use crate::model::{BootMs, Clocks, Job, RawJobId, Sighting};
use crate::slurm::conf::Conf;
use crate::slurm::{Client, Grants, SlurmNode};

/// squeue itself gives up on a dead controller after about ten seconds.
const DEADLINE: Duration = Duration::from_secs(15);
const ARCHIVE_DEADLINE: Duration = Duration::from_secs(5);
const NODE_EVERY: Duration = Duration::from_secs(5);
const CONF_EVERY: Duration = Duration::from_secs(30);
const SITE_EVERY: Duration = Duration::from_secs(300);

pub struct Question {
    pub node: String,
    pub gpus: u32,
    /// False while the collector tells the node's state.
    pub wants_state: bool,
    /// The job ids to ask the controller about, wherever they now are.
    pub followed: Vec<RawJobId>,
    /// The open runs whose GPUs are known.
    pub known: Vec<Job>,
    /// The job ids to ask slurmdbd about.
    pub lost: Vec<RawJobId>,
    pub has_archive: bool,
}

pub struct Answer {
    pub question: Question,
    pub asked: Clocks,
    pub answered: BootMs,
    pub sightings: Result<Vec<Sighting>>,
    pub node: Option<SlurmNode>,
    pub archived: Option<Vec<Sighting>>,
}

pub fn start(settings: &config::Slurm, signals: Sender<Signal>) -> Sender<Question> {
    let (client, archive) =
        (Client::new(settings, DEADLINE), Client::new(settings, ARCHIVE_DEADLINE));
    let (questions, incoming) = mpsc::channel::<Question>();
    std::thread::spawn(move || {
        let (mut grants, mut node_asked): (Grants, Option<Instant>) = Default::default();
        for question in incoming {
            let asked = clock::both();
            let sightings = client.sightings(
                (&question.node, question.gpus),
                &question.followed,
                &question.known,
                &mut grants,
            );
            let answered = clock::boot();
            let node_due = sightings.is_ok()
                && node_asked.is_none_or(|at| question.wants_state && at.elapsed() >= NODE_EVERY);
            let node = node_due.then(|| client.nodes(Some(&question.node)).ok()?.pop()).flatten();
            node_asked = node.as_ref().map(|_| Instant::now()).or(node_asked);
            let archived = question.has_archive.then(|| {
                let rows = archive.archived(&question.node, &question.lost);
                rows.inspect_err(|error| tracing::warn!("{error:#}")).unwrap_or_default()
            });
            let answer = Answer { question, asked, answered, sightings, node, archived };
            if signals.send(Signal::Answer(Box::new(answer))).is_err() {
                break;
            }
        }
    });
    questions
}

/// Follows Slurm's config files and its running settings, which change rarely. Unless it `repeats`, it
/// asks for those only at the start and when the files change.
pub fn watch_site(settings: config::Slurm, mut conf: Conf, repeats: bool, signals: Sender<Signal>) {
    let client = Client::new(&settings, DEADLINE);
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
                site.map_or(Ok(()), |site| signals.send(Signal::Site(site))).ok()?;
            }
            std::thread::sleep(due.saturating_duration_since(Instant::now()).min(CONF_EVERY));
            if let Some(changed) = Conf::of(&settings).ok().filter(|now| *now != conf) {
                (conf, due) = (changed.clone(), Instant::now());
                signals.send(Signal::Conf(changed)).ok()?;
            }
        }
    });
}

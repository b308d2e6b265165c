//! Makes events of the problems that `sgpu health` lists, and of those that it no longer lists.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::Queues;
use super::event::Event;
use crate::model::health::{Health, HealthDetail, HealthQuery, Problem, ProblemId};
use crate::model::notification::{Look, WatchedProblem};
use crate::model::query::Reply;
use crate::policy::notify::problems::{self, News, Sighting};
use crate::query::reply;
use crate::scheduler::Tasks;

/// What one look has found.
struct Findings {
    look: Look,
    /// The open problems, each under its subject.
    listed: BTreeMap<ProblemId, Problem>,
    acknowledged: BTreeSet<ProblemId>,
    /// The cluster and the name of each node that could have a problem without showing it.
    unmeasured_nodes: BTreeSet<(String, String)>,
}

/// What a look changes in what is remembered of one problem.
struct Change {
    subject: ProblemId,
    watched: Option<WatchedProblem>,
    news: Option<News>,
}

/// If the query fails, nothing changes, so no problem is taken for cleared.
pub fn announce(tasks: &Tasks, queues: &Queues, look: Look) -> Result<()> {
    let store = tasks.store;
    let findings = Findings::gather(tasks, look)?;
    // Most looks change nothing, and so do not need the write lock.
    if store.has_done(look)? && findings.changes(tasks)?.is_empty() {
        return Ok(());
    }
    store.write(|| {
        for Change { subject, watched, news } in findings.changes(tasks)? {
            store.put_watched_problem(subject, watched.as_ref())?;
            if let Some((watched, news)) = watched.zip(news) {
                let wait =
                    problems::time_to_clear(tasks.config.notify.clear_after, watched.returns);
                let zone = tasks.config.timezone;
                let event = Event::of_problem(&watched.problem, news, wait, tasks.now(), zone);
                queues.add(tasks, &event)?;
            }
        }
        store.note_done(look)
    })
}

impl Findings {
    fn gather(tasks: &Tasks, look: Look) -> Result<Self> {
        let Reply { answer, coverage, .. } = ask(tasks, look)?;
        let unmeasured = answer.unmeasured_nodes.into_iter().map(|node| (node.cluster, node.node));
        let behind = coverage.missing_nodes.into_iter().map(|node| (node.cluster, node.node));
        // The worst of a subject's problems is listed first, and is the one that is kept.
        let worst_last = answer.problems.into_iter().rev();
        Ok(Self {
            look,
            listed: worst_last.map(|problem| (problem.subject, problem)).collect(),
            acknowledged: answer.acknowledged.iter().map(|problem| problem.subject).collect(),
            unmeasured_nodes: unmeasured.chain(behind).collect(),
        })
    }

    fn changes(&self, tasks: &Tasks) -> Result<Vec<Change>> {
        let watched = tasks.store.watched_problems()?;
        let is_first_look = !tasks.store.has_done(self.look)?;
        let own = watched.iter().filter(|(_, known)| known.look == self.look);
        let subjects: BTreeSet<&ProblemId> =
            own.map(|(subject, _)| subject).chain(self.listed.keys()).collect();

        let mut changes = Vec::new();
        for subject in subjects {
            let known = watched.get(subject);
            let sighting = match self.listed.get(subject) {
                Some(problem) if is_first_look => Sighting::ListedAtFirstLook(problem),
                Some(problem) => Sighting::Listed(problem),
                None if self.acknowledged.contains(subject) => Sighting::Acknowledged,
                None if known.is_some_and(|known| self.is_unmeasured(&known.problem)) => {
                    Sighting::Unknown
                }
                None => Sighting::Absent,
            };
            let clear_after = tasks.config.notify.clear_after;
            let (next, news) =
                problems::follow(known, self.look, sighting, clear_after, tasks.now());
            if next.as_ref() != known {
                changes.push(Change { subject: *subject, watched: next, news });
            }
        }
        changes.sort_by_key(|change| change.watched.as_ref().map(|watched| watched.problem.since));
        Ok(changes)
    }

    fn is_unmeasured(&self, problem: &Problem) -> bool {
        self.unmeasured_nodes.contains(&(problem.cluster.clone(), problem.node.clone()))
    }
}

/// The hourly look leaves out what the frequent one sees, since its answer may be minutes old.
fn ask(tasks: &Tasks, look: Look) -> Result<Reply<Health>> {
    tasks.in_one_snapshot(|context| {
        let ask = |detail| reply(&HealthQuery::at_present(tasks.now(), detail), context);
        let hardware = ask(HealthDetail::Hardware)?;
        if look == Look::Frequent {
            return Ok(hardware);
        }
        let seen: BTreeSet<ProblemId> =
            hardware.answer.problems.iter().map(|problem| problem.subject).collect();
        let mut all = ask(HealthDetail::Problems)?;
        all.answer.problems.retain(|problem| !seen.contains(&problem.subject));
        Ok(all)
    })
}

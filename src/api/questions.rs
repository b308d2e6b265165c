//! Each question with its answer. Messages are JSON, and unknown fields are ignored, so that
//! different releases can talk.

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::findings;
use crate::model::{
    Books, BooksQuery, Finding, GpuIndex, JobId, Millis, Recent, Run, RunDetail, RunFilter, Scope,
    Visible,
};
use crate::store::Store;

const MAX_RUNS: u32 = 100_000;
const MAX_DETAILS: u32 = 2000;
/// What "now" means in a live view.
const RECENT: Millis = Millis::seconds(10);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reply<T> {
    pub answer: T,
    /// What is missing from the answer, and why.
    #[serde(default)]
    pub warnings: Vec<String>,
}

pub trait Question: Serialize + DeserializeOwned + Send + 'static {
    const ROUTE: &'static str;
    type Answer: Serialize + DeserializeOwned + Send + 'static;

    fn answer(&self, store: &Store, visible: Visible) -> Result<Reply<Self::Answer>>;

    /// Whether privacy may keep back something that was asked for.
    fn concerns_others(&self, _caller: &[String]) -> bool {
        true
    }
}

fn newest(
    store: &Store,
    filter: &RunFilter,
    visible: Visible,
    most: u32,
) -> Result<Reply<Vec<Run>>> {
    let limit = Some(filter.limit.unwrap_or(u32::MAX).min(most + 1));
    let mut answer = store.runs(&RunFilter { limit, ..filter.clone() }, visible)?;
    let cut = answer.len() > most as usize;
    answer.truncate(most as usize);
    let warning = cut.then(|| {
        format!("only the newest {most} runs are here: narrow the question, or use `sgpu report`")
    });
    Ok(Reply { answer, warnings: warning.into_iter().collect() })
}

impl Question for RunFilter {
    const ROUTE: &'static str = "/v1/runs";
    type Answer = Vec<Run>;

    fn answer(&self, store: &Store, visible: Visible) -> Result<Reply<Vec<Run>>> {
        newest(store, self, visible, MAX_RUNS)
    }

    fn concerns_others(&self, caller: &[String]) -> bool {
        self.scope.users.is_empty() || self.scope.users.iter().any(|user| !caller.contains(user))
    }
}

impl Question for BooksQuery {
    const ROUTE: &'static str = "/v1/books";
    type Answer = Books;

    fn answer(&self, store: &Store, visible: Visible) -> Result<Reply<Books>> {
        Ok(Reply { answer: store.books(self, visible)?, warnings: Vec::new() })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobQuestion {
    pub jobs: Vec<JobId>,
    #[serde(default)]
    pub clusters: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobRun {
    pub detail: RunDetail,
    pub findings: Vec<Finding>,
}

impl Question for JobQuestion {
    const ROUTE: &'static str = "/v1/job";
    /// Oldest first.
    type Answer = Vec<JobRun>;

    fn answer(&self, store: &Store, visible: Visible) -> Result<Reply<Vec<JobRun>>> {
        let scope = Scope { clusters: self.clusters.clone(), ..Scope::default() };
        let filter = RunFilter { jobs: self.jobs.clone(), scope, ..RunFilter::default() };
        let Reply { answer: runs, mut warnings } = newest(store, &filter, visible, MAX_DETAILS)?;
        if runs.is_empty() && visible != Visible::All {
            warnings.push("other users' jobs are private here".to_owned());
        }
        let answer = runs.into_iter().rev().map(|run| {
            let mut detail = store.detail(run)?;
            let findings = findings::of(&detail);
            detail
                .holds
                .iter_mut()
                .for_each(|hold| hold.processes.retain(|process| visible.shows(process.uid)));
            Ok(JobRun { detail, findings })
        });
        Ok(Reply { answer: answer.collect::<Result<_>>()?, warnings })
    }

    fn concerns_others(&self, _caller: &[String]) -> bool {
        false
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LiveQuestion {}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Live {
    /// The cluster and the name of each node that is recorded.
    pub nodes: Vec<(String, String)>,
    pub runs: Vec<LiveRun>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LiveRun {
    pub run: Run,
    pub gpus: Vec<GpuIndex>,
    pub recent: Option<Recent>,
}

impl Question for LiveQuestion {
    const ROUTE: &'static str = "/v1/live";
    type Answer = Live;

    fn answer(&self, store: &Store, visible: Visible) -> Result<Reply<Live>> {
        let (mut live, mut recent) = (Live::default(), Vec::new());
        for stream in store.streams()? {
            recent.extend(store.recent(&stream, RECENT)?);
            live.nodes.push((stream.cluster, stream.node));
        }
        for run in store.runs(&RunFilter { open_only: true, ..RunFilter::default() }, visible)? {
            let RunDetail { run, holds, .. } = store.detail(run)?;
            let mut gpus: Vec<GpuIndex> =
                holds.iter().filter_map(|hold| hold.device.as_ref()?.index).collect();
            gpus.sort_unstable();
            gpus.dedup();
            let recent = recent.iter().find(|each| each.raw_id == run.job.raw_id).cloned();
            live.runs.push(LiveRun { run, gpus, recent });
        }
        Ok(Reply { answer: live, warnings: Vec::new() })
    }

    fn concerns_others(&self, _caller: &[String]) -> bool {
        false
    }
}

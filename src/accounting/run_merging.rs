//! Merges nodes' records into runs: which run a record belongs to, and what a run's records add
//! up to.

use std::collections::BTreeMap;

use crate::model::{
    Boundary, ContainerName, Job, JobState, KnownBy, Mib, Millis, Peaks, Record, RunId, Span,
    UnixMs, Usage,
};

/// A recorded run that has the raw job id of the record which is being stored.
#[derive(Clone, Debug)]
pub struct CandidateRun {
    pub id: RunId,
    pub cluster: String,
    pub job: Job,
    pub span: Span,
    /// An earlier version of the record belongs to this run.
    pub has_this_record: bool,
    /// The run has a record from another node, or from another epoch of this node.
    pub has_other_epochs: bool,
}

/// Where a record belongs.
#[derive(Debug, PartialEq)]
pub struct RunAssignment {
    /// The record's run, or `None` if a new run must be made.
    pub run: Option<RunId>,
    /// These runs have turned out to be the same as `run`, which takes over their records.
    pub absorbed: Vec<RunId>,
    /// The record belonged to these runs, and has turned out to be of another attempt.
    pub abandoned: Vec<RunId>,
    /// What the record and its runs together know of the job.
    pub job: Job,
    /// The stored run already has this cluster and job.
    pub is_job_stored: bool,
    /// No other record belongs to the run.
    pub is_only_record: bool,
}

/// Records of one cluster and job id are one run if they have the same StartTime or, while that is
/// unknown, if they overlap. `candidates` must be oldest first.
pub fn assign(cluster: &str, job: &Job, span: Span, candidates: &[CandidateRun]) -> RunAssignment {
    let mut merged_job = Job { raw_id: job.raw_id, ..Job::default() };
    let mut joined: Vec<&CandidateRun> = Vec::new();
    let mut abandoned = Vec::new();
    for run in candidates {
        let has_start_times = run.job.slurm_start.is_some() && job.slurm_start.is_some();
        let is_same_attempt = run.cluster == cluster
            && run.job.may_be_same_run(job)
            && (has_start_times || !run.span.within(span).is_empty());
        if run.has_other_epochs && is_same_attempt {
            merged_job.merge_from(&run.job);
            joined.push(run);
        } else if run.has_other_epochs && run.has_this_record {
            abandoned.push(run.id);
        } else if run.has_this_record {
            // The run rests on this record alone, so the record may correct all of it.
            joined.push(run);
        }
    }
    merged_job.merge_from(job);
    let oldest = joined.first();
    RunAssignment {
        run: oldest.map(|run| run.id),
        absorbed: joined.iter().skip(1).map(|run| run.id).collect(),
        abandoned,
        is_job_stored: oldest.is_some_and(|run| run.cluster == cluster && run.job == merged_job),
        is_only_record: !joined.iter().any(|run| run.has_other_epochs),
        job: merged_job,
    }
}

/// A record without its job and its holds.
#[derive(Clone, Debug)]
pub struct RecordFacts {
    pub start: Boundary,
    /// While the record is open, this is `NEVER` and `end_by` is `None`.
    pub end: UnixMs,
    pub end_by: Option<KnownBy>,
    pub confirmed: UnixMs,
    pub gpus: u32,
    pub cpu_time: Option<Millis>,
    pub ram_peak: Option<Mib>,
    pub containers: Vec<ContainerName>,
}

impl From<&Record> for RecordFacts {
    fn from(record: &Record) -> Self {
        Self {
            start: record.start,
            end: record.span().end,
            end_by: record.end.map(|end| end.by),
            confirmed: record.confirmed,
            gpus: record.gpus,
            cpu_time: record.cpu_time,
            ram_peak: record.ram_peak,
            containers: record.containers.clone(),
        }
    }
}

/// One record of a run, with the sums of its holds.
#[derive(Clone, Debug)]
pub struct RecordTotals {
    pub node: String,
    /// This is the state of the whole run, so it is the same in each of the run's records.
    pub run_state: Option<JobState>,
    pub facts: RecordFacts,
    pub peaks: Peaks,
    pub usage: Usage,
}

/// All that follows for a run from its records.
#[derive(Debug, PartialEq)]
pub struct RunTotals {
    pub state: Option<JobState>,
    pub start: Boundary,
    pub end: UnixMs,
    pub end_by: Option<KnownBy>,
    pub recorded_nodes: Vec<String>,
    pub gpus: u32,
    pub cpu_time: Option<Millis>,
    pub ram_peak: Option<Mib>,
    pub containers: Vec<ContainerName>,
    pub peaks: Peaks,
    pub usage: Usage,
}

/// What one node adds to a run.
struct NodeContribution {
    start: Boundary,
    gpus: u32,
    cpu_time: Option<Millis>,
    is_late: bool,
}

/// Adds up a run's records, which must be oldest epoch first. Returns `None` if there are none.
pub fn sum_records(records: &[RecordTotals]) -> Option<RunTotals> {
    let state = records.first()?.run_state;
    let all_facts = || records.iter().map(|record| &record.facts);
    // Once Slurm has ended the run, a record that is still open is only late.
    let has_ended =
        state.is_some_and(JobState::is_final) && all_facts().any(|facts| facts.end_by.is_some());
    let is_late = |facts: &RecordFacts| has_ended && facts.end_by.is_none();

    // A node that was wiped has two records. The first knew the start better, and the second
    // counts its processes' CPU time from that start too, so the two are not added.
    let mut nodes: BTreeMap<&str, NodeContribution> = BTreeMap::new();
    for RecordTotals { node, facts, .. } in records {
        let first =
            NodeContribution { start: facts.start, gpus: 0, cpu_time: None, is_late: false };
        let node = nodes.entry(node).or_insert(first);
        node.gpus = node.gpus.max(facts.gpus);
        node.cpu_time = node.cpu_time.max(facts.cpu_time);
        node.is_late |= is_late(facts);
    }

    let ends = all_facts().filter(|facts| !is_late(facts)).map(|facts| (facts.end, facts.end_by));
    let (end, end_by) = ends.max()?;
    let up_to_date_nodes = nodes.iter().filter(|(_, node)| !node.is_late);
    Some(RunTotals {
        // A run that has ended is no longer RUNNING, even if its final state is not known yet.
        state: state.filter(|state| end_by.is_none() || state.is_final()),
        start: nodes.values().map(|node| node.start).min_by_key(|start| start.at)?,
        end,
        end_by,
        recorded_nodes: up_to_date_nodes.map(|(name, _)| (*name).to_owned()).collect(),
        gpus: nodes.values().fold(0, |sum: u32, node| sum.saturating_add(node.gpus)),
        cpu_time: nodes.values().filter_map(|node| node.cpu_time).reduce(|sum, time| sum + time),
        ram_peak: all_facts().filter_map(|facts| facts.ram_peak).max(),
        containers: all_facts().flat_map(|facts| facts.containers.clone()).collect(),
        peaks: records.iter().fold(Peaks::default(), |peaks, record| peaks.max(record.peaks)),
        usage: records.iter().map(|record| record.usage).sum(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(slurm_start: Option<i64>) -> Job {
        Job { slurm_start: slurm_start.map(UnixMs), ..Job::default() }
    }

    /// Another node's run, from `start` for 100 ms.
    fn other(id: i64, start: i64, slurm_start: Option<i64>) -> CandidateRun {
        CandidateRun {
            id: RunId(id),
            cluster: "lab".to_owned(),
            job: job(slurm_start),
            span: Span::new(UnixMs(start), UnixMs(start + 100)),
            has_this_record: false,
            has_other_epochs: true,
        }
    }

    #[test]
    fn a_record_joins_the_runs_of_its_attempt() {
        let shared = CandidateRun { has_this_record: true, ..other(1, 0, Some(9)) };
        let alone = CandidateRun { has_other_epochs: false, ..shared.clone() };
        let foreign = CandidateRun { cluster: "other".to_owned(), ..other(1, 0, Some(5)) };
        for (case, candidates, run, absorbed, abandoned) in [
            ("no run yet", vec![], None, None, None),
            ("the same StartTime", vec![other(1, 500, Some(5))], Some(1), None, None),
            ("another StartTime", vec![other(1, 0, Some(9))], None, None, None),
            ("an overlap", vec![other(1, 50, None)], Some(1), None, None),
            ("no overlap", vec![other(1, 500, None)], None, None, None),
            ("another cluster", vec![foreign], None, None, None),
            ("two runs", vec![other(1, 0, None), other(2, 0, Some(5))], Some(1), Some(2), None),
            ("a corrected StartTime", vec![alone], Some(1), None, None),
            ("a wrong guess", vec![shared], None, None, Some(1)),
        ] {
            let found =
                assign("lab", &job(Some(5)), Span::new(UnixMs(0), UnixMs(100)), &candidates);
            assert_eq!(found.run, run.map(RunId), "{case}");
            assert_eq!(found.absorbed, absorbed.map(RunId).as_slice(), "{case}");
            assert_eq!(found.abandoned, abandoned.map(RunId).as_slice(), "{case}");
            assert_eq!(found.job, job(Some(5)), "{case}");
        }
    }

    #[test]
    fn a_runs_records_add_up_once_for_each_node() {
        let running = JobState::Running;
        let completed = JobState::Completed;
        for (case, state, second_node, second_end, end, nodes, gpus) in [
            ("both have ended", completed, "n2", Some(30), UnixMs(30), "n1,n2", 4),
            ("one still runs", running, "n2", None, UnixMs::NEVER, "n1,n2", 4),
            ("one is late", completed, "n2", None, UnixMs(20), "n1", 4),
            ("a wiped node", completed, "n1", Some(30), UnixMs(30), "n1", 2),
        ] {
            let record = |node: &str, end: Option<i64>| RecordTotals {
                node: node.to_owned(),
                run_state: Some(state),
                facts: RecordFacts {
                    start: Boundary { at: UnixMs(0), by: KnownBy::Hook },
                    end: end.map_or(UnixMs::NEVER, UnixMs),
                    end_by: end.map(|_| KnownBy::Hook),
                    confirmed: UnixMs(0),
                    gpus: 2,
                    cpu_time: None,
                    ram_peak: None,
                    containers: Vec::new(),
                },
                peaks: Peaks::default(),
                usage: Usage::default(),
            };
            let run =
                sum_records(&[record("n1", Some(20)), record(second_node, second_end)]).unwrap();
            assert_eq!((run.end, run.gpus, run.cpu_time), (end, gpus, None), "{case}");
            assert_eq!(run.recorded_nodes.join(","), nodes, "{case}");
        }
        assert_eq!(sum_records(&[]), None);
    }
}

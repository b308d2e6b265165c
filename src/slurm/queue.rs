//! Jobs, as `squeue` and `sacct` list them.

use std::io::Read;
use std::sync::Arc;

use anyhow::Result;

use super::client::{OutputRow, SlurmClient, SlurmCommand};
use super::gres::{self, Gres};
use super::{hostlist, text, unknown};
use crate::model::{Job, JobId, JobState, Millis, Portion, RawJobId, UnixMs};
use crate::sys::exec::ExecError;

/// A Slurm that lacks a field, as older ones lack `Exclusive` and `Sluid`, leaves it empty.
const SQUEUE_FIELDS: [&str; 31] = [
    "JobID",
    "JobArrayID",
    "UserID",
    "UserName",
    "Account",
    "Partition",
    "QOS",
    "State",
    "Reason",
    "exit_code",
    "SubmitTime",
    "EligibleTime",
    "StartTime",
    "EndTime",
    "TimeUsed",
    "TimeLimit",
    "RestartCnt",
    "NodeList",
    "NumNodes",
    "NumTasks",
    "OverSubscribe",
    "Exclusive",
    "Sluid",
    "tres-alloc",
    "tres-per-job",
    "tres-per-node",
    "tres-per-task",
    "tres-per-socket",
    "Sockets",
    "ReqNodes",
    "Name",
];
const SACCT_FIELDS: [&str; 17] = [
    "JobIDRaw",
    "JobID",
    "UID",
    "User",
    "Account",
    "Partition",
    "QOS",
    "State",
    "ExitCode",
    "Submit",
    "Eligible",
    "Start",
    "End",
    "Timelimit",
    "NodeList",
    "AllocTRES",
    "JobName",
];

#[derive(Clone, Debug, PartialEq)]
pub struct QueueJob {
    pub job: Job,
    /// As Slurm shows it; the waiting tasks of an array are one row, `7_[2-5%2]`.
    pub shown_id: String,
    pub shown_state: String,
    pub reason: Option<String>,
    pub elapsed: Option<Millis>,
    pub expected_start: Option<UnixMs>,
    /// When a running job reaches its limit.
    pub expected_end: Option<UnixMs>,
    /// How many jobs the row stands for.
    pub tasks: u32,
    /// The types of its GPUs, where Slurm says.
    pub models: Vec<String>,
    /// A GRES that could not be read.
    pub unreadable_gres: Option<String>,
    /// The nodes that a waiting job has named, if it can have no others.
    pub only_on: Vec<String>,
    pub nodes: Vec<String>,
    /// It has its nodes to itself, so Slurm may have given it GPUs that it did not ask for. This
    /// is a reason to look at its allocation, and never a count.
    pub exclusive: bool,
    /// `job.gpus` is Slurm's own count. Otherwise it is worked out from the request.
    pub gpus_are_from_tres: bool,
    /// It asked for GPUs on each socket, and Slurm chooses how many sockets it gets.
    pub gpus_are_per_socket: bool,
    /// The run's unique id, from Slurm 25.11.
    pub sluid: Option<String>,
    /// The part of a GPU that it has on each node.
    pub portion: Portion,
}

#[derive(Clone, Debug, Default)]
pub struct QueueFilter {
    /// Each id costs one small call. If the list is empty, the controller lists all its jobs.
    pub jobs: Vec<RawJobId>,
    /// `all` adds the jobs that ended in the last few minutes.
    pub states: Option<&'static str>,
}

impl QueueJob {
    pub fn is_pending(&self) -> bool {
        self.job.state == Some(JobState::Pending)
    }

    /// True if the job is waiting only for resources to become free.
    pub fn waits_for_gpus(&self) -> bool {
        self.is_pending()
            && self.may_hold_gpus()
            && matches!(self.reason.as_deref(), Some("Resources" | "Priority"))
    }

    /// True if the row stands for this waiting task of an array, among others.
    pub fn has_task(&self, id: JobId) -> bool {
        let JobId::Task(array, task) = id else { return false };
        self.shown_id.starts_with(&format!("{array}_["))
            && task_ranges(&self.shown_id).any(|range| range.contains(task))
    }

    pub fn may_hold_gpus(&self) -> bool {
        self.job.gpus.is_some() || self.portion != Portion::Whole || self.may_hold_uncounted_gpus()
    }

    /// True if `job.gpus` is at best a lower bound on what Slurm allocated.
    pub fn may_hold_uncounted_gpus(&self) -> bool {
        let is_open_ended = self.exclusive || self.gpus_are_per_socket;
        self.unreadable_gres.is_some() || (is_open_ended && !self.gpus_are_from_tres)
    }
}

impl From<Job> for QueueJob {
    /// Makes a row for a job that is known only from sgpu's own records.
    fn from(job: Job) -> Self {
        Self {
            shown_id: job.shown_id().to_string(),
            shown_state: job.state.map(JobState::word).unwrap_or_default().to_owned(),
            reason: None,
            elapsed: None,
            expected_start: None,
            expected_end: None,
            tasks: 1,
            models: Vec::new(),
            unreadable_gres: None,
            only_on: Vec::new(),
            nodes: Vec::new(),
            exclusive: false,
            gpus_are_from_tres: false,
            gpus_are_per_socket: false,
            sluid: None,
            portion: Portion::Whole,
            job,
        }
    }
}

/// A range of an array's tasks, such as `5-9:2`.
struct TaskRange {
    first: u32,
    last: u32,
    step: u32,
}

impl TaskRange {
    fn contains(&self, task: u32) -> bool {
        (self.first..=self.last).contains(&task) && (task - self.first).is_multiple_of(self.step)
    }

    fn count(&self) -> u32 {
        self.last.saturating_sub(self.first) / self.step + 1
    }
}

/// Returns the ranges in an id such as `120_[1,5-9:2%4]`.
fn task_ranges(shown_id: &str) -> impl Iterator<Item = TaskRange> {
    let list = shown_id
        .split_once("_[")
        .and_then(|(_, list)| list.split([']', '%']).next())
        .unwrap_or_default();
    list.split(',').filter_map(|range| {
        let (range, step) = range.split_once(':').unwrap_or((range, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(TaskRange {
            first: first.parse().ok()?,
            last: last.parse().ok()?,
            step: step.parse().ok().filter(|step| *step > 0)?,
        })
    })
}

pub(super) fn request(arguments: &[&str]) -> SlurmCommand {
    SlurmCommand::table("squeue", arguments, &SQUEUE_FIELDS)
}

pub(super) fn read(request: &SlurmCommand, output: &mut dyn Read) -> Result<Vec<Arc<QueueJob>>> {
    request.rows(output, |row| parse_squeue_row(row).map(Arc::new))
}

fn is_unknown_job(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(ExecError::Failed { message, .. }) if message.contains("Invalid job id specified")
    )
}

impl SlurmClient {
    /// A job that the controller does not know is left out.
    pub fn queue(&self, filter: &QueueFilter) -> Result<Vec<QueueJob>> {
        let states = filter.states.map(|states| format!("--states={states}"));
        let squeue = |which: &str| {
            let arguments: Vec<&str> = [which].into_iter().chain(states.as_deref()).collect();
            self.send(&request(&arguments), |request, output| {
                request.rows(output, parse_squeue_row)
            })
        };
        if filter.jobs.is_empty() {
            return squeue("--all");
        }
        // Given several ids, squeue loads every job and filters them itself.
        let mut jobs = Vec::new();
        for id in &filter.jobs {
            match squeue(&format!("--jobs={id}")) {
                Ok(found) => jobs.extend(found),
                Err(error) if is_unknown_job(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(jobs)
    }

    /// Returns every run that slurmdbd has of these ids.
    pub(super) fn jobs_from_sacct(&self, ids: &[RawJobId]) -> Result<Vec<QueueJob>> {
        let ids: Vec<String> = ids.iter().map(RawJobId::to_string).collect();
        let jobs = format!("--jobs={}", ids.join(","));
        let arguments = ["--allusers", "--allocations", "--duplicates", &jobs];
        let request = SlurmCommand::table("sacct", &arguments, &SACCT_FIELDS);
        self.send(&request, |request, output| request.rows(output, parse_sacct_row))
    }
}

/// Until Slurm 25.11, an exclusive job reads `OverSubscribe=NO`. From 26.05 an ordinary job reads
/// that too, and the new field `Exclusive` tells them apart.
fn is_exclusive(row: &OutputRow) -> bool {
    match (row.get("Exclusive"), row.get("OverSubscribe")) {
        ("NODE" | "TOPO", _) | ("", "NO" | "EXCLUSIVE") => true,
        ("NO" | "USER" | "MCS", _) | ("", "" | "OK" | "YES" | "USER" | "MCS" | "TOPO") => false,
        // sgpu does not know this value, so the job's allocation must be checked.
        ("", other) => {
            unknown::log_once("OverSubscribe value", other);
            true
        }
        (other, _) => {
            unknown::log_once("Exclusive value", other);
            true
        }
    }
}

fn parse_squeue_row(row: &OutputRow) -> Option<QueueJob> {
    // In a federation, this row stands for a job that a sibling cluster has started.
    if row.get("State") == "REVOKED" {
        return None;
    }
    // A waiting job can give a range, such as `2-4`.
    let minimum = |field: &str| row.get(field).split('-').next()?.parse::<u64>().ok();
    let nodes = minimum("NumNodes");
    let sockets = nodes.zip(minimum("Sockets")).map(|(nodes, per_node)| nodes * per_node);
    let requests = [
        GresList::new(row.get("tres-per-job"), Some(1)),
        GresList::new(row.get("tres-per-node"), nodes),
        GresList::new(row.get("tres-per-task"), minimum("NumTasks")),
        GresList::new(row.get("tres-per-socket"), sockets),
    ];
    let required_nodes = text::word(row.get("ReqNodes"))
        .and_then(|list| hostlist::expand(&list).ok())
        .unwrap_or_default();
    let job = Job {
        raw_id: row.get("JobID").parse().ok()?,
        restart: row.get("RestartCnt").parse().ok(),
        name: Some(row.get("Name").to_owned()),
        uid: row.get("UserID").parse().ok(),
        user: text::word(row.get("UserName")),
        // A queued job that reads REQUEUED is waiting for its next run.
        state: text::state(row.get("State"))
            .map(|state| if state == JobState::Requeued { JobState::Pending } else { state }),
        exit_code: text::exit_code(row.get("exit_code")),
        submit: text::instant(row.get("SubmitTime")),
        eligible: text::instant(row.get("EligibleTime")),
        slurm_start: text::instant(row.get("StartTime")),
        slurm_end: text::instant(row.get("EndTime")),
        time_limit: text::duration(row.get("TimeLimit")),
        ..Job::default()
    };
    Some(QueueJob {
        reason: text::word(row.get("Reason")).filter(|reason| reason != "None"),
        elapsed: text::duration(row.get("TimeUsed")),
        exclusive: is_exclusive(row),
        gpus_are_per_socket: gres::total(&gres::parse(row.get("tres-per-socket")), "gpu").is_some(),
        sluid: text::word(row.get("Sluid")),
        tasks: task_ranges(row.get("JobArrayID")).map(|range| range.count()).sum::<u32>().max(1),
        only_on: if Some(required_nodes.len() as u64) >= nodes {
            required_nodes
        } else {
            Vec::new()
        },
        ..with_common_fields(job, row, row.get("JobArrayID"), row.get("tres-alloc"), &requests)
    })
}

fn parse_sacct_row(row: &OutputRow) -> Option<QueueJob> {
    let job = Job {
        raw_id: row.get("JobIDRaw").parse().ok()?,
        name: Some(row.get("JobName").to_owned()),
        uid: row.get("UID").parse().ok(),
        user: text::word(row.get("User")),
        state: text::state(row.get("State")),
        exit_code: text::exit_code(row.get("ExitCode")),
        submit: text::instant(row.get("Submit")),
        eligible: text::instant(row.get("Eligible")),
        slurm_start: text::instant(row.get("Start")),
        slurm_end: text::instant(row.get("End")),
        time_limit: text::duration(row.get("Timelimit")),
        ..Job::default()
    };
    Some(with_common_fields(job, row, row.get("JobID"), row.get("AllocTRES"), &[]))
}

/// One of a job's GRES fields: its allocation, or one of its requests.
struct GresList<'a> {
    text: &'a str,
    entries: Vec<Gres<'a>>,
    /// How many times the list applies, such as once for each node. None if that is unknown.
    multiplier: Option<u64>,
}

impl<'a> GresList<'a> {
    fn new(text: &'a str, multiplier: Option<u64>) -> Self {
        let entries = if text == "N/A" { Vec::new() } else { gres::parse(text) };
        Self { text, entries, multiplier }
    }

    fn is_unreadable(&self) -> bool {
        self.entries.iter().any(Gres::is_unreadable)
    }

    fn total(&self, name: &str) -> Option<u64> {
        gres::total(&self.entries, name)?.checked_mul(self.multiplier?)
    }

    fn gpu_models(&self) -> Vec<String> {
        let gpus = self.entries.iter().filter(|gres| gres.name == "gpu" && !gres.is_unreadable());
        gpus.filter_map(|gres| gres.kind.map(str::to_owned)).collect()
    }
}

/// Adds the fields that squeue and sacct print alike. Without slurmdbd no allocation names a GPU,
/// so the count then comes from `requests`.
fn with_common_fields(
    mut job: Job,
    row: &OutputRow,
    shown_id: &str,
    tres: &str,
    requests: &[GresList],
) -> QueueJob {
    let value =
        |name: &str| tres.split(',').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='));
    let allocated = GresList::new(tres, Some(1));
    let lists = || std::iter::once(&allocated).chain(requests);
    let is_counted =
        gres::allocated(&allocated.entries, "gpu").is_some() && !allocated.is_unreadable();
    let mut unreadable_gres = None;
    if !is_counted && let Some(list) = lists().find(|list| list.is_unreadable()) {
        unknown::log_once("GRES", list.text);
        unreadable_gres = Some(list.text.to_owned());
    }
    let count = |name: &str| {
        if unreadable_gres.is_some() {
            return None;
        }
        gres::allocated(&allocated.entries, name)
            .or_else(|| requests.iter().find_map(|request| request.total(name)))
    };
    let models =
        lists().map(GresList::gpu_models).find(|models| !models.is_empty()).unwrap_or_default();
    job.id = JobId::parse(shown_id);
    job.account = text::word(row.get("Account"));
    job.partition = text::word(row.get("Partition"));
    job.qos = text::word(row.get("QOS"));
    job.nodes = text::word(row.get("NodeList"));
    job.cpus = value("cpu").and_then(|cpus| cpus.parse().ok());
    job.memory = value("mem").and_then(text::memory);
    job.gpus = count("gpu").and_then(|gpus| gpus.try_into().ok());

    let mut nodes =
        job.nodes.as_deref().and_then(|list| hostlist::expand(list).ok()).unwrap_or_default();
    nodes.sort_unstable();
    let is_pending = job.state == Some(JobState::Pending);
    let has_ended = job.state.is_some_and(JobState::is_final);
    let expected_start = if is_pending { job.slurm_start } else { None };
    let expected_end = if is_pending { None } else { job.slurm_end };
    // Slurm gives a StartTime even for a job that never ran.
    if is_pending || nodes.is_empty() {
        job.slurm_start = None;
    }
    // The EndTime of a running job is when it will reach its limit.
    if !has_ended && job.state != Some(JobState::Completing) {
        job.slurm_end = None;
    }
    if !has_ended {
        job.exit_code = None;
    }

    let per_node = |name: &str| {
        count(name)
            .filter(|count| *count > 0)
            .map(|count| count.div_ceil(nodes.len().max(1) as u64))
    };
    let portion = per_node("shard").map(Portion::Shards).or(per_node("mps").map(Portion::MpsUnits));
    QueueJob {
        shown_id: shown_id.to_owned(),
        shown_state: row.get("State").to_owned(),
        expected_start,
        expected_end,
        models,
        nodes,
        portion: portion.unwrap_or(Portion::Whole),
        unreadable_gres,
        gpus_are_from_tres: is_counted,
        ..job.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiting_array_counts_by_task() {
        for (id, count, has_7) in [
            ("120_[4-10%2]", 7, true),
            ("120_[1,5-9:2]", 4, true),
            ("120_[2-8:3]", 3, false),
            ("120_7", 1, false),
        ] {
            let row = read(
                &SlurmCommand::delimited(&["JobID", "JobArrayID"]),
                &mut format!("120|{id}|").as_bytes(),
            )
            .unwrap()
            .remove(0);
            assert_eq!(
                (row.tasks, row.has_task(JobId::Task(RawJobId(120), 7))),
                (count, has_7),
                "{id}"
            );
        }
    }

    #[test]
    fn an_exclusive_flag_never_counts_as_gpus() {
        const FIELDS: [&str; 4] = ["JobID", "OverSubscribe", "Exclusive", "tres-alloc"];
        for (case, line, gpus, may_hold_more) in [
            ("ordinary, until 25.11", "1|OK||cpu=1|", None, false),
            ("exclusive, until 25.11", "1|NO||cpu=64|", None, true),
            ("ordinary, from 26.05", "1|NO|NO|cpu=1|", None, false),
            ("exclusive, from 26.05", "1|NO|NODE|cpu=64|", None, true),
            ("exclusive to a user", "1|NO|USER|cpu=1|", None, false),
            ("exclusive and counted", "1|NO|NODE|cpu=64,gres/gpu=8|", Some(8), false),
            ("a value of the future", "1|NO|RACK|cpu=64|", None, true),
        ] {
            let job =
                read(&SlurmCommand::delimited(&FIELDS), &mut line.as_bytes()).unwrap().remove(0);
            assert_eq!(
                (job.job.gpus, job.may_hold_uncounted_gpus()),
                (gpus, may_hold_more),
                "{case}"
            );
        }
        assert!(!unknown::log_once("Exclusive value", "RACK"), "it has been logged already");
    }

    #[test]
    fn a_job_that_a_sibling_cluster_started_is_not_listed() {
        let request = SlurmCommand::delimited(&["JobID", "State", "NodeList", "tres-alloc"]);
        let jobs = read(&request, &mut "67108865|REVOKED|dgx1|gres/gpu=2|".as_bytes()).unwrap();
        assert_eq!(jobs, []);
    }

    #[test]
    fn gpus_are_counted_with_and_without_slurmdbd() {
        const FIELDS: [&str; 8] = [
            "JobID",
            "NodeList",
            "NumNodes",
            "NumTasks",
            "tres-alloc",
            "tres-per-job",
            "tres-per-node",
            "tres-per-task",
        ];
        for (line, gpus, portion) in [
            (
                "1|n[1-2]|2|2|cpu=2,gres/gpu=2,gres/gpu:h100=2|N/A|gres:gpu:h100:1|N/A|",
                Some(2),
                Portion::Whole,
            ),
            ("1|n[1-2]|2|2|cpu=2|N/A|gres:gpu:h100:3|N/A|", Some(6), Portion::Whole),
            ("1|n[1-2]|2|4|cpu=4|gres/gpu:3|N/A|N/A|", Some(3), Portion::Whole),
            ("1|n1|1|4|cpu=4|N/A|N/A|gres/gpu=2|", Some(8), Portion::Whole),
            ("1|n[1-2]|2|2|cpu=2|N/A|gres:shard:2|N/A|", None, Portion::Shards(2)),
            ("1|n1|1|1|cpu=1|N/A|gres/gpu:a:b:c|N/A|", None, Portion::Whole),
            ("1|n1|1|1|cpu=1,gres/mps=30|N/A|gres/mps:30|N/A|", None, Portion::MpsUnits(30)),
        ] {
            let job =
                read(&SlurmCommand::delimited(&FIELDS), &mut line.as_bytes()).unwrap().remove(0);
            assert_eq!((job.job.gpus, job.portion), (gpus, portion), "{line}");
        }
    }
}

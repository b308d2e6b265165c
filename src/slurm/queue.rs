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
    pub odd_gres: Option<String>,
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
    /// On each node.
    pub portion: Portion,
}

#[derive(Clone, Debug, Default)]
pub struct QueueFilter {
    /// Each of these is one small call. With none, the controller lists all its jobs.
    pub jobs: Vec<RawJobId>,
    /// `all` adds the jobs that ended in the last few minutes.
    pub states: Option<&'static str>,
}

impl QueueJob {
    pub fn waits(&self) -> bool {
        self.job.state == Some(JobState::Pending)
    }

    /// Nothing but room keeps it from starting.
    pub fn waits_for_gpus(&self) -> bool {
        self.waits()
            && self.may_hold_gpus()
            && matches!(self.reason.as_deref(), Some("Resources" | "Priority"))
    }

    /// True if the row stands for this waiting task of an array, among others.
    pub fn has_task(&self, id: JobId) -> bool {
        let is_among = |task: u32| {
            tasks(&self.shown_id).any(|(first, last, step)| {
                (first..=last).contains(&task) && (task - first).is_multiple_of(step)
            })
        };
        matches!(id, JobId::Task(array, task) if self.shown_id.starts_with(&format!("{array}_[")) && is_among(task))
    }

    pub fn may_hold_gpus(&self) -> bool {
        self.job.gpus.is_some() || self.portion != Portion::Whole || self.may_hold_uncounted_gpus()
    }

    /// True if `job.gpus` is at best a lower bound on what Slurm allocated.
    pub fn may_hold_uncounted_gpus(&self) -> bool {
        let is_open_ended = self.exclusive || self.gpus_are_per_socket;
        self.odd_gres.is_some() || (is_open_ended && !self.gpus_are_from_tres)
    }
}

impl From<Job> for QueueJob {
    /// A job that is known only from our own records.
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
            odd_gres: None,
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

/// The first, the last and the step of each range in `120_[1,5-9:2%4]`.
fn tasks(shown_id: &str) -> impl Iterator<Item = (u32, u32, u32)> {
    let list = shown_id
        .split_once("_[")
        .and_then(|(_, list)| list.split([']', '%']).next())
        .unwrap_or_default();
    list.split(',').filter_map(|range| {
        let (range, step) = range.split_once(':').unwrap_or((range, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some((first.parse().ok()?, last.parse().ok()?, step.parse().ok().filter(|step| *step > 0)?))
    })
}

pub(super) fn request(arguments: &[&str]) -> SlurmCommand {
    SlurmCommand::table("squeue", arguments, &SQUEUE_FIELDS)
}

pub(super) fn read(request: &SlurmCommand, output: &mut dyn Read) -> Result<Vec<Arc<QueueJob>>> {
    request.rows(output, |row| queue_job(row).map(Arc::new))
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
            self.send(&request(&arguments), |request, output| request.rows(output, queue_job))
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

    /// Every run that slurmdbd has of these ids.
    pub(super) fn archive(&self, ids: &[RawJobId]) -> Result<Vec<QueueJob>> {
        let ids: Vec<String> = ids.iter().map(RawJobId::to_string).collect();
        let jobs = format!("--jobs={}", ids.join(","));
        let arguments = ["--allusers", "--allocations", "--duplicates", &jobs];
        let request = SlurmCommand::table("sacct", &arguments, &SACCT_FIELDS);
        self.send(&request, |request, output| request.rows(output, archived_job))
    }
}

/// Until Slurm 25.11, an exclusive job reads `OverSubscribe=NO`. From 26.05 an ordinary job reads
/// that too, and the new field `Exclusive` tells them apart.
fn is_exclusive(row: &OutputRow) -> bool {
    match (row.get("Exclusive"), row.get("OverSubscribe")) {
        ("NODE" | "TOPO", _) | ("", "NO" | "EXCLUSIVE") => true,
        ("NO" | "USER" | "MCS", _) | ("", "" | "OK" | "YES" | "USER" | "MCS" | "TOPO") => false,
        // What it means is not known, so the job's allocation must be looked at.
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

fn queue_job(row: &OutputRow) -> Option<QueueJob> {
    // In a federation, this row stands for a job that a sibling cluster has started.
    if row.get("State") == "REVOKED" {
        return None;
    }
    let [nodes, count, sockets] = ["NumNodes", "NumTasks", "Sockets"]
        .map(|field| row.get(field).split('-').next()?.parse::<u64>().ok());
    let times = [
        ("tres-per-job", Some(1)),
        ("tres-per-node", nodes),
        ("tres-per-task", count),
        ("tres-per-socket", nodes.zip(sockets).map(|(a, b)| a * b)),
    ];
    let requests = times.map(|(field, times)| (row.get(field), times));
    let named = text::word(row.get("ReqNodes"))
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
        tasks: tasks(row.get("JobArrayID"))
            .map(|(first, last, step)| last.saturating_sub(first) / step + 1)
            .sum::<u32>()
            .max(1),
        only_on: if Some(named.len() as u64) >= nodes { named } else { Vec::new() },
        ..complete(job, row, row.get("JobArrayID"), row.get("tres-alloc"), &requests)
    })
}

fn archived_job(row: &OutputRow) -> Option<QueueJob> {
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
    Some(complete(job, row, row.get("JobID"), row.get("AllocTRES"), &[]))
}

/// Adds what both commands spell alike. Without slurmdbd no allocation names a GPU, and the
/// count comes from the `requests`, each with how many times it counts.
fn complete(
    mut job: Job,
    row: &OutputRow,
    shown_id: &str,
    tres: &str,
    requests: &[(&str, Option<u64>)],
) -> QueueJob {
    let value =
        |name: &str| tres.split(',').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='));
    let allocated = gres::parse(tres);
    let asked: Vec<(&str, Vec<Gres>, Option<u64>)> = requests
        .iter()
        .filter(|(text, _)| *text != "N/A")
        .map(|(text, times)| (*text, gres::parse(text), *times))
        .collect();
    let lists = || {
        [(tres, &allocated)].into_iter().chain(asked.iter().map(|(text, list, _)| (*text, list)))
    };
    let is_counted =
        gres::allocated(&allocated, "gpu").is_some() && !allocated.iter().any(Gres::is_odd);
    let odd_gres = lists()
        .find(|(_, list)| !is_counted && list.iter().any(Gres::is_odd))
        .map(|(text, _)| text.to_owned());
    if let Some(text) = &odd_gres {
        unknown::log_once("GRES", text);
    }
    let count = |name: &str| {
        let requested = || {
            asked
                .iter()
                .find_map(|(_, list, times)| gres::total(list, name)?.checked_mul((*times)?))
        };
        gres::allocated(&allocated, name).or_else(requested).filter(|_| odd_gres.is_none())
    };
    let kinds = |list: &Vec<Gres>| {
        list.iter()
            .filter(|gres| gres.name == "gpu" && !gres.is_odd())
            .filter_map(|gres| gres.kind.map(str::to_owned))
            .collect()
    };
    let models = lists()
        .map(|(_, list)| kinds(list))
        .find(|kinds: &Vec<String>| !kinds.is_empty())
        .unwrap_or_default();
    job.id = JobId::parse(shown_id);
    [job.account, job.partition, job.qos, job.nodes] =
        ["Account", "Partition", "QOS", "NodeList"].map(|field| text::word(row.get(field)));
    job.cpus = value("cpu").and_then(|cpus| cpus.parse().ok());
    job.memory = value("mem").and_then(text::memory);
    job.gpus = count("gpu").and_then(|gpus| gpus.try_into().ok());

    let mut nodes =
        job.nodes.as_deref().and_then(|list| hostlist::expand(list).ok()).unwrap_or_default();
    nodes.sort_unstable();
    let waits = job.state == Some(JobState::Pending);
    let expected_start = job.slurm_start.filter(|_| waits);
    let expected_end = job.slurm_end.filter(|_| !waits);
    // A job that never ran has a StartTime all the same, and a running one's EndTime is its limit.
    job.slurm_start = job.slurm_start.filter(|_| !waits && !nodes.is_empty());
    job.slurm_end = job.slurm_end.filter(|_| {
        job.state.is_some_and(|state| state.is_final() || state == JobState::Completing)
    });
    job.exit_code = job.exit_code.filter(|_| job.state.is_some_and(JobState::is_final));

    let on_each = |name: &str| {
        count(name)
            .filter(|count| *count > 0)
            .map(|count| count.div_ceil(nodes.len().max(1) as u64))
    };
    let portion = on_each("shard").map(Portion::Shards).or(on_each("mps").map(Portion::MpsUnits));
    QueueJob {
        shown_id: shown_id.to_owned(),
        shown_state: row.get("State").to_owned(),
        expected_start,
        expected_end,
        models,
        nodes,
        portion: portion.unwrap_or(Portion::Whole),
        odd_gres,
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
    fn no_flag_is_a_count_of_gpus() {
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

//! `sgpu`: the running and pending jobs with their GPUs, and the free resources.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use serde_json::{Value, json};

use super::nodes;
use crate::model::{JobState, Metric, Millis, Portion, Usage};
use crate::query::cluster::queue::{ClusterQueue, QueueLine};
use crate::render::{Cell, Column, Format, Layout, Printer, column, counted, keys_where};

pub const PENDING_LAYOUT: &str =
    "job_id name user partition?2 cpus?3 memory_mib?4 asks reason expected_start?1";
/// A table shows this many of the waiting jobs; JSON and CSV have them all.
const MAX_PENDING: usize = 15;

impl QueueLine {
    fn all_gpus(&self) -> Option<u32> {
        Some(self.gpus?.saturating_mul(self.queued.tasks))
    }

    /// The indexes of the job's GPUs, if they are the same on all its nodes.
    fn indexes(&self) -> Option<Cell> {
        let sets: BTreeSet<BTreeSet<u32>> = self
            .recent
            .iter()
            .map(|node| node.gpus.iter().map(|index| index.0).collect())
            .collect();
        let indexes = sets.first()?;
        if sets.len() > 1 || indexes.is_empty() || !self.all_nodes_report() {
            return None;
        }
        Some(Cell::Indexes(indexes.iter().copied().collect()))
    }

    /// The job shares a GPU, and Slurm has not said how large its share is.
    fn has_unknown_share(&self) -> bool {
        self.queued.portion == Portion::Whole && self.gpus == Some(0) && self.usage.is_some()
    }

    fn all_nodes_report(&self) -> bool {
        !self.recent.is_empty() && self.recent.len() >= self.queued.nodes.len()
    }

    /// The GPUs' count, model and indexes, as in `2 h100:0-1`.
    fn gpu_summary(&self) -> Option<Cell> {
        let count = match self.queued.portion {
            Portion::Whole if self.has_unknown_share() => "part".to_owned(),
            Portion::Whole => self.gpus?.to_string(),
            Portion::Shards(shards) => format!("{shards}sh"),
            Portion::MpsUnits(units) | Portion::MpsPercent(units) => format!("{units}mps"),
        };
        let indexes = self
            .indexes()
            .map(|indexes| format!(":{}", indexes.human(Default::default())))
            .unwrap_or_default();
        Some(Cell::Text(
            format!("{count} {}{indexes}", self.models.join("+")).trim_end().to_owned(),
        ))
    }
}

const JOB_COLUMNS: [Column<QueueLine>; 28] = [
    column("job_id", "JOBID", |line| Cell::id(&line.queued.shown_id)),
    column("raw_id", "JOBIDRAW", |line| Cell::count(Some(line.queued.job.raw_id.0))),
    column("cluster", "CLUSTER", |line| Cell::text(&line.cluster)),
    column("nodes", "NODES", |line| Some(Cell::Names(line.queued.nodes.clone()))),
    column("name", "NAME", |line| Cell::text(&line.queued.job.name)),
    column("user", "USER", |line| Cell::text(&line.queued.job.user)),
    column("account", "ACCOUNT", |line| Cell::text(&line.queued.job.account)),
    column("partition", "PARTITION", |line| Cell::text(&line.queued.job.partition)),
    column("state", "STATE", |line| Cell::word(Some(&line.queued.shown_state))),
    column("reason", "REASON", |line| Cell::text(&line.queued.reason)),
    column("tasks", "TASKS", |line| Cell::count(Some(line.queued.tasks))),
    column("start", "START", |line| {
        line.queued.job.slurm_start.map(|at| Cell::ShortInstant { at, now: line.now })
    }),
    column("expected_start", "EST-START", |line| {
        line.queued.expected_start.map(|at| Cell::ShortInstant { at, now: line.now })
    }),
    column("elapsed_seconds", "ELAPSED", |line| line.queued.elapsed.map(Cell::Duration)),
    column("time_limit_seconds", "LIMIT", |line| line.queued.job.time_limit.map(Cell::Duration)),
    column("time_left_seconds", "LEFT", |line| {
        line.queued.expected_end.map(|end| Cell::Duration((end - line.now).max(Millis::ZERO)))
    }),
    column("cpus", "CPUS", |line| Cell::count(line.queued.job.cpus)),
    column("memory_mib", "RAM", |line| line.queued.job.memory.map(Cell::Memory)),
    column("gpus", "GPUS", |line| Cell::count(line.gpus)),
    column("gpu_models", "MODEL", |line| Some(Cell::Names(line.models.clone()))),
    column("gpu_indexes", "INDEXES", QueueLine::indexes),
    column("shards", "SHARDS", |line| match line.queued.portion {
        Portion::Shards(count) => Some(Cell::Count(count.cast_signed())),
        _ => (!line.has_unknown_share()).then_some(Cell::Count(0)),
    }),
    column("images", "IMAGE", |line| line.usage.as_ref().map(|_| Cell::Texts(line.images.clone()))),
    column("utilization_now_percent", "GPU%", |line| {
        line.recent
            .iter()
            .map(|node| node.usage)
            .sum::<Usage>()
            .percent(Metric::Utilization)
            .map(Cell::Percent)
    }),
    column("utilization_percent", "AVG%", |line| {
        line.usage.as_ref()?.percent(Metric::Utilization).map(Cell::Percent)
    }),
    column("gpu_memory_mib", "GPU-MEM", |line| {
        line.recent.iter().filter_map(|node| node.peaks.memory).max().map(Cell::Memory)
    }),
    column("zero_for_seconds", "IDLE", |line| {
        if !line.all_nodes_report() {
            return None;
        }
        line.recent.iter().map(|node| node.zero_for).min()?.map(Cell::Minutes)
    }),
    column("stalled_for_seconds", "STALLED", |line| match &line.stall {
        Some(stall) => Some(Cell::Minutes(stall.span.len())),
        None => line.usage.as_ref()?.stalled_time().map(|_| Cell::Minutes(Millis::ZERO)),
    }),
];
const TABLE_ONLY_COLUMNS: [Column<QueueLine>; 2] = [
    column("holds", "GPUS", QueueLine::gpu_summary),
    column("asks", "GPUS", QueueLine::gpu_summary),
];

pub fn columns() -> Vec<Column<QueueLine>> {
    [&JOB_COLUMNS[..], &TABLE_ONLY_COLUMNS].concat()
}

/// The key of the column that marks stalled jobs, or nothing if none of these jobs is stalled.
pub fn stalled_key(running: &[QueueLine]) -> String {
    keys_where(&[("stalled_for_seconds", running.iter().any(|line| line.stall.is_some()))])
}

#[derive(Default)]
struct JobCount {
    jobs: u32,
    /// The sum over the jobs whose GPU count is known.
    known_gpus: u32,
    has_unknown: bool,
}

impl JobCount {
    fn add(&mut self, line: &QueueLine) {
        self.jobs = self.jobs.saturating_add(line.queued.tasks);
        match line.all_gpus() {
            Some(gpus) => self.known_gpus = self.known_gpus.saturating_add(gpus),
            None => self.has_unknown = true,
        }
    }

    fn gpus(&self) -> Option<u32> {
        (!self.has_unknown).then_some(self.known_gpus)
    }
}

#[derive(Default)]
struct UserTotals {
    user: Option<String>,
    running: JobCount,
    pending: JobCount,
    knows_pending: bool,
    usage: Usage,
    recent: Usage,
}

impl UserTotals {
    fn gpus_pending(&self) -> Option<u32> {
        if self.knows_pending { self.pending.gpus() } else { None }
    }
}

const USER_COLUMNS: [Column<UserTotals>; 7] = [
    column("user", "USER", |totals| Cell::text(&totals.user)),
    column("jobs", "JOBS", |totals| Cell::count(Some(totals.running.jobs))),
    column("gpus", "GPUS", |totals| Cell::count(totals.running.gpus())),
    column("utilization_now_percent", "GPU%", |totals| {
        totals.recent.percent(Metric::Utilization).map(Cell::Percent)
    }),
    column("utilization_percent", "AVG%", |totals| {
        totals.usage.percent(Metric::Utilization).map(Cell::Percent)
    }),
    column("jobs_pending", "JOBS-PENDING", |totals| {
        Cell::count(totals.knows_pending.then_some(totals.pending.jobs))
    }),
    column("gpus_pending", "GPUS-PENDING", |totals| Cell::count(totals.gpus_pending())),
];

fn by_user(queues: &[ClusterQueue]) -> Vec<UserTotals> {
    let mut users: BTreeMap<&Option<String>, UserTotals> = BTreeMap::new();
    let knows_pending = queues.iter().all(|queue| queue.has_slurm);
    for line in all_jobs(queues) {
        let user = &line.queued.job.user;
        let totals = users.entry(user).or_insert_with(|| UserTotals {
            user: user.clone(),
            knows_pending,
            ..UserTotals::default()
        });
        let counts =
            if line.queued.is_pending() { &mut totals.pending } else { &mut totals.running };
        counts.add(line);
        if let Some(usage) = &line.usage {
            totals.usage += **usage;
        }
        for node in &line.recent {
            totals.recent += node.usage;
        }
    }
    let mut users: Vec<UserTotals> = users.into_values().collect();
    users.sort_by_key(|totals| Reverse((totals.running.known_gpus, totals.pending.known_gpus)));
    users
}

fn all_jobs(queues: &[ClusterQueue]) -> impl Iterator<Item = &QueueLine> {
    queues.iter().flat_map(|queue| &queue.jobs)
}

/// What each line of the queue stands for.
#[derive(Clone, Copy, PartialEq)]
pub enum LinePer {
    Job,
    User,
}

pub fn print(
    printer: &mut Printer<impl Write>,
    queues: &[ClusterQueue],
    line_per: LinePer,
) -> io::Result<()> {
    match printer.format {
        Format::Json => printer.json(document(printer, queues)),
        Format::Csv | Format::Parsable(_) if line_per == LinePer::User => {
            printer.separated(&USER_COLUMNS, &by_user(queues))
        }
        Format::Csv | Format::Parsable(_) => printer.separated(&JOB_COLUMNS, all_jobs(queues)),
        Format::Table => {
            for (index, queue) in queues.iter().enumerate() {
                if queues.len() > 1 && printer.header {
                    if index > 0 {
                        writeln!(printer.out)?;
                    }
                    let name = queue.cluster.as_deref().unwrap_or("this cluster");
                    printer.heading(&format!("== {name} =="))?;
                }
                if line_per == LinePer::User {
                    let layout =
                        Layout::of(&USER_COLUMNS, &USER_COLUMNS.map(|column| column.key).join(" "));
                    printer.table(&layout, &by_user(std::slice::from_ref(queue)))?;
                } else {
                    print_running(printer, queue)?;
                    print_pending(printer, queue.pending())?;
                }
                if queue.hides_jobs && printer.header {
                    writeln!(printer.out, "Slurm hides other users' jobs here.")?;
                }
                if printer.header && !queue.nodes.is_empty() {
                    nodes::table(printer, &queue.nodes)?;
                }
            }
            printer.age()
        }
    }
}

fn document(printer: &Printer<impl Write>, queues: &[ClusterQueue]) -> Value {
    let all_nodes = || queues.iter().flat_map(|queue| &queue.nodes);
    let users = by_user(queues);
    let gpus_pending: Option<u64> =
        users.iter().map(|totals| totals.gpus_pending().map(u64::from)).sum();
    let mut total = nodes::total_json(printer, all_nodes().collect());
    total.insert("gpus_pending".to_owned(), gpus_pending.into());

    // `json!` would copy these lists, which are large on a large cluster.
    let mut document = json!({});
    document["jobs"] = printer.objects(&JOB_COLUMNS, all_jobs(queues));
    document["users"] = printer.objects(&USER_COLUMNS, &users);
    document["nodes"] = all_nodes().map(|line| nodes::node_json(printer, line)).collect();
    document["total"] = total.into();
    document
}

fn print_running(printer: &mut Printer<impl Write>, queue: &ClusterQueue) -> io::Result<()> {
    let running = queue.running();
    if running.is_empty() {
        if printer.header && !queue.hides_jobs {
            writeln!(printer.out, "No running job to show.")?;
        }
        return Ok(());
    }
    let has_other_states =
        running.iter().any(|line| line.queued.job.state != Some(JobState::Running));
    let has_several_nodes =
        queue.nodes.len() != 1 || running.iter().any(|line| line.queued.nodes.len() > 1);
    let has_images = running.iter().any(|line| !line.images.is_empty());
    let state_and_nodes =
        keys_where(&[("state", has_other_states), ("nodes?1", has_several_nodes)]);
    let images = keys_where(&[("images?3", has_images)]);
    let stalled = stalled_key(running);
    let keys = format!(
        "job_id name user partition?8 {state_and_nodes} start?6 elapsed_seconds \
         time_left_seconds?7 cpus?4 memory_mib?5 holds utilization_now_percent \
         utilization_percent gpu_memory_mib?3 zero_for_seconds?2 {stalled} {images}"
    );
    printer.table(&Layout::of(&columns(), &keys), running)
}

fn print_pending(printer: &mut Printer<impl Write>, pending: &[QueueLine]) -> io::Result<()> {
    if pending.is_empty() {
        return Ok(());
    }
    let mut count = JobCount::default();
    for line in pending {
        count.add(line);
    }
    let jobs = counted(count.jobs, "job");
    let at_least = if count.has_unknown { "at least " } else { "" };
    let gpus = counted(count.known_gpus, "GPU");
    printer.section(&format!("Pending: {jobs} for {at_least}{gpus}"))?;

    let (shown, rest) = pending.split_at(pending.len().min(MAX_PENDING));
    printer.table(&Layout::of(&columns(), PENDING_LAYOUT), shown)?;
    if printer.header && !rest.is_empty() {
        printer.text(&describe_unlisted(rest))?;
    }
    Ok(())
}

/// Counts the pending jobs that the table leaves out, by their most common reasons.
fn describe_unlisted(pending: &[QueueLine]) -> String {
    let mut counts: BTreeMap<&str, u32> = BTreeMap::new();
    for line in pending {
        let reason = line.queued.reason.as_deref().unwrap_or("no reason yet");
        *counts.entry(reason).or_default() += line.queued.tasks;
    }
    let total: u32 = counts.values().sum();
    let mut counts: Vec<(&str, u32)> = counts.into_iter().collect();
    counts.sort_by_key(|(_, count)| Reverse(*count));
    let most_common: Vec<String> =
        counts.iter().take(4).map(|(reason, count)| format!("{count} {reason}")).collect();
    format!("and {total} more ({}); --csv lists them", most_common.join(", "))
}

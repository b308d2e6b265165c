//! The queue with its GPUs, and what is left.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use serde_json::{Value, json};

use super::nodes;
use crate::model::{JobState, Metric, Millis, Portion, Usage};
use crate::query::cluster::queue::{ClusterQueue, QueueLine};
use crate::render::{Cell, Column, Format, Layout, Printer, column, those_needed};

pub const PENDING: &str =
    "job_id name user partition?2 cpus?3 memory_mib?4 asks reason expected_start?1";
/// A table shows this many of the waiting jobs; JSON and CSV have them all.
const MAX_PENDING: usize = 15;

impl QueueLine {
    fn all_gpus(&self) -> Option<u32> {
        Some(self.gpus?.saturating_mul(self.queued.tasks))
    }

    /// Only where that is one list.
    fn indexes(&self) -> Option<Cell> {
        let sets: BTreeSet<BTreeSet<u32>> = self
            .recent
            .iter()
            .map(|node| node.gpus.iter().map(|index| index.0).collect())
            .collect();
        let only =
            sets.first().filter(|set| sets.len() == 1 && !set.is_empty() && self.is_whole())?;
        Some(Cell::Indexes(only.iter().copied().collect()))
    }

    /// It shares a GPU, and Slurm has not said how.
    fn has_unknown_part(&self) -> bool {
        self.queued.portion == Portion::Whole && self.gpus == Some(0) && self.usage.is_some()
    }

    /// Every node of the job has been heard from.
    fn is_whole(&self) -> bool {
        !self.recent.is_empty() && self.recent.len() >= self.queued.nodes.len()
    }

    /// Count, model and which, as in `2 h100:0-1`.
    fn holding(&self) -> Option<Cell> {
        let count = match self.queued.portion {
            Portion::Whole if self.has_unknown_part() => "part".to_owned(),
            Portion::Whole => self.gpus?.to_string(),
            Portion::Shards(shards) => format!("{shards}sh"),
            Portion::MpsUnits(units) | Portion::MpsPercent(units) => format!("{units}mps"),
        };
        let which = self
            .indexes()
            .map(|indexes| format!(":{}", indexes.human(Default::default())))
            .unwrap_or_default();
        Some(Cell::Text(format!("{count} {}{which}", self.models.join("+")).trim_end().to_owned()))
    }
}

const JOB: [Column<QueueLine>; 27] = [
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
    column("start", "START", |line| line.queued.job.slurm_start.map(|at| Cell::Near(at, line.now))),
    column("expected_start", "EXPECTED", |line| {
        line.queued.expected_start.map(|at| Cell::Near(at, line.now))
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
    column("gpu_indexes", "WHICH", QueueLine::indexes),
    column("shards", "SHARDS", |line| match line.queued.portion {
        Portion::Shards(count) => Some(Cell::Count(count.cast_signed())),
        _ => (!line.has_unknown_part()).then_some(Cell::Count(0)),
    }),
    column("images", "IMAGE", |line| line.usage.as_ref().map(|_| Cell::Texts(line.images.clone()))),
    column("utilization_now_percent", "NOW", |line| {
        line.recent
            .iter()
            .map(|node| node.usage)
            .sum::<Usage>()
            .percent(Metric::Utilization)
            .map(Cell::Percent)
    }),
    column("utilization_percent", "MEAN", |line| {
        line.usage.as_ref()?.percent(Metric::Utilization).map(Cell::Percent)
    }),
    column("gpu_memory_mib", "GMEM", |line| {
        line.recent.iter().filter_map(|node| node.peaks.memory).max().map(Cell::Memory)
    }),
    column("zero_for_seconds", "AT-0%", |line| {
        line.recent
            .iter()
            .map(|node| node.zero_for)
            .min()?
            .filter(|_| line.is_whole())
            .map(Cell::GpuTime)
    }),
];
const FOR_TABLES: [Column<QueueLine>; 2] =
    [column("holds", "GPUS", QueueLine::holding), column("asks", "GPUS", QueueLine::holding)];

pub fn columns() -> Vec<Column<QueueLine>> {
    [&JOB[..], &FOR_TABLES].concat()
}

#[derive(Default)]
struct Count {
    jobs: u32,
    /// Of the jobs whose count is known.
    least_gpus: u32,
    has_unknown: bool,
}

impl Count {
    fn add(&mut self, line: &QueueLine) {
        self.jobs = self.jobs.saturating_add(line.queued.tasks);
        match line.all_gpus() {
            Some(gpus) => self.least_gpus = self.least_gpus.saturating_add(gpus),
            None => self.has_unknown = true,
        }
    }

    fn gpus(&self) -> Option<u32> {
        (!self.has_unknown).then_some(self.least_gpus)
    }
}

#[derive(Default)]
struct Tally {
    user: Option<String>,
    running: Count,
    pending: Count,
    knows_pending: bool,
    usage: Usage,
    recent: Usage,
}

impl Tally {
    fn gpus_pending(&self) -> Option<u32> {
        if self.knows_pending { self.pending.gpus() } else { None }
    }
}

const USER: [Column<Tally>; 7] = [
    column("user", "USER", |tally| Cell::text(&tally.user)),
    column("jobs", "JOBS", |tally| Cell::count(Some(tally.running.jobs))),
    column("gpus", "GPUS", |tally| Cell::count(tally.running.gpus())),
    column("utilization_now_percent", "NOW", |tally| {
        tally.recent.percent(Metric::Utilization).map(Cell::Percent)
    }),
    column("utilization_percent", "MEAN", |tally| {
        tally.usage.percent(Metric::Utilization).map(Cell::Percent)
    }),
    column("jobs_pending", "JOBS-PENDING", |tally| {
        Cell::count(tally.knows_pending.then_some(tally.pending.jobs))
    }),
    column("gpus_pending", "GPUS-PENDING", |tally| Cell::count(tally.gpus_pending())),
];

fn by_user(blocks: &[ClusterQueue]) -> Vec<Tally> {
    let mut users: BTreeMap<&Option<String>, Tally> = BTreeMap::new();
    let knows_pending = blocks.iter().all(|block| block.has_slurm);
    for line in blocks.iter().flat_map(|block| &block.jobs) {
        let user = &line.queued.job.user;
        let tally = users.entry(user).or_insert_with(|| Tally {
            user: user.clone(),
            knows_pending,
            ..Tally::default()
        });
        let counts = if line.queued.is_pending() { &mut tally.pending } else { &mut tally.running };
        counts.add(line);
        tally.usage += line.usage.as_deref().copied().unwrap_or_default();
        line.recent.iter().for_each(|node| tally.recent += node.usage);
    }
    let mut users: Vec<Tally> = users.into_values().collect();
    users.sort_by_key(|tally| {
        std::cmp::Reverse((tally.running.least_gpus, tally.pending.least_gpus))
    });
    users
}

pub fn print(
    printer: &mut Printer<impl Write>,
    blocks: &[ClusterQueue],
    users: bool,
) -> io::Result<()> {
    let (jobs, all_nodes) = (
        || blocks.iter().flat_map(|block| &block.jobs),
        || blocks.iter().flat_map(|block| &block.nodes),
    );
    match printer.format {
        Format::Json => {
            let (users, mut total) =
                (by_user(blocks), nodes::object(printer, all_nodes().collect(), true));
            let pending: Option<u64> =
                users.iter().map(|tally| tally.gpus_pending().map(u64::from)).sum();
            total.insert("gpus_pending".to_owned(), pending.into());
            let nodes: Value =
                all_nodes().map(|line| nodes::object(printer, vec![line], false)).collect();
            let mut document = json!({});
            (document["jobs"], document["users"]) =
                (printer.objects(&JOB, jobs()), printer.objects(&USER, &users));
            (document["nodes"], document["total"]) = (nodes, total.into());
            printer.json(document)
        }
        Format::Csv | Format::Parsable(_) if users => printer.separated(&USER, &by_user(blocks)),
        Format::Csv | Format::Parsable(_) => printer.separated(&JOB, jobs()),
        Format::Table => {
            for (block, nth) in blocks.iter().zip(0..) {
                if blocks.len() > 1 && printer.header {
                    write!(printer.out, "{}", if nth > 0 { "\n" } else { "" })?;
                    printer.heading(&format!(
                        "== {} ==",
                        block.cluster.as_deref().unwrap_or("here")
                    ))?;
                }
                if users {
                    printer.table(
                        &Layout::of(&USER, &USER.map(|column| column.key).join(" ")),
                        &by_user(std::slice::from_ref(block)),
                    )?;
                } else {
                    job_tables(printer, block)?;
                }
                if block.hides_jobs && printer.header {
                    writeln!(printer.out, "Slurm hides other users' jobs here.")?;
                }
                if printer.header && !block.nodes.is_empty() {
                    nodes::table(printer, &block.nodes)?;
                }
            }
            printer.age()
        }
    }
}

fn job_tables(printer: &mut Printer<impl Write>, block: &ClusterQueue) -> io::Result<()> {
    let (running, pending) =
        block.jobs.split_at(block.jobs.partition_point(|line| !line.queued.is_pending()));
    let columns = columns();
    let optional = [
        ("state", running.iter().any(|line| line.queued.job.state != Some(JobState::Running))),
        (
            "nodes?1",
            block.nodes.len() != 1 || running.iter().any(|line| line.queued.nodes.len() > 1),
        ),
    ];
    let keys = format!(
        "job_id name user partition?8 {} start?6 elapsed_seconds time_left_seconds?7 cpus?4 memory_mib?5 holds \
         utilization_now_percent utilization_percent gpu_memory_mib?3 zero_for_seconds?2 {}",
        those_needed(&optional),
        those_needed(&[("images?3", running.iter().any(|line| !line.images.is_empty()))])
    );
    if !running.is_empty() {
        printer.table(&Layout::of(&columns, &keys), running)?;
    } else if printer.header && !block.hides_jobs {
        writeln!(printer.out, "No running job to show.")?;
    }
    if pending.is_empty() {
        return Ok(());
    }
    let mut count = Count::default();
    pending.iter().for_each(|line| count.add(line));
    let plural = |count: u32| if count == 1 { "" } else { "s" };
    printer.section(&format!(
        "Pending: {} job{} for {}{} GPU{}",
        count.jobs,
        plural(count.jobs),
        if count.has_unknown { "at least " } else { "" },
        count.least_gpus,
        plural(count.least_gpus)
    ))?;
    let (shown, rest) = pending.split_at(pending.len().min(MAX_PENDING));
    printer.table(&Layout::of(&columns, PENDING), shown)?;
    if rest.is_empty() || !printer.header {
        return Ok(());
    }
    let mut reasons: BTreeMap<&str, u32> = BTreeMap::new();
    rest.iter().for_each(|line| {
        *reasons.entry(line.queued.reason.as_deref().unwrap_or("no reason yet")).or_default() +=
            line.queued.tasks
    });
    let mut reasons: Vec<(&str, u32)> = reasons.into_iter().collect();
    reasons.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let commonest: Vec<String> =
        reasons.iter().take(4).map(|(reason, count)| format!("{count} {reason}")).collect();
    printer.text(&format!(
        "and {} more ({}); --csv lists them",
        reasons.iter().map(|each| each.1).sum::<u32>(),
        commonest.join(", ")
    ))
}

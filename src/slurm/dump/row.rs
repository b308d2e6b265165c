//! Turns one row of sacct's output into a run to import.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use super::table::Fields;
use super::time::{instant, is_absent};
use super::{DumpRow, UnitShares};
use crate::model::import::{Import, ImportedGpus};
use crate::model::{Job, JobId, JobState, Millis, RawJobId, Share, Span, UnixMs, Zone};
use crate::slurm::gres::{self, Gres};
use crate::slurm::{hostlist, js1, text};

const MAX_GPUS: u64 = 1 << 20;
/// A local time can be this far off in the hour that repeats when the clocks go back.
const CLOCK_CHANGE: Millis = Millis::HOUR;
const MAX_LENGTH: Millis = Millis(3650 * Millis::DAY.0);

/// What a job was allocated. A count of zero is None.
struct GpuCounts {
    gpus: Option<u64>,
    shards: Option<u64>,
    mps_units: Option<u64>,
}

/// The times of one run.
struct RunTimes {
    span: Span,
    /// How long the job held its GPUs, which can be less than the span.
    held: Millis,
    has_end: bool,
}

/// `units_on` says what one shard and one MPS unit are on a node.
pub fn read(
    row: &Fields,
    zone: Zone,
    units_on: impl FnOnce(&str) -> UnitShares,
) -> Result<DumpRow> {
    let shown_id = row.find("jobid").unwrap_or(row.get("jobidraw")).trim();
    let is_step = shown_id.split_once('.').is_some_and(|(job, _)| JobId::parse(job).is_some());
    if is_step || shown_id.contains("_[") {
        return Ok(DumpRow::Other);
    }
    let id = JobId::parse(shown_id).with_context(|| format!("{shown_id:?} is not a job id"))?;

    let tres = row.find("alloctres").unwrap_or(row.get("allocgres")).trim().to_ascii_lowercase();
    let list = gres::parse(&tres);
    ensure!(!list.iter().any(Gres::is_unreadable), "the GPUs in {tres:?} cannot be counted");
    if row.find("alloctres").is_some() && !is_absent(&tres) {
        let has_value =
            |entry: &str| entry.split_once('=').is_some_and(|(_, value)| !value.is_empty());
        ensure!(
            tres.split(',').all(has_value),
            "{tres:?} is cut short, or is not an AllocTRES value"
        );
    }
    let count = |name: &str| gres::allocated(&list, name).filter(|count| *count > 0);
    let counts = GpuCounts { gpus: count("gpu"), shards: count("shard"), mps_units: count("mps") };
    let Some(max_count) = counts.gpus.max(counts.shards).max(counts.mps_units) else {
        return Ok(DumpRow::Other);
    };

    let time = |name: &str| instant(row.get(name), zone).with_context(|| name.to_owned());
    ensure!(!row.get("start").is_empty(), "it has GPUs and no Start");
    let Some(start) = time("start")? else { return Ok(DumpRow::Other) };
    ensure!(max_count <= MAX_GPUS, "{tres:?} has more than the limit of {MAX_GPUS} GPUs");
    let RunTimes { span, held, has_end } = run_times(start, time("end")?, elapsed(row)?)?;

    let nodes = text::word(row.get("nodelist"));
    let names = match &nodes {
        Some(list) => hostlist::expand(list)?,
        None => Vec::new(),
    };
    let groups = if let Some(count) = counts.gpus {
        whole_gpus(&list, count as u32, held)
    } else {
        let units = units_on(names.first().map_or("", String::as_str));
        let Some(group) = shared_gpus(&counts, units, names.len(), held) else {
            return Ok(DumpRow::UnknownShare);
        };
        vec![group]
    };
    let (summary, summary_error) = match js1::read(row.get("admincomment")) {
        Ok(summary) => (summary.filter(|summary| is_of_this_run(summary, held)), None),
        Err(error) => (None, Some(error.to_string())),
    };
    let gpus = assign_to_nodes(groups, &names, summary.as_ref());

    let word = |name: &str| text::word(row.get(name));
    let value =
        |name: &str| tres.split(',').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='));
    let shown_state = row.get("state").to_ascii_uppercase();
    // The part of a job before a resize has ended, and Slurm has no final state for it.
    let is_before_resize = shown_state == JobState::Resizing.word() && has_end;
    let state = if is_before_resize { None } else { text::state(&shown_state) };
    let has_ended = has_end || state.is_some_and(JobState::is_final);
    let plain_id = if let JobId::Plain(raw) = id { raw } else { RawJobId(0) };
    let job = Job {
        raw_id: row.get("jobidraw").parse().unwrap_or(plain_id),
        id: Some(id),
        name: row.find("jobname").map(str::to_owned),
        uid: row.get("uid").parse().ok(),
        user: word("user"),
        account: word("account"),
        partition: word("partition"),
        qos: word("qos"),
        state,
        exit_code: text::exit_code(row.get("exitcode")),
        submit: time("submit")?,
        eligible: time("eligible")?,
        slurm_start: Some(start),
        slurm_end: if has_ended { Some(span.end) } else { None },
        time_limit: time_limit(row),
        cpus: value("cpu").unwrap_or(row.get("alloccpus")).parse().ok(),
        memory: value("mem").and_then(text::memory),
        gpus: Some(counts.gpus.unwrap_or_default() as u32),
        restart: row.get("restarts").parse().ok(),
        nodes,
    };
    let hosts = summary.iter().flat_map(|summary| summary.nodes.values());
    let import = Import {
        cluster: word("cluster"),
        cpu_time: summary.as_ref().and_then(|summary| cpu_time(summary, names.len())),
        ram_peak: hosts.filter_map(|node| js1::mib(node.used_memory.as_ref())).max(),
        job,
        span,
        gpus,
    };
    Ok(DumpRow::Run { run: Box::new(import), summary_error })
}

/// Checks that a row's times agree with each other.
fn run_times(start: UnixMs, end: Option<UnixMs>, elapsed: Option<Millis>) -> Result<RunTimes> {
    let held = match (end, elapsed) {
        (Some(end), Some(elapsed)) => {
            ensure!(end + CLOCK_CHANGE >= start, "it ends before it starts");
            ensure!(
                start + elapsed <= end + CLOCK_CHANGE,
                "its elapsed time is longer than from Start to End"
            );
            elapsed
        }
        (Some(end), None) => {
            ensure!(end >= start, "it ends before it starts");
            end - start
        }
        (None, elapsed) => elapsed
            .context("it is still running, and there is no ElapsedRaw to say for how long")?,
    };
    let span = Span::new(start, end.unwrap_or(start).max(start + held));
    ensure!(span.len() <= MAX_LENGTH, "it lasts for more than ten years");
    Ok(RunTimes { span, held, has_end: end.is_some() })
}

fn elapsed(row: &Fields) -> Result<Option<Millis>> {
    let (given, time) = match (row.get("elapsedraw"), row.get("elapsed")) {
        ("", "") => return Ok(None),
        ("", clock) => (clock, text::duration(clock)),
        (raw, _) => {
            // A spreadsheet may have turned the number into a decimal.
            let seconds = raw.strip_suffix(".0").unwrap_or(raw).parse::<u32>().ok();
            (raw, seconds.map(|seconds| Millis::seconds(seconds.into())))
        }
    };
    let time = time
        .filter(|time| *time >= Millis::ZERO)
        .with_context(|| format!("{given:?} is not an elapsed time: give a number of seconds"))?;
    Ok(Some(time))
}

fn time_limit(row: &Fields) -> Option<Millis> {
    text::duration(row.get("timelimit")).or_else(|| {
        let minutes: u32 = row.get("timelimitraw").parse().ok()?;
        Some(Millis::seconds(60 * i64::from(minutes)))
    })
}

/// A summary that covers much less time than the run belongs to another attempt of the job.
fn is_of_this_run(summary: &js1::Summary, held: Millis) -> bool {
    summary.total_time == 0.0 || summary.total_time + 60.0 >= 0.9 * held.as_seconds()
}

/// Returns None unless the summary has the CPU time of each of the job's nodes.
fn cpu_time(summary: &js1::Summary, node_count: usize) -> Option<Millis> {
    if summary.nodes.len() < node_count.max(1) {
        return None;
    }
    let seconds: f64 = summary.nodes.values().map(|node| node.total_time).sum::<Option<f64>>()?;
    Some(Millis((seconds * 1000.0) as i64))
}

/// A job with shards or MPS has part of one GPU on each node. Returns None if the size of a shard
/// is unknown. An MPS unit of unknown size counts as one percent.
fn shared_gpus(
    counts: &GpuCounts,
    units: UnitShares,
    node_count: usize,
    held: Millis,
) -> Option<ImportedGpus> {
    let (count, unit) = match counts.shards {
        Some(shards) => (shards, units.shard?),
        None => (counts.mps_units?, units.mps.unwrap_or(Share(Share::WHOLE.0 / 100))),
    };
    let node_count = node_count.max(1);
    Some(ImportedGpus {
        count: node_count as u32,
        share: Share(unit.0 * count as i64 / node_count as i64),
        held,
        ..ImportedGpus::default()
    })
}

/// Splits `count` GPUs by model. Typed entries repeat the untyped one, which may count more GPUs.
fn whole_gpus(list: &[Gres], count: u32, held: Millis) -> Vec<ImportedGpus> {
    let typed = list
        .iter()
        .filter(|gres| gres.name == "gpu")
        .filter_map(|gres| Some((gres.kind?, gres.count)));
    let mut remaining = count;
    let groups = typed.chain([("", count.into())]).map(|(model, count)| {
        let count = count.min(remaining.into()) as u32;
        remaining -= count;
        ImportedGpus {
            model: model.to_owned(),
            count,
            share: Share::of_mig_type(model).unwrap_or(Share::WHOLE),
            held,
            ..ImportedGpus::default()
        }
    });
    groups.filter(|group| group.count > 0).collect()
}

/// Puts the GPUs that a summary names on their nodes, and spreads the others evenly over the
/// job's remaining nodes.
fn assign_to_nodes(
    mut groups: Vec<ImportedGpus>,
    nodes: &[String],
    summary: Option<&js1::Summary>,
) -> Vec<ImportedGpus> {
    let mut assigned: Vec<ImportedGpus> = Vec::new();
    for (host, measured) in summary.iter().flat_map(|summary| &summary.nodes) {
        let short = host.split('.').next().unwrap_or_default();
        let node = nodes.iter().find(|node| *node == host || *node == short).unwrap_or(host);
        let keys: BTreeSet<&String> = measured
            .gpu_utilization
            .keys()
            .chain(measured.gpu_used_memory.keys())
            .chain(measured.gpu_total_memory.keys())
            .collect();
        for key in keys {
            let Some(group) = groups.iter_mut().find(|group| group.count > 0) else { break };
            group.count -= 1;
            // The utilization of a card that is shared by shards or MPS is not this job's.
            let is_unshared = group.share == Share::WHOLE || !group.model.is_empty();
            let utilization = measured.gpu_utilization.get(key).copied().flatten();
            let utilization_percent =
                utilization.filter(|percent| is_unshared && (0.0..=100.0).contains(percent));
            assigned.push(ImportedGpus {
                node: node.clone(),
                count: 1,
                minor: key.parse().ok(),
                utilization_percent,
                memory_peak: js1::mib(measured.gpu_used_memory.get(key)),
                memory_total: js1::mib(measured.gpu_total_memory.get(key)),
                ..group.clone()
            });
        }
    }
    let without_gpus: Vec<&String> =
        nodes.iter().filter(|node| assigned.iter().all(|gpu| gpu.node != **node)).collect();
    let nodes = if without_gpus.is_empty() { nodes.iter().collect() } else { without_gpus };
    let node_count = nodes.len().max(1) as u32;
    for group in groups {
        let per_node = (0..node_count).map(|nth| ImportedGpus {
            node: nodes.get(nth as usize).map(|node| (*node).clone()).unwrap_or_default(),
            count: group.count / node_count + u32::from(nth < group.count % node_count),
            ..group.clone()
        });
        assigned.extend(per_node.filter(|gpus| gpus.count > 0));
    }
    assigned
}

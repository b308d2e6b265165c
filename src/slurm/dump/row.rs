//! Turns one row of sacct's output into a run to import.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use super::fields::Fields;
use super::time::is_absent;
use super::{DumpRow, DumpRun, UnitShares, cut_advice, run_times};
use crate::model::import::{Import, ImportedGpus};
use crate::model::{Job, JobId, JobState, Millis, RawJobId, Share, Uid, Zone};
use crate::slurm::gres::{self, Gres};
use crate::slurm::{hostlist, js1, text};

const MAX_GPUS: u64 = 1 << 20;

/// What a row is about, as its id tells.
pub enum RowId<'a> {
    Job(JobIds),
    Step {
        job: JobId,
        text: &'a str,
    },
    /// The row stands for the tasks of an array that have not started.
    Pending,
}

/// At least one of a job's ids is known.
#[derive(Clone, Copy)]
pub struct JobIds {
    pub shown: Option<JobId>,
    pub raw: Option<RawJobId>,
}

impl<'a> RowId<'a> {
    pub fn of(row: &'a Fields) -> Result<Self> {
        // The start of an id can be enough to tell that the row is not a job's.
        let cut_id = row.cut_value("jobid");
        let column = match cut_id {
            Some(start) if start.contains(['.', '[']) => "jobid",
            _ if row.find("jobid").is_some() || !row.columns.contains_key("jobidraw") => "jobid",
            _ => "jobidraw",
        };
        let text = row.cut_value(column).unwrap_or(row.get(column));
        if text.contains("_[") {
            return Ok(Self::Pending);
        }
        let id = JobId::parse(text);
        if let Some(job) = id.filter(|_| text.contains('.')) {
            return Ok(Self::Step { job, text });
        }
        ensure!(
            row.find(column).is_some(),
            "its id, {text}+, is cut short: {}",
            cut_advice("JobID")
        );
        let id = id.with_context(|| format!("{text:?} is not a job id"))?;
        let plain_id = if let JobId::Plain(raw) = id { Some(raw) } else { None };
        Ok(Self::Job(JobIds {
            shown: cut_id.is_none().then_some(id),
            raw: row.number("jobidraw").map(RawJobId).or(plain_id),
        }))
    }
}

/// What a job was allocated. A count of zero is None.
struct GpuCounts {
    gpus: Option<u64>,
    shards: Option<u64>,
    mps_units: Option<u64>,
}

/// `units_on` says what one shard and one MPS unit are on a node.
pub fn read(
    row: &Fields,
    ids: JobIds,
    zone: Zone,
    units_on: impl FnOnce(&str) -> UnitShares,
) -> Result<DumpRow> {
    let tres = allocated_tres(row)?;
    let list = gres::parse(&tres);
    ensure!(!list.iter().any(Gres::is_unreadable), "the GPUs in {tres:?} cannot be counted");
    let count = |name: &str| gres::allocated(&list, name).filter(|count| *count > 0);
    let counts = GpuCounts { gpus: count("gpu"), shards: count("shard"), mps_units: count("mps") };
    let Some(max_count) = counts.gpus.max(counts.shards).max(counts.mps_units) else {
        // `sacct -T` gives a waiting job a Start, but nothing is allocated to it.
        let is_waiting = is_absent(row.get("start")) || row.get("state") == "PENDING";
        return Ok(if is_waiting { DumpRow::NotStarted } else { DumpRow::NoGpu });
    };

    let Some(times) = run_times::read(row, zone)? else { return Ok(DumpRow::NotStarted) };
    ensure!(max_count <= MAX_GPUS, "{tres:?} has more than the limit of {MAX_GPUS} GPUs");
    let (span, held) = (times.span, times.held);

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
    let shown_state = shown_state(row);
    // The part of a job before a resize has ended, and Slurm has no final state for it.
    let is_before_resize = shown_state == JobState::Resizing.word() && times.has_end;
    let state = if is_before_resize { None } else { text::state(&shown_state) };
    // `sacct -T` gives an End to a job that is still running.
    let has_ended = (times.has_end && !state.is_some_and(JobState::is_active))
        || state.is_some_and(JobState::is_final);
    let job = Job {
        raw_id: ids.raw.unwrap_or_default(),
        id: ids.shown,
        name: row.find("jobname").filter(|name| !name.is_empty()).map(str::to_owned),
        uid: row.number("uid").map(Uid),
        user: word("user"),
        account: word("account"),
        partition: word("partition"),
        qos: word("qos"),
        state,
        exit_code: text::exit_code(row.get("exitcode")),
        submit: times.submit,
        eligible: times.eligible,
        slurm_start: Some(span.start),
        slurm_end: if has_ended { Some(span.end) } else { None },
        time_limit: time_limit(row),
        cpus: value("cpu").unwrap_or(row.get("alloccpus")).parse().ok(),
        memory: value("mem").and_then(text::memory),
        gpus: Some(counts.gpus.unwrap_or_default() as u32),
        restart: row.number("restarts"),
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
    Ok(DumpRow::Run(Box::new(DumpRun {
        import,
        summary_error,
        has_cut_cluster: row.cut_value("cluster").is_some(),
        has_ambiguous_times: times.is_ambiguous,
    })))
}

/// Returns what the job was allocated, in lower case. The GPUs can be anywhere in this list, so a
/// part of it is of no use.
fn allocated_tres(row: &Fields) -> Result<String> {
    let has_tres = row.columns.contains_key("alloctres");
    let (name, title) =
        if has_tres { ("alloctres", "AllocTRES") } else { ("allocgres", "AllocGRES") };
    // A table with fixed widths may have been given delimiters afterwards.
    if let Some(start) = row.cut_value(name).or(row.get(name).strip_suffix('+')) {
        bail!("its {title}, {start}+, is cut short: {}", cut_advice(title));
    }
    let tres = row.get(name).to_ascii_lowercase();
    let has_value = |entry: &str| entry.split_once('=').is_some_and(|(_, value)| !value.is_empty());
    ensure!(
        !has_tres || is_absent(&tres) || tres.split(',').all(has_value),
        "{tres:?} is cut short, or is not an AllocTRES value"
    );
    Ok(tres)
}

/// A state that is cut, such as `OUT_OF_ME+`, is known if only one state starts in that way.
fn shown_state(row: &Fields) -> String {
    let Some(start) = row.cut_value("state") else { return row.get("state").to_ascii_uppercase() };
    let start = start.split(' ').next().unwrap_or_default();
    let mut words = JobState::ALL.iter().map(|state| state.word()).filter(|w| w.starts_with(start));
    match (words.next(), words.next()) {
        (Some(word), None) => word.to_owned(),
        _ => String::new(),
    }
}

fn time_limit(row: &Fields) -> Option<Millis> {
    text::duration(row.get("timelimit")).or_else(|| {
        let minutes: u32 = row.number("timelimitraw")?;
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

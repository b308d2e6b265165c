//! From one row's fields to a run.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use chrono::{DateTime, Datelike, NaiveDateTime};

use super::Row;
use super::table::Fields;
use crate::model::import::{Import, ImportedGpus};
use crate::model::{Job, JobId, JobState, Millis, RawJobId, Share, Span, UnixMs, Zone};
use crate::slurm::gres::{self, Gres};
use crate::slurm::{hostlist, js1, text};

const MAX_GPUS: u64 = 1 << 20;
/// A local time in the hour that comes twice can be this far off.
const CLOCK_CHANGE: Millis = Millis::HOUR;
const MAX_LENGTH: Millis = Millis(3650 * Millis::DAY.0);
/// Each with `%H:%M:%S` or `%H:%M` in place of `%T`.
const TIME_FORMATS: [&str; 8] = [
    "%Y-%m-%dT%T",
    "%Y-%m-%d %T",
    "%Y/%m/%d %T",
    "%Y-%m-%d-%T",
    "%d.%m.%Y %T",
    "%a %b %e %T %Y",
    "%d %b %Y %T",
    "%b %d %Y %T",
];

fn is_absent(text: &str) -> bool {
    ["", "unknown", "none", "n/a"].iter().any(|word| text.eq_ignore_ascii_case(word))
}

fn instant(text: &str, zone: Zone) -> Result<Option<UnixMs>> {
    if is_absent(text) || text == "0" {
        return Ok(None);
    }
    let local = |format: &str| {
        let read = |format: &str| {
            NaiveDateTime::parse_from_str(text, format).ok().filter(|at| at.year() >= 1970)
        };
        read(format)
            .or_else(|| {
                ["%H:%M", "%I:%M:%S %p", "%I:%M %p"]
                    .iter()
                    .find_map(|clock| read(&format.replace("%T", clock)))
            })
            .map(|at| zone.instant(at))
    };
    let exact = || {
        DateTime::parse_from_str(text, "%Y-%m-%dT%T%#z")
            .or_else(|_| DateTime::parse_from_rfc3339(text))
            .ok()
            .map(|at| UnixMs(at.timestamp_millis()))
    };
    // A spreadsheet's day number is no time since 1970.
    let epoch = text::instant(text).filter(|_| text.len() >= 9);
    if let Some(at) = epoch
        .or_else(|| local(TIME_FORMATS[0]))
        .or_else(exact)
        .or_else(|| TIME_FORMATS.into_iter().find_map(local))
    {
        return Ok(Some(at));
    }
    let either = |formats: [&str; 2]| formats.into_iter().find_map(local);
    match (either(["%m/%d/%y %T", "%m/%d/%Y %T"]), either(["%d/%m/%y %T", "%d/%m/%Y %T"])) {
        (Some(a), Some(b)) if a != b => bail!(
            "{text:?} could have the day or the month first: save it again with SLURM_TIME_FORMAT=standard"
        ),
        (None, None) => bail!(
            "{text:?} is no whole date and time: save it again with SLURM_TIME_FORMAT=standard"
        ),
        (a, b) => Ok(a.or(b)),
    }
}

/// `unit` gives what one shard and one MPS unit are on a node.
pub fn read(
    row: &Fields,
    zone: Zone,
    unit: impl FnOnce(&str) -> [Option<Share>; 2],
) -> Result<Row> {
    let shown = row.find("jobid").unwrap_or(row.get("jobidraw")).trim();
    let tres = row.find("alloctres").unwrap_or(row.get("allocgres")).trim().to_ascii_lowercase();
    let list = gres::parse(&tres);
    let is_step = shown.split_once('.').is_some_and(|(job, _)| JobId::parse(job).is_some());
    if is_step || shown.contains("_[") {
        return Ok(Row::Other);
    }
    let id = JobId::parse(shown).with_context(|| format!("{shown:?} is no job's id"))?;
    ensure!(!list.iter().any(Gres::is_odd), "the GPUs in {tres:?} cannot be counted");
    ensure!(
        row.find("alloctres").is_none()
            || is_absent(&tres)
            || tres
                .split(',')
                .all(|entry| entry.split_once('=').is_some_and(|(_, value)| !value.is_empty())),
        "{tres:?} is cut short, or is no AllocTRES"
    );
    let counts =
        ["gpu", "shard", "mps"].map(|name| gres::allocated(&list, name).filter(|count| *count > 0));
    let time = |name: &str| instant(row.get(name), zone).with_context(|| name.to_owned());
    ensure!(
        counts.iter().all(Option::is_none) || !row.get("start").is_empty(),
        "it has GPUs and no Start"
    );
    let Some(start) =
        counts.iter().any(Option::is_some).then(|| time("start")).transpose()?.flatten()
    else {
        return Ok(Row::Other);
    };
    ensure!(
        counts.iter().flatten().all(|count| *count <= MAX_GPUS),
        "{tres:?} has more GPUs than any job"
    );

    let (end, elapsed) = (time("end")?, elapsed(row)?);
    let slack = elapsed.map_or(Millis::ZERO, |_| CLOCK_CHANGE);
    ensure!(end.is_none_or(|end| end + slack >= start), "it ends before it starts");
    ensure!(
        end.zip(elapsed).is_none_or(|(end, elapsed)| start + elapsed <= end + slack),
        "its elapsed time is longer than from Start to End"
    );
    let held = elapsed
        .or(end.map(|end| end - start))
        .context("it is still running, and there is no ElapsedRaw to say for how long")?;
    let span = Span::new(start, end.unwrap_or(start).max(start + held));
    ensure!(span.len() <= MAX_LENGTH, "it lasts for more than ten years");

    let nodes = text::word(row.get("nodelist"));
    let names = nodes.as_deref().map(hostlist::expand).transpose()?.unwrap_or_default();
    let mut gpus = match counts {
        [Some(count), ..] => whole_gpus(&list, count as u32, held),
        [None, shards, mps] => {
            let [shard, percent] = unit(names.first().map_or("", String::as_str));
            let share = shards.map_or(
                mps.map(|count| (count, percent.unwrap_or(Share(Share::WHOLE.0 / 100)))),
                |count| Some((count, shard?)),
            );
            let Some((count, each)) = share else { return Ok(Row::UnknownShare) };
            let (count, places) = (count as i64, names.len().max(1) as i64);
            vec![ImportedGpus {
                count: places as u32,
                share: Share(each.0 * count / places),
                held,
                ..ImportedGpus::default()
            }]
        }
    };
    let (summary, damage) = js1::read(row.get("admincomment"))
        .map_or_else(|error| (None, Some(error.to_string())), |summary| (summary, None));
    // One that covers much less time is of another attempt.
    let summary = summary.filter(|summary| {
        summary.total_time == 0.0 || summary.total_time + 60.0 >= 0.9 * held.as_seconds()
    });
    gpus = place(gpus, &names, summary.as_ref());

    let word = |name: &str| text::word(row.get(name));
    let value =
        |name: &str| tres.split(',').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='));
    let shown_state = row.get("state").to_ascii_uppercase();
    // The part of a job before a resize has ended, and Slurm has no final state for it.
    let is_before_resize = shown_state == JobState::Resizing.word() && end.is_some();
    let state = if is_before_resize { None } else { text::state(&shown_state) };
    let plain = if let JobId::Plain(raw) = id { raw } else { RawJobId(0) };
    let job = Job {
        raw_id: row.get("jobidraw").parse().unwrap_or(plain),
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
        slurm_end: (end.is_some() || state.is_some_and(|state| state.is_final()))
            .then_some(span.end),
        time_limit: text::duration(row.get("timelimit")).or(row
            .get("timelimitraw")
            .parse()
            .ok()
            .map(|minutes: u32| Millis::seconds(60 * i64::from(minutes)))),
        cpus: value("cpu").unwrap_or(row.get("alloccpus")).parse().ok(),
        memory: value("mem").and_then(text::memory),
        gpus: Some(counts[0].unwrap_or_default() as u32),
        restart: row.get("restarts").parse().ok(),
        nodes,
    };
    let hosts = || summary.iter().flat_map(|summary| summary.nodes.values());
    let import = Import {
        cluster: word("cluster"),
        cpu_time: hosts()
            .map(|node| node.total_time)
            .sum::<Option<f64>>()
            .filter(|_| hosts().count() >= names.len().max(1))
            .map(|seconds| Millis((seconds * 1000.0) as i64)),
        ram_peak: hosts().filter_map(|node| js1::mib(node.used_memory.as_ref())).max(),
        job,
        span,
        gpus,
    };
    Ok(Row::Run(Box::new(import), damage))
}

fn elapsed(row: &Fields) -> Result<Option<Millis>> {
    let (raw, clock) = (row.get("elapsedraw"), row.get("elapsed"));
    let time = match (raw, clock) {
        ("", "") => return Ok(None),
        ("", clock) => text::duration(clock),
        (raw, _) => raw
            .strip_suffix(".0")
            .unwrap_or(raw)
            .parse::<u32>()
            .ok()
            .map(|seconds| Millis::seconds(seconds.into())),
    };
    time.filter(|time| *time >= Millis::ZERO).map(Some).with_context(|| {
        format!(
            "{:?} is no elapsed time: give plain seconds",
            if raw.is_empty() { clock } else { raw }
        )
    })
}

/// Typed entries repeat the plain one, which may count more.
fn whole_gpus(list: &[Gres], count: u32, held: Millis) -> Vec<ImportedGpus> {
    let typed = list
        .iter()
        .filter(|gres| gres.name == "gpu")
        .filter_map(|gres| Some((gres.kind?, gres.count)));
    let mut left = count;
    let groups = typed.chain([("", count.into())]).map(|(model, count)| {
        let count = count.min(left.into()) as u32;
        left -= count;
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

/// Puts the GPUs that a summary names on their nodes, and the others evenly on the job's.
fn place(
    mut groups: Vec<ImportedGpus>,
    nodes: &[String],
    summary: Option<&js1::Summary>,
) -> Vec<ImportedGpus> {
    let mut placed: Vec<ImportedGpus> = Vec::new();
    for (host, seen) in summary.iter().flat_map(|summary| &summary.nodes) {
        let short = host.split('.').next().unwrap_or_default();
        let node = nodes.iter().find(|node| *node == host || *node == short).unwrap_or(host);
        let keys: BTreeSet<&String> = seen
            .gpu_utilization
            .keys()
            .chain(seen.gpu_used_memory.keys())
            .chain(seen.gpu_total_memory.keys())
            .collect();
        for key in keys {
            let Some(group) = groups.iter_mut().find(|group| group.count > 0) else { break };
            group.count -= 1;
            placed.push(ImportedGpus {
                node: node.clone(),
                count: 1,
                minor: key.parse().ok(),
                // A shared card's utilization is not this job's.
                utilization_percent: seen.gpu_utilization.get(key).copied().flatten().filter(
                    |percent| {
                        (0.0..=100.0).contains(percent)
                            && (group.share == Share::WHOLE || !group.model.is_empty())
                    },
                ),
                memory_peak: js1::mib(seen.gpu_used_memory.get(key)),
                memory_total: js1::mib(seen.gpu_total_memory.get(key)),
                ..group.clone()
            });
        }
    }
    let unseen: Vec<&String> =
        nodes.iter().filter(|node| placed.iter().all(|gpu| gpu.node != **node)).collect();
    let nodes = if unseen.is_empty() { nodes.iter().collect() } else { unseen };
    let places = nodes.len().max(1) as u32;
    for group in groups {
        let on_each = (0..places).map(|nth| ImportedGpus {
            node: nodes.get(nth as usize).map(|node| (*node).clone()).unwrap_or_default(),
            count: group.count / places + u32::from(nth < group.count % places),
            ..group.clone()
        });
        placed.extend(on_each.filter(|gpus| gpus.count > 0));
    }
    placed
}

//! The stored readings on which the idle policy rests. A replay reads the same ones as the
//! live policy.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::model::{
    DeviceId, EpochId, MappedBy, Mean, Metric, MetricUnit, Millis, RecordId, Run, Sample, Span,
    UnixMs, Usage,
};
use crate::policy::idle::{GpuHistory, KnownNames, OtherWork, gpu_name};
use crate::store::sql::row::params;
use crate::store::{NodeEpoch, Store};

/// A process may have run for this long before the poll that saw it, and after.
const BETWEEN_POLLS: Millis = Millis::seconds(5);
/// Work on a GPU this close to a job's time on it may belong to that job, such as a GPU test
/// in its Prolog.
const AROUND_A_JOB: Millis = Millis::seconds(10);
/// The lowest mean utilization that needs an explanation, in thousandths.
const NOTABLE_UTILIZATION: i64 = 10;

/// One node's record of a run.
struct NodeRecord {
    epoch: NodeEpoch,
    id: RecordId,
    span: Span,
}

impl Store {
    fn node_records(&self, run: &Run) -> Result<Vec<NodeRecord>> {
        let epochs = self.epochs()?;
        let sql = "SELECT stream, id, start_ms, end_ms FROM record WHERE run = ? ORDER BY stream";
        let rows = self.db.all::<(EpochId, RecordId, Span)>(sql, &params![run.id])?;
        let records = rows.into_iter().filter_map(|(epoch, id, span)| {
            Some(NodeRecord {
                epoch: epochs.iter().find(|known| known.id == epoch)?.clone(),
                id,
                span,
            })
        });
        Ok(records.collect())
    }

    /// For each node of a run, the moment up to which its readings and processes are stored.
    pub fn read_until(&self, run: &Run) -> Result<BTreeMap<String, UnixMs>> {
        let records = self.node_records(run)?.into_iter();
        Ok(records.map(|record| (record.epoch.node, record.epoch.known.end)).collect())
    }

    /// The samples of each device that a run holds, as far as they overlap a window. Power limits
    /// are not stored, so they are left for the caller to fill in.
    pub fn gpu_histories(&self, run: &Run, window: Span) -> Result<Vec<GpuHistory>> {
        let mut histories: Vec<GpuHistory> = Vec::new();
        for NodeRecord { epoch, id, span } in self.node_records(run)? {
            let held = span.within(window);
            let devices = self.devices(epoch.id)?;
            // Where the samples have expired, the sums by quarter-hour are used instead.
            let samples_from = if held.start < epoch.samples_from {
                epoch.samples_from.ceil(Millis::QUARTER)
            } else {
                held.start
            };
            let expired = Span::new(held.start, samples_from).within(held).within(epoch.known);
            let ledger = if expired.is_empty() {
                Vec::new()
            } else {
                self.ledger_rows(epoch.id, id, expired)?
            };
            let sampled = Span::new(samples_from, held.end);
            // Damaged samples are a gap.
            let series = self.readable_series(epoch.id, sampled)?;

            for ((hold, _), slot) in self.holds(epoch.id, id)?.into_iter().zip(0..) {
                let device = devices.iter().find(|device| Some(device.id) == hold.device);
                let mut samples = Vec::new();
                // The sums of a hold on shards are the job's own, and not the whole GPU's.
                if device.is_some_and(|device| hold.share == Some(device.share)) {
                    for row in ledger.iter().filter(|row| row.slot == slot) {
                        let covered = row.quarter().within(span).within(epoch.known);
                        samples.push(sample_from_sums(covered, &row.usage));
                    }
                }
                let stored = device.and_then(|device| series.get(&device.id.into()));
                let is_inside = |sample: &&Sample| !sample.span.within(sampled).is_empty();
                samples.extend(stored.into_iter().flatten().filter(is_inside));
                let is_certain = hold.mapped_by != Some(MappedBy::Assumed);
                let history = GpuHistory {
                    node: epoch.node.clone(),
                    device: if is_certain { device.cloned() } else { None },
                    power_limit_watts: None,
                    samples,
                };
                merge(&mut histories, history);
            }
        }
        Ok(histories)
    }

    /// The work in a window that may be the run's, on GPUs of its nodes that it does not hold.
    pub fn other_work(&self, run: &Run, window: Span) -> Result<Vec<OtherWork>> {
        let mut work = Vec::new();
        for NodeRecord { epoch, id, span } in self.node_records(run)? {
            let window = span.within(window);
            let holds = self.holds(epoch.id, id)?;
            let processes = self.processes(epoch.id, widen(window, BETWEEN_POLLS))?;
            let all_holds = self.holds_in(epoch.id, widen(window, AROUND_A_JOB))?;
            let series = self.readable_series(epoch.id, window)?;
            for device in self.devices(epoch.id)? {
                if holds.iter().any(|(hold, _)| hold.device == Some(device.id)) {
                    continue;
                }
                let gpu = gpu_name(&epoch.node, &device);
                let mut explained: Vec<Span> = Vec::new();
                for (_, held) in all_holds.iter().filter(|(held, _)| *held == device.id) {
                    explained.push(widen(*held, AROUND_A_JOB));
                }
                for process in processes.iter().filter(|process| process.device == device.id) {
                    let span = widen(process.seen, BETWEEN_POLLS);
                    if process.job == Some(run.job.raw_id) {
                        work.push(OtherWork { gpu: gpu.clone(), span, is_own_process: true });
                    }
                    // A process with no name had gone before its owner could be looked up.
                    // The job may have used ssh to start a process of its owner that is in no job.
                    let may_be_its_own = process.job.is_none() && process.uid == run.job.uid;
                    if process.name.is_some() && !may_be_its_own {
                        explained.push(span);
                    }
                }
                // A card that Slurm was not given often drives a display.
                if !device.managed {
                    continue;
                }
                let samples = series.get(&device.id.into()).map_or(&[][..], Vec::as_slice);
                for span in unexplained(samples, window, explained) {
                    work.push(OtherWork { gpu: gpu.clone(), span, is_own_process: false });
                }
            }
        }
        Ok(work)
    }

    /// When any run held each of a node's devices.
    fn holds_in(&self, epoch: EpochId, window: Span) -> Result<Vec<(DeviceId, Span)>> {
        let sql = "SELECT h.device, r.start_ms, r.end_ms FROM record r \
            JOIN hold h ON h.stream = r.stream AND h.record = r.id \
            WHERE r.stream = ? AND r.end_ms >= ? AND r.start_ms < ? AND h.device IS NOT NULL";
        self.db.all(sql, &params![epoch, window])
    }

    /// Finding the QOS names takes a pass over all runs, so only `wanted_qos` are looked for.
    pub fn known_names(&self, wanted_qos: &[String]) -> Result<KnownNames> {
        let names = |sql: &str| self.db.all::<String>(sql, &[]);
        let mut known = KnownNames::default();
        known.users.extend(names("SELECT DISTINCT user_name FROM owner")?);
        known.users.extend(names("SELECT DISTINCT CAST(uid AS TEXT) FROM owner")?);
        known.accounts.extend(names("SELECT DISTINCT account FROM owner")?);
        known.partitions.extend(names("SELECT DISTINCT partition_name FROM owner")?);
        known.nodes.extend(names("SELECT DISTINCT node FROM stream")?);
        for qos in wanted_qos {
            let sql = "SELECT qos FROM run WHERE LOWER(qos) = ? ORDER BY id DESC LIMIT 1";
            known.qos.extend(self.db.one::<String>(sql, &params![qos.to_lowercase()])?);
        }
        Ok(known)
    }
}

fn widen(span: Span, margin: Millis) -> Span {
    Span::new(span.start - margin, span.end + margin)
}

/// The busy times of a GPU that none of the `explained` spans touches.
fn unexplained(samples: &[Sample], window: Span, mut explained: Vec<Span>) -> Vec<Span> {
    explained.sort_by_key(|span| span.start);
    let mut explained = explained.into_iter().peekable();
    let mut explained_until = UnixMs::EPOCH;
    let mut spans: Vec<Span> = Vec::new();
    for sample in samples {
        while let Some(span) = explained.next_if(|span| span.start < sample.span.end) {
            explained_until = explained_until.max(span.end);
        }
        let utilization = sample.means[Metric::Utilization].map_or(0, |mean| mean.value);
        if utilization < NOTABLE_UTILIZATION
            || explained_until > sample.span.start
            || sample.span.within(window).is_empty()
        {
            continue;
        }
        match spans.last_mut().filter(|last| last.end == sample.span.start) {
            Some(last) => last.end = sample.span.end,
            None => spans.push(sample.span),
        }
    }
    spans
}

/// The sums are weighted by the device's share of its card, and a sample is not.
fn sample_from_sums(span: Span, usage: &Usage) -> Sample {
    let unweighted = |time: Millis| Millis(time.0 * span.len().0 / usage.allocated.0.max(1));
    let mut sample = Sample {
        span,
        zero: unweighted(usage.zero),
        gauge: unweighted(usage.gauge),
        ..Sample::default()
    };
    for metric in Metric::ALL.iter().copied() {
        let mean = match metric {
            // A MIG instance is assigned a part of its card's power, which its neighbours draw too.
            Metric::Power if usage.estimated > Millis::ZERO => None,
            Metric::Power => usage.watts(),
            _ if metric.spec().unit == MetricUnit::Activity => usage.percent(metric),
            _ => None,
        };
        let over = unweighted(usage.metrics[metric].over);
        sample.means[metric] = mean.map(|mean| Mean { over, value: (mean * 10.0).ceil() as i64 });
    }
    sample
}

/// Adds a history. A node that was wiped has two records of each hold, and those two are joined.
fn merge(histories: &mut Vec<GpuHistory>, later: GpuHistory) {
    let uuid = |history: &GpuHistory| history.device.as_ref()?.uuid.clone();
    let is_same = |earlier: &&mut GpuHistory| {
        earlier.node == later.node && uuid(earlier).is_some() && uuid(earlier) == uuid(&later)
    };
    match histories.iter_mut().find(is_same) {
        Some(first) => {
            first.samples.extend(later.samples);
            first.samples.sort_by_key(|sample| sample.span.start);
        }
        None => histories.push(later),
    }
}

//! Readings over time, in equal steps: from the samples, or from the ledger where that is as good.

use anyhow::Result;

use crate::accounting::node_metrics;
use crate::accounting::timeline::TimelineBuilder;
use crate::model::query::Scope;
use crate::model::{
    Device, EpochId, Millis, Peaks, RecordId, Run, SeriesKey, Span, Timeline, TimelineMetrics,
    UnixMs, Usage,
};
use crate::store::Store;
use crate::store::sql::row::{PEAKS, SUMS, params, read_columns};

/// What one hold used in one quarter-hour.
pub(in crate::store) struct LedgerRow {
    start: UnixMs,
    pub slot: u32,
    pub peaks: Peaks,
    pub usage: Usage,
}
read_columns!(LedgerRow { start: UnixMs, slot: u32, peaks: Peaks, usage: Usage });

impl LedgerRow {
    pub fn quarter(&self) -> Span {
        Span::new(self.start, self.start + Millis::QUARTER)
    }
}

impl Store {
    /// Returns a timeline for each device that the nodes in `scope` have now.
    pub fn node_timelines(
        &self,
        scope: &Scope,
        window: Span,
        steps: usize,
        metrics: TimelineMetrics,
    ) -> Result<Vec<Timeline>> {
        let mut timelines = Vec::new();
        for epoch in
            self.epochs()?.iter().filter(|epoch| scope.has_node(&epoch.cluster, &epoch.node))
        {
            let series = self.readable_series(epoch.id, window)?;
            for device in self.devices(epoch.id)?.into_iter().filter(Device::is_present) {
                let mut steps = TimelineBuilder::new(window, steps, metrics);
                for sample in series.get(&device.id.into()).into_iter().flatten() {
                    steps.add_sample(sample, window, 1.0);
                }
                merge(&mut timelines, steps.timeline(&epoch.node, device));
            }
        }
        timelines.sort_by(|a, b| order(a).cmp(&order(b)));
        Ok(timelines)
    }

    /// Returns a timeline for each device of a run, for the time in which the run held it.
    pub fn run_timelines(
        &self,
        run: &Run,
        window: Span,
        steps: usize,
        metrics: TimelineMetrics,
    ) -> Result<Vec<Timeline>> {
        let mut timelines = Vec::new();
        let epochs = self.epochs()?;
        let sql = "SELECT stream, id, start_ms, end_ms FROM record WHERE run = ? ORDER BY stream";
        for (id, record, span) in self.db.all::<(EpochId, RecordId, Span)>(sql, &params![run.id])? {
            let Some(epoch) = epochs.iter().find(|epoch| epoch.id == id) else { continue };
            let held = span.within(window);
            let devices = self.devices(id)?;
            let is_coarse = window.len().0 >= Millis::QUARTER.0 * steps as i64 / 2
                || held.start < epoch.samples_from;
            let (series, ledger) = if is_coarse {
                (Default::default(), self.ledger_rows(id, record, held.within(epoch.known))?)
            } else {
                (self.readable_series(id, held)?, Vec::new())
            };
            let hold_spans = if is_coarse || metrics != TimelineMetrics::All {
                Vec::new()
            } else {
                self.node_facts_without_samples(epoch, held)?.hold_spans
            };
            for ((hold, _), slot) in self.holds(id, record)?.into_iter().zip(0..) {
                let Some(device) = devices.iter().find(|device| Some(device.id) == hold.device)
                else {
                    continue;
                };
                // A job that holds shards of a device has a series of its own.
                let shards = hold.share.filter(|share| *share != device.share);
                let key = SeriesKey { device: device.id, job: shards.map(|_| run.job.raw_id) };
                let scale = shards.map_or(1.0, |share| device.share.fraction() / share.fraction());
                let mut steps = TimelineBuilder::new(window, steps, metrics);
                for sample in series.get(&key).into_iter().flatten() {
                    steps.add_sample(&node_metrics::without_node_metrics(sample), held, scale);
                }
                for own in hold_spans.iter().filter(|own| (own.record, own.slot) == (record, slot))
                {
                    for sample in node_metrics::samples_of_hold(own, &hold_spans, &series, held) {
                        steps.add_sample(&node_metrics::only_node_metrics(sample), held, 1.0);
                    }
                }
                for row in ledger.iter().filter(|row| row.slot == slot) {
                    steps.add_usage(row.quarter().within(span), &row.usage, row.peaks);
                }
                merge(&mut timelines, steps.timeline(&epoch.node, device.clone()));
            }
        }
        timelines.sort_by(|a, b| order(a).cmp(&order(b)));
        Ok(timelines)
    }

    /// Returns a record's rows in the quarter-hours that a span touches.
    pub(in crate::store) fn ledger_rows(
        &self,
        epoch: EpochId,
        record: RecordId,
        span: Span,
    ) -> Result<Vec<LedgerRow>> {
        // Each quarter-hour is looked up by its whole key. A range would also read the rows of
        // every other node, which lie between one quarter-hour and the next.
        let sql = format!(
            "SELECT start_ms, slot, {PEAKS}, {SUMS} FROM usage \
             WHERE start_ms = ? AND stream = ? AND record = ?"
        );
        let mut rows = Vec::new();
        for start in Span::new(span.start.floor(Millis::QUARTER), span.end).ticks(Millis::QUARTER) {
            rows.extend(self.db.all::<LedgerRow>(&sql, &params![start, epoch, record])?);
        }
        Ok(rows)
    }
}

/// Shorter names come first, so that `n9` is before `n10`.
fn order(line: &Timeline) -> impl Ord {
    let instance = line.device.instance.map(|instance| instance.gpu);
    (line.node.len(), &line.node, line.device.index, instance)
}

/// Adds a timeline. A node that was wiped has each device twice, and those two are joined.
fn merge(timelines: &mut Vec<Timeline>, later: Timeline) {
    let is_same_device = |line: &&mut Timeline| {
        line.node == later.node
            && line.device.uuid.is_some()
            && line.device.uuid == later.device.uuid
    };
    let Some(first) = timelines.iter_mut().find(is_same_device) else {
        timelines.push(later);
        return;
    };
    for (value, newer) in first.utilization.iter_mut().zip(later.utilization) {
        *value = newer.or(*value);
    }
    for (step, newer) in first.steps.iter_mut().zip(later.steps) {
        if newer != Default::default() {
            *step = newer;
        }
    }
    for (peak, newer) in first.memory.iter_mut().zip(later.memory) {
        *peak = newer.max(*peak);
    }
}

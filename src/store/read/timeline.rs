//! Readings over time, in equal steps: from the samples, or from the ledger where that is as good.

use anyhow::Result;

use crate::accounting::timeline::Steps;
use crate::model::query::Scope;
use crate::model::{
    Device, EpochId, Millis, Peaks, RecordId, Run, SeriesKey, Span, Timeline, UnixMs, Usage,
};
use crate::store::Store;
use crate::store::sql::row::{PEAKS, SUMS, params};

impl Store {
    /// Of each device that some nodes have now.
    pub fn node_timelines(
        &self,
        scope: &Scope,
        window: Span,
        steps: usize,
        in_full: bool,
    ) -> Result<Vec<Timeline>> {
        let mut timelines = Vec::new();
        for epoch in
            self.epochs()?.iter().filter(|epoch| scope.has_node(&epoch.cluster, &epoch.node))
        {
            let series = self.series(epoch.id, window)?.unwrap_or_default();
            for device in self.devices(epoch.id)?.into_iter().filter(Device::is_present) {
                let mut steps = Steps::new(window, steps, in_full);
                series
                    .get(&device.id.into())
                    .into_iter()
                    .flatten()
                    .for_each(|sample| steps.add_sample(sample, window, 1.0));
                merge(&mut timelines, steps.timeline(&epoch.node, device));
            }
        }
        timelines.sort_by(|a, b| order(a).cmp(&order(b)));
        Ok(timelines)
    }

    /// Of each device that a run holds, while it does.
    pub fn run_timelines(
        &self,
        run: &Run,
        window: Span,
        steps: usize,
        in_full: bool,
    ) -> Result<Vec<Timeline>> {
        let (mut timelines, epochs) = (Vec::new(), self.epochs()?);
        let sql = "SELECT stream, id, start_ms, end_ms FROM record WHERE run = ? ORDER BY stream";
        for (id, record, span) in self.db.all::<(EpochId, RecordId, Span)>(sql, &params![run.id])? {
            let Some(epoch) = epochs.iter().find(|epoch| epoch.id == id) else { continue };
            let (held, devices) = (span.within(window), self.devices(id)?);
            let is_coarse = window.len().0 >= Millis::QUARTER.0 * steps as i64 / 2
                || held.start < epoch.samples_from;
            let (series, pages) = if is_coarse {
                (Default::default(), self.pages(id, record, held.within(epoch.known))?)
            } else {
                (self.series(id, held)?.unwrap_or_default(), Vec::new())
            };
            for ((hold, _), slot) in self.holds(id, record)?.into_iter().zip(0..) {
                let Some(device) = devices.iter().find(|device| Some(device.id) == hold.device)
                else {
                    continue;
                };
                let part = hold.share.filter(|share| *share != device.share);
                let key = SeriesKey { device: device.id, job: part.map(|_| run.job.raw_id) };
                let scale = part.map_or(1.0, |share| device.share.fraction() / share.fraction());
                let mut steps = Steps::new(window, steps, in_full);
                series
                    .get(&key)
                    .into_iter()
                    .flatten()
                    .for_each(|sample| steps.add_sample(sample, held, scale));
                for (start, _, peaks, usage) in pages.iter().filter(|page| page.1 == slot) {
                    steps.add_usage(
                        Span::new(*start, *start + Millis::QUARTER).within(span),
                        usage,
                        *peaks,
                    );
                }
                merge(&mut timelines, steps.timeline(&epoch.node, device.clone()));
            }
        }
        timelines.sort_by(|a, b| order(a).cmp(&order(b)));
        Ok(timelines)
    }

    pub(in crate::store) fn pages(
        &self,
        epoch: EpochId,
        record: RecordId,
        span: Span,
    ) -> Result<Vec<(UnixMs, u32, Peaks, Usage)>> {
        // By whole key, since the rows of every other node lie between one quarter-hour and the next.
        let sql = format!(
            "SELECT start_ms, slot, {PEAKS}, {SUMS} FROM usage WHERE start_ms = ? AND stream = ? AND record = ?"
        );
        let quarters =
            Span::new(span.start.floor(Millis::QUARTER), span.end).ticks(Millis::QUARTER);
        let pages: Result<Vec<Vec<_>>> =
            quarters.map(|start| self.db.all(&sql, &params![start, epoch, record])).collect();
        Ok(pages?.concat())
    }
}

fn order(line: &Timeline) -> impl Ord {
    (line.node.len(), &line.node, line.device.index, line.device.instance.map(|place| place.gpu))
}

/// A node that was wiped has each device twice.
fn merge(timelines: &mut Vec<Timeline>, later: Timeline) {
    let is_same = |each: &&mut Timeline| {
        each.node == later.node
            && each.device.uuid.is_some()
            && each.device.uuid == later.device.uuid
    };
    let Some(first) = timelines.iter_mut().find(is_same) else { return timelines.push(later) };
    first
        .utilization
        .iter_mut()
        .zip(later.utilization)
        .for_each(|(own, other)| *own = other.or(*own));
    first
        .steps
        .iter_mut()
        .zip(later.steps)
        .filter(|(_, other)| *other != Default::default())
        .for_each(|(own, other)| *own = other);
    first.memory.iter_mut().zip(later.memory).for_each(|(own, other)| *own = other.max(*own));
}

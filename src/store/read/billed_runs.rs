//! Finds each run's part of the GPU time in some periods, so that a bill can be traced to its runs.
//!
//! Recorded time comes from the ledger, of which the sums by day are a cache. Where the ledger
//! cannot tell, in a part of a quarter-hour or after it has expired, the time is computed from the
//! holds, which are kept for good.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};

use crate::accounting::gpu_types::GpuTypes;
use crate::accounting::spread;
use crate::accounting::totals::ModelName;
use crate::model::bill::{BillQuery, BilledRun, RunsByGroup};
use crate::model::breakdown::{Breakdown, BreakdownQuery, Dimension, Labels};
use crate::model::import::ImportedGpus;
use crate::model::query::{RunFilter, Scope};
use crate::model::replication::Owner;
use crate::model::report::GroupKey;
use crate::model::{DeviceId, EpochId, Job, Millis, RecordId, RunId, Span, UnixMs, Visibility};
use crate::store::Store;
use crate::store::sql::row::{JOB, OWNER, Where, params, read_columns};

struct RunRow {
    id: RunId,
    cluster: String,
    job: Job,
    span: Span,
    /// This is empty for a run that a daemon recorded.
    imported: Vec<ImportedGpus>,
}
read_columns!(RunRow { id: RunId, cluster: String, job: Job, span: Span, imported: Vec<ImportedGpus> });

/// The time of one hold, and to whom it is booked.
struct HeldTime {
    run: RunId,
    epoch: EpochId,
    device: Option<DeviceId>,
    model: ModelName,
    owner: Owner,
    gpu_time: Millis,
}
read_columns!(HeldTime {
    run: RunId, epoch: EpochId, device: Option<DeviceId>, model: ModelName, owner: Owner,
    gpu_time: Millis,
});

/// One period of a breakdown.
#[derive(Clone, Copy)]
struct CountedPeriod {
    /// The start that the breakdown's rows give.
    start: UnixMs,
    /// The time that those rows count. It is wider at the ends of a window that was rounded.
    span: Span,
}

fn counted_periods(breakdown: &Breakdown) -> Vec<CountedPeriod> {
    let spans = breakdown.periods.iter().map(|period| period.span);
    let mut periods: Vec<CountedPeriod> =
        spans.map(|span| CountedPeriod { start: span.start, span }).collect();
    if let Some(first) = periods.first_mut() {
        // There is nothing to count before the first record.
        let first_quarter = breakdown.first_record.unwrap_or_default().floor(Millis::QUARTER);
        first.span.start = breakdown.window.start.max(first_quarter);
    }
    if let Some(last) = periods.last_mut() {
        last.span.end = breakdown.window.end;
    }
    periods
}

/// The runs' time, while it is being added up.
struct RunTally<'a> {
    by: &'a [Dimension],
    types: GpuTypes,
    runs: HashMap<RunId, BilledRun>,
    times: BTreeMap<(UnixMs, Labels), BTreeMap<RunId, Millis>>,
}

impl Store {
    /// Returns the runs behind the rows of a query's breakdown, as far as the caller may see them.
    pub fn billed_runs(
        &self,
        query: &BreakdownQuery,
        breakdown: &Breakdown,
        visible: &Visibility,
    ) -> Result<RunsByGroup> {
        let BreakdownQuery { scope, by, .. } = query;
        let periods = counted_periods(breakdown);
        let types = self.gpu_types()?;
        let mut tally = RunTally { by, types, runs: HashMap::new(), times: BTreeMap::new() };
        let filter = RunFilter {
            window: Some(breakdown.window),
            scope: Scope { nodes: Vec::new(), ..scope.clone() },
            ..RunFilter::default()
        };
        let runs = self.conditions(&filter, visible)?;
        let sql = format!("SELECT COUNT(*) FROM run WHERE {}", runs.sql());
        let count: u32 = self.db.one(&sql, &runs.params)?.unwrap_or_default();
        ensure!(
            count <= BillQuery::MAX_RUNS,
            "this period has {count} runs, and a bill lists at most {}: ask for one account with \
             --account, or for a shorter time",
            BillQuery::MAX_RUNS
        );
        let sql = format!(
            "SELECT id, cluster, {JOB}, start_ms, end_ms, COALESCE(imported, '[]') FROM run \
             WHERE {}",
            runs.sql()
        );
        self.db.each(&sql, &runs.params, |run: RunRow| {
            tally.add_run(run, &periods, &scope.nodes);
            Ok(())
        })?;

        for period in periods {
            let mut add = |held| tally.add_held(held, period);
            let span = period.span;
            let in_ledger = self.part_in_ledger(span)?;
            self.each_time_in_ledger(in_ledger, scope, visible, &mut add)?;
            for rest in [Span::new(span.start, in_ledger.start), Span::new(in_ledger.end, span.end)]
            {
                self.each_time_from_holds(rest.within(span), scope, &mut add)?;
            }
        }
        Ok(tally.finish())
    }

    /// Returns the whole quarter-hours of a period that have not expired.
    fn part_in_ledger(&self, period: Span) -> Result<Span> {
        let start = period.start.ceil(Millis::QUARTER).max(self.quarters_from()?);
        // The present quarter-hour has nothing after now, so it can be taken whole.
        let end = if period.end < self.now()? {
            period.end.floor(Millis::QUARTER)
        } else {
            period.end.ceil(Millis::QUARTER)
        };
        Ok(Span::new(start, end.max(start)))
    }

    fn each_time_in_ledger(
        &self,
        span: Span,
        scope: &Scope,
        visible: &Visibility,
        visit: &mut impl FnMut(HeldTime),
    ) -> Result<()> {
        let [mut owners, mut nodes] = [Where::default(), Where::default()];
        owners.owners(scope, visible).visible("o", visible);
        nodes.on_nodes(scope);
        // SQLite groups by sorting. One day at a time keeps that in memory.
        for day in span.cut_at(span.ticks(Millis::DAY)) {
            let mut rows = Where::default();
            rows.and("start_ms >= ? AND start_ms < ?", params![day])
                .among("owner", "owner o", owners.clone())
                .among("stream", "stream s", nodes.clone());
            let sql = format!(
                "SELECT r.run, u.stream, h.device, u.model, {OWNER}, u.gpu_ms FROM \
                 (SELECT stream, record, slot, model, owner, \
                 CAST(SUM(allocated_ms) AS BIGINT) AS gpu_ms FROM usage WHERE {} \
                 GROUP BY 1, 2, 3, 4, 5) u JOIN owner o ON o.id = u.owner \
                 JOIN record r ON r.stream = u.stream AND r.id = u.record \
                 LEFT JOIN hold h ON h.stream = u.stream AND h.record = u.record AND h.slot = u.slot",
                rows.sql()
            );
            self.db.each(&sql, &rows.params, |held| {
                visit(held);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Visits every hold on the scope's nodes, whoever its owner is.
    fn each_time_from_holds(
        &self,
        span: Span,
        scope: &Scope,
        visit: &mut impl FnMut(HeldTime),
    ) -> Result<()> {
        if span.is_empty() {
            return Ok(());
        }
        for epoch in self.epochs()? {
            if epoch.known.within(span).is_empty() || !scope.has_node(&epoch.cluster, &epoch.node) {
                continue;
            }
            let sql =
                "SELECT id, run FROM record WHERE stream = ? AND end_ms >= ? AND start_ms < ?";
            let runs: HashMap<RecordId, RunId> =
                self.db.all(sql, &params![epoch.id, span])?.into_iter().collect();
            let node = self.node_facts_without_samples(&epoch, span)?;
            let devices = node.held_devices();
            for entry in self.compute_quarter(epoch.id, span, &node, span)?.held {
                let Some(run) = runs.get(&entry.record) else { continue };
                visit(HeldTime {
                    run: *run,
                    epoch: epoch.id,
                    device: devices.get(&(entry.record, entry.slot)).copied(),
                    model: entry.model,
                    owner: entry.owner,
                    gpu_time: entry.usage.allocated,
                });
            }
        }
        Ok(())
    }
}

impl RunTally<'_> {
    /// Makes a run known, and adds its time if it is imported.
    fn add_run(&mut self, row: RunRow, periods: &[CountedPeriod], nodes: &[String]) {
        let owner = Owner::from(&row.job);
        let run = BilledRun {
            id: row.id,
            job_id: row.job.shown_id(),
            cluster: row.cluster,
            name: row.job.name,
            user: row.job.user,
            partition: row.job.partition,
            qos: row.job.qos,
            start: row.span.start,
            end: Some(row.span.end).filter(|end| *end < UnixMs::NEVER),
        };
        for gpus in
            row.imported.iter().filter(|gpus| nodes.is_empty() || nodes.contains(&gpus.node))
        {
            let gpu_type = self.types.of_imported(&run.cluster, gpus);
            let labels = labels(self.by, &run, &owner, gpu_type);
            for period in periods {
                let gpu_time = spread::part(gpus, row.span, period.span).allocated;
                self.add(period.start, &labels, run.id, gpu_time);
            }
        }
        self.runs.insert(run.id, run);
    }

    /// A run that is not known is outside the scope, or hidden from the caller.
    fn add_held(&mut self, held: HeldTime, period: CountedPeriod) {
        let Some(run) = self.runs.get(&held.run) else { return };
        let gpu_type = self.types.of_hold(held.epoch, held.device, &held.model, period.span);
        let labels = labels(self.by, run, &held.owner, gpu_type);
        self.add(period.start, &labels, held.run, held.gpu_time);
    }

    fn add(&mut self, period_start: UnixMs, labels: &Labels, run: RunId, gpu_time: Millis) {
        if gpu_time > Millis::ZERO {
            let of_group = self.times.entry((period_start, labels.clone())).or_default();
            *of_group.entry(run).or_default() += gpu_time;
        }
    }

    fn finish(self) -> RunsByGroup {
        let with_runs = |times: BTreeMap<RunId, Millis>| {
            times.into_iter().map(|(id, gpu_time)| (self.runs[&id].clone(), gpu_time)).collect()
        };
        self.times.into_iter().map(|(group, times)| (group, with_runs(times))).collect()
    }
}

/// As in a breakdown, the run's QOS and `found_type` are used only if the owner lacks its own.
fn labels(by: &[Dimension], run: &BilledRun, owner: &Owner, found_type: Option<&str>) -> Labels {
    let first_known = |stored: &str, found: Option<&str>| {
        let name = [Some(stored), found].into_iter().flatten().find(|name| !name.is_empty());
        name.map_or(GroupKey::Unknown, |name| GroupKey::Named(name.to_owned()))
    };
    Labels::new(by, |dimension| match dimension {
        Dimension::Cluster => first_known(&run.cluster, None),
        Dimension::Account => first_known(&owner.account, None),
        Dimension::Partition => first_known(&owner.partition, None),
        Dimension::Qos => first_known(&owner.qos, run.qos.as_deref()),
        Dimension::Type => first_known(&owner.gpu_type, found_type),
        // No price depends on these.
        Dimension::User | Dimension::Model | Dimension::Node => GroupKey::Unknown,
    })
}

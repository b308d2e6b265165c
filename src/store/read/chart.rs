//! A report's load over time, in total and for each GPU or node.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::accounting::spread;
use crate::model::import::ImportedGpus;
use crate::model::query::Scope;
use crate::model::report::{Chart, ChartUsage};
use crate::model::{EpochId, GpuIndex, Millis, Span, UnixMs, Visibility};
use crate::store::Store;
use crate::store::sql::row::{Where, columns, params, summed};

/// A longer window is charted by day, and gets no map of its GPUs.
const MAX_MAPPED_WINDOW: Millis = Millis(32 * Millis::DAY.0);
const MAX_STEPS: i64 = 200;
/// With more GPUs than this, the map has one row for each node.
const MAX_GPU_ROWS: usize = 128;
const LOAD: &str = "u.allocated_ms, u.measured_ms, u.busy_ms";

columns!(ChartUsage { allocated: Millis, measured: Millis, busy: Millis });

/// Names a row of the map. The fields are in the order by which the rows are sorted.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct MapKey {
    /// Shorter names come first, so that `n9` is before `n10`.
    name_length: usize,
    node: String,
    gpu: Option<GpuIndex>,
}

/// A chart with equal steps, while it is being filled.
struct ChartBuilder {
    origin: UnixMs,
    step: Millis,
    steps: Vec<(Span, ChartUsage)>,
    rows: BTreeMap<MapKey, Vec<ChartUsage>>,
}

impl MapKey {
    fn new(node: &str, gpu: Option<GpuIndex>) -> Self {
        Self { name_length: node.len(), node: node.to_owned(), gpu }
    }
}

impl ChartBuilder {
    fn new(window: Span) -> Self {
        let quarters_per_step = window.len().0 / MAX_STEPS / Millis::QUARTER.0 + 1;
        let step = Millis(Millis::QUARTER.0 * quarters_per_step);
        let origin = window.start.floor(Millis::QUARTER);
        let mut steps = Vec::new();
        let mut start = origin;
        while start < window.end {
            steps.push((Span::new(start, (start + step).min(window.end)), ChartUsage::default()));
            start = start + step;
        }
        Self { origin, step, steps, rows: BTreeMap::new() }
    }

    /// Returns a row of the map, which is added if it is new, and the totals of all rows.
    fn row(&mut self, key: MapKey) -> (&mut [ChartUsage], &mut [(Span, ChartUsage)]) {
        let row =
            self.rows.entry(key).or_insert_with(|| vec![ChartUsage::default(); self.steps.len()]);
        (row, &mut self.steps)
    }

    fn add_quarter(&mut self, key: MapKey, start: UnixMs, load: ChartUsage) {
        let index = ((start - self.origin).0 / self.step.0) as usize;
        let (row, totals) = self.row(key);
        if let (Some(cell), Some((_, total))) = (row.get_mut(index), totals.get_mut(index)) {
            *cell += load;
            *total += load;
        }
    }

    fn add_import(&mut self, run: Span, gpus: &ImportedGpus) {
        let (row, totals) = self.row(MapKey::new(&gpus.node, None));
        for (cell, (step, total)) in row.iter_mut().zip(totals) {
            if !step.within(run).is_empty() {
                let load = spread::part(gpus, run, *step).into();
                *cell += load;
                *total += load;
            }
        }
    }

    fn is_by_node(&self) -> bool {
        self.rows.len() > MAX_GPU_ROWS
    }

    fn finish(self) -> Chart {
        let is_by_node = self.is_by_node();
        let mut map: Vec<(String, Vec<ChartUsage>)> = Vec::new();
        for (MapKey { node, gpu, .. }, loads) in self.rows {
            let label = match gpu {
                Some(index) if !is_by_node => format!("{node} {index}"),
                _ => node,
            };
            match map.last_mut() {
                Some((last_label, sums)) if *last_label == label => {
                    for (sum, load) in sums.iter_mut().zip(loads) {
                        *sum += load;
                    }
                }
                _ => map.push((label, loads)),
            }
        }
        Chart { steps: self.steps, map }
    }
}

impl Store {
    pub fn chart(&self, scope: &Scope, window: Span, visible: &Visibility) -> Result<Chart> {
        let mut owners = Where::default();
        owners.owners(scope, visible);
        if window.len() > MAX_MAPPED_WINDOW || window.start < self.quarters_from()? {
            // The sums by owner and day do not say which nodes they are from.
            let steps =
                if scope.nodes.is_empty() { self.load_by_day(owners, window)? } else { Vec::new() };
            return Ok(Chart { steps, map: Vec::new() });
        }

        let mut chart = ChartBuilder::new(window);
        let mut nodes: BTreeMap<EpochId, String> = BTreeMap::new();
        for epoch in self.epochs()? {
            // A GPU that no job used has a row too.
            if scope.has_node(&epoch.cluster, &epoch.node) && !scope.filters_jobs() {
                for device in self.devices(epoch.id)? {
                    let present = device.present.within(epoch.known).within(window);
                    if device.index.is_some() && !present.is_empty() {
                        chart.row(MapKey::new(&epoch.node, device.index));
                    }
                }
            }
            nodes.insert(epoch.id, epoch.node);
        }

        let mut epochs = Where::default();
        epochs.on_nodes(scope);
        let mut filter = Where::default();
        filter
            .and("u.start_ms >= ? AND u.start_ms < ?", params![chart.origin, window.end])
            .among("u.owner", "owner o", owners.clone())
            .among("u.stream", "stream s", epochs);
        let sql =
            if chart.is_by_node() { load_by_node_sql(&filter) } else { load_by_gpu_sql(&filter) };
        let add_quarter =
            |(start, epoch, gpu, load): (UnixMs, EpochId, Option<GpuIndex>, ChartUsage)| {
                let node = nodes.get(&epoch).map_or("", String::as_str);
                chart.add_quarter(MapKey::new(node, gpu), start, load);
                Ok(())
            };
        self.db.each(&sql, &filter.params, add_quarter)?;
        self.each_import(owners, window, |_, _, run, gpus| {
            if scope.nodes.is_empty() || scope.nodes.contains(&gpus.node) {
                chart.add_import(run, gpus);
            }
        })?;
        Ok(chart.finish())
    }

    fn load_by_day(&self, mut owners: Where, window: Span) -> Result<Vec<(Span, ChartUsage)>> {
        let filter = owners.and("d.end_ms > ? AND d.start_ms < ?", params![window]);
        let columns = "start_ms, owner, allocated_ms, measured_ms, busy_ms";
        let sql = format!(
            "SELECT d.start_ms, d.end_ms, {} \
             FROM (SELECT {columns} FROM owner_day UNION ALL SELECT {columns} FROM import_day) u \
             JOIN day d ON d.start_ms = u.start_ms JOIN owner o ON o.id = u.owner \
             WHERE {} GROUP BY 1, 2 ORDER BY 1",
            summed(LOAD),
            filter.sql()
        );
        self.db.all(&sql, &filter.params)
    }
}

/// This query is the faster one: it needs no join, and its groups are in the ledger's own order.
fn load_by_node_sql(filter: &Where) -> String {
    format!(
        "SELECT u.start_ms, u.stream, CAST(NULL AS BIGINT), {} FROM usage u WHERE {} GROUP BY 1, 2",
        summed(LOAD),
        filter.sql()
    )
}

fn load_by_gpu_sql(filter: &Where) -> String {
    format!(
        "SELECT u.start_ms, u.stream, d.gpu_index, {} FROM usage u \
         LEFT JOIN hold h ON h.stream = u.stream AND h.record = u.record AND h.slot = u.slot \
         LEFT JOIN device d ON d.stream = h.stream AND d.id = h.device WHERE {} GROUP BY 1, 2, 3",
        summed(LOAD),
        filter.sql()
    )
}

//! A report's load over time, in all and for each GPU or node.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::accounting::spread;
use crate::model::query::Scope;
use crate::model::report::{Chart, Load};
use crate::model::{EpochId, GpuIndex, Millis, Span, UnixMs, Visibility};
use crate::store::Store;
use crate::store::sql::row::{Where, columns, params, summed};

/// Past this the charts are by day, and there is no map.
const MAX_MAP: Millis = Millis(32 * Millis::DAY.0);
const MAX_STEPS: i64 = 200;
const MAX_GPU_ROWS: usize = 128;
const LOAD: &str = "u.allocated_ms, u.measured_ms, u.busy_ms";

columns!(Load { allocated: Millis, measured: Millis, busy: Millis });

impl Store {
    pub fn chart(&self, scope: &Scope, window: Span, visible: &Visibility) -> Result<Chart> {
        let owners = || {
            let mut owners = Where::default();
            owners.owners(scope, visible);
            owners
        };
        if window.len() > MAX_MAP || window.start < self.quarters_from()? {
            let mut filter = owners();
            filter.and("d.end_ms > ? AND d.start_ms < ?", params![window]);
            let days = ["owner_day", "import_day"]
                .map(|table| {
                    format!(
                        "SELECT start_ms, owner, allocated_ms, measured_ms, busy_ms FROM {table}"
                    )
                })
                .join(" UNION ALL ");
            let sql = format!(
                "SELECT d.start_ms, d.end_ms, {} FROM ({days}) u JOIN day d ON d.start_ms = u.start_ms JOIN owner o ON o.id = u.owner WHERE {} GROUP BY 1, 2 ORDER BY 1",
                summed(LOAD),
                filter.sql()
            );
            // The sums by owner do not know their nodes.
            return Ok(Chart {
                steps: if scope.nodes.is_empty() {
                    self.db.all(&sql, &filter.params)?
                } else {
                    Vec::new()
                },
                map: Vec::new(),
            });
        }

        let step = Millis(Millis::QUARTER.0 * (window.len().0 / MAX_STEPS / Millis::QUARTER.0 + 1));
        let origin = window.start.floor(Millis::QUARTER);
        let starts = std::iter::successors(Some(origin), |at| Some(*at + step))
            .take_while(|at| *at < window.end);
        let mut steps: Vec<(Span, Load)> = starts
            .map(|at| (Span::new(at, (at + step).min(window.end)), Load::default()))
            .collect();
        let mut gpus: BTreeMap<(usize, String, Option<GpuIndex>), Vec<Load>> = BTreeMap::new();
        let blank = vec![Load::default(); steps.len()];
        let mut nodes: BTreeMap<EpochId, String> = BTreeMap::new();
        for epoch in self.epochs()? {
            // A GPU that no job touched has a row too.
            if scope.has_node(&epoch.cluster, &epoch.node) && !scope.picks_runs() {
                for device in self.devices(epoch.id)?.iter().filter(|device| {
                    device.index.is_some()
                        && !device.present.within(epoch.known).within(window).is_empty()
                }) {
                    gpus.insert(
                        (epoch.node.len(), epoch.node.clone(), device.index),
                        blank.clone(),
                    );
                }
            }
            nodes.insert(epoch.id, epoch.node);
        }
        let (mut filter, mut epochs) = (Where::default(), Where::default());
        epochs.on_nodes(scope);
        filter
            .and("u.start_ms >= ? AND u.start_ms < ?", params![origin, window.end])
            .among("u.owner", "owner o", owners())
            .among("u.stream", "stream s", epochs);
        // A map by node needs no join, and its groups are in the ledger's own order.
        let (index, rest) = if gpus.len() > MAX_GPU_ROWS {
            ("CAST(NULL AS BIGINT)", format!("WHERE {} GROUP BY 1, 2", filter.sql()))
        } else {
            let joins = "LEFT JOIN hold h ON h.stream = u.stream AND h.record = u.record AND h.slot = u.slot \
                LEFT JOIN device d ON d.stream = h.stream AND d.id = h.device";
            ("d.gpu_index", format!("{joins} WHERE {} GROUP BY 1, 2, 3", filter.sql()))
        };
        self.db.each(
            &format!("SELECT u.start_ms, u.stream, {index}, {} FROM usage u {rest}", summed(LOAD)),
            &filter.params,
            |(start, epoch, index, load): (UnixMs, EpochId, Option<GpuIndex>, Load)| {
                let node = nodes.get(&epoch).cloned().unwrap_or_default();
                let row = gpus.entry((node.len(), node, index)).or_insert_with(|| blank.clone());
                let at = ((start - origin).0 / step.0) as usize;
                if let Some((total, own)) = steps.get_mut(at).zip(row.get_mut(at)) {
                    total.1 += load;
                    *own += load;
                }
                Ok(())
            },
        )?;
        self.each_import(owners(), window, |_, run, each| {
            if scope.nodes.is_empty() || scope.nodes.contains(&each.node) {
                let row = gpus
                    .entry((each.node.len(), each.node.clone(), None))
                    .or_insert_with(|| blank.clone());
                for ((span, total), own) in
                    steps.iter_mut().zip(row).filter(|((span, _), _)| !span.within(run).is_empty())
                {
                    let load = spread::part(each, run, *span).into();
                    *total += load;
                    *own += load;
                }
            }
        })?;

        let (by_node, mut map) = (gpus.len() > MAX_GPU_ROWS, Vec::<(String, Vec<Load>)>::new());
        for ((_, node, index), loads) in gpus {
            let label =
                index.filter(|_| !by_node).map_or(node.clone(), |index| format!("{node} {index}"));
            match map.last_mut().filter(|row| row.0 == label) {
                Some(row) => row.1.iter_mut().zip(loads).for_each(|(sum, load)| *sum += load),
                None => map.push((label, loads)),
            }
        }
        Ok(Chart { steps, map })
    }
}

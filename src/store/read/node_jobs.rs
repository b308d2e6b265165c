//! Reads how jobs fared on each node.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;

use crate::model::import::ImportedGpus;
use crate::model::query::Scope;
use crate::model::{JobState, Millis, Span};
use crate::policy::node_comparison::{EndedRun, RunOutcomes};
use crate::store::Store;
use crate::store::sql::row::{Where, params, read_columns};

struct EndedRunRow {
    cluster: String,
    user: String,
    partition: String,
    name: String,
    nodes: String,
    state: JobState,
    span: Span,
    allocated: Millis,
    measured: Millis,
    busy: Millis,
    imported: Option<Vec<ImportedGpus>>,
}
read_columns!(EndedRunRow {
    cluster: String, user: String, partition: String, name: String, nodes: String, state: JobState,
    span: Span, allocated: Millis, measured: Millis, busy: Millis,
    imported: Option<Vec<ImportedGpus>>,
});

/// The models of each node's cards, with `+` between them, by cluster and then by node.
type GpuTypes = HashMap<String, HashMap<String, String>>;

impl Store {
    /// Reads the runs with GPUs that ended in a window. Only the scope's clusters and partitions are
    /// used, because a node is compared with those outside the scope too.
    pub fn run_outcomes(&self, scope: &Scope, window: Span) -> Result<RunOutcomes> {
        let gpu_types = self.models_of_nodes(window)?;
        let mut filter = Where::default();
        filter.and("end_ms >= ? AND end_ms < ?", params![window]);
        filter.one_of("cluster", &scope.clusters).one_of("partition_name", &scope.partitions);
        // With these conditions, the index `ended_run` has all that is read of a recorded run.
        filter.and("end_by IS NOT NULL AND state IS NOT NULL", Vec::new());
        filter.and("recorded_gpus > 0 OR imported_ms > 0", Vec::new());
        let sql = format!(
            "SELECT cluster, COALESCE(user_name, CAST(uid AS TEXT), ''), \
             COALESCE(partition_name, ''), COALESCE(name, ''), recorded_nodes, state, start_ms, \
             end_ms, allocated_ms, measured_ms, busy_ms, \
             CASE WHEN imported_ms > 0 THEN imported END FROM run WHERE {}",
            filter.sql()
        );
        let mut outcomes = RunOutcomes::default();
        self.db.each(&sql, &filter.params, |row: EndedRunRow| {
            let first_node = row.nodes.split(',').next().unwrap_or_default();
            let recorded = gpu_types.get(&row.cluster).and_then(|types| types.get(first_node));
            let imported = row.imported.as_ref().and_then(|gpus| gpus.first());
            let gpu_type = imported.map(|gpus| &gpus.model).filter(|model| !model.is_empty());
            outcomes.add(&EndedRun {
                cluster: &row.cluster,
                user: &row.user,
                partition: &row.partition,
                name: &row.name,
                gpu_type: gpu_type.or(recorded).map_or("", String::as_str),
                nodes: &row.nodes,
                state: row.state,
                span: row.span,
                allocated: row.allocated,
                measured: row.measured,
                busy: row.busy,
            });
            Ok(())
        })?;
        Ok(outcomes)
    }

    fn models_of_nodes(&self, window: Span) -> Result<GpuTypes> {
        let sql = "SELECT s.cluster, s.node, d.model FROM device d JOIN stream s ON s.id = d.stream \
            WHERE d.parent IS NULL AND d.model IS NOT NULL AND d.end_ms >= ? AND d.start_ms < ?";
        let cards: Vec<(String, String, String)> = self.db.all(sql, &params![window])?;
        let mut types = GpuTypes::new();
        for (cluster, node, model) in BTreeSet::from_iter(cards) {
            let of_node = types.entry(cluster).or_default().entry(node);
            of_node.and_modify(|models| *models += &format!("+{model}")).or_insert(model);
        }
        Ok(types)
    }
}

//! Reads the runs that were imported from `sacct`.

use anyhow::Result;

use crate::accounting::spread;
use crate::model::import::ImportedGpus;
use crate::model::replication::Owner;
use crate::model::{Device, DeviceId, Hold, HoldDetail, Millis, Peaks, RunId, Span};
use crate::store::Store;
use crate::store::sql::row::{Where, params};
use crate::store::write::imports::MAX_IMPORT_LENGTH;

/// The columns of `run` that make an [`Owner`], which has a QOS and no type.
pub(super) const OWNER_OF_RUN: &str = "uid, COALESCE(user_name, ''), COALESCE(account, ''), \
    COALESCE(partition_name, ''), COALESCE(qos, ''), ''";

impl Store {
    /// Visits the GPUs of the imported runs that overlap a window, with each run's cluster, owner
    /// and span. In `conditions`, the run is called `o`.
    pub(in crate::store) fn each_import(
        &self,
        mut conditions: Where,
        window: Span,
        mut visit: impl FnMut(&str, &Owner, Span, &ImportedGpus),
    ) -> Result<()> {
        let Some(longest) = self.numeric_setting(MAX_IMPORT_LENGTH)? else { return Ok(()) };
        if window.is_empty() {
            return Ok(());
        }
        conditions.and(
            "o.imported IS NOT NULL AND o.end_ms > ? AND o.start_ms < ? AND o.end_ms <= ?",
            params![window, window.end + Millis(longest)],
        );
        let sql = format!(
            "SELECT cluster, {OWNER_OF_RUN}, start_ms, end_ms, imported FROM run o WHERE {}",
            conditions.sql()
        );
        let visit_run =
            |(cluster, owner, span, all_gpus): (String, Owner, Span, Vec<ImportedGpus>)| {
                for gpus in &all_gpus {
                    visit(&cluster, &owner, span, gpus);
                }
                Ok(())
            };
        self.db.each(&sql, &conditions.params, visit_run)
    }

    /// Returns no GPUs for a run that a daemon recorded.
    pub(in crate::store) fn imported_gpus(&self, run: RunId) -> Result<Vec<ImportedGpus>> {
        let sql = "SELECT imported FROM run WHERE id = ?";
        Ok(self.db.value(sql, &params![run])?.unwrap_or_default())
    }

    /// Makes a hold for each GPU of an imported run.
    pub(in crate::store) fn imported_holds(
        &self,
        run: RunId,
        span: Span,
    ) -> Result<Vec<HoldDetail>> {
        let holds = self.imported_gpus(run)?.into_iter().flat_map(|gpus| {
            let model = Some(gpus.model.clone()).filter(|model| !model.is_empty());
            let device = Device {
                id: DeviceId(0),
                uuid: None,
                parent: None,
                instance: None,
                index: None,
                vendor: None,
                minor: gpus.minor,
                gpu_type: model.clone(),
                model,
                memory: gpus.memory_total,
                share: gpus.share,
                has_shared_power: false,
                managed: true,
                present: span,
            };
            let hold = HoldDetail {
                node: gpus.node.clone(),
                hold: Hold { share: Some(gpus.share), ..Hold::default() },
                device: Some(device),
                usage: spread::part(&ImportedGpus { count: 1, ..gpus.clone() }, span, span),
                peaks: Peaks { memory: gpus.memory_peak, temperature: None },
                events: Vec::new(),
                losses: Vec::new(),
                processes: Vec::new(),
            };
            std::iter::repeat_n(hold, gpus.count as usize)
        });
        Ok(holds.collect())
    }
}

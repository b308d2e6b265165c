//! Reads the evidence for the types of GPUs.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::accounting::gpu_types::{GpuTypes, ImportedTypes, NodeDevices};
use crate::model::{Device, EpochId, Millis, Span};
use crate::store::Store;
use crate::store::sql::row::Where;
use crate::store::write::node::DEVICE;

/// Only the imported runs of this much time, counted back from the last, show what a node has.
const IMPORTS_AS_EVIDENCE: Millis = Millis(30 * Millis::DAY.0);

impl Store {
    pub fn gpu_types(&self) -> Result<GpuTypes> {
        let mut devices: BTreeMap<EpochId, Vec<Device>> = BTreeMap::new();
        let sql = format!("SELECT stream, {DEVICE} FROM device ORDER BY stream, id");
        for (epoch, device) in self.db.all(&sql, &[])? {
            devices.entry(epoch).or_default().push(device);
        }
        let has_no_type = |of_node: &Vec<Device>| of_node.iter().all(|gpu| gpu.gpu_type.is_none());
        let imported = if devices.values().any(has_no_type) {
            self.imported_types()?
        } else {
            ImportedTypes::new()
        };
        let nodes = self.epochs()?.into_iter().map(|epoch| NodeDevices {
            devices: devices.remove(&epoch.id).unwrap_or_default(),
            epoch: epoch.id,
            cluster: epoch.cluster,
            node: epoch.node,
            known: epoch.known,
        });
        Ok(GpuTypes::new(&nodes.collect::<Vec<NodeDevices>>(), &imported))
    }

    fn imported_types(&self) -> Result<ImportedTypes> {
        let mut types = ImportedTypes::new();
        let Some(Span { end, .. }) = self.imports_span()? else { return Ok(types) };
        let newest = Span::new(end - IMPORTS_AS_EVIDENCE, end);
        self.each_import(Where::default(), newest, |cluster, _, _, gpus| {
            if !gpus.model.is_empty() {
                let of_node = types.entry((cluster.to_owned(), gpus.node.clone())).or_default();
                of_node.insert(gpus.model.clone());
            }
        })?;
        Ok(types)
    }
}

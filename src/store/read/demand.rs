//! Reads the runs and the nodes of a window for `sgpu demand`. It uses no quarter-hours and no
//! samples, so it works for any window however old.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;

use crate::accounting::gpu_types::GpuTypes;
use crate::accounting::spans::uncovered;
use crate::accounting::spread;
use crate::model::demand::{GpuKind, HeldGpus, NodeSupply, Placement, RunDemand, SuppliedGpu};
use crate::model::import::ImportedGpus;
use crate::model::query::{RunFilter, Scope};
use crate::model::{
    Device, DeviceId, EpochId, Mib, Millis, RunId, Share, Span, UnixMs, Visibility,
};
use crate::store::sql::row::{Where, read_columns};
use crate::store::{NodeEpoch, Store};

const RUN: &str = "o.id, o.cluster, o.partition_name, o.start_ms, o.end_ms, \
    COALESCE(o.eligible_ms, o.submit_ms), o.slurm_start_ms, COALESCE(o.gpus, 0), o.recorded_gpus";

struct RunRow {
    id: RunId,
    cluster: String,
    partition: Option<String>,
    span: Span,
    eligible: Option<UnixMs>,
    slurm_start: Option<UnixMs>,
    gpus: u32,
    recorded_gpus: u32,
}
read_columns!(RunRow {
    id: RunId, cluster: String, partition: Option<String>, span: Span, eligible: Option<UnixMs>,
    slurm_start: Option<UnixMs>, gpus: u32, recorded_gpus: u32,
});

impl RunRow {
    fn without_gpus(self) -> RunDemand {
        RunDemand {
            cluster: self.cluster,
            partition: self.partition,
            start: self.span.start,
            queued: self.eligible.zip(self.slurm_start).map(|(from, to)| Span::new(from, to)),
            // Slurm's count covers the nodes that we have no record of, but misses --exclusive.
            gpus: self.gpus.max(self.recorded_gpus),
            held: Vec::new(),
            lacks_nodes: false,
        }
    }
}

struct HoldRow {
    epoch: EpochId,
    span: Span,
    device: Option<DeviceId>,
    share: Option<Share>,
    allocated: Millis,
    measured: Millis,
    busy: Millis,
    memory_peak: Option<Mib>,
}
read_columns!(HoldRow {
    epoch: EpochId, span: Span, device: Option<DeviceId>, share: Option<Share>, allocated: Millis,
    measured: Millis, busy: Millis, memory_peak: Option<Mib>,
});

/// What each GPU of one node is.
struct NodeKinds {
    known: Span,
    is_in_scope: bool,
    devices: HashMap<DeviceId, Rc<GpuKind>>,
    /// The kind of a GPU that was not identified. It is None if the node has several types.
    unidentified: Option<Rc<GpuKind>>,
}

impl NodeKinds {
    fn held(&self, hold: &HoldRow, window: Span) -> HeldGpus {
        let identified = hold.device.and_then(|device| self.devices.get(&device));
        let (kind, placement) = match identified.or(self.unidentified.as_ref()) {
            Some(kind) => (Rc::clone(kind), Placement::Node(hold.epoch)),
            None => (Rc::default(), Placement::SomewhereOn(hold.epoch)),
        };
        // A hold has the same share all the time, so its GPU time is spread evenly.
        let span = hold.span.within(self.known);
        let inside = if self.is_in_scope { span.within(window).len() } else { Millis::ZERO };
        let in_window =
            i128::from(hold.allocated.0) * i128::from(inside.0) / i128::from(span.len().0.max(1));
        HeldGpus {
            kind,
            placement,
            span,
            share: hold.share,
            in_window: Millis(in_window as i64),
            allocated: hold.allocated,
            measured: hold.measured,
            busy: hold.busy,
            memory_peak: hold.memory_peak,
        }
    }
}

impl Store {
    /// Visits each run that overlaps a window, recorded or imported.
    pub fn each_run_demand(
        &self,
        scope: &Scope,
        window: Span,
        visible: &Visibility,
        mut visit: impl FnMut(&RunDemand),
    ) -> Result<()> {
        let filter =
            RunFilter { scope: scope.clone(), window: Some(window), ..RunFilter::default() };
        // Nothing that is read says whose a run was, unless the query picks a user or an account.
        let is_anonymous = scope.users.is_empty() && scope.accounts.is_empty();
        let runs =
            self.conditions(&filter, if is_anonymous { &Visibility::All } else { visible })?;
        let types = self.gpu_types()?;
        self.each_recorded_demand(&runs, scope, window, &types, &mut visit)?;
        if self.imports_span()?.is_none_or(|imports| imports.within(window).is_empty()) {
            return Ok(());
        }

        let sql = format!(
            "SELECT {}, imported FROM run WHERE imported IS NOT NULL AND {}",
            RUN.replace("o.", ""),
            runs.sql()
        );
        self.db.each(&sql, &runs.params, |(row, all_gpus): (RunRow, Vec<ImportedGpus>)| {
            let held = all_gpus.iter().map(|gpus| {
                let is_in_scope = scope.nodes.is_empty() || scope.nodes.contains(&gpus.node);
                let window = if is_in_scope { window } else { Span::default() };
                imported(gpus, types.of_imported(&row.cluster, gpus), row.span, window)
            });
            visit(&RunDemand { held: held.collect(), ..row.without_gpus() });
            Ok(())
        })
    }

    fn each_recorded_demand(
        &self,
        runs: &Where,
        scope: &Scope,
        window: Span,
        types: &GpuTypes,
        visit: &mut impl FnMut(&RunDemand),
    ) -> Result<()> {
        let mut nodes = HashMap::new();
        for epoch in self.epochs()? {
            nodes.insert(epoch.id, self.node_kinds(&epoch, scope, types)?);
        }
        let sql = format!(
            "SELECT {RUN}, r.stream, r.start_ms, r.end_ms, h.device, h.share_ppm, h.allocated_ms, \
             h.measured_ms, h.busy_ms, h.memory_peak_mib FROM run o JOIN record r ON r.run = o.id \
             JOIN hold h ON h.stream = r.stream AND h.record = r.id \
             WHERE o.id IN (SELECT id FROM run WHERE {}) ORDER BY o.id",
            runs.sql()
        );
        let mut current: Option<(RunId, RunDemand)> = None;
        self.db.each(&sql, &runs.params, |(row, hold): (RunRow, HoldRow)| {
            if let Some((_, finished)) = current.take_if(|(id, _)| *id != row.id) {
                visit(&finished);
            }
            let (_, run) = current.get_or_insert_with(|| {
                let lacks_nodes = row.gpus > row.recorded_gpus;
                (row.id, RunDemand { lacks_nodes, ..row.without_gpus() })
            });
            run.held.extend(nodes.get(&hold.epoch).map(|node| node.held(&hold, window)));
            Ok(())
        })?;
        if let Some((_, last)) = current {
            visit(&last);
        }
        Ok(())
    }

    fn node_kinds(&self, epoch: &NodeEpoch, scope: &Scope, types: &GpuTypes) -> Result<NodeKinds> {
        let devices = self.devices(epoch.id)?;
        let kind = |device: &Device| GpuKind {
            gpu_type: types.of_device(epoch.id, device.id).map(str::to_owned),
            model: device.model.clone().unwrap_or_default(),
            memory: device.memory,
        };
        let mut managed = devices.iter().filter(|device| device.managed).map(kind);
        let first = managed.next().unwrap_or_default();
        let has_one_type = managed.all(|other| other.gpu_type == first.gpu_type);
        Ok(NodeKinds {
            known: epoch.known,
            is_in_scope: scope.has_node(&epoch.cluster, &epoch.node),
            devices: devices.iter().map(|device| (device.id, Rc::new(kind(device)))).collect(),
            unidentified: has_one_type.then(|| Rc::new(first)),
        })
    }

    /// The GPUs that Slurm could give out in a window. Cards that gres.conf leaves out are not
    /// among them.
    pub fn node_supplies(&self, scope: &Scope, window: Span) -> Result<Vec<NodeSupply>> {
        let types = self.gpu_types()?;
        let mut supplies = Vec::new();
        for epoch in self.epochs()? {
            let known = epoch.known.within(window);
            if known.is_empty() || !scope.has_node(&epoch.cluster, &epoch.node) {
                continue;
            }
            let devices = self.devices(epoch.id)?;
            let is_managed = |card: DeviceId| devices.iter().any(|it| it.id == card && it.managed);
            let mut gpus = Vec::new();
            for device in devices.iter().filter(|device| is_managed(device.card())) {
                let instances = devices.iter().filter(|other| other.parent == Some(device.id));
                let mut split: Vec<Span> = instances.map(|instance| instance.present).collect();
                split.sort_by_key(|span| span.start);
                for span in uncovered(device.present.within(known), &split) {
                    let gpu_type = types.of_device(epoch.id, device.id).map(str::to_owned);
                    gpus.push(SuppliedGpu { gpu_type, share: device.share, span });
                }
            }
            let uptime = self.uptime(epoch.id, known)?;
            let available = uptime.iter().filter(|up| up.available).map(|up| up.span).collect();
            supplies.push(NodeSupply { epoch: epoch.id, known, available, gpus });
        }
        Ok(supplies)
    }
}

fn imported(gpus: &ImportedGpus, gpu_type: Option<&str>, run: Span, window: Span) -> HeldGpus {
    let whole = spread::part(gpus, run, run);
    let kind = GpuKind {
        gpu_type: gpu_type.map(str::to_owned),
        model: gpu_type.unwrap_or(&gpus.model).to_owned(),
        memory: gpus.memory_total,
    };
    HeldGpus {
        kind: Rc::new(kind),
        placement: Placement::Imported,
        span: run,
        share: Some(gpus.share),
        in_window: spread::part(gpus, run, window).allocated,
        allocated: whole.allocated,
        measured: whole.measured(),
        busy: whole.busy(),
        memory_peak: gpus.memory_peak,
    }
}

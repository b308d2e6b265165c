//! The columns of FLOP utilization and of traffic.

use super::usage::HasUsage;
use crate::model::{Metric, Millis, Run};
use crate::render::{Cell, Column, column};

/// A run's first and last samples may reach outside it, and are then not counted.
const UNCOUNTED_AT_EDGES: Millis = Millis::seconds(30);

/// A rate is the mean for one GPU, or for one node in the case of InfiniBand.
pub fn columns<R: HasUsage>() -> Vec<Column<R>> {
    vec![
        column("flop_utilization_percent", "FLOP-UTIL", |row| {
            row.usage().percent(Metric::Flops).map(Cell::Percent)
        }),
        column("peer_traffic_mib", "PEER-DATA", |row| data(row, Metric::PeerTraffic)),
        column("peer_traffic_mib_per_second", "PEER-RATE", |row| rate(row, Metric::PeerTraffic)),
        column("pcie_traffic_mib", "PCIE-DATA", |row| data(row, Metric::PcieTraffic)),
        column("pcie_traffic_mib_per_second", "PCIE-RATE", |row| rate(row, Metric::PcieTraffic)),
        column("infiniband_traffic_mib", "IB-DATA", |row| data(row, Metric::InfinibandTraffic)),
        column("infiniband_traffic_mib_per_second", "IB-RATE", |row| {
            rate(row, Metric::InfinibandTraffic)
        }),
        column("infiniband_errors", "IB-ERRORS", |row| {
            row.usage().infiniband_errors().map(Cell::Count)
        }),
    ]
}

fn data(row: &impl HasUsage, metric: Metric) -> Option<Cell> {
    row.usage().data(metric).map(Cell::Memory)
}

fn rate(row: &impl HasUsage, metric: Metric) -> Option<Cell> {
    row.usage().mean(metric).map(Cell::MibPerSecond)
}

/// Returns true if a run has InfiniBand figures, and they miss over a tenth of its time on its nodes.
pub fn lacks_some_infiniband(run: &Run) -> bool {
    let measured = run.usage.metrics[Metric::InfinibandTraffic].over;
    let on_nodes = (run.elapsed - UNCOUNTED_AT_EDGES).0 * run.recorded_nodes.len() as i64;
    measured > Millis::ZERO && 10 * measured.0 < 9 * on_nodes
}

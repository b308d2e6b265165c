//! The metrics that are integrated over time, with all that differs between them in one table.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

use super::Millis;

/// The unit in which a metric is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricUnit {
    /// The metric is a fraction of the time. A sample has it in thousandths, and a sum in
    /// GPU-milliseconds.
    Activity,
    /// The metric is power. A sample has it in tenths of a watt, and a sum in tenths of a joule.
    Power,
    /// The metric is the data that was sent and received. A sample has it in MiB/s, and a sum in
    /// MiB.
    Traffic,
    /// The metric counts rare events. A sample has it in millionths of an event per second, and a
    /// sum in millionths of an event.
    Events,
}

/// A sample of traffic keeps this many binary digits, so it is exact to 0.8%. Further digits would
/// be noise that cannot be compressed.
pub const TRAFFIC_BITS: u32 = 7;

impl MetricUnit {
    /// One event, in the unit of a sum.
    pub const ONE_EVENT: f64 = 1e6;

    /// Rounds a mean to the precision that a sample has.
    pub fn round(self, mean: f64) -> i64 {
        let whole = mean.round() as i64;
        if self != Self::Traffic || whole < 1 << TRAFFIC_BITS {
            return whole;
        }
        let step = 1 << (whole.ilog2() + 1 - TRAFFIC_BITS);
        (mean / step as f64).round() as i64 * step
    }

    /// Converts a sample's value to the unit that users see: percent, watts, MiB/s, or events per
    /// hour.
    pub fn to_shown(self, value: f64) -> f64 {
        match self {
            Self::Activity | Self::Power => value / 10.0,
            Self::Traffic => value,
            Self::Events => value / Self::ONE_EVENT * Millis::HOUR.as_seconds(),
        }
    }

    /// Returns the largest sum that is possible in the given measured time.
    pub fn max_sum(self, measured: Millis) -> i64 {
        match self {
            Self::Power | Self::Traffic | Self::Events if measured > Millis::ZERO => i64::MAX,
            _ => measured.0,
        }
    }
}

/// Whether a metric is measured for each device, for the whole card, or for the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricScope {
    /// Each MIG instance has a figure of its own.
    Device,
    /// Only the whole card has a figure, which is split among its holders by their shares.
    Card,
    /// Only the node has a figure. It is kept in the samples of the node's first card, and belongs
    /// to a job only while that job has the node alone.
    Node,
}

/// Everything that differs from one metric to another.
#[derive(Clone, Copy, Debug)]
pub struct MetricSpec {
    pub unit: MetricUnit,
    pub scope: MetricScope,
    /// The store's columns for the time in which the metric is known, and for its sum.
    pub columns: [&'static str; 2],
}

macro_rules! metrics {
    ($($(#[$doc:meta])* $name:ident: $unit:ident, $scope:ident, $columns:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum Metric {
            $($(#[$doc])* $name,)*
        }

        impl Metric {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            pub fn spec(self) -> MetricSpec {
                match self {
                    $(Self::$name => MetricSpec {
                        unit: MetricUnit::$unit,
                        scope: MetricScope::$scope,
                        columns: $columns,
                    },)*
                }
            }
        }
    };
}

// A metric's position is its id in stored samples and in messages, so add new ones at the end.
metrics! {
    Utilization: Activity, Device, ["measured_ms", "busy_ms"];
    Power: Power, Card, ["energy_known_ms", "energy_dj"];
    MemoryActivity: Activity, Device, ["memory_activity_known_ms", "memory_activity_ms"];
    Graphics: Activity, Device, ["graphics_known_ms", "graphics_ms"];
    Sm: Activity, Device, ["sm_known_ms", "sm_ms"];
    Tensor: Activity, Device, ["tensor_known_ms", "tensor_ms"];
    PowerThrottle: Activity, Card, ["power_throttle_known_ms", "power_throttle_ms"];
    ThermalThrottle: Activity, Card, ["thermal_throttle_known_ms", "thermal_throttle_ms"];
    /// The hardware protected itself from heat, or a power brake was applied.
    HardwareSlowdown: Activity, Card, ["hardware_slowdown_known_ms", "hardware_slowdown_ms"];
    /// Tensor activity, times the SM clock as a fraction of the tensor cores' top clock.
    Flops: Activity, Device, ["flops_known_ms", "flops_ms"];
    /// The traffic with other GPUs, over NVLink or xGMI.
    PeerTraffic: Traffic, Device, ["peer_traffic_known_ms", "peer_traffic_mib"];
    PcieTraffic: Traffic, Device, ["pcie_traffic_known_ms", "pcie_traffic_mib"];
    InfinibandTraffic: Traffic, Node, ["infiniband_traffic_known_ms", "infiniband_traffic_mib"];
    /// Symbol errors, and links that went down.
    InfinibandErrors: Events, Node, ["infiniband_errors_known_ms", "infiniband_errors_millionths"];
}

impl Metric {
    /// The first release had this many metrics, and its messages have lists of that length.
    pub const FIRST_RELEASED: usize = 8;

    pub fn of_scope(scope: MetricScope) -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(move |metric| metric.spec().scope == scope)
    }
}

/// One value for each [`Metric`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerMetric<T>(pub [T; Metric::ALL.len()]);

impl<T> Index<Metric> for PerMetric<T> {
    type Output = T;

    fn index(&self, metric: Metric) -> &T {
        &self.0[metric as usize]
    }
}

impl<T> IndexMut<Metric> for PerMetric<T> {
    fn index_mut(&mut self, metric: Metric) -> &mut T {
        &mut self.0[metric as usize]
    }
}

//! A card's traffic from the driver's counters, for a card that has no GPM.

use nvml_wrapper::sys_exports::field_id;

use super::ffi::Field;
use crate::gpu::traffic::TrafficMeter;
use crate::model::hardware::Traffic;
use crate::model::{BootMs, IntervalMean, Metric};

/// With this scope, the driver adds up the counters of all NVLinks.
const ALL_LINKS: u32 = u32::MAX;
pub const FIELDS: [Field; 4] = [
    Field { id: field_id::NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, scope: ALL_LINKS },
    Field { id: field_id::NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, scope: ALL_LINKS },
    Field { id: field_id::NVML_FI_DEV_PCIE_COUNT_TX_BYTES, scope: 0 },
    Field { id: field_id::NVML_FI_DEV_PCIE_COUNT_RX_BYTES, scope: 0 },
];

/// What one reading gives of a card's links, from GPM or from the counters.
#[derive(Default)]
pub struct CardTraffic {
    pub nvlink: Option<Traffic>,
    pub pcie: Option<Traffic>,
    pub means: Vec<IntervalMean>,
}

impl CardTraffic {
    /// Each link has its rates, after the time since which they were measured.
    pub fn until(
        to: BootMs,
        nvlink: Option<(BootMs, Traffic)>,
        pcie: Option<(BootMs, Traffic)>,
    ) -> Self {
        let mean = |metric: Metric, link: Option<(BootMs, Traffic)>| {
            link.map(|(from, traffic)| traffic.to_mean(metric, from, to))
        };
        let means = [mean(Metric::PeerTraffic, nvlink), mean(Metric::PcieTraffic, pcie)];
        Self {
            nvlink: nvlink.map(|(_, traffic)| traffic),
            pcie: pcie.map(|(_, traffic)| traffic),
            means: means.into_iter().flatten().collect(),
        }
    }
}

pub struct TrafficCounters {
    nvlink: TrafficMeter,
    pcie: TrafficMeter,
}

impl Default for TrafficCounters {
    /// NVLink's counters are in KiB, and PCIe's in bytes.
    fn default() -> Self {
        Self { nvlink: TrafficMeter::new(1024.0), pcie: TrafficMeter::new(1.0) }
    }
}

impl TrafficCounters {
    /// Takes the values of [`FIELDS`].
    pub fn advance(&mut self, now: BootMs, values: &[Option<u64>]) -> CardTraffic {
        let pair = |first: usize| (*values.get(first)?).zip(*values.get(first + 1)?);
        let nvlink = pair(0).and_then(|(sent, received)| self.nvlink.advance(now, sent, received));
        // PCIe's counters are reported to have 32 bits. Those wrap several times a second on a busy
        // link, and nothing shows how often. So they count only if they prove to be wider.
        let pcie = pair(2)
            .filter(|(sent, received)| *sent.max(received) > u64::from(u32::MAX))
            .and_then(|(sent, received)| self.pcie.advance(now, sent, received));
        CardTraffic::until(now, nvlink, pcie)
    }
}

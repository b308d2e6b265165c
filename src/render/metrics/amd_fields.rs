//! The metrics of AMD's Device Metrics Exporter that sgpu has, with that exporter's names and units.

use serde_json::{Value, json};

use super::prometheus::MetricType;
use super::{AppliesTo, Entity};
use crate::model::GpuStatus;

pub(super) struct AmdField {
    /// The exporter's prefix is a setting. AMD's packages and its Helm chart set it to `amd_`.
    pub name: &'static str,
    pub kind: MetricType,
    pub help: &'static str,
    applies_to: AppliesTo,
    read: fn(&GpuStatus) -> Value,
}

impl AmdField {
    pub fn value(&self, entity: &Entity) -> Value {
        entity.value(self.applies_to, self.read)
    }
}

pub(super) static AMD_FIELDS: [AmdField; 10] = [
    AmdField {
        name: "amd_gpu_gfx_activity",
        kind: MetricType::Gauge,
        help: "Time in which the GPU was busy, in percent",
        applies_to: AppliesTo::Device,
        read: |gpu| json!(gpu.utilization_percent),
    },
    AmdField {
        name: "amd_gpu_umc_activity",
        kind: MetricType::Gauge,
        help: "Activity of the memory controller, in percent",
        applies_to: AppliesTo::Device,
        read: |gpu| json!(gpu.activity.memory),
    },
    AmdField {
        name: "amd_gpu_total_vram",
        kind: MetricType::Gauge,
        help: "Memory in all, in MiB",
        applies_to: AppliesTo::Device,
        read: |gpu| json!(gpu.memory_total),
    },
    AmdField {
        name: "amd_gpu_used_vram",
        kind: MetricType::Gauge,
        help: "Memory used, in MiB",
        applies_to: AppliesTo::Device,
        read: |gpu| json!(gpu.memory_used),
    },
    AmdField {
        name: "amd_gpu_free_vram",
        kind: MetricType::Gauge,
        help: "Memory free, in MiB",
        applies_to: AppliesTo::Device,
        read: |gpu| json!(gpu.memory_free),
    },
    AmdField {
        name: "amd_gpu_power_usage",
        kind: MetricType::Gauge,
        help: "Power draw, in W",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.power_watts),
    },
    AmdField {
        name: "amd_gpu_energy_consumed",
        // It only grows, but AMD's exporter declares it as a gauge, and its name has no `_total`.
        kind: MetricType::Gauge,
        help: "The card's energy counter, in microjoules",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.details.energy_millijoules.and_then(|total| total.checked_mul(1000))),
    },
    AmdField {
        name: "amd_gpu_junction_temperature",
        kind: MetricType::Gauge,
        help: "Temperature at the junction, or at the edge of a card with no junction sensor, in \
               degrees Celsius",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.temperature),
    },
    AmdField {
        name: "amd_gpu_ecc_correct_total",
        kind: MetricType::Counter,
        help: "Corrected ECC errors",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.details.ecc_errors[0]),
    },
    AmdField {
        name: "amd_gpu_ecc_uncorrect_total",
        kind: MetricType::Counter,
        help: "Uncorrected ECC errors",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.details.ecc_errors[1]),
    },
];

//! DCGM's fields that sgpu has, with DCGM's numbers, tags and units. `sgpu stream` gives them for
//! every make, and /metrics only for NVIDIA's cards.

use serde_json::{Value, json};

use super::prometheus::MetricType;
use super::{AppliesTo, Entity};
use crate::model::GpuStatus;

pub struct Field {
    pub id: u16,
    pub tag: &'static str,
    /// None for a field that dcgm-exporter gives as a label.
    pub(super) metric: Option<ExportedMetric>,
    applies_to: AppliesTo,
    read: fn(&GpuStatus) -> Value,
}

pub(super) struct ExportedMetric {
    /// dcgm-exporter's name, without `DCGM_FI_`.
    pub name: &'static str,
    pub kind: MetricType,
    pub help: &'static str,
}

impl Field {
    pub(super) fn value(&self, entity: &Entity) -> Value {
        entity.value(self.applies_to, self.read)
    }
}

const fn label_field(
    id: u16,
    tag: &'static str,
    applies_to: AppliesTo,
    read: fn(&GpuStatus) -> Value,
) -> Field {
    Field { id, tag, metric: None, applies_to, read }
}

const fn gauge(name: &'static str, help: &'static str) -> Option<ExportedMetric> {
    Some(ExportedMetric { name, kind: MetricType::Gauge, help })
}

const fn counter(name: &'static str, help: &'static str) -> Option<ExportedMetric> {
    Some(ExportedMetric { name, kind: MetricType::Counter, help })
}

fn ratio(percent: Option<f64>) -> Value {
    json!(percent.map(|percent| (percent * 100.0).round() / 10_000.0))
}

fn rounded(number: Option<f64>) -> Value {
    json!(number.map(|number| number.round() as i64))
}

pub static FIELDS: [Field; 25] = [
    label_field(1, "driver_version", AppliesTo::Card, |gpu| json!(gpu.details.driver)),
    label_field(50, "name", AppliesTo::Device, |gpu| json!(gpu.name)),
    label_field(54, "uuid", AppliesTo::Device, |gpu| json!(gpu.uuid)),
    label_field(55, "minor_number", AppliesTo::Card, |gpu| json!(gpu.minor)),
    label_field(57, "pci_busid", AppliesTo::Card, |gpu| json!(gpu.details.pci_bus_id)),
    Field {
        id: 100,
        tag: "sm_clock",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.details.sm_clock_mhz),
        metric: gauge("DEV_SM_CLOCK", "SM clock, in MHz"),
    },
    Field {
        id: 101,
        tag: "memory_clock",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.details.memory_clock_mhz),
        metric: gauge("DEV_MEM_CLOCK", "Memory clock, in MHz"),
    },
    Field {
        id: 150,
        tag: "gpu_temp",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.temperature),
        metric: gauge("DEV_GPU_TEMP", "Temperature, in degrees Celsius"),
    },
    Field {
        id: 155,
        tag: "power_usage",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.power_watts),
        metric: gauge("DEV_POWER_USAGE", "Power draw, in W"),
    },
    Field {
        id: 156,
        tag: "total_energy_consumption",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.details.energy_millijoules),
        metric: counter("DEV_TOTAL_ENERGY_CONSUMPTION", "Energy since the driver loaded, in mJ"),
    },
    Field {
        id: 164,
        tag: "enforced_power_limit",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.power_limit_watts),
        metric: gauge("DEV_ENFORCED_POWER_LIMIT", "Power cap, in W"),
    },
    Field {
        id: 191,
        tag: "fan_speed",
        applies_to: AppliesTo::Card,
        read: |gpu| rounded(gpu.fan_percent),
        metric: gauge("DEV_FAN_SPEED", "Fan speed, in percent"),
    },
    Field {
        id: 203,
        tag: "gpu_utilization",
        applies_to: AppliesTo::Device,
        read: |gpu| rounded(gpu.utilization_percent),
        metric: gauge("DEV_GPU_UTIL", "Time in which a kernel ran, in percent"),
    },
    Field {
        id: 204,
        tag: "mem_copy_utilization",
        applies_to: AppliesTo::Device,
        read: |gpu| rounded(gpu.activity.memory),
        metric: gauge("DEV_MEM_COPY_UTIL", "Time in which memory was read or written, in percent"),
    },
    Field {
        id: 230,
        tag: "xid_errors",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.details.last_xid),
        metric: gauge("DEV_XID_ERRORS", "The last XID's code, or 0"),
    },
    Field {
        id: 240,
        tag: "power_violation",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.details.throttled_nanoseconds[0]),
        metric: counter("DEV_POWER_VIOLATION", "Time slowed by the power cap, in ns"),
    },
    Field {
        id: 241,
        tag: "thermal_violation",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.details.throttled_nanoseconds[1]),
        metric: counter("DEV_THERMAL_VIOLATION", "Time slowed by heat, in ns"),
    },
    Field {
        id: 250,
        tag: "fb_total",
        applies_to: AppliesTo::Device,
        read: |gpu| json!(gpu.memory_total),
        metric: gauge("DEV_FB_TOTAL", "Memory in all, in MiB"),
    },
    Field {
        id: 251,
        tag: "fb_free",
        applies_to: AppliesTo::Device,
        read: |gpu| json!(gpu.memory_free),
        metric: gauge("DEV_FB_FREE", "Memory free, in MiB"),
    },
    Field {
        id: 252,
        tag: "fb_used",
        applies_to: AppliesTo::Device,
        read: |gpu| json!(gpu.shared_memory_used.or(gpu.memory_used)),
        metric: gauge("DEV_FB_USED", "Memory used, in MiB"),
    },
    Field {
        id: 310,
        tag: "ecc_sbe_volatile_total",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.details.ecc_errors[0]),
        metric: counter("DEV_ECC_SBE_VOL_TOTAL", "Corrected ECC errors since the driver loaded"),
    },
    Field {
        id: 311,
        tag: "ecc_dbe_volatile_total",
        applies_to: AppliesTo::Card,
        read: |gpu| json!(gpu.details.ecc_errors[1]),
        metric: counter("DEV_ECC_DBE_VOL_TOTAL", "Uncorrected ECC errors since the driver loaded"),
    },
    Field {
        id: 1001,
        tag: "gr_engine_active",
        applies_to: AppliesTo::Device,
        read: |gpu| ratio(gpu.activity.graphics),
        metric: gauge(
            "PROF_GR_ENGINE_ACTIVE",
            "Time in which the graphics engine was active, from 0 to 1",
        ),
    },
    Field {
        id: 1002,
        tag: "sm_active",
        applies_to: AppliesTo::Device,
        read: |gpu| ratio(gpu.activity.sm),
        metric: gauge("PROF_SM_ACTIVE", "The part of the SMs that was active, from 0 to 1"),
    },
    Field {
        id: 1004,
        tag: "tensor_active",
        applies_to: AppliesTo::Device,
        read: |gpu| ratio(gpu.activity.tensor),
        metric: gauge(
            "PROF_PIPE_TENSOR_ACTIVE",
            "Time in which the tensor cores were active, from 0 to 1",
        ),
    },
];

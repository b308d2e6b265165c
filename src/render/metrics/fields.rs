//! DCGM's fields that sgpu has, with DCGM's numbers, tags and units.

use serde_json::{Value, json};

use super::Entity;
use crate::model::GpuStatus;

#[derive(Clone, Copy, PartialEq)]
enum Of {
    /// Never repeated on its instances, where sums would count it again.
    Card,
    /// A card that is split leaves it to its instances.
    Device,
}

pub struct Field {
    pub id: u16,
    pub tag: &'static str,
    /// dcgm-exporter's, after `DCGM_FI_`. Empty for what is a label there.
    pub(super) name: &'static str,
    pub(super) help: &'static str,
    of: Of,
    read: fn(&GpuStatus) -> Value,
}

impl Field {
    pub(super) fn of(&self, entity: &Entity) -> Value {
        let has_it = match self.of {
            Of::Card => entity.gpu.instance.is_none(),
            Of::Device => entity.gpu.instances.is_empty(),
        };
        if has_it { (self.read)(entity.gpu) } else { Value::Null }
    }

    pub(super) fn is_counter(&self) -> bool {
        matches!(self.id, 156 | 240 | 241 | 310 | 311)
    }
}

const fn field(
    id: u16,
    tag: &'static str,
    name: &'static str,
    of: Of,
    help: &'static str,
    read: fn(&GpuStatus) -> Value,
) -> Field {
    Field { id, tag, name, help, of, read }
}

fn ratio(percent: Option<f64>) -> Value {
    json!(percent.map(|percent| (percent * 100.0).round() / 10_000.0))
}

fn whole(number: Option<f64>) -> Value {
    json!(number.map(|number| number.round() as i64))
}

#[rustfmt::skip]
pub static FIELDS: [Field; 25] = [
    field(1, "driver_version", "", Of::Card, "", |gpu| json!(gpu.details.driver)),
    field(50, "name", "", Of::Device, "", |gpu| json!(gpu.name)),
    field(54, "uuid", "", Of::Device, "", |gpu| json!(gpu.uuid)),
    field(55, "minor_number", "", Of::Card, "", |gpu| json!(gpu.minor)),
    field(57, "pci_busid", "", Of::Card, "", |gpu| json!(gpu.details.pci_bus_id)),
    field(100, "sm_clock", "DEV_SM_CLOCK", Of::Card, "SM clock, in MHz", |gpu| json!(gpu.details.sm_clock_mhz)),
    field(101, "memory_clock", "DEV_MEM_CLOCK", Of::Card, "Memory clock, in MHz", |gpu| json!(gpu.details.memory_clock_mhz)),
    field(150, "gpu_temp", "DEV_GPU_TEMP", Of::Card, "Temperature, in degrees Celsius", |gpu| json!(gpu.temperature)),
    field(155, "power_usage", "DEV_POWER_USAGE", Of::Card, "Power draw, in W", |gpu| json!(gpu.power_watts)),
    field(156, "total_energy_consumption", "DEV_TOTAL_ENERGY_CONSUMPTION", Of::Card, "Energy since the driver loaded, in mJ", |gpu| json!(gpu.details.energy_millijoules)),
    field(164, "enforced_power_limit", "DEV_ENFORCED_POWER_LIMIT", Of::Card, "Power cap, in W", |gpu| json!(gpu.power_limit_watts)),
    field(191, "fan_speed", "DEV_FAN_SPEED", Of::Card, "Fan speed, in percent", |gpu| whole(gpu.fan_percent)),
    field(203, "gpu_utilization", "DEV_GPU_UTIL", Of::Device, "Time in which a kernel ran, in percent", |gpu| whole(gpu.utilization_percent)),
    field(204, "mem_copy_utilization", "DEV_MEM_COPY_UTIL", Of::Device, "Time in which memory was read or written, in percent", |gpu| whole(gpu.activity.memory)),
    field(230, "xid_errors", "DEV_XID_ERRORS", Of::Card, "The last XID's code, or 0", |gpu| json!(gpu.details.last_xid)),
    field(240, "power_violation", "DEV_POWER_VIOLATION", Of::Card, "Time slowed by the power cap, in ns", |gpu| json!(gpu.details.throttled_nanoseconds[0])),
    field(241, "thermal_violation", "DEV_THERMAL_VIOLATION", Of::Card, "Time slowed by heat, in ns", |gpu| json!(gpu.details.throttled_nanoseconds[1])),
    field(250, "fb_total", "DEV_FB_TOTAL", Of::Device, "Memory in all, in MiB", |gpu| json!(gpu.memory_total)),
    field(251, "fb_free", "DEV_FB_FREE", Of::Device, "Memory free, in MiB", |gpu| json!(gpu.memory_free)),
    field(252, "fb_used", "DEV_FB_USED", Of::Device, "Memory used, in MiB", |gpu| json!(gpu.shared_memory_used.or(gpu.memory_used))),
    field(310, "ecc_sbe_volatile_total", "DEV_ECC_SBE_VOL_TOTAL", Of::Card, "Corrected ECC errors since the driver loaded", |gpu| json!(gpu.details.ecc_errors[0])),
    field(311, "ecc_dbe_volatile_total", "DEV_ECC_DBE_VOL_TOTAL", Of::Card, "Uncorrected ECC errors since the driver loaded", |gpu| json!(gpu.details.ecc_errors[1])),
    field(1001, "gr_engine_active", "PROF_GR_ENGINE_ACTIVE", Of::Device, "Time in which the graphics engine was active, from 0 to 1", |gpu| ratio(gpu.activity.graphics)),
    field(1002, "sm_active", "PROF_SM_ACTIVE", Of::Device, "The part of the SMs that was active, from 0 to 1", |gpu| ratio(gpu.activity.sm)),
    field(1004, "tensor_active", "PROF_PIPE_TENSOR_ACTIVE", Of::Device, "Time in which the tensor cores were active, from 0 to 1", |gpu| ratio(gpu.activity.tensor)),
];

//! Everything that is particular to NVIDIA's driver and tools.

pub mod calls;
pub mod card;
pub mod cross_check;
pub mod dcgm;
pub mod device;
pub mod ecc;
pub mod energy;
pub mod energy_audit;
pub mod ffi;
pub mod gpm;
pub mod ring;
pub mod ring_clock;
pub mod smi;
pub mod throttle;
pub mod utilization;
pub mod xids;

//! Everything that is particular to NVIDIA's driver and tools.

pub mod calls;
pub mod card;
pub mod child;
pub mod cross_check;
pub mod dcgm;
pub mod device;
pub mod ffi;
pub mod gpm;
pub mod hardware;
pub mod ring;
pub mod ring_clock;
pub mod smi;
pub mod throttle;
pub mod traffic;
pub mod utilization;
pub mod xids;

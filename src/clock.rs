//! The one place that reads the machine's clocks.

use nix::time::ClockId;

use crate::model::{BootMs, Clocks, UnixMs};

pub fn wall() -> UnixMs {
    UnixMs(chrono::Utc::now().timestamp_millis())
}

pub fn boot() -> BootMs {
    let now = ClockId::CLOCK_BOOTTIME.now().expect("Linux has had this clock since 2.6.39");
    BootMs(now.tv_sec() * 1000 + now.tv_nsec() / 1_000_000)
}

pub fn both() -> Clocks {
    Clocks { wall: wall(), boot: boot() }
}

/// Differs after each reboot, which starts [`boot`] again.
pub fn boot_id() -> Option<String> {
    procfs::sys::kernel::random::boot_id().ok().map(|id| id.trim().to_owned())
}

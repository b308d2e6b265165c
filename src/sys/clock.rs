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

/// Returns an id that changes at each reboot, which is when [`boot`] starts from zero again.
pub fn boot_id() -> Option<String> {
    procfs::sys::kernel::random::boot_id().ok().map(|id| id.trim().to_owned())
}

/// A machine's clocks. Tests implement this trait to simulate clocks that step.
pub trait Clock: Send {
    fn both(&self) -> Clocks;
    fn boot_id(&self) -> Option<String>;

    fn boot(&self) -> BootMs {
        self.both().boot
    }
}

pub struct SystemClock;

impl Clock for SystemClock {
    fn both(&self) -> Clocks {
        both()
    }

    fn boot_id(&self) -> Option<String> {
        boot_id()
    }
}

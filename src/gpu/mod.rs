//! Readings from NVML, which lives in a child process because any of its calls can hang.
//!
//! [`GpuReader`] runs in the parent, and gives one [`Round`] for each poll. `child` is the other
//! side, and `protocol` has the lines that pass between the two.

mod card_states;
mod child;
mod child_process;
mod counter;
mod crash;
mod history;
pub mod nvidia;
mod protocol;
mod reader;
mod status;

pub use child::serve;
pub use nvidia::dcgm::DcgmReader;
pub use protocol::PollReason;
pub use reader::{GpuReader, LostCard, Round, STILL_STARTING};
pub use status::{GpuListing, statuses};

/// The hidden subcommand that runs [`serve`].
pub const CHILD_COMMAND: &str = "nvml-reader";

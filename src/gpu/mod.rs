//! Readings from NVML, which lives in a child process because any of its calls can hang.
//! Only vendor-neutral records leave this module.

mod card;
mod child;
mod counter;
mod dcgm;
mod ffi;
mod reader;
mod ring;
pub mod smi;
mod status;

use serde::{Deserialize, Serialize};

pub use child::serve;
pub use dcgm::Dcgm;
pub use reader::{Reader, Round, STILL_STARTING};
pub use status::statuses;

use crate::model::{CardReading, GpuIndex};

/// The hidden subcommand that runs [`serve`].
pub const CHILD_COMMAND: &str = "nvml-reader";

/// One line to the child: read every card.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Request {
    round: u64,
    /// A hold has just begun or ended, so the counters' timing matters.
    edge: bool,
}

/// One line from the child.
#[derive(Debug, Serialize, Deserialize)]
enum Message {
    Opened { cards: u32 },
    Failed(String),
    Card { round: u64, index: GpuIndex, reading: Option<Box<CardReading>>, problem: Option<String> },
}

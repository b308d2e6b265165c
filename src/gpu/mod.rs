//! Readings from NVML, which lives in a child process because any of its calls can hang.
//! Only vendor-neutral records leave this module.

mod child;
mod child_process;
mod counter;
mod crash;
mod history;
pub mod nvidia;
mod reader;
mod status;

use serde::{Deserialize, Serialize};

pub use child::serve;
pub use nvidia::dcgm::Dcgm;
pub use reader::{GpuReader, LostCard, Round, STILL_STARTING};
pub use status::statuses;

use crate::model::{CardReading, GpuIndex, GpuUuid, Xid};
use nvidia::calls::Call;

/// The hidden subcommand that runs [`serve`].
pub const CHILD_COMMAND: &str = "nvml-reader";

/// One line to the child: read every card.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct ChildRequest {
    round: u64,
    /// A hold has just begun or ended, so the counters' timing matters.
    edge: bool,
    /// The calls that are not to be made. It does not change while a child lives.
    off: Vec<Call>,
    /// The cards that have hung in their turn, and so get none.
    without_turns: Vec<GpuIndex>,
}

/// One line from the child.
#[derive(Debug, Serialize, Deserialize)]
enum ChildMessage {
    Opened {
        cards: u32,
    },
    Failed(String),
    Card {
        round: u64,
        index: GpuIndex,
        answer: CardAnswer,
    },
    Xids(Vec<Xid>),
    /// Its last words.
    Crashed(Call),
}

#[derive(Debug, Serialize, Deserialize)]
enum CardAnswer {
    Read {
        reading: Box<CardReading>,
        /// Each MIG instance's total of uncorrected ECC errors.
        instance_ecc_totals: Vec<(GpuUuid, Option<u64>)>,
        /// Why some figures are missing.
        problems: Vec<String>,
        /// The card that has hung in its turn.
        blocked_by: Option<GpuIndex>,
    },
    /// The driver says that the card has fallen off the bus, or needs a reset.
    Lost,
    /// Some drivers say no more than that of a lost card.
    UnknownError,
    Failed(String),
}

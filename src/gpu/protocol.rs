//! The JSON lines between the parent and its child. Both are the same binary, so these can change.

use serde::{Deserialize, Serialize};

use super::hardware::HardwareReading;
use super::nvidia::calls::Call;
use super::schedule::PollPlan;
use crate::model::{CardReading, GpuIndex, GpuUuid, Xid};

/// Asks the child to read every card.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChildRequest {
    pub round: u64,
    pub plan: PollPlan,
    /// This list does not change while a child lives.
    pub disabled_calls: Vec<Call>,
    /// These cards have hung in a call that [takes turns](Call::takes_turns), and make no more.
    pub hung_cards: Vec<GpuIndex>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PollReason {
    Routine,
    /// A hold has just started or ended, so the timing of the counters matters.
    HoldBoundary,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ChildMessage {
    /// NVML has started, and counts this many cards.
    Opened {
        cards: u32,
    },
    /// The child cannot go on, for this reason.
    Failed(String),
    Card {
        round: u64,
        index: GpuIndex,
        answer: CardAnswer,
    },
    Xids(Vec<Xid>),
    /// This comes before the answer of the poll in which it was read.
    Hardware {
        card: GpuUuid,
        reading: HardwareReading,
    },
    /// The child's signal handler writes this just before the process ends.
    Crashed(Call),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum CardAnswer {
    Read {
        reading: Box<CardReading>,
        /// Each MIG instance's total of uncorrected ECC errors.
        instance_ecc_totals: Vec<(GpuUuid, Option<u64>)>,
        /// Why some figures are missing.
        problems: Vec<String>,
        /// Another card that has hung in its turn, so that this one does not get its own.
        blocked_by: Option<GpuIndex>,
    },
    /// The driver says that the card has fallen off the bus, or needs a reset.
    Lost,
    /// Some drivers give only an unknown error for a lost card.
    UnknownError,
    Failed(String),
}

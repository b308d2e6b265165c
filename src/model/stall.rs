//! A time in which a run hung while its GPUs looked busy. `accounting::stall` has the rule.

use super::{GpuIndex, Millis, Span};

/// One unbroken time in which a run was stalled.
#[derive(Clone, Debug, PartialEq)]
pub struct Stall {
    /// It ends where the run went back to work, or at the last reading that has been judged.
    pub span: Span,
    /// The run is still stalled, as far as recent readings show.
    pub is_ongoing: bool,
    /// The busy time of the run's GPUs in the stall.
    pub gpu_time: Millis,
    /// The mean power draw in the stall, on the waiting GPU that drew the most.
    pub watts: i64,
    /// What that GPU drew when the run still worked.
    pub earlier_watts: i64,
    pub suspect: Option<StallSuspect>,
}

/// The GPU that differed from the rest in a stall. The others are probably waiting for it.
#[derive(Clone, Debug, PartialEq)]
pub struct StallSuspect {
    pub node: String,
    /// This is None if several GPUs of the node differed in the same way.
    pub gpu_index: Option<GpuIndex>,
    pub utilization_percent: i64,
    pub watts: i64,
}

impl Stall {
    /// Gives the readings that show the stall, in whole sentences.
    pub fn evidence(&self) -> String {
        let Self { watts, earlier_watts, .. } = self;
        let mut text = format!(
            "Utilization stayed at 95% or more with almost no memory activity, and power fell \
             from {earlier_watts} W to a flat {watts} W."
        );
        if let Some(suspect) = &self.suspect {
            text += &format!(
                " {} differed from the rest, at {}% and {} W.",
                suspect.name(),
                suspect.utilization_percent,
                suspect.watts
            );
        }
        text
    }
}

impl StallSuspect {
    /// Returns a name such as `GPU 1 of gpu07` or `Node gpu07`.
    pub fn name(&self) -> String {
        match self.gpu_index {
            Some(index) => format!("GPU {index} of {}", self.node),
            None => format!("Node {}", self.node),
        }
    }
}

//! How much of each budget is used, and the query for that.

use chrono::NaiveDate;

use super::{Millis, Span, UnixMs, words};

/// The GPU time that an account and those under it are granted for a period.
#[derive(Clone, Debug, PartialEq)]
pub struct BudgetGrant {
    pub account: String,
    pub granted: Millis,
    pub from: NaiveDate,
    /// The period ends at the midnight that begins this day.
    pub until: NaiveDate,
}

words! {
    /// Where a budget stands. A budget that is used up stays so after its period has ended.
    BudgetState {
        Upcoming = "upcoming",
        /// At the recent pace it lasts to the end of its period.
        OnTrack = "on_track",
        /// At the recent pace it runs out before its period ends.
        RunningOut = "running_out",
        /// It is too early to know the pace.
        Started = "started",
        UsedUp = "used_up",
        Ended = "ended",
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct BudgetStatus {
    pub grant: BudgetGrant,
    /// It is None if the use is unknown.
    pub state: Option<BudgetState>,
    /// It is None if the account is unknown, or if the period ended before the first record.
    pub used: Option<Millis>,
    /// The start of the records, if that is after the period's start. Earlier use is not counted.
    pub counted_from: Option<UnixMs>,
    /// The recent use in a day.
    pub pace: Option<Millis>,
    /// The day on which the budget ran out, or will run out within its period at that pace.
    pub runs_out: Option<NaiveDate>,
}

impl BudgetStatus {
    /// The pace is the mean over today and this many days before it. Whole weeks give weekends
    /// their due weight.
    pub const PACE_DAYS: u64 = 14;

    /// This is negative once more was used than granted.
    pub fn left(&self) -> Option<Millis> {
        Some(self.grant.granted - self.used?)
    }

    /// This is None for a grant of 0.
    pub fn used_percent(&self) -> Option<f64> {
        let granted = Some(self.grant.granted).filter(|granted| *granted > Millis::ZERO)?;
        Some(100.0 * self.used?.as_seconds() / granted.as_seconds())
    }

    /// The highest of some percentages that the use has reached.
    pub fn highest_reached(&self, thresholds: &[u32]) -> Option<u32> {
        let used = self.used.filter(|used| *used > Millis::ZERO)?;
        let is_reached = |percent: &u32| {
            100 * i128::from(used.0) >= i128::from(*percent) * i128::from(self.grant.granted.0)
        };
        thresholds.iter().copied().filter(is_reached).max()
    }
}

/// The query for the budgets in the settings of the service that answers.
#[derive(Clone, Debug)]
pub struct BudgetQuery {
    /// If this is not empty, only the budgets of these accounts are wanted.
    pub accounts: Vec<String>,
    /// If true, those of the accounts under them are wanted too.
    pub with_sub_accounts: bool,
    /// If set, only the budgets that end after this time are wanted.
    pub since: Option<UnixMs>,
    /// If set, the budgets are wanted as they stood at this time.
    pub until: Option<UnixMs>,
}

/// The answer to a [`BudgetQuery`].
#[derive(Clone, Debug, PartialEq)]
pub struct Budgets {
    /// The time from the first record to the moment of the figures. It is None with no records.
    pub recorded: Option<Span>,
    pub budgets: Vec<BudgetStatus>,
}

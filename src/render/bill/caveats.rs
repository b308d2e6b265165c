//! What a reader must know before trusting a bill's figures. Every format says it at the top.

use super::{Bill, BillAnswer};
use crate::accounting::billing::{Line, Total};
use crate::model::breakdown::BreakdownQuery;
use crate::model::{Millis, UnixMs, Zone};
use crate::query::missing_records::tells_of_missing_records;
use crate::render::{Cell, missing_records_warning};

/// A service's records are always a few seconds behind the present.
const NORMAL_DELAY: Millis = Millis::seconds(120);
/// Once the quarter-hours have expired, the runs' time is computed anew. For a part of a GPU, that
/// can differ by a millisecond for each quarter-hour.
const MAX_ROUNDING_OF_ITEMS: Millis = Millis::SECOND;

/// The caveats that hold for every account. Each is one or more whole sentences.
#[derive(Clone)]
pub(super) struct Caveats {
    missing_records: Vec<String>,
    /// What else limits the bill: privacy, filters, and the time that the records cover.
    limits: Vec<String>,
}

impl Caveats {
    pub fn new(query: &BreakdownQuery, answer: &BillAnswer, now: UnixMs, zone: Zone) -> Self {
        let gaps = missing_records_warning(answer.coverage, zone).into_iter();
        let warnings = answer.warnings.iter().filter(|warning| tells_of_missing_records(warning));
        let missing_records = gaps.chain(warnings.cloned());
        Self {
            missing_records: missing_records
                .map(|gap| format!("This bill is incomplete: {gap}."))
                .collect(),
            limits: [limits_of_scope(query, answer), limits_of_records(query, answer, now, zone)]
                .concat(),
        }
    }

    pub fn is_incomplete(&self) -> bool {
        !self.missing_records.is_empty()
    }

    /// The text that CSV repeats in each row, so that it survives sorting and filtering.
    pub fn for_each_row(&self) -> String {
        [&self.missing_records[..], &self.limits].concat().join(" ")
    }
}

fn limits_of_scope(query: &BreakdownQuery, answer: &BillAnswer) -> Vec<String> {
    let mut limits = Vec::new();
    if answer.usage.is_private {
        let limit = "Other users' jobs are private, so this bill has only your own jobs and the \
            accounts that you coordinate.";
        limits.push(limit.to_owned());
    }
    let scope = &query.scope;
    // The lines name their accounts, but a parent's total would seem to be all that it owes.
    let accounts = if query.roll_up.is_some() { &scope.accounts } else { &Vec::new() };
    for (kind, names) in [
        ("accounts", accounts),
        ("users", &scope.users),
        ("partitions", &scope.partitions),
        ("nodes", &scope.nodes),
        ("clusters", &scope.clusters),
    ] {
        if !names.is_empty() {
            let names = Cell::Names(names.clone()).human(Zone::default());
            limits.push(format!("This bill covers only these {kind}: {names}."));
        }
    }
    limits
}

fn limits_of_records(
    query: &BreakdownQuery,
    answer: &BillAnswer,
    now: UnixMs,
    zone: Zone,
) -> Vec<String> {
    let usage = &answer.usage;
    let time = |at: UnixMs| Cell::Instant(at).human(zone);
    let mut limits = Vec::new();
    match usage.first_record {
        None => limits.push("sgpu has no records yet.".to_owned()),
        Some(first) if first >= query.window.end => {
            limits.push(format!("The records begin at {}, after this period.", time(first)));
        }
        Some(_) if usage.window.is_empty() && !query.window.is_empty() => {
            limits.push("The records end before this period.".to_owned());
        }
        Some(first) => {
            if first > query.window.start {
                limits.push(format!("The records begin at {}.", time(first)));
            }
            if usage.window.end + NORMAL_DELAY < query.window.end.min(now) {
                limits.push(format!("The records end at {}.", time(usage.window.end)));
            }
        }
    }
    if query.window.end > now {
        limits.push("This period is not over yet.".to_owned());
    }
    if usage.rounded {
        let limit = "The detailed records for this period have expired, so its bounds were moved \
            to the nearest that sgpu still has.";
        limits.push(limit.to_owned());
    }
    if usage.has_inferred_types {
        let limit = "Some GPU time was recorded without its type. It is billed as the type that \
            the same GPUs have at other times.";
        limits.push(limit.to_owned());
    }
    limits
}

impl Bill<'_> {
    /// All the caveats, the gravest first.
    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = self.caveats.missing_records.clone();
        warnings.extend(self.unpriced_warning());
        warnings.extend(self.untraced_warning());
        warnings.extend_from_slice(&self.caveats.limits);
        warnings
    }

    /// What limits the bill, apart from missing records and missing rates.
    pub fn limits(&self) -> &[String] {
        &self.caveats.limits
    }

    pub fn unpriced_warning(&self) -> Option<String> {
        self.lines.iter().find(|line| line.price.is_none())?;
        let hours = Cell::GpuHours(Total::of(&self.lines).unpriced_gpu_hours).human(self.zone());
        Some(format!(
            "No rate covers {hours} GPU-hours. They are listed as unpriced, and are not in the cost."
        ))
    }

    /// The lines come from sums by day, and the runs from the ledger. They are two witnesses.
    pub fn untraced_warning(&self) -> Option<String> {
        let differs = |line: &&Line| {
            let traced = Millis(line.items.iter().map(|item| item.gpu_time.0).sum());
            self.has_items && (traced - line.gpu_time).abs() > MAX_ROUNDING_OF_ITEMS
        };
        let numbers: Vec<u32> = self.lines.iter().filter(differs).map(|line| line.number).collect();
        numbers.first()?;
        Some(format!(
            "The runs that are listed do not add up to these lines: {}. The lines are what is \
             billed.",
            Cell::Indexes(numbers).human(self.zone())
        ))
    }
}

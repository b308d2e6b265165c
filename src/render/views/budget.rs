//! The table of budgets, and the email about one of them.

use std::io::{self, Write};

use chrono::NaiveDate;
use serde_json::json;

use crate::model::budget::{BudgetState, BudgetStatus, Budgets};
use crate::model::{Coverage, Millis, Zone};
use crate::render::printer::wrapping;
use crate::render::{Cell, Column, Format, Layout, Printer, column, escape_control};

const EMAIL_WIDTH: usize = 72;

const COLUMNS: [Column<BudgetStatus>; 11] = [
    column("account", "ACCOUNT", |budget| Cell::word(Some(&budget.grant.account))),
    column("from", "FROM", |budget| Some(day(budget.grant.from))),
    column("until", "UNTIL", |budget| Some(day(budget.grant.until))),
    column("granted_gpu_hours", "GRANTED", |budget| Some(hours(budget.grant.granted))),
    column("used_gpu_hours", "USED", |budget| budget.used.map(hours)),
    column("left_gpu_hours", "LEFT", |budget| budget.left().map(hours)),
    column("runs_out", "RUNS-OUT", |budget| budget.runs_out.map(day)),
    column("used_percent", "USED%", |budget| budget.used_percent().map(Cell::Percent)),
    column("recent_daily_gpu_hours", "PER-DAY", |budget| budget.pace.map(hours)),
    column("state", "STATE", |budget| Cell::word(budget.state.map(BudgetState::word))),
    column("counted_from", "COUNTED-FROM", |budget| budget.counted_from.map(Cell::Instant)),
];
const LAYOUT: &str = "account from?2 until granted_gpu_hours used_gpu_hours used_percent?3 \
    left_gpu_hours recent_daily_gpu_hours?4 runs_out state?1";

fn day(day: NaiveDate) -> Cell {
    Cell::Text(day.to_string())
}

fn hours(time: Millis) -> Cell {
    Cell::GpuHours(time.to_hours())
}

pub fn print(printer: &mut Printer<impl Write>, answer: &Budgets) -> io::Result<()> {
    let budgets = &answer.budgets;
    let as_of = answer.recorded.map(|recorded| Cell::Instant(recorded.end));
    match printer.format {
        Format::Json => printer.json(json!({
            "budgets": printer.objects(&COLUMNS, budgets),
            "as_of": as_of.map(|cell| cell.json(printer.zone)),
        })),
        Format::Csv | Format::Parsable(_) => printer.separated(&COLUMNS, budgets),
        Format::Table if !printer.header => printer.table(&Layout::of(&COLUMNS, LAYOUT), budgets),
        Format::Table if budgets.is_empty() => printer.text(
            "There are no budgets to show. An admin sets them with [[billing.budgets]] in sgpu's \
             settings.",
        ),
        Format::Table => {
            let as_of = as_of.map(|cell| format!(", as of {}", cell.human(printer.zone)));
            printer.heading(&format!("Budgets in GPU-hours{}", as_of.unwrap_or_default()))?;
            printer.table(&Layout::of(&COLUMNS, LAYOUT), budgets)?;
            writeln!(printer.out)?;
            printer.text(&format!(
                "A budget includes the sub-accounts, and ends as its UNTIL day begins. RUNS-OUT \
                 assumes the mean use of the last {} days.",
                BudgetStatus::PACE_DAYS
            ))
        }
    }
}

/// Says which budgets began before the records, if any did.
pub fn uncounted_use_warning(answer: &Budgets, zone: Zone) -> Option<String> {
    if answer.budgets.is_empty() {
        return None;
    }
    let Some(recorded) = answer.recorded else {
        return Some("there are no records yet, so the use of every budget is unknown".to_owned());
    };
    let mut accounts = Vec::new();
    for BudgetStatus { grant, state, .. } in &answer.budgets {
        let has_begun = *state != Some(BudgetState::Upcoming);
        if has_begun && zone.days(grant.from, 1).start < recorded.start {
            accounts.push(grant.account.clone());
        }
    }
    accounts.dedup();
    (!accounts.is_empty()).then(|| {
        format!(
            "the records begin at {}, so earlier use is missing from the budgets of {}. An admin \
             can add it with `sgpu import sacct`",
            Cell::Instant(recorded.start).human(zone),
            accounts.join(", ")
        )
    })
}

/// The email that tells a budget's owners that its use has reached a threshold.
pub struct BudgetEmail {
    pub subject: String,
    pub text: String,
}

impl BudgetEmail {
    pub fn new(budget: &BudgetStatus, threshold: u32, coverage: &Coverage, zone: Zone) -> Self {
        let grant = &budget.grant;
        let account = escape_control(&grant.account);
        let show = |time: Option<Millis>| Cell::shown(time.map(hours), zone);
        let subject = format!("Account {account} has used {threshold}% of its GPU budget");

        let mut paragraphs = vec![
            format!(
                "The account {account} has used at least {threshold}% of its GPU budget for {} \
                 to {}. The use of its sub-accounts is included.",
                grant.from,
                grant.until.pred_opt().unwrap_or(grant.until),
            ),
            [("Granted", Some(grant.granted)), ("Used", budget.used), ("Left", budget.left())]
                .map(|(title, time)| format!("{title:<8}{:>12} GPU-hours", show(time)))
                .join("\n"),
        ];
        let at_pace = format!("At the recent pace of {} GPU-hours a day", show(budget.pace));
        paragraphs.extend(match (budget.state, budget.runs_out) {
            (Some(BudgetState::UsedUp), Some(day)) => Some(format!("It ran out on {day}.")),
            (_, Some(day)) => Some(format!("{at_pace}, it will run out on {day}.")),
            (Some(BudgetState::OnTrack), None) => Some(format!("{at_pace}, it will last.")),
            _ => None,
        });
        if let Some(start) = budget.counted_from {
            let start = Cell::Instant(start).human(zone);
            paragraphs.push(format!("The records begin at {start}. Earlier use is not counted."));
        }
        if !coverage.missing_nodes.is_empty() {
            paragraphs
                .push("Some nodes have not reported lately, so the use may be higher.".into());
        }
        paragraphs.push("sgpu does not stop any job because of a budget.".to_owned());
        let mut text = textwrap::fill(&paragraphs.join("\n\n"), wrapping(EMAIL_WIDTH));
        text += "\n\nFor the latest figures, run: sgpu budget\n";
        Self { subject, text }
    }
}

//! `sgpu bill`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::accounts::RollUp;
use super::flags::{Database, Filters, Output, Window};
use super::warn;
use crate::accounting::billing::{self, Rates};
use crate::config::time_parse::WindowBounds;
use crate::config::{Billing, Config};
use crate::model::breakdown::CalendarUnit;
use crate::model::{Millis, Span, UnixMs, Zone};
use crate::query::Source;
use crate::query::service::ONLY_OWN_RECORDS;
use crate::render::bill::{self, Bill, BillAnswer, BillForm};
use crate::render::{Format, missing_records_warning};
use crate::sys::clock;

#[derive(clap::Args)]
#[command(
    after_help = "By default the bill covers the last whole month. The rates are those under \
    [billing] in the settings."
)]
pub struct Args {
    /// List the runs of each line too. CSV then has a row for each run
    #[arg(long)]
    items: bool,
    /// Print a statement for each account, each on a page of its own
    #[arg(long, conflicts_with_all = ["json", "csv", "parsable2", "noheader", "html"])]
    statements: bool,
    /// Write the statements to this file, as HTML for printing
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "csv", "parsable2"])]
    html: Option<PathBuf>,
    #[command(flatten)]
    roll_up: RollUp,
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let zone = config.timezone;
    let now = clock::wall();
    let source = args.database.source(config);
    let rates = Rates::new(config);
    let window = bill_window(args.window.read(now, zone)?, now, zone);
    let mut query = billing::bill_query(window, args.filters.scope(&source)?, &rates, zone);
    query.usage.roll_up = args.roll_up.depth;
    query.with_runs = args.items;
    let reply = source.ask(&query)?;
    let answer =
        BillAnswer { usage: reply.answer, coverage: &reply.coverage, warnings: &reply.warnings };
    let bill = Bill::new(&query, answer, config, now);

    warn(reply.warnings);
    args.filters.warn_of_unknown_names(&source, &[]);
    args.filters.warn_of_left_out_sub_accounts(&args.roll_up);
    // A table with no heading has no place for these, and neither has CSV with no rows.
    if args.output.is_for_programs() && args.output.format() != Format::Json {
        warn(bill.limits().iter().cloned());
    }
    warn(check_settings(&config.billing, &source)?);
    warn(bill.untraced_warning());
    if let Some(unpriced) = bill.unpriced_warning() {
        let advice = if rates.is_empty() {
            "The settings on this host have no rates: add"
        } else {
            "To price them, add a rule to"
        };
        warn([format!("{unpriced} {advice} [[billing.rates]]")]);
    }

    if let Some(file) = &args.html {
        warn(missing_records_warning(&reply.coverage, zone));
        return std::fs::write(file, bill::html(&bill)?)
            .with_context(|| format!("cannot write {}", file.display()));
    }
    let form = if args.statements { BillForm::Statements } else { BillForm::Whole };
    args.output.print(zone, &reply.coverage, |printer| bill::print(printer, &bill, form))
}

/// Returns a warning for each rate that cannot be meant as it is written.
fn check_settings(settings: &Billing, source: &Source) -> Result<Vec<String>> {
    let mut warnings = billing::overridden_rules(settings);
    if let Some(query) = billing::names_query(settings) {
        let known = source.ask(&query)?;
        // One node does not know the names of its whole cluster.
        if !known.warnings.iter().any(|warning| warning.starts_with(ONLY_OWN_RECORDS)) {
            warnings.extend(billing::unknown_names(settings, &known.answer));
        }
    }
    Ok(warnings)
}

/// With no start, a bill begins with the month in which it ends.
fn bill_window(bounds: WindowBounds, now: UnixMs, zone: Zone) -> Span {
    let month_start = |at: UnixMs| CalendarUnit::Month.containing(at, zone).start;
    let end = match (bounds.since, bounds.until) {
        (_, Some(until)) => until,
        (Some(since), None) => now.max(since),
        (None, None) => month_start(now),
    };
    Span::new(bounds.since.unwrap_or_else(|| month_start(end - Millis(1))), end)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::time_parse::{instant, window_bounds};

    #[test]
    fn a_bill_is_for_the_last_whole_month_unless_told_otherwise() {
        let zone = Zone::named("Europe/Oslo").unwrap();
        let at = |text| instant(text, UnixMs::EPOCH, zone).unwrap();
        for (now, since, until, start, end) in [
            ("2027-01-01T00:00", None, None, "2026-12-01", "2027-01-01"),
            ("2026-03-31T23:59", None, None, "2026-02-01", "2026-03-01"),
            ("2026-05-20", None, Some("2026-04-01"), "2026-03-01", "2026-04-01"),
            ("2026-05-20", None, Some("2026-04-10"), "2026-04-01", "2026-04-10"),
            ("2026-05-20", Some("2026-01-01"), None, "2026-01-01", "2026-05-20"),
        ] {
            let bounds = window_bounds(since, until, at(now), zone).unwrap();
            assert_eq!(bill_window(bounds, at(now), zone), Span::new(at(start), at(end)), "{now}");
        }
    }
}

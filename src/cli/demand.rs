//! `sgpu demand`.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::flags::{Database, Filters, Output, Window};
use super::warn;
use crate::config::{Config, time_parse};
use crate::model::demand::{Demand, DemandQuery};
use crate::model::{Span, Zone};
use crate::render::Cell;
use crate::render::views::demand::{self, DemandTable};
use crate::sys::clock;

#[derive(clap::Args)]
#[command(after_help = "By default this covers the last whole week, Monday to Monday.")]
pub struct Args {
    /// Show only this table. CSV and -P have one table, by default the types
    #[arg(long, ignore_case = true, value_parser = table(), conflicts_with = "json")]
    table: Option<DemandTable>,
    /// The part of a smaller size's memory and speed that a run must leave unused to fit it
    #[arg(long, value_name = "PERCENT", default_value = "20", value_parser = margin)]
    margin: u8,
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    output: Output,
}

fn table() -> impl TypedValueParser<Value = DemandTable> {
    let words = PossibleValuesParser::new(DemandTable::ALL.iter().map(|table| table.word()));
    words.try_map(|word| DemandTable::from_word(&word.to_ascii_lowercase()).ok_or("no such table"))
}

fn margin(text: &str) -> Result<u8, String> {
    let max = DemandQuery::MAX_MARGIN_PERCENT;
    let percent = text.trim_end_matches('%').parse().ok().filter(|percent| *percent <= max);
    percent.ok_or(format!("give a whole number of percent from 0 to {max}, such as 20"))
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let zone = config.timezone;
    let now = clock::wall();
    let source = args.database.source(config);
    let bounds = args.window.read(now, zone)?;
    let names_no_period = bounds.since.is_none() && bounds.until.is_none();
    let mut window = time_parse::report_window(None, bounds, now, zone)?;
    if names_no_period && let Some(week) = source.last_week_of_old_file(window, zone)? {
        warn(
            ["the file ends before last week, so this is the last week of its records".to_owned()],
        );
        window = week;
    }
    let query =
        DemandQuery { window, scope: args.filters.scope(&source)?, margin_percent: args.margin };
    let reply = source.ask(&query)?;
    args.filters.warn_of_unknown_names(&source, &[]);
    warn(reply.warnings);
    warn(period_warnings(&reply.answer, args.table, zone));
    args.output.print(zone, &reply.coverage, |printer| {
        demand::print(printer, &query, &reply.answer, args.table)
    })
}

/// Says where the figures cover another time than the one that was asked for.
fn period_warnings(demand: &Demand, table: Option<DemandTable>, zone: Zone) -> Vec<String> {
    let show = |span: Span| {
        let [from, to] = [span.start, span.end].map(|at| Cell::Instant(at).human(zone));
        format!("{from} to {to}")
    };
    let mut warnings = Vec::new();
    if demand.rounded {
        warnings.push(format!(
            "the detail to cut this window exactly has expired, so it is rounded out to {}",
            show(demand.window)
        ));
    }
    let shows_reasons = table.is_none_or(|table| table == DemandTable::Reasons);
    if let Some(span) = demand.queue.wider_span.filter(|_| shows_reasons) {
        warnings.push(format!("Slurm's reasons are stored by day, so they cover {}", show(span)));
    }
    if let Some(first) = demand.first_record
        && (demand.window.is_empty() || first >= demand.window.end)
    {
        warnings.push(format!(
            "sgpu has no records of this period. To see all that is recorded, give `--since {}`",
            zone.date(first)
        ));
    }
    warnings
}

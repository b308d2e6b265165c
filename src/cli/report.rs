//! `sgpu report`.

use anyhow::Result;
use chrono::Days;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::flags::{Database, Filters, Output, Window};
use super::{UsageError, warn, when};
use crate::clock;
use crate::config::Config;
use crate::model::{BooksQuery, GroupBy, Millis, Span, UnixMs, Zone};
use crate::output::{Cell, report};
use crate::slurm::hostlist;

#[derive(clap::Args)]
#[command(after_help = "With no window: the last whole week, Monday to Monday.")]
pub struct Args {
    /// One ISO week, such as 2026-W09; alone, this week so far
    #[arg(long, value_name = "YYYY-Www", conflicts_with_all = ["since", "until"])]
    week: Option<Option<String>>,
    /// What to group by
    #[arg(long, default_value = "user", ignore_case = true, value_parser = group_by())]
    by: GroupBy,
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    output: Output,
}

fn group_by() -> impl TypedValueParser<Value = GroupBy> {
    let words = PossibleValuesParser::new(GroupBy::ALL.iter().map(|by| by.word()));
    words.try_map(|word| GroupBy::from_word(&word.to_ascii_lowercase()).ok_or("no such grouping"))
}

fn window(args: &Args, now: UnixMs, zone: Zone) -> Result<Span, UsageError> {
    let today = zone.date(now);
    Ok(match (&args.week, args.window.read(now, zone)?) {
        (Some(Some(week)), _) => when::week(week, zone)?,
        (Some(None), _) => when::week_of(today, zone),
        (None, (None, None)) => when::week_of(today - Days::new(7), zone),
        (None, (Some(since), until)) => Span::new(since, until.unwrap_or(UnixMs::NEVER)),
        (None, (None, Some(until))) => Span::new(until.min(now) - Millis(7 * Millis::DAY.0), until),
    })
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let zone = config.timezone;
    let query = BooksQuery {
        window: window(args, clock::wall(), zone)?,
        by: args.by,
        scope: args.filters.scope()?,
    };
    let reply = args.database.source(config).ask(&query)?;
    let books = reply.answer;
    let show = |at: UnixMs| Cell::Instant(at).human(zone);
    let rounded = books.rounded.then(|| {
        format!(
            "the detail to cut this window exactly has expired, so it is rounded out to {} to {}",
            show(books.window.start),
            show(books.window.end)
        )
    });
    let too_early = books.first_record.filter(|first| *first >= query.window.end);
    let too_early = too_early.map(|first| {
        format!(
            "the records begin later, at {}: `sgpu report --week` shows this week so far",
            show(first)
        )
    });
    let absent: Vec<String> =
        query.scope.nodes.iter().filter(|node| !books.nodes.contains(node)).cloned().collect();
    let absent = (!absent.is_empty())
        .then(|| format!("the figures lack records from {}", hostlist::compress(&absent)));
    warn(reply.warnings.into_iter().chain(absent).chain(rounded).chain(too_early));
    args.output.print(zone, &reply.coverage, |printer| report::print(printer, &books, args.by))
}

//! `sgpu report --by`, which answers with one table of groups.

use std::path::Path;

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::accounts::RollUp;
use super::flags::Output;
use super::{BadArgument, warn};
use crate::accounting::billing::Pricing;
use crate::config::Config;
use crate::model::breakdown::{
    Breakdown, BreakdownQuery, CalendarUnit, Dimension, Grouping, GroupingKey,
};
use crate::model::names::did_you_mean;
use crate::model::query::{GroupBy, Reply, Scope};
use crate::model::{Millis, Span, UnixMs, Zone};
use crate::query::Source;
use crate::render::groups::{self, GroupedReport, Line};
use crate::render::{self, Column, Format, SortDirection};

const MAX_PRICED_BY_NODE: Millis = Millis(100 * Millis::DAY.0);

#[derive(clap::Args)]
#[command(next_help_heading = "Grouping")]
pub struct GroupFlags {
    /// Show one table, grouped by these keys. A day, week or month also gives a chart
    #[arg(long, value_name = "KEYS", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = grouping_key())]
    by: Vec<GroupingKey>,
    /// Sort the groups by these columns; a leading '-' puts the largest first
    #[arg(long, value_delimiter = ',', value_name = "COLUMNS", allow_hyphen_values = true)]
    sort: Vec<String>,
    /// Show only the first N groups, and the sum of the rest
    #[arg(long, value_name = "N")]
    limit: Option<u32>,
    /// Only these qualities of service
    #[arg(short, long, value_delimiter = ',')]
    pub qos: Vec<String>,
    #[command(flatten)]
    pub roll_up: RollUp,
}

fn grouping_key() -> impl TypedValueParser<Value = GroupingKey> {
    let words = PossibleValuesParser::new(GroupingKey::all().map(GroupingKey::word));
    words.try_map(|word| {
        GroupingKey::all().find(|key| key.word().eq_ignore_ascii_case(&word)).ok_or("no such key")
    })
}

impl GroupFlags {
    /// Returns the grouping of the whole report, or None if the flags ask for a table of groups.
    ///
    /// In the first release, `--by` chose the first table of the whole report. Programs rely on
    /// that, so it still does where the output is for them and no newer flag or key is given.
    pub fn of_whole_report(&self, is_for_programs: bool) -> Option<GroupBy> {
        let has_newer_flag = !self.sort.is_empty()
            || self.limit.is_some()
            || !self.qos.is_empty()
            || self.roll_up.depth.is_some();
        match self.by[..] {
            _ if has_newer_flag => None,
            [] => Some(GroupBy::User),
            [key] if is_for_programs => GroupBy::from_word(key.word()),
            _ => None,
        }
    }

    /// A trend by week or month needs more than one week. It covers 12 of them, and this one.
    pub fn default_window(&self, now: UnixMs, zone: Zone) -> Option<Span> {
        let unit =
            self.grouping().ok()?.calendar_unit().filter(|unit| *unit != CalendarUnit::Day)?;
        let mut first = unit.containing(now, zone);
        for _ in 0..12 {
            first = unit.containing(first.start - Millis(1), zone);
        }
        Some(Span::new(first.start, UnixMs::NEVER))
    }

    fn grouping(&self) -> Result<Grouping, BadArgument> {
        let is_rolled_up = self.roll_up.depth.is_some();
        let default = if is_rolled_up { Dimension::Account } else { Dimension::User };
        let keys = if self.by.is_empty() { &vec![GroupingKey::Name(default)] } else { &self.by };
        let grouping = Grouping::new(keys).map_err(|error| BadArgument(error.to_string()))?;
        if is_rolled_up && !grouping.dimensions().contains(&Dimension::Account) {
            return Err(BadArgument("--roll-up sums accounts: add account to --by".to_owned()));
        }
        Ok(grouping)
    }
}

fn sort_key(word: &str, grouping: &Grouping) -> Result<(Column<Line>, SortDirection), BadArgument> {
    let direction =
        if word.starts_with('-') { SortDirection::Descending } else { SortDirection::Ascending };
    let name = word.trim_start_matches(['-', '+']);
    let columns = groups::columns(grouping);
    let Some(column) = render::find(&columns, name) else {
        let titles: Vec<String> = columns.iter().map(|each| each.title.to_lowercase()).collect();
        return Err(BadArgument(format!(
            "there is no column {name:?} to sort by: give a key of --by, a title of the table \
             such as gpu-time, idle, util or cost, or a field of --csv.{}",
            did_you_mean(name, &titles)
        )));
    };
    Ok((column, direction))
}

/// What `sgpu report` has made of its other flags.
pub struct Request<'a> {
    pub source: &'a Source<'a>,
    pub window: Span,
    pub scope: Scope,
    pub now: UnixMs,
    pub html: Option<&'a Path>,
    pub output: &'a Output,
}

pub fn run(flags: &GroupFlags, request: Request, config: &Config) -> Result<()> {
    let Request { source, window, scope, now, html, output } = request;
    let zone = config.timezone;
    let grouping = flags.grouping()?;
    let sort_keys: Vec<(Column<Line>, SortDirection)> =
        flags.sort.iter().map(|word| sort_key(word, &grouping)).collect::<Result<_, _>>()?;

    let mut query = BreakdownQuery {
        qos: flags.qos.clone(),
        roll_up: flags.roll_up.depth,
        ..BreakdownQuery::new(window, scope, &grouping.dimensions())
    };
    if let Some(unit) = grouping.calendar_unit() {
        // The service's clock may be a little ahead of this host's.
        let past = Span::new(window.start, window.end.min(now + Millis::DAY));
        query.cuts.extend(unit.boundaries(past, zone));
    }
    let (reply, pricing) = ask_with_prices(source, &query, now, config)?;
    let breakdown = reply.answer;
    warn(reply.warnings.into_iter().chain(empty_period_warning(window, &breakdown, zone)));

    let mut before = None;
    if grouping.calendar_unit().is_none() {
        before = previous_period(source, query.clone(), &breakdown, zone);
    }
    let mut report =
        GroupedReport::new(&grouping, &query, &breakdown, before.as_ref(), &pricing, config);
    // Each sort keeps the order of equal groups, so the first key is applied last.
    for (column, direction) in sort_keys.into_iter().rev() {
        report.sort(column, direction);
    }
    if let Some(limit) = flags.limit {
        report.limit(limit as usize);
    }

    if let Some(file) = html {
        return std::fs::write(file, report.html(&reply.coverage)?)
            .with_context(|| format!("cannot write {}", file.display()));
    }
    if breakdown.rounded && output.format() != Format::Table {
        warn(["the detail to cut this time exactly has expired, so its bounds were moved".into()]);
    }
    output.print(zone, &reply.coverage, |printer| report.print(printer))
}

/// Returns the rows of a query, and the prices for which they are fine enough.
///
/// Only the ledger has both the nodes and the names on which rates depend. Where that is too long
/// or has expired, groups by node are shown without their cost.
fn ask_with_prices(
    source: &Source,
    query: &BreakdownQuery,
    now: UnixMs,
    config: &Config,
) -> Result<(Reply<Breakdown>, Pricing)> {
    let pricing = Pricing::new(config);
    let mut refined = query.clone();
    pricing.refine(&mut refined);
    let length = Span::new(query.window.start, query.window.end.min(now)).len();
    if query.needs_ledger() || !refined.needs_ledger() {
        return Ok((source.ask(&refined)?, pricing));
    }
    let reason = match (length <= MAX_PRICED_BY_NODE).then(|| source.ask(&refined)) {
        Some(Ok(reply)) => return Ok((reply, pricing)),
        Some(Err(error)) => format!("{error:#}"),
        None => format!("ask for at most {}", MAX_PRICED_BY_NODE.to_long_text()),
    };
    let reply = source.ask(query)?;
    warn([format!("the cost by node is left out: {reason}")]);
    Ok((reply, Pricing::new(&Config::default())))
}

/// The groups are of use without the comparison, so a failure to read that is only a warning.
fn previous_period(
    source: &Source,
    query: BreakdownQuery,
    current: &Breakdown,
    zone: Zone,
) -> Option<Breakdown> {
    let has_end = query.window.end < UnixMs::NEVER;
    let window = zone.period_before(if has_end { query.window } else { current.window });
    if current.rows.is_empty() || current.first_record? >= window.end {
        return None;
    }
    match source.ask(&BreakdownQuery { window, ..query }) {
        Ok(reply) => Some(reply.answer),
        Err(error) => {
            warn([format!("there is no comparison with the previous period: {error:#}")]);
            None
        }
    }
}

fn empty_period_warning(asked: Span, breakdown: &Breakdown, zone: Zone) -> Option<String> {
    let first = breakdown.first_record.filter(|_| breakdown.periods.is_empty())?;
    let when = if first >= asked.end {
        "ends before sgpu's first record"
    } else {
        "starts after sgpu's last record"
    };
    Some(format!(
        "this report is empty, because its period {when}. To see all that is recorded, give \
         `--since {}`",
        zone.date(first)
    ))
}

//! `sgpu history`.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::Result;

use super::flags::{self, Database, Filters, JobFilters, Output, Window};
use super::{BadArgument, print_message, warn};
use crate::config::Config;
use crate::config::time_parse::WindowBounds;
use crate::model::query::RunFilter;
use crate::model::{Coverage, Millis, Span, Uid, UnixMs};
use crate::query::Source;
use crate::render::views::history::{self, HistoryLine, LineSelection, SelectedLines, SortKey};
use crate::render::{self, Column, Format, Layout, SortDirection};
use crate::slurm::hostlist;
use crate::sys::clock;
use crate::sys::whoami::current_uid;

const DEFAULT_WINDOW: Millis = Millis(7 * Millis::DAY.0);
/// A table is laid out in memory, so it stops here unless `--limit` says otherwise.
const MAX_TABLE_LINES: u32 = 100_000;
/// sacct's names for columns that have another here.
const SACCT_NAMES: [(&str, &str); 7] = [
    ("jobname", "name"),
    ("nodelist", "nodes"),
    ("alloccpus", "cpus"),
    ("ncpus", "cpus"),
    ("totalcpu", "cpu_seconds"),
    ("maxrss", "ram_peak_mib"),
    ("reqmem", "memory_mib"),
];

#[derive(clap::Args)]
#[command(
    after_help = "By default this shows your runs of the last 7 days. Root sees everyone's. \
                  -j finds a job of any age."
)]
pub struct Args {
    /// Show everyone's runs
    #[arg(short, long, visible_alias = "all")]
    allusers: bool,
    /// sacct's flag for leaving out steps, of which there are none here
    #[arg(short = 'X', long, hide = true)]
    allocations: bool,
    /// Show only the first N lines
    #[arg(long, value_name = "N")]
    limit: Option<u32>,
    /// Sort by these columns; a leading '-' puts the largest first
    #[arg(long, value_delimiter = ',', value_name = "COLUMNS", allow_hyphen_values = true)]
    sort: Vec<String>,
    /// Show these columns; name%20 sets a width
    #[arg(short = 'o', long, value_delimiter = ',', value_name = "COLUMNS")]
    format: Vec<String>,
    /// List the columns
    #[arg(short = 'e', long)]
    helpformat: bool,
    /// One line for each task of an array [default for JSON, CSV and -j]
    #[arg(long, conflicts_with = "fold_arrays")]
    array: bool,
    /// One line for a whole array [default for tables]
    #[arg(long)]
    fold_arrays: bool,
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    job_filters: JobFilters,
    #[command(flatten)]
    output: Output,
}

fn find(name: &str) -> Result<Column<HistoryLine>, BadArgument> {
    let column_name = SACCT_NAMES
        .iter()
        .find(|(sacct_name, _)| sacct_name.eq_ignore_ascii_case(name))
        .map_or(name, |(_, column_name)| column_name);
    render::find(&history::columns(), column_name).ok_or_else(|| {
        BadArgument(format!("there is no column {name:?}: `sgpu history -e` lists them"))
    })
}

/// Parses one column of `-o`, and its width if it has one, as in `name%20`.
fn parse_column(word: &str) -> Result<(Column<HistoryLine>, Option<usize>), BadArgument> {
    // A title such as CPU% has a percent sign that does not begin a width.
    if let Ok(column) = find(word) {
        return Ok((column, None));
    }
    let Some((name, width)) = word.rsplit_once('%') else { return Ok((find(word)?, None)) };
    let column = find(name)?;
    match width.trim_start_matches('-').parse() {
        Ok(width @ 1..=1000) => Ok((column, Some(width))),
        _ => Err(BadArgument(format!("{word:?} needs a width from 1 to 1000, such as name%20"))),
    }
}

fn parse_sort_key(word: &str) -> Result<SortKey, BadArgument> {
    let direction =
        if word.starts_with('-') { SortDirection::Descending } else { SortDirection::Ascending };
    Ok(SortKey { column: find(word.trim_start_matches(['-', '+']))?, direction })
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    if args.helpformat {
        return list_columns(&args.output, config);
    }
    let columns: Vec<(Column<HistoryLine>, Option<usize>)> =
        args.format.iter().map(|word| parse_column(word)).collect::<Result<_, _>>()?;
    let sort_keys: Vec<SortKey> =
        args.sort.iter().map(|word| parse_sort_key(word)).collect::<Result<_, _>>()?;
    let format = args.output.format();
    let is_table = format == Format::Table;
    let folds_arrays =
        args.fold_arrays || (is_table && !args.array && !args.job_filters.names_jobs());
    let needs_every_run = folds_arrays || !sort_keys.is_empty();

    let source = args.database.source(config);
    let filter = filter(args, config)?;
    let listing = Listing { args, config, source: &source, filter: &filter, columns };
    let has_runs = if !needs_every_run && matches!(format, Format::Csv | Format::Parsable(_)) {
        listing.print_page_by_page()?
    } else {
        let max_lines = args.limit.or(is_table.then_some(MAX_TABLE_LINES));
        let max_runs = if needs_every_run { None } else { max_lines };
        listing.print_selection(LineSelection::new(sort_keys, folds_arrays, max_lines), max_runs)?
    };
    // Checking the names takes longer than the list itself. If a run matches, only a filter with
    // several names can have a wrong one.
    if !has_runs || has_filter_with_several_names(&filter) {
        args.filters.warn_of_unknown_names(&source, &filter.qos);
    }
    Ok(())
}

fn has_filter_with_several_names(RunFilter { scope, qos, .. }: &RunFilter) -> bool {
    [&scope.users, &scope.accounts, &scope.partitions, &scope.clusters, &scope.nodes, qos]
        .iter()
        .any(|names| names.len() > 1)
}

/// The runs that were asked for, and how they are to be printed.
struct Listing<'a> {
    args: &'a Args,
    config: &'a Config,
    source: &'a Source<'a>,
    filter: &'a RunFilter,
    /// The columns that `-o` names, each with its width.
    columns: Vec<(Column<HistoryLine>, Option<usize>)>,
}

impl Listing<'_> {
    fn layout(&self) -> Option<Layout<HistoryLine>> {
        (!self.columns.is_empty()).then(|| Layout::chosen(&self.columns))
    }

    /// Prints the runs as they arrive, so that any number of them fits in memory. Returns true if
    /// there were any.
    fn print_page_by_page(&self) -> Result<bool> {
        let zone = self.config.timezone;
        let mut missing_nodes = MissingNodes::default();
        let mut is_first_page = true;
        let mut has_runs = false;
        let reply = self.source.each_page(self.filter, self.args.limit, |runs| {
            let lines: Vec<HistoryLine> = runs.into_iter().map(HistoryLine::from).collect();
            has_runs |= !lines.is_empty();
            missing_nodes.add(&lines);
            self.args.output.print(zone, &Coverage::default(), |printer| {
                printer.header &= std::mem::take(&mut is_first_page);
                history::print(printer, &lines, self.layout())
            })
        })?;
        warn(reply.warnings.into_iter().chain(missing_nodes.warning()));
        warn(render::missing_records_warning(&reply.coverage, zone));
        Ok(has_runs)
    }

    /// Prints what `selection` keeps of the newest `max_runs` runs. Returns true if that is any.
    fn print_selection(&self, mut selection: LineSelection, max_runs: Option<u32>) -> Result<bool> {
        // One more run is read, to learn whether any are left out.
        let max_runs = max_runs.map(|runs| runs.saturating_add(1));
        let reply = self.source.each_page(self.filter, max_runs, |runs| {
            runs.into_iter().for_each(|run| selection.add(run));
            Ok(())
        })?;
        let SelectedLines { lines, has_more } = selection.finish();

        warn(reply.warnings.into_iter().chain(MissingNodes::of(&lines).warning()));
        let output = &self.args.output;
        output.print(self.config.timezone, &reply.coverage, |printer| {
            history::print(printer, &lines, self.layout())
        })?;
        if has_more && self.args.limit.is_none() {
            warn([format!(
                "the table and its total have only the first {MAX_TABLE_LINES} lines: use --csv or \
                 --json to get all"
            )]);
        }
        if lines.is_empty() && output.format() == Format::Table {
            print_message(
                "no run with a GPU matches; -a shows everyone's, and --since looks further back",
            );
        }
        Ok(!lines.is_empty())
    }
}

fn list_columns(output: &Output, config: &Config) -> Result<()> {
    output.print(config.timezone, &Coverage::default(), |printer| {
        for column in history::columns() {
            writeln!(printer.out, "{:<32}{}", column.key, column.title)?;
        }
        Ok(())
    })
}

fn filter(args: &Args, config: &Config) -> Result<RunFilter> {
    let mut scope = args.filters.scope(&args.database.source(config))?;
    let everyone = args.allusers
        || current_uid() == Uid::ROOT
        || args.database.db.is_some()
        || args.job_filters.names_jobs();
    if scope.users.is_empty() && scope.accounts.is_empty() && !everyone {
        scope.users.push(flags::me());
    }
    let now = clock::wall();
    let WindowBounds { since, until } = args.window.read(now, config.timezone)?;
    let default = if !args.job_filters.names_jobs() {
        until.unwrap_or(now).min(now) - DEFAULT_WINDOW
    } else {
        UnixMs::EPOCH
    };
    Ok(RunFilter {
        window: Some(Span::new(since.unwrap_or(default), until.unwrap_or(UnixMs::NEVER))),
        ..args.job_filters.filter(scope, config)?
    })
}

/// The nodes whose records are missing from the figures of some lines.
#[derive(Default)]
pub struct MissingNodes(BTreeSet<String>);

impl MissingNodes {
    pub fn of(lines: &[HistoryLine]) -> Self {
        let mut nodes = Self::default();
        nodes.add(lines);
        nodes
    }

    fn add(&mut self, lines: &[HistoryLine]) {
        self.0.extend(lines.iter().flat_map(HistoryLine::missing_nodes));
    }

    pub fn warning(self) -> Option<String> {
        let list = hostlist::compress(&Vec::from_iter(self.0));
        (!list.is_empty()).then(|| format!("the figures lack records from {list}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_title_is_a_name_for_its_column_with_or_without_a_width() {
        let parse = |word: &str| parse_column(word).map(|(column, width)| (column.key, width)).ok();
        for column in history::columns() {
            let title = column.title;
            assert_eq!(parse(title), Some((column.key, None)), "{title}");
            assert_eq!(parse(&format!("{title}%20")), Some((column.key, Some(20))), "{title}");
        }
        assert_eq!(parse("name%"), None);
    }
}

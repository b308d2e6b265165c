//! `sgpu history`.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::Result;

use super::flags::{self, Database, Filters, JobFilters, Output, Window};
use super::{BadArgument, print_message, warn};
use crate::config::Config;
use crate::config::time_parse::WindowBounds;
use crate::model::query::{Reply, RunFilter};
use crate::model::{Coverage, Millis, Span, Uid, UnixMs};
use crate::render::views::history::{self, HistoryLine};
use crate::render::{self, Cell, Column, Format, Layout, SortDirection};
use crate::slurm::hostlist;
use crate::sys::clock;
use crate::sys::whoami::current_uid;

const DEFAULT_WINDOW: Millis = Millis(7 * Millis::DAY.0);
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

/// One column of `--sort`.
struct SortKey {
    column: Column<HistoryLine>,
    direction: SortDirection,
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
    let reply = fetch_lines(args, config)?;
    let lines = reply.answer;

    warn(reply.warnings.into_iter().chain(missing_nodes_warning(&lines)));
    let layout = if columns.is_empty() { None } else { Some(Layout::chosen(&columns)) };
    args.output.print(config.timezone, &reply.coverage, |printer| {
        history::print(printer, &lines, layout)
    })?;
    if lines.is_empty() && args.output.format() == Format::Table {
        print_message(
            "no run with a GPU matches; -a shows everyone's, and --since looks further back",
        );
    }
    Ok(())
}

fn list_columns(output: &Output, config: &Config) -> Result<()> {
    output.print(config.timezone, &Coverage::default(), |printer| {
        for column in history::columns() {
            writeln!(printer.out, "{:<32}{}", column.key, column.title)?;
        }
        Ok(())
    })
}

/// Asks for the runs, and then folds, sorts and limits them as the flags say.
fn fetch_lines(args: &Args, config: &Config) -> Result<Reply<Vec<HistoryLine>>> {
    let sort_keys: Vec<SortKey> =
        args.sort.iter().map(|word| parse_sort_key(word)).collect::<Result<_, _>>()?;
    let is_table = args.output.format() == Format::Table;
    let folds_arrays =
        args.fold_arrays || (is_table && !args.array && !args.job_filters.names_jobs());

    let mut filter = filter(args, config)?;
    // Sorting and folding need every run, so the limit is then applied afterwards.
    if sort_keys.is_empty() && !folds_arrays {
        filter.limit = args.limit;
    }
    let Reply { answer, warnings, coverage } = args.database.source(config).ask(&filter)?;
    args.filters.warn_of_unknown_names(&args.database.source(config), &filter.qos);
    let mut lines: Vec<HistoryLine> = answer.into_iter().map(HistoryLine::from).collect();
    if folds_arrays {
        lines = history::fold_arrays(lines);
    }
    // Each sort keeps the order of equal lines, so the first key is applied last.
    for key in sort_keys.iter().rev() {
        lines = sorted(lines, key);
    }
    if let Some(limit) = args.limit {
        lines.truncate(limit as usize);
    }
    Ok(Reply { answer: lines, warnings, coverage })
}

fn sorted(lines: Vec<HistoryLine>, key: &SortKey) -> Vec<HistoryLine> {
    let mut keyed: Vec<(Option<Cell>, HistoryLine)> =
        lines.into_iter().map(|line| ((key.column.cell)(&line), line)).collect();
    keyed.sort_by(|(a, _), (b, _)| Cell::order(a.as_ref(), b.as_ref(), key.direction));
    keyed.into_iter().map(|(_, line)| line).collect()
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

pub fn missing_nodes_warning(lines: &[HistoryLine]) -> Option<String> {
    let nodes: BTreeSet<String> = lines.iter().flat_map(HistoryLine::missing_nodes).collect();
    let list = hostlist::compress(&nodes.into_iter().collect::<Vec<String>>());
    (!list.is_empty()).then(|| format!("the figures lack records from {list}"))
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

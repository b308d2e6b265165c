//! `sgpu admin rejected`.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::print_line;
use crate::cli::flags::Output;
use crate::config::{BadArgument, Config};
use crate::model::{Coverage, RejectedId, RejectedRow};
use crate::render::{self, Format};
use crate::store::{DbLocation, Retried, Store};
use crate::sys::state_dir::COLLECTOR_FILE;

const READ_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// The database file [default: the store of this host's collector]
    #[arg(long, value_name = "FILE", global = true)]
    db: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Try to store rows again. Newer data is never overwritten, and a row that fails stays
    Retry(Selection),
    /// Delete rows permanently
    Delete(Selection),
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Selection {
    /// The rows' ids, as `sgpu admin rejected` lists them
    #[arg(value_name = "ID", value_delimiter = ',')]
    ids: Vec<RejectedId>,
    /// Every row that is set aside
    #[arg(long)]
    all: bool,
}

impl Selection {
    fn pick(&self, mut rows: Vec<RejectedRow>) -> Result<Vec<RejectedRow>> {
        if self.all {
            return Ok(rows);
        }
        let mut wanted: BTreeSet<RejectedId> = self.ids.iter().copied().collect();
        rows.retain(|row| wanted.remove(&row.id));
        if let Some(missing) = wanted.first() {
            bail!(
                "no row with the id {missing} is set aside, and nothing was changed: \
                 `sgpu admin rejected` lists the ids"
            );
        }
        Ok(rows)
    }
}

fn location(args: &Args, config: &Config) -> Result<DbLocation> {
    if let Some(file) = &args.db {
        return Ok(DbLocation::File(file.clone()));
    }
    let file = config.state_dir.join(COLLECTOR_FILE);
    ensure!(
        config.collector.database.is_some() || !matches!(file.try_exists(), Ok(false)),
        "only a collector sets rows aside, and this host has no {}: run this on the \
         collector's host",
        file.display()
    );
    DbLocation::of_collector(config)
}

fn count_rows(count: usize) -> String {
    if count == 1 { "1 row".to_owned() } else { format!("{count} rows") }
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    if args.action.is_some() && args.output.format() != Format::Table {
        return Err(BadArgument(
            "--json, --csv and -P only apply to the list of rows: leave them out".to_owned(),
        )
        .into());
    }
    let location = location(args, config)?;
    // Read-only first, so that a wrong path makes no new database.
    let reader = Store::open_read_only(&location)?;
    let rows = reader
        .read(READ_TIMEOUT, None, || reader.rejected())
        .with_context(|| format!("cannot read {location}"))?;
    drop(reader);
    match &args.action {
        None => args.output.print(config.timezone, &Coverage::default(), |printer| {
            render::views::rejected::print(printer, &rows)
        }),
        Some(action) if rows.is_empty() && action.is_for_all() => {
            print_line("No rows are set aside.")
        }
        Some(Action::Delete(selection)) => {
            let rows = selection.pick(rows)?;
            Store::open(&location, config.timezone)?.delete_rejected(&rows)?;
            print_line(&format!("Deleted {}.", count_rows(rows.len())))
        }
        Some(Action::Retry(selection)) => {
            let rows = selection.pick(rows)?;
            report(&Store::open(&location, config.timezone)?.retry_rejected(&rows)?)
        }
    }
}

impl Action {
    fn is_for_all(&self) -> bool {
        let (Self::Retry(selection) | Self::Delete(selection)) = self;
        selection.all
    }
}

fn report(outcomes: &[(RejectedId, Retried)]) -> Result<()> {
    let mut kept = 0;
    for (id, outcome) in outcomes {
        print_line(&match outcome {
            Retried::Stored => format!("Row {id} is stored."),
            Retried::Superseded => {
                format!("Row {id} is removed, because the store has the same or newer data.")
            }
            Retried::Kept(reason) => {
                kept += 1;
                format!("Row {id} stays: {reason}")
            }
        })?;
    }
    ensure!(
        kept == 0,
        "{} could not be stored: fix the cause and retry, or use `sgpu admin rejected delete`",
        count_rows(kept)
    );
    Ok(())
}

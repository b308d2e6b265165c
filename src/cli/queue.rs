//! `sgpu` with no command: Slurm's queue, joined with what the daemon measures.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;

use super::flags::{self, Filters, JobFilters, Output};
use super::warn;
use crate::config::Config;
use crate::model::query::RunFilter;
use crate::query::Source;
use crate::query::cluster::queue::{QueueQuery, queues};
use crate::render::views::queue::{self, LinePer};

#[derive(clap::Args)]
pub struct Args {
    /// Show every node, and every cluster in the config
    #[arg(short, long)]
    all: bool,
    /// Show one line for each user instead of each job
    #[arg(long, value_parser = ["user"])]
    by: Option<String>,
    /// Show the queue again at this interval
    #[arg(short, long, visible_alias = "iterate", value_name = "SECONDS")]
    #[arg(value_parser = flags::interval)]
    interval: Option<Duration>,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    job_filters: JobFilters,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let filter = args.job_filters.filter(args.filters.scope(&Source::Service(config))?, config)?;
    let Some(interval) = args.interval else { return show(args, &filter, config) };
    loop {
        match show(args, &filter, config) {
            // Slurm may be back by the next round.
            Err(error) if !error.is::<io::Error>() => warn([format!("{error:#}")]),
            shown => shown?,
        }
        // Every user shares Slurm's controller, so it is asked at most once a second.
        std::thread::sleep(interval.max(Duration::from_secs(1)));
    }
}

fn show(args: &Args, filter: &RunFilter, config: &Config) -> Result<()> {
    let everywhere = args.all || args.filters.every_cluster();
    let reply = queues(config, &QueueQuery { filter, everywhere })?;
    if args.interval.is_some() && io::stdout().is_terminal() {
        write!(io::stdout(), "\x1b[H\x1b[2J").and_then(|()| io::stdout().flush())?;
    }
    warn(reply.warnings);
    let line_per = if args.by.is_some() { LinePer::User } else { LinePer::Job };
    args.output.print(config.timezone, &reply.coverage, |printer| {
        queue::print(printer, &reply.answer, line_per)
    })
}

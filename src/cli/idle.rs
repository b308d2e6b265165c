//! `sgpu idle`.

use std::time::Duration;

use anyhow::Result;

use super::flags::{Database, Filters, Output, Window};
use super::{BadArgument, warn};
use crate::config::Config;
use crate::config::time_parse::WindowBounds;
use crate::model::query::{ActionsQuery, ReplayQuery, Scope};
use crate::model::{Millis, Span, UnixMs};
use crate::query::cluster::idle::idle_runs;
use crate::query::cluster::snapshot::ClusterSelection;
use crate::render::views::idle;
use crate::slurm::OverviewPurpose;
use crate::sys::clock;

const DEFAULT_WINDOW: Millis = Millis(7 * Millis::DAY.0);

#[derive(clap::Args)]
pub struct Args {
    /// Show what the idle policy would have done, by default in the last 7 days
    #[arg(long, group = "past")]
    replay: bool,
    /// Show the warnings and cancellations of the idle policy, with the evidence
    #[arg(long, group = "past")]
    acts: bool,
    /// With --acts or --replay, also show the jobs that were spared, and why
    #[arg(long, requires = "past")]
    spared: bool,
    /// Replay with warnings after this much idle time, such as 1h
    #[arg(long, value_name = "TIME", requires = "replay", value_parser = idle_time)]
    warn_after: Option<Duration>,
    /// Replay with cancellations after this much idle time, such as 2h
    #[arg(long, value_name = "TIME", requires = "replay", value_parser = idle_time)]
    cancel_after: Option<Duration>,
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    output: Output,
}

fn idle_time(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(text).map_err(|_| "give a time with its unit, such as 30m or 2h")
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let scope = args.filters.scope()?;
    let now = clock::wall();
    let WindowBounds { since, until } = args.window.read(now, config.timezone)?;
    if !args.replay && !args.acts {
        let is_past = since.or(until).is_some() || args.database.db.is_some();
        anyhow::ensure!(
            !is_past,
            BadArgument(
                "--since, --until and --db select past jobs, but `sgpu idle` shows the jobs that \
                 are idle now: add --replay or --acts"
                    .to_owned()
            )
        );
        return show_idle_now(args, &scope, config);
    }
    let source = args.database.source(config);
    let start = since.unwrap_or(until.unwrap_or(now) - DEFAULT_WINDOW);
    let window = Span::new(start, until.unwrap_or(UnixMs::NEVER));
    let warn_after = args.warn_after.map(Millis::from);
    let cancel_after = args.cancel_after.map(Millis::from);
    if let (Some(warn), Some(cancel)) = (args.warn_after, args.cancel_after)
        && cancel <= warn
    {
        anyhow::bail!(BadArgument(format!(
            "--cancel-after {} is not longer than --warn-after {}, and a job is always warned \
             before it is cancelled: give a longer --cancel-after",
            humantime::format_duration(cancel),
            humantime::format_duration(warn)
        )));
    }
    let mut reply = if args.acts {
        source.ask(&ActionsQuery { window, with_spared: args.spared })
    } else {
        source.ask(&ReplayQuery {
            scope: scope.clone(),
            window,
            warn_after,
            cancel_after,
            with_spared: args.spared,
        })
    }?;
    reply.answer.retain(|action| scope.has_job(&action.job));
    warn(reply.warnings);
    args.output.print(config.timezone, &reply.coverage, |printer| {
        idle::print_actions(printer, &reply.answer)
    })
}

fn show_idle_now(args: &Args, scope: &Scope, config: &Config) -> Result<()> {
    let selection = ClusterSelection {
        all: args.filters.every_cluster(),
        clusters: &scope.clusters,
        purpose: OverviewPurpose::ShowQueue,
    };
    let reply = idle_runs(config, scope, &selection)?;
    warn(reply.warnings);
    args.output
        .print(config.timezone, &reply.coverage, |printer| idle::print_now(printer, &reply.answer))
}

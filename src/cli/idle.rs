//! `sgpu idle`.

use std::collections::BTreeSet;

use anyhow::Result;

use super::flags::{Database, Filters, Output, Window};
use super::{BadArgument, warn};
use crate::config::Config;
use crate::config::time_parse::WindowBounds;
use crate::model::query::{ActionsQuery, ReplayQuery, Scope};
use crate::model::{Coverage, Millis, Span, UnixMs};
use crate::policy::idle::ReplayTotals;
use crate::query::cluster::idle::idle_runs;
use crate::query::cluster::snapshot::ClusterSelection;
use crate::render::views::{idle, idle_replay};
use crate::slurm::OverviewPurpose;
use crate::sys::clock;

const DEFAULT_WINDOW: Millis = Millis(7 * Millis::DAY.0);
const MAX_IDLE_TIME: Millis = Millis(36_525 * Millis::DAY.0);

#[derive(clap::Args)]
pub struct Args {
    /// Show what the idle policy would have done, by default in the last 7 days
    #[arg(long, group = "past")]
    replay: bool,
    /// Show the warnings and cancellations of the idle policy and the stalls, with the evidence
    #[arg(long, group = "past")]
    acts: bool,
    /// Show only the running jobs that hang while their GPUs read as busy
    #[arg(long, conflicts_with = "past")]
    stalled: bool,
    /// With --acts or --replay, also show the jobs that were spared, and why
    #[arg(long, requires = "past")]
    spared: bool,
    /// Replay with warnings after this much idle time, such as 1h. Give a list to compare times
    #[arg(long, value_name = "TIME", requires = "replay")]
    #[arg(value_parser = idle_time, value_delimiter = ',')]
    warn_after: Vec<Millis>,
    /// Replay with cancellations after this much idle time, such as 2h, or compare 2h,4h,8h
    #[arg(long, value_name = "TIME", requires = "replay")]
    #[arg(value_parser = idle_time, value_delimiter = ',')]
    cancel_after: Vec<Millis>,
    /// Show only the totals of the replay, as a comparison of several times does
    #[arg(long, requires = "replay", conflicts_with_all = ["acts", "spared"])]
    totals: bool,
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    window: Window,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    output: Output,
}

fn idle_time(text: &str) -> Result<Millis, &'static str> {
    let time = humantime::parse_duration(text).map(Millis::from);
    let time = time.map_err(|_| "give a time with its unit, such as 30m or 2h")?;
    if time > MAX_IDLE_TIME { Err("give a time of at most 100 years") } else { Ok(time) }
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let scope = args.filters.scope(&args.database.source(config))?;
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
    args.filters.warn_of_unknown_names(&args.database.source(config), &[]);
    let start = since.unwrap_or(until.unwrap_or(now) - DEFAULT_WINDOW);
    let window = Span::new(start, until.unwrap_or(UnixMs::NEVER));
    if args.replay {
        return show_replay(args, &scope, window, config);
    }
    let query = ActionsQuery { window, with_spared: args.spared, with_stalls_and_dry_runs: true };
    let mut reply = args.database.source(config).ask(&query)?;
    reply.answer.retain(|action| scope.has_job(&action.job));
    warn(reply.warnings);
    args.output.print(config.timezone, &reply.coverage, |printer| {
        idle::print_actions(printer, &reply.answer)
    })
}

/// Gives a query for each pair of the given times in which the warning comes first.
fn replay_queries(args: &Args, scope: &Scope, window: Span) -> Result<Vec<ReplayQuery>> {
    let choices = |times: &[Millis]| -> BTreeSet<Option<Millis>> {
        if times.is_empty() { [None].into() } else { times.iter().copied().map(Some).collect() }
    };
    if let (Some(warn), Some(cancel)) =
        (args.warn_after.iter().min(), args.cancel_after.iter().max())
        && cancel <= warn
    {
        anyhow::bail!(BadArgument(format!(
            "--cancel-after {} is not longer than --warn-after {}, and a job is always warned \
             before it is cancelled: give a longer --cancel-after",
            humantime::format_duration(cancel.to_duration()),
            humantime::format_duration(warn.to_duration())
        )));
    }
    let mut queries = Vec::new();
    for warn_after in choices(&args.warn_after) {
        for cancel_after in choices(&args.cancel_after) {
            if warn_after.zip(cancel_after).is_none_or(|(warn, cancel)| warn < cancel) {
                queries.push(ReplayQuery {
                    scope: scope.clone(),
                    window,
                    warn_after,
                    cancel_after,
                    with_spared: args.spared,
                });
            }
        }
    }
    Ok(queries)
}

/// Each pair of times is a query of its own, so that it gets a query's whole time limit.
fn show_replay(args: &Args, scope: &Scope, window: Span, config: &Config) -> Result<()> {
    let is_comparison = args.warn_after.len() > 1 || args.cancel_after.len() > 1;
    anyhow::ensure!(
        !(is_comparison && args.spared),
        BadArgument(
            "a comparison shows only totals, so --spared has no jobs to add to: give one time \
             for --warn-after and one for --cancel-after"
                .to_owned()
        )
    );
    let source = args.database.source(config);
    let mut totals = Vec::new();
    let mut actions = Vec::new();
    let mut warnings = Vec::new();
    let mut coverage = Coverage::default();
    for query in replay_queries(args, scope, window)? {
        let reply = source.ask(&query)?;
        (actions, coverage) = (reply.answer, reply.coverage);
        actions.retain(|action| scope.has_job(&action.job));
        totals.push(ReplayTotals::of(&query, &actions));
        for warning in reply.warnings {
            if !warnings.contains(&warning) {
                warnings.push(warning);
            }
        }
    }
    if totals.iter().any(|totals| totals.saved_gpu_time.is_none()) {
        let warning = "the service that answered runs an older sgpu, which does not say what \
            the jobs did next: upgrade it to get all the totals";
        warnings.push(warning.to_owned());
    }
    warn(warnings);
    args.output.print(config.timezone, &coverage, |printer| {
        if is_comparison || args.totals {
            idle_replay::print_totals(printer, &totals)
        } else {
            idle_replay::print_actions_and_totals(printer, &actions, &totals)
        }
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
    args.output.print(config.timezone, &reply.coverage, |printer| {
        if args.stalled {
            idle::print_stalled(printer, &reply.answer.stalled)
        } else {
            idle::print_now(printer, &reply.answer)
        }
    })
}

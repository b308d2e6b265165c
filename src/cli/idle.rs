//! `sgpu idle`.

use anyhow::Result;

use super::flags::{Database, Filters, Output, Window};
use super::queue::could_land;
use super::survey::{ClusterSelection, survey};
use super::{BadArgument, warn};
use crate::api::client::Source;
use crate::config::Config;
use crate::model::action::ActionKind;
use crate::model::query::{ActionsQuery, ReplayQuery, Scope};
use crate::model::{Millis, NodeStatus, Span, UnixMs};
use crate::query::idle::rules;
use crate::render::views::idle::{self, IdleLine};
use crate::slurm::SlurmNode;
use crate::sys::clock;

/// Less is a pause between two kernels.
const LEAST: Millis = Millis::seconds(10);
const DEFAULT_WINDOW: Millis = Millis(7 * Millis::DAY.0);

#[derive(clap::Args)]
pub struct Args {
    /// What the idle rules would have done, by default in the last 7 days
    #[arg(long, group = "past")]
    replay: bool,
    /// What they have done, with the evidence
    #[arg(long, group = "past")]
    acts: bool,
    /// With --acts or --replay, also the jobs that were spared, and why
    #[arg(long, requires = "past")]
    spared: bool,
    /// Replay with this rule, such as 1h
    #[arg(long, value_name = "TIME", requires = "replay", value_parser = humantime::parse_duration)]
    warn_after: Option<std::time::Duration>,
    /// Replay with this rule, such as 2h
    #[arg(long, value_name = "TIME", requires = "replay", value_parser = humantime::parse_duration)]
    cancel_after: Option<std::time::Duration>,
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
    let (scope, now) = (args.filters.scope()?, clock::wall());
    let (since, until) = args.window.read(now, config.timezone)?;
    if !args.replay && !args.acts {
        let is_past = since.or(until).is_some() || args.database.db.is_some();
        anyhow::ensure!(
            !is_past,
            BadArgument("a window or --db needs --replay or --acts".to_owned())
        );
        return held_now(args, &scope, config);
    }
    let (source, window) = (
        args.database.source(config),
        Span::new(
            since.unwrap_or(until.unwrap_or(now) - DEFAULT_WINDOW),
            until.unwrap_or(UnixMs::NEVER),
        ),
    );
    let (warn_after, cancel_after) =
        (args.warn_after.map(Millis::from), args.cancel_after.map(Millis::from));
    anyhow::ensure!(
        warn_after.zip(cancel_after).is_none_or(|(warn, cancel)| warn < cancel),
        BadArgument("--cancel-after must be longer than --warn-after".to_owned())
    );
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
    reply.answer.retain(|act| scope.has_job(&act.job));
    warn(reply.warnings);
    args.output.print(config.timezone, &reply.coverage, |printer| {
        idle::print_actions(printer, &reply.answer)
    })
}

fn held_now(args: &Args, scope: &Scope, config: &Config) -> Result<()> {
    let survey = survey(
        config,
        &ClusterSelection {
            all: args.filters.every_cluster(),
            clusters: &scope.clusters,
            to_submit: false,
        },
    )?;
    anyhow::ensure!(
        survey.clusters.iter().any(|cluster| !cluster.live.nodes.is_empty()),
        "no daemon reports, so nothing is known to be idle\n{}",
        survey.warnings.join("\n")
    );
    let (mut lines, now) = (Vec::new(), clock::wall());
    for cluster in &survey.clusters {
        for run in
            cluster.live.runs.iter().map(|each| &each.run).filter(|run| scope.has_job(&run.job))
        {
            let reports = cluster.live.nodes.iter().filter(|report| {
                run.recorded_nodes.contains(&report.node)
                    && scope.has_node(&report.cluster, &report.node)
            });
            let zero = reports
                .filter_map(|report| report.status.as_ref())
                .flat_map(NodeStatus::devices)
                .filter_map(|gpu| {
                    Some(
                        gpu.zero_for?.min(
                            gpu.holders
                                .iter()
                                .find(|holder| holder.raw_id == run.job.raw_id)?
                                .running_for,
                        ),
                    )
                });
            let zero: Vec<Millis> = zero.filter(|time| *time >= LEAST).collect();
            if zero.is_empty() {
                continue;
            }
            let nodes: Vec<&SlurmNode> = cluster
                .slurm
                .nodes
                .iter()
                .filter(|node| run.recorded_nodes.contains(&node.name))
                .collect();
            let waiting = cluster.slurm.jobs.iter().filter(|job| {
                job.waits_for_gpus() && nodes.iter().any(|node| could_land(job, node))
            });
            let waiting = (!nodes.is_empty()).then(|| waiting.map(|job| job.tasks).sum());
            let rules = rules(config.idle.of(run.job.partition.as_deref()))?;
            lines.push(IdleLine {
                is_exempt: rules.exempts(&run.job, run.recorded_nodes.iter()),
                spared: None,
                run: run.clone(),
                zero,
                waiting,
                now,
            });
        }
    }
    lines.sort_by_key(|line| std::cmp::Reverse(line.gpu_time()));
    let mut warnings = survey.warnings;
    for warning in add_reasons_for_sparing(&mut lines, config) {
        if !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }
    warn(warnings);
    args.output.print(config.timezone, &survey.coverage, |printer| idle::print_now(printer, &lines))
}

/// Gives the warnings that came with the policy's record.
fn add_reasons_for_sparing(lines: &mut [IdleLine], config: &Config) -> Vec<String> {
    let since = lines.iter().map(IdleLine::zero_since).min().unwrap_or(UnixMs::NEVER);
    let question = ActionsQuery { window: Span::new(since, UnixMs::NEVER), with_spared: true };
    let reply = match Source::Service(config).ask(&question) {
        Ok(reply) => reply,
        Err(error) => return vec![format!("cannot tell which jobs are spared: {error:#}")],
    };
    for line in lines {
        let run = &line.run;
        let mut newest_first = reply.answer.iter().rev();
        let last = newest_first.find(|act| act.cluster == run.cluster && act.job.may_be(&run.job));
        line.spared = last
            .filter(|act| act.kind == ActionKind::Spared && act.at >= line.zero_since())
            .cloned();
    }
    reply.warnings
}

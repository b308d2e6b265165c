//! `sgpu job`.

use anyhow::Result;

use super::flags::{self, Database, Output};
use super::{history, warn};
use crate::api::{JobQuestion, JobRun};
use crate::config::Config;
use crate::model::{Finding, RunDetail};
use crate::output::history::Line;
use crate::output::job;

#[derive(clap::Args)]
pub struct Args {
    /// 123, a task 123_4 or a component 123+1. An array's id gives all its tasks
    #[arg(required = true, value_parser = flags::job_ids)]
    id: Vec<flags::JobIds>,
    /// Only on these clusters
    #[arg(short = 'M', long, value_delimiter = ',', alias = "cluster", value_name = "CLUSTER")]
    clusters: Vec<String>,
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let ids = flags::all_ids(&args.id);
    let reply = args
        .database
        .source(config)
        .ask(&JobQuestion { jobs: ids.clone(), clusters: args.clusters.clone() })?;
    let lines: Vec<Line> = reply.answer.iter().map(|run| run.detail.run.clone().into()).collect();
    let absent = ids.iter().filter(|id| !lines.iter().any(|line| line.run.job.goes_by(**id)));
    let absent =
        absent.map(|id| format!("no record of job {id}: sgpu records a job  once it holds a GPU"));
    warn(absent.chain(reply.warnings).chain(history::missing_nodes(&lines)));
    let runs: Vec<(RunDetail, Vec<Finding>)> =
        reply.answer.into_iter().map(|JobRun { detail, findings }| (detail, findings)).collect();
    args.output.print(config.timezone, &reply.coverage, |printer| job::print(printer, &runs))
}

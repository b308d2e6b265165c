//! `sgpu job`.

use std::io::{self, Write};

use anyhow::Result;

use super::flags::{self, Database, Output};
use super::history::MissingNodes;
use super::warn;
use crate::config::Config;
use crate::model::query::{JobQuery, JobRun};
use crate::model::{Finding, RunDetail, TimelineMetrics};
use crate::render::views::history::HistoryLine;
use crate::render::views::job;
use crate::slurm::js1;

#[derive(clap::Args)]
pub struct Args {
    /// The job: 123, a task 123_4, a component 123+1 or a SLUID. An array's id gives all its tasks
    #[arg(required = true, value_parser = flags::job_ids)]
    id: Vec<flags::JobIds>,
    /// Only on these clusters
    #[arg(short = 'M', long, value_delimiter = ',', alias = "cluster", value_name = "CLUSTER")]
    clusters: Vec<String>,
    /// Print Jobstats' summary of the newest run, for AdminComment
    #[arg(long, conflicts_with_all = ["json", "csv", "parsable2"])]
    js1: bool,
    #[command(flatten)]
    database: Database,
    #[command(flatten)]
    output: Output,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let ids = flags::all_ids(&args.id, config)?;
    let query = JobQuery {
        jobs: ids.clone(),
        clusters: args.clusters.clone(),
        metrics: TimelineMetrics::UtilizationAndMemory,
        ..JobQuery::default()
    };
    let source = args.database.source(config);
    let mut reply = source.all_rows(&query)?;
    reply.answer.reverse();
    let lines: Vec<HistoryLine> =
        reply.answer.iter().map(|run| run.detail.run.clone().into()).collect();
    let absent = ids.iter().filter(|id| !lines.iter().any(|line| line.run.job.has_id(**id)));
    let absent =
        absent.map(|id| format!("no record of job {id}: sgpu records a job once it holds a GPU"));
    warn(absent.chain(reply.warnings).chain(MissingNodes::of(&lines).warning()));
    if args.js1 {
        for id in &ids {
            let run = reply.answer.iter().rfind(|run| run.detail.run.job.has_id(*id));
            writeln!(
                io::stdout(),
                "{}",
                run.map_or(Ok("JS1:None".to_owned()), |run| js1::write(&run.detail))?
            )?;
        }
        return Ok(());
    }
    let runs: Vec<(RunDetail, Vec<Finding>)> =
        reply.answer.into_iter().map(|JobRun { detail, findings }| (detail, findings)).collect();
    args.output.print(config.timezone, &reply.coverage, |printer| job::print(printer, &runs))
}

//! `sgpu doctor`.

mod collector;
mod daemon;
mod mail;
mod slurm;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::flags::{self, Output};
use crate::api::GpusQuestion;
use crate::api::client::Source;
use crate::config::Config;
use crate::exec;
use crate::model::{Coverage, NodeReport, NodeStatus};
use crate::output::doctor::{self, Check, Verdict};
use crate::slurm::conf::Conf;
use crate::slurm::{Client, Hooks};

const DEADLINE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// Have the running daemon or collector send a test mail (root only)
    #[arg(long, value_name = "ADDRESS")]
    test_mail: Option<lettre::Address>,
    #[command(flatten)]
    output: Output,
}

/// What is fine; None if there is nothing to check. An error names the fix.
type Outcome = Result<Option<String>>;

struct Doctor<'a> {
    config: &'a Config,
    test_mail: Option<&'a lettre::Address>,
    daemon: Result<(String, NodeStatus)>,
    hooks: Result<Hooks>,
    /// Slurm gives it GPUs, or it has some.
    is_node: bool,
    /// Of a host that runs jobs, with GPUs or not.
    slurm_gpus: Option<usize>,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let daemon =
        Source::Service(config).ask(&GpusQuestion { scope: None }).and_then(|mut reply| {
            let NodeReport { node, status, .. } = reply
                .answer
                .pop()
                .context("the daemon has recorded nothing yet: look at its log")?;
            Ok((node, status.unwrap_or_default()))
        });
    let conf = Conf::of(&config.slurm).unwrap_or_default();
    let name = flags::slurm_node(config, &conf)?;
    let slurm_gpus = name.map(|node| conf.gres(&node, None).gpus.len());
    let has_gpus = slurm_gpus > Some(0) || Path::new("/dev/nvidia0").exists();
    let is_node = has_gpus
        || config.collector.urls().is_empty()
        || daemon.as_ref().is_ok_and(|(_, status)| !status.gpus.is_empty());
    let doctor = Doctor {
        config,
        test_mail: args.test_mail.as_ref(),
        daemon,
        hooks: Client::new(&config.slurm, DEADLINE).hooks(),
        is_node,
        slurm_gpus,
    };

    type Test = fn(&Doctor) -> Outcome;
    let tests: [(&str, Test); 13] = [
        ("daemon", |own| own.daemon()),
        ("driver", |own| own.driver()),
        ("slurm", |own| own.slurm()),
        ("hooks_wired", |own| own.wired()),
        ("prolog_flags", |own| own.flags()),
        ("hooks_firing", |own| own.firing()),
        ("gpu_map", |own| own.gpu_map()),
        ("disk", |own| own.disk()),
        ("clock", |own| own.clock()),
        ("munge", |own| own.munge()),
        ("collector", |own| own.collector()),
        ("containers", |own| own.containers()),
        ("mail", |own| own.mail()),
    ];
    let check = |(name, test): (&'static str, Test)| match test(&doctor) {
        Ok(Some(detail)) => Check { name, verdict: Verdict::Fine, detail },
        Ok(None) => Check {
            name,
            verdict: Verdict::Skipped,
            detail: "nothing to check here, or not yet".to_owned(),
        },
        Err(error) => Check { name, verdict: Verdict::Fault, detail: format!("{error:#}") },
    };
    let checks: Vec<Check> = std::thread::scope(|threads| {
        tests.map(|each| threads.spawn(move || check(each))).map(exec::joined).into()
    });
    args.output
        .print(config.timezone, &Coverage::default(), |printer| doctor::print(printer, &checks))?;
    let faults: Vec<&str> = checks
        .iter()
        .filter(|check| check.verdict == Verdict::Fault)
        .map(|check| check.name)
        .collect();
    ensure!(faults.is_empty(), "there are faults in: {}", faults.join(", "));
    Ok(())
}

impl Doctor<'_> {
    fn status(&self) -> Option<&NodeStatus> {
        self.daemon.as_ref().ok().map(|(_, status)| status)
    }

    /// What the daemon says of one part.
    fn told(&self, part: &str, fine: &str) -> Outcome {
        let Some(status) = self.status() else { return Ok(None) };
        let faults: Vec<&str> = status
            .faults
            .iter()
            .filter(|(own, _)| own == part)
            .map(|(_, fault)| fault.as_str())
            .collect();
        ensure!(faults.is_empty(), "{}", faults.join(". "));
        Ok(Some(fine.to_owned()))
    }
}

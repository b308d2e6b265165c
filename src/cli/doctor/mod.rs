//! `sgpu doctor`.

mod collector;
mod daemon;
mod mail;
mod slurm;

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::flags::Output;
use crate::config::Config;
use crate::model::{Coverage, GresConf, NodeReport, NodeStatus};
use crate::render::views::doctor::{self, Check, Verdict};
use crate::slurm::conf::SlurmConf;
use crate::slurm::{HookSettings, SlurmClient};
use crate::sys::exec;

const DEADLINE: Duration = Duration::from_secs(5);
/// A live view gives up on the daemon within a second, but on a busy node a slow answer is no fault.
const DAEMON_DEADLINE: Duration = Duration::from_secs(15);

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
    /// None for a daemon that has recorded nothing, as on a login host.
    daemon: Result<Option<NodeReport>>,
    hooks: Result<HookSettings>,
    /// It has GPUs, by Slurm or by its devices, or nothing shows that it is another kind of host.
    is_node: bool,
    /// Of a host that runs jobs, with GPUs or not.
    gres: Option<GresConf>,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let conf = SlurmConf::of(&config.slurm).unwrap_or_default();
    let name = crate::query::cluster::snapshot::slurm_node(config, &conf)?;
    let gres = name.map(|node| conf.gres(&node, None));
    let expected_gpus = gres.as_ref().map_or(0, |gres| gres.gpus.len());
    let daemon = daemon::ask(config, expected_gpus);
    let hooks = SlurmClient::new(&config.slurm, DEADLINE).hooks();
    let mut doctor =
        Doctor { config, test_mail: args.test_mail.as_ref(), daemon, hooks, is_node: false, gres };
    doctor.is_node = doctor.slurm_gpus() > Some(0)
        || Path::new("/dev/nvidia0").exists()
        || doctor.status().is_some_and(|status| !status.gpus.is_empty())
        || (config.collector.urls().is_empty() && doctor.gres.is_none());

    type Test = fn(&Doctor) -> Outcome;
    let tests: [(&str, Test); 14] = [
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
        ("agreement", |own| own.agreement()),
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
        self.report()?.status.as_ref()
    }

    fn report(&self) -> Option<&NodeReport> {
        self.daemon.as_ref().ok()?.as_ref()
    }

    /// None on a host that runs no jobs.
    fn slurm_gpus(&self) -> Option<usize> {
        self.gres.as_ref().map(|gres| gres.gpus.len())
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

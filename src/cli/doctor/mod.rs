//! `sgpu doctor`.

mod billing;
mod collector;
mod daemon;
mod mail;
mod notify;
mod slurm;

use std::time::Duration;

use anyhow::{Result, ensure};

use super::flags::Output;
use crate::config::Config;
use crate::gpu;
use crate::model::{Coverage, GresConf, NodeReport, NodeStatus};
use crate::render::views::doctor::{self, Check, Verdict};
use crate::slurm::conf::SlurmConf;
use crate::slurm::{HookSettings, SlurmClient};
use crate::sys::exec;

const DEADLINE: Duration = Duration::from_secs(5);
/// A live view waits only a second for the daemon. The doctor waits longer, because a slow answer
/// on a busy node is not a fault.
const DAEMON_DEADLINE: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Args {
    /// Have the running daemon or collector send a test mail (root only)
    #[arg(long, value_name = "ADDRESS")]
    test_mail: Option<lettre::Address>,
    /// Have the running daemon or collector send a test notification (root only)
    #[arg(long)]
    test_notify: bool,
    #[command(flatten)]
    output: Output,
}

/// The result of one check. Some text says what is fine, None means that there is nothing to check,
/// and an error says how to fix a fault.
type Outcome = Result<Option<String>>;

/// The facts about this host that the checks share.
struct Doctor<'a> {
    config: &'a Config,
    test_mail: Option<&'a lettre::Address>,
    test_notify: bool,
    /// The daemon's report. It is None if the daemon has recorded nothing, as on a login host.
    daemon: Result<Option<NodeReport>>,
    hooks: Result<HookSettings>,
    /// True if Slurm or the devices show GPUs here, or if nothing shows that this is another kind
    /// of host.
    is_node: bool,
    /// This host's GPUs in Slurm. It is None on a host that runs no jobs.
    gres: Option<GresConf>,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let conf = SlurmConf::of(&config.slurm).unwrap_or_default();
    let name = crate::query::cluster::snapshot::slurm_node(config, &conf)?;
    let gres = name.map(|node| conf.gres(&node, None));
    let expected_gpus = gres.as_ref().map_or(0, |gres| gres.gpus.len());
    let daemon = daemon::ask(config, expected_gpus);
    let hooks = SlurmClient::new(&config.slurm, DEADLINE).hooks();
    let mut doctor = Doctor {
        config,
        test_mail: args.test_mail.as_ref(),
        test_notify: args.test_notify,
        daemon,
        hooks,
        is_node: false,
        gres,
    };
    doctor.is_node = doctor.slurm_gpus() > Some(0)
        || gpu::machine_has_gpus()
        || doctor.status().is_some_and(|status| !status.gpus.is_empty())
        || (config.collector.urls().is_empty() && doctor.gres.is_none());

    type CheckFn = fn(&Doctor) -> Outcome;
    let tests: [(&str, CheckFn); 16] = [
        ("daemon", |doctor| doctor.daemon()),
        ("driver", |doctor| doctor.driver()),
        ("slurm", |doctor| doctor.slurm()),
        ("hooks_wired", |doctor| doctor.wired()),
        ("prolog_flags", |doctor| doctor.flags()),
        ("hooks_firing", |doctor| doctor.firing()),
        ("gpu_map", |doctor| doctor.gpu_map()),
        ("disk", |doctor| doctor.disk()),
        ("clock", |doctor| doctor.clock()),
        ("munge", |doctor| doctor.munge()),
        ("collector", |doctor| doctor.collector()),
        ("containers", |doctor| doctor.containers()),
        ("mail", |doctor| doctor.mail()),
        ("agreement", |doctor| doctor.agreement()),
        ("notify", |doctor| doctor.notify()),
        ("billing", |doctor| doctor.billing()),
    ];
    let check = |(name, test): (&'static str, CheckFn)| match test(&doctor) {
        Ok(Some(detail)) => Check { name, verdict: Verdict::Fine, detail },
        Ok(None) => Check {
            name,
            verdict: Verdict::Skipped,
            detail: "nothing to check here, or not yet".to_owned(),
        },
        Err(error) => Check { name, verdict: Verdict::Fault, detail: format!("{error:#}") },
    };
    let checks: Vec<Check> = std::thread::scope(|threads| {
        tests.map(|test| threads.spawn(move || check(test))).map(exec::joined).into()
    });
    args.output
        .print(config.timezone, &Coverage::default(), |printer| doctor::print(printer, &checks))?;
    let faults: Vec<String> = checks
        .iter()
        .filter(|check| check.verdict == Verdict::Fault)
        .map(|check| check.shown_name(&args.output.format()))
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

    /// Fails with the faults that the daemon reports for one of its components.
    fn daemon_faults(&self, part: &str, fine: &str) -> Outcome {
        let Some(status) = self.status() else { return Ok(None) };
        let faults: Vec<&str> = status
            .faults
            .iter()
            .filter(|(name, _)| name == part)
            .map(|(_, fault)| fault.as_str())
            .collect();
        ensure!(faults.is_empty(), "{}", faults.join(". "));
        Ok(Some(fine.to_owned()))
    }
}

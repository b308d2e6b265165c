//! Reads a cluster's queue, nodes and reservations in a fixed number of calls.
//! The cluster is the local one, one that `--clusters` reaches, or one that ssh reaches.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::client::{
    OUTPUT_VARIABLES, SlurmClient, SlurmCommand, UNSET_VARIABLE_PREFIXES, new_token,
};
use super::exclusive::{self, KeptFor};
use super::reservations::{self, Reservation};
use super::{QueueJob, SlurmNode, call_log, nodes, queue};
use crate::config::Cluster;
use crate::sys::exec;

#[derive(Debug, Default)]
pub struct Overview {
    pub jobs: Vec<Arc<QueueJob>>,
    pub nodes: Vec<SlurmNode>,
    pub reservations: Vec<Reservation>,
    /// The nodes that only some users' jobs may share now.
    pub kept_nodes: BTreeMap<String, KeptFor>,
    /// What the remote host's sgpu printed, if the cluster is reached by ssh and has sgpu.
    pub live: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum OverviewPurpose {
    ShowQueue,
    /// The overview leaves out the partitions that the caller cannot use, and adds the reservations
    /// and the nodes that are kept for one user.
    SubmitJob,
}

/// The hidden command with which an sgpu gives its live readings to another.
pub const LIVE_COMMAND: &str = "live-readings";

/// The commands that make up an overview.
struct OverviewCommands {
    queue: SlurmCommand,
    nodes: SlurmCommand,
    reservations: SlurmCommand,
    kept_nodes: SlurmCommand,
    /// If false, `kept_nodes` is not run, and `reservations` only if a node is reserved.
    to_submit: bool,
}

impl SlurmClient {
    pub fn overview(
        &self,
        cluster: Option<&Cluster>,
        purpose: OverviewPurpose,
    ) -> Result<Overview> {
        let to_submit = purpose == OverviewPurpose::SubmitJob;
        let mut commands = OverviewCommands {
            queue: queue::request(&["--all"]),
            nodes: nodes::request(if to_submit { &[] } else { &["--all"] }),
            reservations: reservations::request(),
            kept_nodes: exclusive::request(),
            to_submit,
        };
        if let Some(cluster) = cluster {
            if let Some(host) = &cluster.ssh {
                return self.overview_over_ssh(host, cluster, &commands);
            }
            let OverviewCommands { queue, nodes, reservations, kept_nodes, .. } = &mut commands;
            for command in [queue, nodes, reservations, kept_nodes] {
                command.arguments.insert(0, format!("--clusters={}", cluster.name));
            }
        }
        self.overview_in_parallel(&commands)
    }

    fn overview_in_parallel(&self, commands: &OverviewCommands) -> Result<Overview> {
        let read_reservations = || self.send(&commands.reservations, reservations::read);
        let read_kept_nodes = || self.send(&commands.kept_nodes, exclusive::read);
        std::thread::scope(|threads| {
            let nodes = threads.spawn(|| self.send(&commands.nodes, nodes::read));
            let reservations = commands.to_submit.then(|| threads.spawn(read_reservations));
            let kept_nodes = commands.to_submit.then(|| threads.spawn(read_kept_nodes));
            let jobs = self.send(&commands.queue, queue::read)?;
            let nodes = exec::joined(nodes)?;
            let reservations = match reservations {
                Some(thread) => exec::joined(thread)?,
                // If the call fails, which is logged, a reserved node counts as wholly reserved.
                None if nodes.iter().any(|node| node.only_reserved) => {
                    read_reservations().unwrap_or_default()
                }
                None => Vec::new(),
            };
            let kept_nodes = match kept_nodes {
                Some(thread) => exec::joined(thread)?,
                None => BTreeMap::new(),
            };
            Ok(Overview { jobs, nodes, reservations, kept_nodes, live: None })
        })
    }

    fn overview_over_ssh(
        &self,
        host: &str,
        cluster: &Cluster,
        commands: &OverviewCommands,
    ) -> Result<Overview> {
        let mut to_run = vec![&commands.queue, &commands.nodes];
        if commands.to_submit {
            to_run.extend([&commands.reservations, &commands.kept_nodes]);
        }
        let summaries: Vec<String> = to_run.iter().map(|command| command.summary()).collect();
        let summary = format!("{} (over ssh to {host})", summaries.join("; "));
        let outputs = call_log::timed(&summary, || self.run_over_ssh(host, cluster, &to_run))?;

        let mut outputs = outputs.into_iter();
        let mut next_output = || outputs.next().unwrap_or_default();
        let mut overview = Overview {
            jobs: queue::read(&commands.queue, &mut next_output().as_bytes())?,
            nodes: nodes::read(&commands.nodes, &mut next_output().as_bytes())?,
            ..Overview::default()
        };
        if commands.to_submit {
            overview.reservations =
                reservations::read(&commands.reservations, &mut next_output().as_bytes())?;
            overview.kept_nodes =
                exclusive::read(&commands.kept_nodes, &mut next_output().as_bytes())?;
        }
        overview.live = Some(next_output()).filter(|text| !text.trim().is_empty());
        Ok(overview)
    }

    /// Returns the output of each command, and then that of the remote sgpu. It uses one
    /// connection, with the user's own ssh settings. The remote host needs nothing but Slurm.
    fn run_over_ssh(
        &self,
        host: &str,
        cluster: &Cluster,
        commands: &[&SlurmCommand],
    ) -> Result<Vec<String>> {
        let separator = new_token();
        let script = remote_script(cluster, commands, &separator);
        let mut ssh = Command::new("ssh");
        // Batch mode refuses an unknown host key, where ssh would otherwise ask.
        ssh.args(["-T", "-o", "BatchMode=yes", "--", host]);
        ssh.args(["sh", "-c", &shell_words::quote(&script)]);
        let output =
            exec::run(ssh, self.timeout).with_context(|| format!("try `ssh {host} squeue`"))?;
        // A login script may print before the first separator.
        let outputs: Vec<String> =
            output.split(&format!("{separator}\n")).skip(1).map(str::to_owned).collect();
        if outputs.len() != commands.len() + 1 {
            bail!("{host} did not run the commands: try `ssh {host} squeue`");
        }
        Ok(outputs)
    }
}

/// The script prints `separator` on a line of its own before each command's output.
fn remote_script(cluster: &Cluster, commands: &[&SlurmCommand], separator: &str) -> String {
    let separator = shell_words::quote(separator);
    let prefixes = UNSET_VARIABLE_PREFIXES.join("|");
    let settings = OUTPUT_VARIABLES.map(|(name, value)| format!("{name}={value}")).join(" ");
    let mut script = vec![
        format!("for name in $(env | grep -Eo '^({prefixes})[A-Z_]*'); do unset $name; done"),
        format!("export {settings}"),
    ];
    if let Some(folder) = &cluster.bin_dir {
        script.push(format!("PATH={}:$PATH", shell_words::quote(folder)));
    }
    for SlurmCommand { program, arguments, .. } in commands {
        let arguments = shell_words::join(arguments);
        script.push(format!("echo {separator}; {program} {arguments} || exit"));
    }
    script.push(format!("echo {separator}; sgpu {LIVE_COMMAND} 2>/dev/null; exit 0"));
    script.join("; ")
}

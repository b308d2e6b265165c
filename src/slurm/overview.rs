//! A cluster's queue, nodes and reservations in a fixed number of calls: here, through `-M`, or over ssh.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::client::{MEDDLING, SETTINGS, SlurmClient, SlurmCommand, new_token};
use super::exclusive::{self, KeptFor};
use super::reservations::{self, Reservation};
use super::{QueueJob, SlurmNode, nodes, queue};
use crate::config::Cluster;
use crate::sys::exec;

#[derive(Debug, Default)]
pub struct Overview {
    pub jobs: Vec<Arc<QueueJob>>,
    pub nodes: Vec<SlurmNode>,
    pub reservations: Vec<Reservation>,
    /// The nodes that only some users' jobs may share now.
    pub kept_nodes: BTreeMap<String, KeptFor>,
    /// What the far side's own sgpu printed, if it has one.
    pub live: Option<String>,
}

/// The hidden command with which an sgpu gives its live readings to another.
pub const LIVE_COMMAND: &str = "live-readings";

impl SlurmClient {
    /// `to_submit` leaves out the partitions that the caller cannot use, and adds the reservations
    /// and the nodes that are kept for one user.
    pub fn overview(&self, cluster: Option<&Cluster>, to_submit: bool) -> Result<Overview> {
        let mut requests = vec![
            queue::request(&["--all"]),
            nodes::request(if to_submit { &[] } else { &["--all"] }),
        ];
        if to_submit {
            requests.extend([reservations::request(), exclusive::request()]);
        }
        if let Some(cluster @ Cluster { ssh: Some(host), .. }) = cluster {
            let mut outputs = self.over_ssh(host, cluster, &requests)?;
            return Ok(Overview {
                live: outputs.pop().filter(|text| !text.trim().is_empty()),
                jobs: queue::read(&requests[0], &mut outputs[0].as_bytes())?,
                nodes: nodes::read(&requests[1], &mut outputs[1].as_bytes())?,
                reservations: outputs.get(2).map_or(Ok(Vec::new()), |text| {
                    reservations::read(&requests[2], &mut text.as_bytes())
                })?,
                kept_nodes: outputs.get(3).map_or(Ok(BTreeMap::new()), |text| {
                    exclusive::read(&requests[3], &mut text.as_bytes())
                })?,
            });
        }
        if !to_submit {
            // It is sent only if a node turns out to be reserved.
            requests.push(reservations::request());
        }
        for request in &mut requests {
            request
                .arguments
                .splice(..0, cluster.map(|cluster| format!("--clusters={}", cluster.name)));
        }
        let ask_reservations = || self.send(&requests[2], reservations::read);
        std::thread::scope(|threads| {
            let nodes = threads.spawn(|| self.send(&requests[1], nodes::read));
            let reservations = to_submit.then(|| threads.spawn(ask_reservations));
            let kept_nodes = requests
                .get(3)
                .map(|request| threads.spawn(|| self.send(request, exclusive::read)));
            let jobs = self.send(&requests[0], queue::read)?;
            let nodes = exec::joined(nodes)?;
            let reservations = match reservations {
                Some(asking) => exec::joined(asking)?,
                // Without an answer, a reserved node simply counts as wholly reserved.
                None if nodes.iter().any(|node| node.only_reserved) => {
                    ask_reservations().unwrap_or_default()
                }
                None => Vec::new(),
            };
            let kept_nodes = kept_nodes.map_or(Ok(BTreeMap::new()), exec::joined)?;
            Ok(Overview { jobs, nodes, reservations, kept_nodes, live: None })
        })
    }

    /// One connection, with the user's own ssh settings. Nothing but Slurm is needed on the far side.
    fn over_ssh(
        &self,
        host: &str,
        cluster: &Cluster,
        requests: &[SlurmCommand],
    ) -> Result<Vec<String>> {
        let mark = new_token();
        let quoted = |text: &str| shell_words::quote(text).into_owned();
        let mut script = vec![
            format!(
                "for name in $(env | grep -Eo '^({})[A-Z_]*'); do unset $name; done",
                MEDDLING.join("|")
            ),
            format!("export {}", SETTINGS.map(|(name, value)| format!("{name}={value}")).join(" ")),
        ];
        script
            .extend(cluster.bin_dir.iter().map(|folder| format!("PATH={}:$PATH", quoted(folder))));
        for SlurmCommand { program, arguments, .. } in requests {
            script.push(format!(
                "echo {}; {program} {} || exit",
                quoted(&mark),
                shell_words::join(arguments)
            ));
        }
        script.push(format!("echo {}; sgpu {LIVE_COMMAND} 2>/dev/null; exit 0", quoted(&mark)));

        let mut ssh = Command::new("ssh");
        // Batch mode refuses an unknown host key, where ssh would otherwise ask.
        ssh.args([
            "-T",
            "-o",
            "BatchMode=yes",
            "--",
            host,
            "sh",
            "-c",
            &quoted(&script.join("; ")),
        ]);
        let output =
            exec::run(ssh, self.deadline).with_context(|| format!("try `ssh {host} squeue`"))?;
        // A login script may print before the first mark.
        let parts: Vec<String> =
            output.split(&format!("{mark}\n")).skip(1).map(str::to_owned).collect();
        if parts.len() != requests.len() + 1 {
            bail!("{host} did not run the commands: try `ssh {host} squeue`");
        }
        Ok(parts)
    }
}

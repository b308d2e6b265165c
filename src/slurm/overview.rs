//! A cluster's queue, nodes and reservations in a fixed number of calls: here, through `-M`, or over ssh.

use std::process::Command;

use anyhow::{Context, Result, bail};

use super::client::{Client, MEDDLING, Request, SETTINGS, new_token};
use super::reservations::{self, Reservation};
use super::{QueueJob, SlurmNode, nodes, queue};
use crate::config::Cluster;
use crate::exec;

#[derive(Debug, Default)]
pub struct Overview {
    pub jobs: Vec<QueueJob>,
    pub nodes: Vec<SlurmNode>,
    pub reservations: Vec<Reservation>,
    /// What the far side's own sgpu printed, if it has one.
    pub live: Option<String>,
}

/// The hidden command with which an sgpu gives its live readings to another.
pub const LIVE_COMMAND: &str = "live-readings";

impl Client {
    /// `to_submit` leaves out the partitions that the caller cannot use, and adds the reservations.
    pub fn overview(&self, cluster: Option<&Cluster>, to_submit: bool) -> Result<Overview> {
        let mut requests = vec![
            queue::request(&["--all"]),
            nodes::request(if to_submit { &[] } else { &["--all"] }),
        ];
        requests.extend(to_submit.then(reservations::request));
        let mut outputs = match cluster {
            Some(cluster @ Cluster { ssh: Some(host), .. }) => {
                self.over_ssh(host, cluster, &requests)?
            }
            _ => {
                for request in &mut requests {
                    request
                        .arguments
                        .splice(..0, cluster.map(|cluster| format!("--clusters={}", cluster.name)));
                }
                self.side_by_side(&requests)?
            }
        };
        Ok(Overview {
            live: outputs.split_off(requests.len()).pop().filter(|text| !text.trim().is_empty()),
            jobs: queue::read(&requests[0], &outputs[0])?,
            nodes: nodes::read(&requests[1], &outputs[1])?,
            reservations: outputs.get(2).map(|text| reservations::read(text)).unwrap_or_default(),
        })
    }

    fn side_by_side(&self, requests: &[Request]) -> Result<Vec<String>> {
        std::thread::scope(|threads| {
            let running: Vec<_> =
                requests.iter().map(|request| threads.spawn(|| self.send(request))).collect();
            running.into_iter().map(exec::joined).collect()
        })
    }

    /// One connection, with the user's own ssh settings. Nothing but Slurm is needed on the far side.
    fn over_ssh(&self, host: &str, cluster: &Cluster, requests: &[Request]) -> Result<Vec<String>> {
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
        for Request { program, arguments, .. } in requests {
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

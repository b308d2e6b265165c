//! Reads the controller's clock, so that this host's clock can be checked against it.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::{Context, Result};

use super::{SlurmClient, text};
use crate::accounting::timekeeper::{ClockReading, Witness};
use crate::config;
use crate::model::{Millis, UnixMs};
use crate::sys::clock;

const TIMEOUT: Duration = Duration::from_secs(10);

/// The controller stamps `scontrol show config` with the time at which it answers.
fn time_of(config: &str) -> Option<UnixMs> {
    let time = config.lines().find_map(|line| line.strip_prefix("Configuration data as of "))?;
    // Slurm rounds the time down, so the middle of that second is the best estimate.
    Some(text::instant(time.trim())? + Millis(500))
}

/// True if the controller may run on `host`. A backup controller counts too, since the output does
/// not say which controller answered.
fn may_run_on(config: &str, host: &str) -> bool {
    let short = |name: &str| name.split(['.', '(']).next().unwrap_or_default().to_owned();
    let lines = config.lines().filter(|line| line.starts_with("SlurmctldHost"));
    let mut names = lines.filter_map(|line| Some(short(line.split_once('=')?.1.trim())));
    names.any(|name| name == short(host) || name == "localhost")
}

impl SlurmClient {
    pub fn read_clock(&self) -> Result<ClockReading> {
        let config = self.run("scontrol", &["show", "config"])?;
        let read_at = clock::boot();
        let host = nix::unistd::gethostname()?;
        Ok(ClockReading {
            witness: Witness::Slurm,
            time: time_of(&config).context("`scontrol show config` does not tell the time")?,
            read_at,
            is_another_host: !may_run_on(&config, &host.to_string_lossy()),
        })
    }
}

/// Starts a thread that reads the clock at each request. `answer` gets None if that fails.
/// No warning is logged here, since the other calls to Slurm report the same failure.
pub fn start_reader(
    settings: &config::Slurm,
    answer: impl Fn(Option<ClockReading>) + Send + 'static,
) -> Sender<()> {
    let client = SlurmClient::new(settings, TIMEOUT);
    let (requests, incoming) = mpsc::channel();
    std::thread::spawn(move || {
        for () in incoming {
            let reading = client.read_clock();
            if let Err(error) = &reading {
                tracing::debug!("cannot read the controller's clock: {error:#}");
            }
            answer(reading.ok());
        }
    });
    requests
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controller_on_this_host_is_distinguished_from_one_elsewhere() {
        let config = "Configuration data as of 1800000000\n\
            SlurmctldHost[0]        = head(10.0.0.1)\n\
            SlurmctldHost[1]        = spare.lab\n";
        assert_eq!(time_of(config), Some(UnixMs(1_800_000_000_500)));
        let is_local = ["head.lab", "spare", "head2"].map(|host| may_run_on(config, host));
        assert_eq!(is_local, [true, true, false]);
    }
}

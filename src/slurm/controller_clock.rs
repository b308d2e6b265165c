//! Reads the controller's clock, as a witness of this host's.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use anyhow::{Context, Result};

use super::{SlurmClient, text};
use crate::accounting::timekeeper::{ClockReading, Witness};
use crate::config;
use crate::model::{Millis, UnixMs};
use crate::sys::clock;

const DEADLINE: Duration = Duration::from_secs(10);

/// The controller stamps `scontrol show config` with the time at which it answers.
fn time_of(config: &str) -> Option<UnixMs> {
    let time = config.lines().find_map(|line| line.strip_prefix("Configuration data as of "))?;
    // It is rounded down to the second.
    Some(text::instant(time.trim())? + Millis(500))
}

/// A backup controller counts too, since the answer does not say which one gave it.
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

/// Starts a thread that reads the clock at each request. `answer` gets None if that fails, which
/// the other questions to Slurm report.
pub fn start_reader(
    settings: &config::Slurm,
    answer: impl Fn(Option<ClockReading>) + Send + 'static,
) -> Sender<()> {
    let client = SlurmClient::new(settings, DEADLINE);
    let (requests, incoming) = mpsc::channel();
    std::thread::spawn(move || incoming.iter().for_each(|()| answer(client.read_clock().ok())));
    requests
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controller_on_this_host_is_told_from_one_elsewhere() {
        let config = "Configuration data as of 1800000000\nSlurmctldHost[0]        = head(10.0.0.1)\nSlurmctldHost[1]        = spare.lab\n";
        assert_eq!(time_of(config), Some(UnixMs(1_800_000_000_500)));
        let here = ["head.lab", "spare", "head2"].map(|host| may_run_on(config, host));
        assert_eq!(here, [true, true, false]);
    }
}

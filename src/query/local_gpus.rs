//! Reads this machine's GPUs from its daemon, or from the driver if no daemon answers.

use std::time::{Duration, Instant};

use crate::config::Config;
use crate::gpu::{self, GpuListing, GpuReader, PollReason};
use crate::host::process::{ProcessTable, Users, origin};
use crate::model::query::{GpusQuery, Reply};
use crate::model::{JobId, NodeReport};
use crate::query::Source;

/// A MIG instance or an AMD partition has only counters, which need two readings this far apart.
const COUNTER_GAP: Duration = Duration::from_millis(160);
const NAMES_DEADLINE: Duration = Duration::from_millis(300);

/// Returns the daemon's latest report of this machine, with its warnings. It returns None if no
/// daemon answers.
pub fn from_daemon(config: &Config) -> Option<Reply<NodeReport>> {
    if !config.socket.exists() {
        return None;
    }
    let mut reply = Source::Service(config)
        .ask(&GpusQuery { scope: None })
        .inspect_err(|error| tracing::debug!("cannot get the GPUs from the daemon: {error:#}"))
        .ok()?;
    let answer = reply.answer.pop()?;
    Some(Reply { answer, warnings: reply.warnings, coverage: reply.coverage })
}

/// Returns this machine's GPUs. The daemon knows more than the driver does, so it is asked first.
pub fn this_machine(config: &Config) -> GpuListing {
    if let Some(reply) = from_daemon(config)
        && let Some(status) = reply.answer.status
    {
        return GpuListing { gpus: status.gpus, warnings: reply.warnings };
    }
    LocalGpuReader::new(config).read()
}

/// Reads the GPUs directly from the driver, without a daemon.
pub struct LocalGpuReader {
    reader: GpuReader,
    table: ProcessTable,
    users: Users,
    has_read: bool,
}

impl LocalGpuReader {
    pub fn new(config: &Config) -> Self {
        Self {
            reader: GpuReader::for_command(config),
            table: ProcessTable::new(),
            users: Users::start(),
            has_read: false,
        }
    }

    pub fn read(&mut self) -> GpuListing {
        let mut round = self.reader.first_round();
        let is_first_read = !self.has_read;
        self.has_read = true;
        let has_mig =
            round.cards.iter().any(|card| card.instances.iter().flatten().next().is_some());
        if is_first_read && has_mig {
            std::thread::sleep(COUNTER_GAP);
            round = self.reader.poll(PollReason::Routine);
        }
        let mut gpus = gpu::statuses(&round);
        let deadline = Instant::now() + NAMES_DEADLINE;
        for process in gpus.iter_mut().flat_map(|gpu| gpu.processes.iter_mut().flatten()) {
            if let Some(owner) = self.table.owner(process.pid, |_| None) {
                process.uid = Some(owner.uid);
                process.user = self.users.name_with_deadline(owner.uid, deadline);
                process.name = Some(owner.name);
                process.job = owner.job.map(JobId::Plain);
                process.origin = origin(process.pid);
                process.container.clone_from(&process.origin.cgroup_id);
            }
        }
        GpuListing { gpus, warnings: self.reader.problems() }
    }
}

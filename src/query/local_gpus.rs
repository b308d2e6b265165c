//! This machine's GPUs: from its daemon, or straight from NVML when none is there to ask.

use std::time::{Duration, Instant};

use crate::config::Config;
use crate::gpu::{self, GpuReader};
use crate::host::process::{ProcessTable, Users, origin};
use crate::model::query::GpusQuery;
use crate::model::{GpuStatus, JobId, NodeReport};
use crate::query::Source;

/// GPM, which alone measures a MIG instance, needs two readings this far apart.
const GPM_GAP: Duration = Duration::from_millis(160);
const NAMES_DEADLINE: Duration = Duration::from_millis(300);

/// This machine's GPUs as its daemon last read them, if one answers.
pub fn from_daemon(config: &Config) -> Option<(NodeReport, Vec<String>)> {
    let ask = || Source::Service(config).ask(&GpusQuery { scope: None }).ok();
    let mut reply = config.socket.exists().then(ask)??;
    Some((reply.answer.pop()?, reply.warnings))
}

/// The daemon knows more, so it is asked first. Also gives why GPUs are missing.
pub fn this_machine(config: &Config) -> (Vec<GpuStatus>, Vec<String>) {
    let known =
        from_daemon(config).and_then(|(report, warnings)| Some((report.status?.gpus, warnings)));
    known.unwrap_or_else(|| LocalGpuReader::new(config).read())
}

pub struct LocalGpuReader {
    reader: GpuReader,
    table: ProcessTable,
    users: Users,
    has_read: bool,
}

impl LocalGpuReader {
    pub fn new(config: &Config) -> Self {
        Self {
            reader: GpuReader::for_command(&config.gpu),
            table: ProcessTable::new(),
            users: Users::start(),
            has_read: false,
        }
    }

    /// Gives the GPUs that answer, and why others do not.
    pub fn read(&mut self) -> (Vec<GpuStatus>, Vec<String>) {
        let mut round = self.reader.first_round();
        if !std::mem::replace(&mut self.has_read, true)
            && round.cards.iter().any(|card| card.instances.iter().flatten().next().is_some())
        {
            std::thread::sleep(GPM_GAP);
            round = self.reader.poll(false);
        }
        let mut gpus = gpu::statuses(&round);
        let deadline = Instant::now() + NAMES_DEADLINE;
        for process in gpus.iter_mut().flat_map(|gpu| gpu.processes.iter_mut().flatten()) {
            if let Some(owner) = self.table.owner(process.pid, |_| None) {
                (process.uid, process.user) =
                    (Some(owner.uid), self.users.name_with_deadline(owner.uid, deadline));
                (process.name, process.job) = (Some(owner.name), owner.job.map(JobId::Plain));
                process.origin = origin(process.pid);
                process.container.clone_from(&process.origin.cgroup_id);
            }
        }
        (gpus, self.reader.problems())
    }
}

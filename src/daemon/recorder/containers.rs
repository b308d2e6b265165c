//! Ties this node's containers to their jobs, and their processes to their owners.

use super::{MigNumbering, Recorder};
use crate::accounting::run_evidence::RunEvidence;
use crate::host::container::{self, ContainerScan, LocalJob};
use crate::model::{GpuStatus, RawJobId, Span, UnixMs};

impl Recorder {
    /// Returns true if a new process is on a GPU, or if some job's containers should have stopped
    /// during `since_last_poll`.
    pub fn needs_container_scan(&mut self, since_last_poll: Span) -> bool {
        let grace_has_ended = |run: &RunEvidence| {
            run.end()
                .is_some_and(|end| since_last_poll.contains(end.at + container::STOP_GRACE_PERIOD))
        };
        self.processes.take_new_process_flag() || self.reconciler.runs().any(grace_has_ended)
    }

    /// Assigns each container to its job, and each process to its container's owner.
    pub fn apply_container_scan(&mut self, scan: ContainerScan, started: UnixMs) {
        let bindings = self.registry.bindings.values();
        let bound_jobs: Vec<RawJobId> = bindings
            .filter(|binding| !binding.identity.outlived_job)
            .map(|binding| binding.job.holder.raw_id)
            .collect();
        for job in bound_jobs {
            self.load_stored_runs(job);
        }
        let local_job = |run: &RunEvidence| {
            let devices = run.holds.iter().filter_map(|hold| self.inventory.get(hold.device?));
            Some(LocalJob {
                span: run.record()?.span(),
                holder: run.holder(started),
                gpus: devices.map(|device| GpuStatus::from(device).name()).collect(),
            })
        };
        let jobs: Vec<LocalJob> = self.reconciler.runs().filter_map(local_job).collect();
        let gpus = self.live_status(MigNumbering::Current).gpus;
        self.registry.update(scan, started, &gpus, &jobs);
        for binding in self.registry.bindings.values() {
            for run in self.reconciler.runs_mut() {
                if run.job.raw_id == binding.job.holder.raw_id
                    && run.start().at == binding.job.span.start
                {
                    run.learn_container(&binding.identity);
                }
            }
        }
        self.assign_container_processes();
    }

    pub(super) fn assign_container_processes(&mut self) {
        let changed_from = self.processes.assign_to_containers(&self.registry);
        self.ledger_stale_from = self.ledger_stale_from.min(changed_from);
    }
}

//! Publishes the latest readings, and what is wrong, to the rest of the daemon.

use super::Engine;
use crate::accounting::timekeeper::ServiceTime;
use crate::daemon::collector_state::CollectorState;
use crate::daemon::recorder::CommitMode;
use crate::gpu::STILL_STARTING;
use crate::model::health::ProblemId;
use crate::model::{DaemonCounters, NodeStatus};
use crate::query::service::DaemonState;

/// Something that recording depends on, and its faults. `sgpu doctor` and /metrics show the name.
struct Component {
    name: &'static str,
    faults: Vec<String>,
}

impl Engine {
    pub(super) fn publish_state(&self) {
        let mut time = self.service_time();
        let components = self.components(&time);
        let mut faults = Vec::new();
        let mut problems = Vec::new();
        for Component { name, faults: texts } in &components {
            faults.extend(texts.iter().map(|text| ((*name).to_owned(), text.clone())));
            // `problems` goes to the collector. When it arrives, the collector is reachable again.
            if *name != "collector" {
                problems.extend_from_slice(texts);
            }
        }
        problems.extend(time.doubt.clone());
        let status = NodeStatus {
            problems,
            faults: faults.clone(),
            engine_problems: self.container_problems.clone(),
            infiniband: self.infiniband.clone(),
            ..self.recorder.live_status(self.mig_numbering)
        };
        if time.doubt.is_none() && self.recorder.dating.has_long_gap() {
            time.doubt =
                Some("the time in which this node was off is still being recorded".to_owned());
        }
        let parts = components.iter().map(|part| (part.name, part.faults.is_empty())).collect();
        let state = DaemonState {
            time,
            private: self.config.private_data.or(self.slurm_hides_jobs()),
            status,
            open_faults: self.recorder.faults.open_faults().cloned().collect(),
            updated_at: self.clock.boot(),
            is_node: self.recorder.is_node(),
            unsent: self.collector.as_ref().and_then(CollectorState::push_problem),
            counters: DaemonCounters { parts, ..self.recorder.counters() },
        };
        let previous = self.state_publisher.send_replace(state);
        log_changes(&previous.status.faults, &faults);
    }

    pub(super) fn acknowledge_faults(&mut self, faults: &[(ProblemId, i64)]) {
        if self.recorder.faults.acknowledge(faults) {
            self.commit(CommitMode::Everything);
            self.publish_state();
        }
    }

    fn slurm_hides_jobs(&self) -> Option<bool> {
        if self.conf.hides_jobs() { Some(true) } else { self.slurm_settings?.private }
    }

    /// Lists the components that this daemon uses.
    fn components(&self, time: &ServiceTime) -> Vec<Component> {
        let is_node = self.recorder.is_node();
        let mut components = Vec::new();
        let mut add = |name, faults| components.push(Component { name, faults });
        if is_node || self.collector.is_none() {
            add("gpus", self.gpu_faults());
        }
        if is_node {
            add("agreement", self.recorder.wrong_sources());
        }
        add("slurm", Vec::from_iter(self.slurm_problem.clone()));
        add("map", Vec::from_iter(self.gpu_map_fault()));
        add("store", self.store_faults());
        let mut clock_faults = time.faults.clone();
        let now = self.clock.both();
        clock_faults.extend(self.collector.as_ref().and_then(|state| state.skew_problem(now)));
        add("clock", clock_faults);
        if let Some(collector) = &self.collector {
            add("collector", Vec::from_iter(collector.push_problem()));
        }
        if self.config.dcgm.host.is_some() {
            add("dcgm", Vec::from_iter(self.dcgm_fault()));
        }
        components
    }

    fn gpu_faults(&self) -> Vec<String> {
        if self.is_released {
            let fault = "no GPU readings: an admin has released the GPUs; run `sgpu admin resume`";
            return vec![fault.to_owned()];
        }
        let mut faults = self.gpus.problems();
        faults.extend(self.recorder.missing_cards());
        faults
    }

    fn gpu_map_fault(&self) -> Option<String> {
        let names = self.recorder.unknown_gpu_map_entries().join(", ");
        if names.is_empty() {
            return None;
        }
        Some(format!("`gpu_map` names GPUs that this node lacks: {names}; see `sgpu gpus --json`"))
    }

    fn store_faults(&self) -> Vec<String> {
        let problems = [&self.store_problem, &self.rescue_problem, &self.recorder.backlog_problem];
        let mut faults: Vec<String> = problems.into_iter().flatten().cloned().collect();
        for (file, reason) in &self.set_aside_files {
            if file.exists() {
                faults.push(reason.warning(file, &self.recorder.epoch.node));
            }
        }
        faults
    }

    fn dcgm_fault(&self) -> Option<String> {
        let cause = self.dcgm.problem.as_ref()?;
        Some(format!("no activity from DCGM: {cause}; check `host` under [dcgm]"))
    }
}

/// Logs each fault once, when it appears. Each entry is a component's name and a fault.
fn log_changes(before: &[(String, String)], now: &[(String, String)]) {
    // A fault whose numbers change is still the same fault.
    let without_digits = |fault: &str| fault.replace(|c: char| c.is_ascii_digit(), "");
    for (_, fault) in now {
        if before.iter().all(|(_, old)| without_digits(old) != without_digits(fault)) {
            // Every start goes through this. A start that takes too long has a longer message.
            if fault.ends_with(STILL_STARTING) {
                tracing::info!("{fault}");
            } else {
                tracing::warn!("{fault}");
            }
        }
    }
    if now.is_empty() && !before.is_empty() {
        tracing::info!("everything is being recorded again");
    }
}

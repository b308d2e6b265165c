//! What the recording tells the rest of the daemon: its last readings, and what is wrong.

use super::Engine;
use crate::accounting::timekeeper::ServiceTime;
use crate::daemon::collector_state::CollectorState;
use crate::model::{DaemonCounters, NodeStatus};
use crate::query::service::DaemonState;

impl Engine {
    /// Each part of the chain that is in use, with its faults.
    fn parts(&self, is_node: bool, time: &ServiceTime) -> Vec<(&'static str, Vec<String>)> {
        let some = |faults: &[Option<String>]| faults.iter().flatten().cloned().collect();
        let gpus = if self.is_released {
            vec![
                "no GPU readings: an admin has released the GPUs; run `sgpu admin resume`"
                    .to_owned(),
            ]
        } else {
            self.reader.problems().into_iter().chain(self.recorder.missing_cards()).collect()
        };
        let mut clock_faults = time.faults.clone();
        clock_faults.extend(self.link.as_ref().and_then(CollectorState::skew));
        let unmapped = Some(self.recorder.unmapped().join(", ")).filter(|names| !names.is_empty());
        let unmapped = unmapped.map(|names| {
            format!("`gpu_map` names GPUs that this node lacks: {names}; see `nvidia-smi -L`")
        });
        let mut store_faults: Vec<String> = some(&[
            self.store_problem.clone(),
            self.rescue_problem.clone(),
            self.recorder.backlog_problem.clone(),
        ]);
        for (file, reason) in self.set_aside_files.iter().filter(|(file, _)| file.exists()) {
            store_faults.push(reason.warning(file, &self.recorder.epoch.node));
        }
        let dcgm = self
            .dcgm
            .problem
            .as_ref()
            .map(|why| format!("no activity from DCGM: {why}; check `host` under [dcgm]"));
        let parts = [
            (is_node || self.link.is_none()).then_some(("gpus", gpus)),
            is_node.then(|| ("agreement", self.recorder.wrong_sources())),
            Some(("slurm", Vec::from_iter(self.slurm_problem.clone()))),
            Some(("map", Vec::from_iter(unmapped))),
            Some(("store", store_faults)),
            Some(("clock", clock_faults)),
            self.link.as_ref().map(|link| ("collector", Vec::from_iter(link.unsent()))),
            self.config.dcgm.host.as_ref().map(|_| ("dcgm", Vec::from_iter(dcgm))),
        ];
        parts.into_iter().flatten().collect()
    }

    pub(super) fn publish_health(&self) {
        let is_node = self.recorder.is_node();
        let mut time = self.service_time();
        let parts = self.parts(is_node, &time);
        let faults: Vec<(String, String)> = parts
            .iter()
            .flat_map(|(part, faults)| {
                faults.iter().map(|fault| ((*part).to_owned(), fault.clone()))
            })
            .collect();
        let private = if self.conf.hides_jobs() {
            Some(true)
        } else {
            self.site.and_then(|site| site.private)
        };
        let status = NodeStatus {
            // By the time that the collector hears of its own absence, that is over.
            problems: faults
                .iter()
                .filter(|(part, _)| part != "collector")
                .map(|(_, fault)| fault.clone())
                .chain(time.doubt.clone())
                .collect(),
            faults: faults.clone(),
            engine_problems: self.engine_problems.clone(),
            ..self.recorder.live_status(self.mig_interleaved)
        };
        if time.doubt.is_none() && self.recorder.dating.has_long_gap() {
            time.doubt =
                Some("the time in which this node was off is still being booked".to_owned());
        }
        let health = DaemonState {
            time,
            private: self.config.private_data.or(private),
            status,
            told: self.clock.boot(),
            is_node,
            unsent: self.link.as_ref().and_then(CollectorState::unsent),
            vitals: DaemonCounters {
                parts: parts.iter().map(|(part, faults)| (*part, faults.is_empty())).collect(),
                ..self.recorder.vitals()
            },
        };
        let before = self.health.send_replace(health).status.faults;
        // A fault whose figures change is still the same one.
        let kind = |fault: &str| fault.replace(|c: char| c.is_ascii_digit(), "");
        let new = faults
            .iter()
            .filter(|(_, fault)| before.iter().all(|(_, old)| kind(old) != kind(fault)));
        new.for_each(|(_, fault)| tracing::warn!("{fault}"));
        if faults.is_empty() && !before.is_empty() {
            tracing::info!("everything is being recorded again");
        }
    }
}

//! What the recording tells the rest of the daemon: its last readings, and what is wrong.

use super::Engine;
use crate::api::service::Health;
use crate::clock;
use crate::model::NodeStatus;

impl Engine {
    pub(super) fn publish_health(&self) {
        let stepped = self.recorder.timebase.lead(clock::both()).map(|lead| {
            format!("the wall clock has stepped: recorded times are {:+.0} s off it until this node is idle, and durations are right", lead.as_seconds())
        });
        let is_node = self.recorder.is_node();
        let mut problems = match is_node || self.link.is_none() {
            _ if self.is_released => vec![
                "no GPU readings: an admin has released the GPUs; run `sgpu admin resume`"
                    .to_owned(),
            ],
            true => self.reader.problems(),
            false => Vec::new(),
        };
        let mut vitals = self.recorder.vitals();
        vitals.parts = vec![
            ("gpus", vitals.cards as usize == self.recorder.cards_read()),
            ("slurm", self.slurm_problem.is_none()),
            ("store", self.store_problem.is_none()),
        ];
        vitals.parts.extend(self.link.as_ref().map(|link| ("collector", link.unsent().is_none())));
        vitals
            .parts
            .extend(self.config.dcgm.host.as_ref().map(|_| ("dcgm", self.dcgm.problem.is_none())));
        let unmapped = Some(self.recorder.unmapped().join(", ")).filter(|names| !names.is_empty());
        let unmapped = unmapped.map(|names| {
            format!("`gpu_map` names GPUs that this node lacks: {names}; see `nvidia-smi -L`")
        });
        let (skew, unsent) =
            self.link.as_ref().map(|link| (link.skew(), link.unsent())).unwrap_or_default();
        let others = [
            self.slurm_problem.clone(),
            self.store_problem.clone(),
            self.recorder.backlog_problem.clone(),
            self.dcgm
                .problem
                .as_ref()
                .map(|why| format!("no activity from DCGM: {why}; check `host` under [dcgm]")),
            unmapped,
            stepped,
            skew,
        ];
        problems.extend(others.into_iter().flatten());

        let private = if self.conf.hides_jobs() {
            Some(true)
        } else {
            self.site.and_then(|site| site.private)
        };
        let status = NodeStatus {
            problems,
            engine_problems: self.engine_problems.clone(),
            ..self.recorder.board(self.mig_interleaved)
        };
        let health = Health {
            private: self.config.private_data.or(private),
            status,
            told: clock::boot(),
            is_node,
            unsent,
            vitals,
        };
        let all = |health: &Health| -> Vec<String> {
            health.status.problems.iter().chain(&health.unsent).cloned().collect()
        };
        let (now, before) = (all(&health), all(&self.health.send_replace(health)));
        // A problem whose figures change is still the same one.
        let kind = |problem: &str| problem.replace(|c: char| c.is_ascii_digit(), "");
        let is_new = |problem: &&String| before.iter().all(|old| kind(old) != kind(problem));
        now.iter().filter(is_new).for_each(|problem| tracing::warn!("{problem}"));
        if now.is_empty() && !before.is_empty() {
            tracing::info!("everything is being recorded again");
        }
    }
}

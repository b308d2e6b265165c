//! The findings on how a run used its GPUs. A GPU that was not measured nearly throughout is in
//! none of them, and a finding on the whole run needs all its GPUs measured.

use std::collections::BTreeMap;

use super::{finding, hardware, place};
use crate::config::Thresholds;
use crate::model::{Finding, HoldDetail, JobState, Metric, Mib, Millis, RunDetail, Share, Usage};
use crate::policy::idle;

/// A run with this many GPUs in a finding has them counted, not listed.
const MAX_NAMED: usize = 3;
/// The limit that Slurm's backfill gives a job that has none.
const NO_LIMIT: Millis = Millis(365 * Millis::DAY.0);

struct Judge<'a> {
    detail: &'a RunDetail,
    limits: &'a Thresholds,
    /// The holds that were measured, with their utilization.
    measured: Vec<(&'a HoldDetail, f64)>,
    /// The run's, if every hold was measured.
    utilization: Option<f64>,
}

pub fn of(detail: &RunDetail, limits: &Thresholds) -> Vec<Finding> {
    let mut judge = Judge { detail, limits, measured: Vec::new(), utilization: None };
    judge.measured = detail
        .holds
        .iter()
        .filter_map(|hold| Some((hold, judge.known(&hold.usage, Metric::Utilization)?)))
        .collect();
    let is_whole = judge.measured.len() == detail.holds.len()
        && detail.run.job.gpus.is_none_or(|count| count as usize <= detail.holds.len());
    judge.utilization = judge.known(&detail.run.usage, Metric::Utilization).filter(|_| is_whole);

    let (unused, went_idle, starved) = (judge.unused(), judge.went_idle(), judge.starved());
    // Where the cause is known, the low mean is no further news.
    let is_explained = unused.is_some() || went_idle.is_some() || starved.is_some();
    let low = judge.low().filter(|_| !is_explained);
    let small = judge.small().filter(|_| unused.is_none());
    let all = [
        unused,
        went_idle,
        starved,
        low,
        judge.lagging(),
        small,
        judge.full(),
        judge.idle_sms(),
        hardware::throttled(detail, limits),
        hardware::fault(detail),
        judge.time_limit(),
    ];
    all.into_iter().flatten().collect()
}

pub(super) fn names<'a>(holds: impl IntoIterator<Item = &'a HoldDetail>) -> Option<String> {
    let names: Vec<String> =
        holds.into_iter().map(|hold| place(&hold.node, hold.device.as_ref())).collect();
    (!names.is_empty()).then(|| {
        if names.len() > MAX_NAMED { format!("{} GPUs", names.len()) } else { names.join(", ") }
    })
}

fn gib(mib: Mib) -> String {
    format!("{:.1} GiB", mib.0 as f64 / 1024.0)
}

impl Judge<'_> {
    /// A mean that is fit to judge by.
    fn known(&self, usage: &Usage, metric: Metric) -> Option<f64> {
        let covered = 100.0 * usage.metrics[metric].over.as_seconds()
            >= self.limits.measured_percent * usage.allocated.as_seconds();
        usage
            .percent(metric)
            .filter(|_| covered && self.detail.run.elapsed >= self.limits.least_time)
    }

    fn nodes(&self) -> u32 {
        self.detail.run.recorded_nodes.len().max(1) as u32
    }

    fn unused(&self) -> Option<Finding> {
        let (unused, used): (Vec<&HoldDetail>, Vec<&HoldDetail>) =
            self.detail.holds.iter().partition(|hold| {
                hold.usage.busy() == Millis::ZERO
                    && self.known(&hold.usage, Metric::Utilization).is_some()
            });
        let share = unused.first()?.hold.share.unwrap_or(Share::WHOLE);
        let time = Millis((unused.first()?.usage.measured().0 as f64 / share.fraction()) as i64);
        let message =
            format!("{} did no work: 0% in all the {} measured.", names(unused)?, time.words());
        let mut on_each: BTreeMap<&str, u32> = BTreeMap::new();
        used.iter().for_each(|hold| *on_each.entry(&hold.node).or_default() += 1);
        if self.measured.len() < self.detail.holds.len() {
            return Some(finding(
                "gpu_unused",
                message,
                "Make the program use them all, or ask for fewer.",
                None,
            ));
        }
        let (advice, flag) = match on_each.values().max() {
            None => (
                "Check that the program finds its GPU, or ask for none:",
                "--gres=gpu:0".to_owned(),
            ),
            Some(most) if on_each.len() as u32 == self.nodes() => {
                ("Make the program use them all, or ask for fewer:", format!("--gres=gpu:{most}"))
            }
            Some(most) => (
                "Start the program on every node with srun, or ask for fewer:",
                format!("--nodes={} --gres=gpu:{most}", on_each.len()),
            ),
        };
        Some(finding("gpu_unused", message, advice, Some(flag)))
    }

    fn went_idle(&self) -> Option<Finding> {
        self.utilization?;
        let run = &self.detail.run;
        let after_work = idle::stretches(&self.detail.timelines)
            .into_iter()
            .filter(|stretch| stretch.start > run.start.at + Millis::SECOND);
        let stretch = after_work
            .max_by_key(|stretch| stretch.len())
            .filter(|_| self.detail.timelines.len() == self.detail.holds.len())?;
        // A step of the timeline may hide a gap.
        let gaps = self.detail.holds.iter().map(|hold| hold.usage.unmeasured()).max()?;
        let time = Some(stretch.len() - gaps)
            .filter(|time| *time >= self.limits.went_idle && run.usage.busy() > Millis::ZERO)?;
        let worked = stretch.start - run.start.at;
        let message = format!(
            "After {} the GPUs went idle, and stayed at 0% for {}.",
            worked.words(),
            time.words()
        );
        let is_tail = stretch.end + Millis::SECOND >= run.start.at + run.elapsed;
        let advice = if is_tail {
            "Look for a hang, or end the job when its work is done:"
        } else {
            "Move that phase to a job with no GPU, and chain them:"
        };
        Some(finding(
            "went_idle",
            message,
            advice,
            Some(if is_tail { limit_for(worked) } else { "--dependency=afterok:JOBID".to_owned() }),
        ))
    }

    fn starved(&self) -> Option<Finding> {
        let (run, gpu) = (
            &self.detail.run,
            self.utilization
                .filter(|percent| 0.0 < *percent && *percent < self.limits.starved_gpu_percent)?,
        );
        let cpus = run.job.cpus.filter(|cpus| *cpus > 0)?;
        let cpu = 100.0 * run.cpu_time?.as_seconds() / (f64::from(cpus) * run.elapsed.as_seconds());
        let message = format!(
            "The job kept its CPUs ({cpus}) {:.0}% busy while its GPUs were {gpu:.0}% utilized, so they probably waited for data.",
            cpu.min(100.0)
        );
        let flag =
            format!("--cpus-per-gpu={}", (2 * cpus).div_ceil(self.detail.holds.len() as u32));
        (cpu >= self.limits.starved_cpu_percent).then(|| {
            finding(
                "cpu_starved",
                message,
                "Use more loader workers, and give them CPUs:",
                Some(flag),
            )
        })
    }

    fn low(&self) -> Option<Finding> {
        let percent =
            self.utilization.filter(|percent| *percent < self.limits.low_utilization_percent)?;
        let message = format!(
            "Mean utilization was {percent:.0}%, so {} of GPU time was idle.",
            self.detail.run.usage.idle().words()
        );
        let (count, cpus) = (self.detail.holds.len() as u32, self.detail.run.job.cpus.unwrap_or(1));
        let (advice, flag) = match count.div_ceil(self.nodes()) {
            1 => (
                "Try larger batches, faster input, or more CPUs to feed the GPU:",
                format!("--cpus-per-gpu={}", (2 * cpus).div_ceil(count.max(1))),
            ),
            each => (
                "Try larger batches or faster input, or the same work on fewer GPUs:",
                format!("--gres=gpu:{}", each / 2),
            ),
        };
        Some(finding("low_utilization", message, advice, Some(flag)))
    }

    fn lagging(&self) -> Option<Finding> {
        let mut working: Vec<&(&HoldDetail, f64)> =
            self.measured.iter().filter(|(_, percent)| *percent > 0.0).collect();
        working.sort_by(|a, b| a.1.total_cmp(&b.1));
        let ((hold, least), (_, usual)) = (working.first()?, working.get(working.len() / 2)?);
        let message = format!(
            "{} was {least:.0}% utilized, against {usual:.0}% for the others.",
            names([*hold])?
        );
        let advice = "Balance the work among the ranks. If it is balanced, tell an admin, and avoid that node:";
        (usual - least >= self.limits.lag_percent).then(|| {
            finding("lagging_gpu", message, advice, Some(format!("--exclude={}", hold.node)))
        })
    }

    fn small(&self) -> Option<Finding> {
        let percent =
            self.utilization.filter(|percent| *percent <= self.limits.small_utilization_percent)?;
        let [hold] = &self.detail.holds[..] else { return None };
        let (peak, total) = (hold.peaks.memory?, hold.device.as_ref()?.memory?);
        let fits = peak.0 <= self.limits.small_memory_mib
            && total.0 >= 2 * self.limits.small_memory_mib
            && hold.hold.share == Some(Share::WHOLE);
        let message = format!(
            "The job used at most {} of the GPU's {}, at {percent:.0}% utilization.",
            gib(peak),
            gib(total)
        );
        let advice = "A smaller GPU or a MIG slice would do, and may start sooner. `sgpu -a` lists the models:";
        fits.then(|| finding("smaller_gpu", message, advice, Some("--gres=gpu:MODEL:1".to_owned())))
    }

    /// A peak that was seen stands however little else was measured.
    fn full(&self) -> Option<Finding> {
        let fullness = |hold: &'_ HoldDetail| {
            Some((hold.peaks.memory?, hold.device.as_ref()?.memory.filter(|total| total.0 > 0)?))
        };
        let (hold, (peak, total)) = self
            .detail
            .holds
            .iter()
            .filter_map(|hold| Some((hold, fullness(hold)?)))
            .max_by_key(|(_, (peak, total))| 1000 * peak.0 / total.0)?;
        let message =
            format!("Memory on {} peaked at {} of {}.", names([hold])?, gib(peak), gib(total));
        let advice = "Unless the program reserves it all on purpose, use smaller batches, a larger model of GPU, or more of them:";
        let flag =
            format!("--gres=gpu:{}", (self.detail.holds.len() as u32).div_ceil(self.nodes()) + 1);
        (100.0 * peak.0 as f64 >= self.limits.full_memory_percent * total.0 as f64)
            .then(|| finding("memory_nearly_full", message, advice, Some(flag)))
    }

    fn idle_sms(&self) -> Option<Finding> {
        let percent = self.utilization.filter(|percent| *percent >= self.limits.busy_percent)?;
        let sm = self
            .known(&self.detail.run.usage, Metric::Sm)
            .filter(|sm| *sm < self.limits.idle_sm_percent)?;
        let message = format!(
            "Utilization was {percent:.0}%, but only {sm:.0}% of the SMs were active: the kernels are tiny, or wait for each other."
        );
        let advice = "Look for a hung collective, use larger batches, or take a smaller GPU:";
        Some(finding("idle_sms", message, advice, Some("--gres=gpu:MODEL:1".to_owned())))
    }

    fn time_limit(&self) -> Option<Finding> {
        let run = &self.detail.run;
        let limit = run.job.time_limit.filter(|limit| {
            *limit != NO_LIMIT
                && run.job.state == Some(JobState::Completed)
                && run.elapsed >= self.limits.least_time
        })?;
        let message = format!(
            "The job took {} of the {} that it asked for.",
            run.elapsed.words(),
            limit.words()
        );
        let is_far =
            100.0 * run.elapsed.as_seconds() < self.limits.time_limit_percent * limit.as_seconds();
        is_far.then(|| {
            finding(
                "time_limit_too_long",
                message,
                "A shorter limit starts sooner:",
                Some(limit_for(run.elapsed)),
            )
        })
    }
}

/// Half as much again, in whole five minutes.
fn limit_for(time: Millis) -> String {
    let minutes = (time.0 * 3 / 2 / 300_000 + 1) * 5;
    format!("--time={}:{:02}:00", minutes / 60, minutes % 60)
}

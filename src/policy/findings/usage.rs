//! The findings on how a run used its GPUs. They leave out any GPU that was not measured for
//! nearly the whole run. A finding on the whole run needs all of its GPUs to be measured.

use std::collections::BTreeMap;

use super::{finding, finding_with_flag, gpu_names, hardware, is_amd, stalled};
use crate::config::{HealthSettings, Thresholds};
use crate::model::{
    Finding, HoldDetail, JobState, Metric, Mib, Millis, RunDetail, Share, Span, Timeline, Usage,
};

/// The limit that Slurm's backfill gives a job that has none.
const NO_LIMIT: Millis = Millis(365 * Millis::DAY.0);
const ONE_SMALLER_GPU: &str = "--gres=gpu:MODEL:1";

#[derive(Clone, Copy)]
struct MeasuredHold<'a> {
    hold: &'a HoldDetail,
    utilization: f64,
}

/// The checks on one run. Each check is named after the code of its finding.
struct UsageChecks<'a> {
    detail: &'a RunDetail,
    limits: &'a Thresholds,
    measured: Vec<MeasuredHold<'a>>,
    /// The run's mean utilization. It is None unless every hold was measured.
    utilization: Option<f64>,
}

pub fn of(detail: &RunDetail, limits: &Thresholds, health: &HealthSettings) -> Vec<Finding> {
    let checks = UsageChecks::new(detail, limits);
    let gpu_unused = checks.gpu_unused();
    let went_idle = checks.went_idle();
    let cpu_starved = checks.cpu_starved();
    // A low mean is not reported when another finding already gives its cause.
    let is_explained = gpu_unused.is_some() || went_idle.is_some() || cpu_starved.is_some();
    let low_utilization = if is_explained { None } else { checks.low_utilization() };
    let smaller_gpu = if gpu_unused.is_some() { None } else { checks.smaller_gpu() };
    // A hang looks like an uneven load or like tiny kernels, but the advice for those would be wrong.
    let has_stalled = stalled::distorts_means(&detail.run);
    let all = [
        gpu_unused,
        went_idle,
        cpu_starved,
        low_utilization,
        checks.lagging_gpu().filter(|_| !has_stalled),
        smaller_gpu,
        checks.memory_nearly_full(),
        checks.idle_sms().filter(|_| !has_stalled),
        hardware::throttled(detail, limits),
        hardware::gpu_fault(detail, health),
        checks.time_limit_too_long(),
    ];
    all.into_iter().flatten().collect()
}

impl<'a> UsageChecks<'a> {
    fn new(detail: &'a RunDetail, limits: &'a Thresholds) -> Self {
        let mut checks = Self { detail, limits, measured: Vec::new(), utilization: None };
        for hold in &detail.holds {
            if let Some(utilization) = checks.reliable_mean(&hold.usage, Metric::Utilization) {
                checks.measured.push(MeasuredHold { hold, utilization });
            }
        }
        let is_all_measured = checks.measured.len() == detail.holds.len()
            && detail.run.job.gpus.is_none_or(|count| count as usize <= detail.holds.len());
        if is_all_measured {
            checks.utilization = checks.reliable_mean(&detail.run.usage, Metric::Utilization);
        }
        checks
    }

    /// Returns a mean in percent, if the run was long enough and enough of it was measured.
    fn reliable_mean(&self, usage: &Usage, metric: Metric) -> Option<f64> {
        let is_covered = 100.0 * usage.metrics[metric].over.as_seconds()
            >= self.limits.measured_percent * usage.allocated.as_seconds();
        let is_long_enough = self.detail.run.elapsed >= self.limits.least_time;
        if is_covered && is_long_enough { usage.percent(metric) } else { None }
    }

    fn node_count(&self) -> u32 {
        self.detail.run.recorded_nodes.len().max(1) as u32
    }

    fn gpu_count(&self) -> u32 {
        self.detail.holds.len() as u32
    }

    fn gpus_per_node(&self) -> u32 {
        self.gpu_count().div_ceil(self.node_count())
    }

    fn gpu_unused(&self) -> Option<Finding> {
        let (unused, used): (Vec<&HoldDetail>, Vec<&HoldDetail>) =
            self.detail.holds.iter().partition(|hold| {
                hold.usage.busy() == Millis::ZERO
                    && self.reliable_mean(&hold.usage, Metric::Utilization).is_some()
            });
        let first = unused.first()?;
        let share = first.hold.share.unwrap_or(Share::WHOLE);
        let time = Millis((first.usage.measured().0 as f64 / share.fraction()) as i64);
        let message = format!(
            "{} did no work. Utilization was 0% for the whole {} that sgpu measured.",
            gpu_names(&unused),
            time.to_text()
        );
        if self.measured.len() < self.detail.holds.len() {
            let advice = "Make the program use all its GPUs, or ask for fewer.";
            return Some(finding("gpu_unused", message, advice));
        }
        let mut used_per_node: BTreeMap<&str, u32> = BTreeMap::new();
        for hold in used {
            *used_per_node.entry(&hold.node).or_default() += 1;
        }
        let (advice, flag) = match used_per_node.values().max() {
            None => (
                "Check that the program can find its GPU. If it needs no GPU, ask for none:",
                "--gres=gpu:0".to_owned(),
            ),
            Some(max_used) if used_per_node.len() as u32 == self.node_count() => (
                "Make the program use all its GPUs, or ask for fewer:",
                format!("--gres=gpu:{max_used}"),
            ),
            Some(max_used) => (
                "Start the program on every node with srun, or ask for fewer nodes:",
                format!("--nodes={} --gres=gpu:{max_used}", used_per_node.len()),
            ),
        };
        Some(finding_with_flag("gpu_unused", message, advice, &flag))
    }

    fn went_idle(&self) -> Option<Finding> {
        let RunDetail { run, holds, timelines, .. } = self.detail;
        if self.utilization.is_none() || timelines.len() != holds.len() {
            return None;
        }
        let stretch = zero_spans(timelines)
            .into_iter()
            .filter(|stretch| stretch.start > run.start.at + Millis::SECOND)
            .max_by_key(|stretch| stretch.len())?;
        // A step of the timeline may hide a gap in the readings.
        let unmeasured = holds.iter().map(|hold| hold.usage.unmeasured()).max()?;
        let idle_time = stretch.len() - unmeasured;
        if idle_time < self.limits.went_idle || run.usage.busy() <= Millis::ZERO {
            return None;
        }
        let worked = stretch.start - run.start.at;
        let message = format!(
            "After {} the GPUs went idle, and stayed at 0% for {}.",
            worked.to_text(),
            idle_time.to_text()
        );
        let lasts_to_end = stretch.end + Millis::SECOND >= timelines.first()?.window.end;
        if lasts_to_end {
            let advice = "Check whether the program hung. Make the job end when its work is done, \
                          or set a shorter time limit:";
            Some(finding_with_flag("went_idle", message, advice, &time_flag_for(worked)))
        } else {
            let advice = "Run the part that needs no GPU as a separate job, and make each job \
                          wait for the one before:";
            Some(finding_with_flag("went_idle", message, advice, "--dependency=afterok:JOBID"))
        }
    }

    fn cpu_starved(&self) -> Option<Finding> {
        let run = &self.detail.run;
        let gpu_percent = self
            .utilization
            .filter(|percent| 0.0 < *percent && *percent < self.limits.starved_gpu_percent)?;
        let cpus = run.job.cpus.filter(|cpus| *cpus > 0)?;
        let cpu_percent =
            100.0 * run.cpu_time?.as_seconds() / (f64::from(cpus) * run.elapsed.as_seconds());
        if cpu_percent >= self.limits.starved_cpu_percent {
            let message = format!(
                "The job kept its CPUs ({cpus}) {:.0}% busy while its GPUs were {gpu_percent:.0}% \
                 utilized. The GPUs probably waited for data.",
                cpu_percent.min(100.0)
            );
            let advice = "Use more data loader workers, and ask for more CPUs to run them:";
            let flag = format!("--cpus-per-gpu={}", (2 * cpus).div_ceil(self.gpu_count()));
            return Some(finding_with_flag("cpu_starved", message, advice, &flag));
        }
        None
    }

    fn low_utilization(&self) -> Option<Finding> {
        let run = &self.detail.run;
        let percent =
            self.utilization.filter(|percent| *percent < self.limits.low_utilization_percent)?;
        let message = format!(
            "Mean utilization was {percent:.0}%, so {} of GPU time was idle.",
            run.usage.idle().to_text()
        );
        let cpus = run.job.cpus.unwrap_or(1);
        let (advice, flag) = match self.gpus_per_node() {
            1 => (
                "Try larger batches, faster data loading, or more CPUs to prepare the data:",
                format!("--cpus-per-gpu={}", (2 * cpus).div_ceil(self.gpu_count().max(1))),
            ),
            per_node => (
                "Try larger batches or faster data loading, or run the same work on fewer GPUs:",
                format!("--gres=gpu:{}", per_node / 2),
            ),
        };
        Some(finding_with_flag("low_utilization", message, advice, &flag))
    }

    fn lagging_gpu(&self) -> Option<Finding> {
        let mut working = self.measured.clone();
        working.retain(|gpu| gpu.utilization > 0.0);
        working.sort_by(|a, b| a.utilization.total_cmp(&b.utilization));
        let lowest = working.first()?;
        let median = working.get(working.len() / 2)?;
        if median.utilization - lowest.utilization >= self.limits.lag_percent {
            let message = format!(
                "{} was {:.0}% utilized, while the job's other GPUs were at about {:.0}%.",
                gpu_names(&[lowest.hold]),
                lowest.utilization,
                median.utilization
            );
            let advice = "Divide the work evenly among the GPUs. If it is already even, please \
                          tell your cluster's admins, and avoid that node:";
            let flag = format!("--exclude={}", lowest.hold.node);
            return Some(finding_with_flag("lagging_gpu", message, advice, &flag));
        }
        None
    }

    fn smaller_gpu(&self) -> Option<Finding> {
        let percent =
            self.utilization.filter(|percent| *percent <= self.limits.small_utilization_percent)?;
        let [hold] = &self.detail.holds[..] else { return None };
        let peak = hold.peaks.memory?;
        let total = hold.device.as_ref()?.memory?;
        let fits_smaller_gpu = peak.0 <= self.limits.small_memory_mib
            && total.0 >= 2 * self.limits.small_memory_mib
            && hold.hold.share == Some(Share::WHOLE);
        if !fits_smaller_gpu {
            return None;
        }
        let message = format!(
            "The job used at most {} of the GPU's {}, at {percent:.0}% utilization.",
            gib(peak),
            gib(total)
        );
        let part = if is_amd(hold.device.as_ref()) { "a partition of one" } else { "a MIG slice" };
        let advice = format!(
            "A smaller GPU or {part} would be enough, and the job may start sooner. `sgpu -a` \
             lists the models:"
        );
        Some(finding_with_flag("smaller_gpu", message, &advice, ONE_SMALLER_GPU))
    }

    /// A peak that was seen is a fact, so this finding does not need the run to be fully measured.
    fn memory_nearly_full(&self) -> Option<Finding> {
        let memory_use = self.detail.holds.iter().filter_map(|hold| {
            let peak = hold.peaks.memory?;
            let total = hold.device.as_ref()?.memory.filter(|total| total.0 > 0)?;
            Some((hold, peak, total))
        });
        let (hold, peak, total) =
            memory_use.max_by_key(|(_, peak, total)| 1000 * peak.0 / total.0)?;
        if 100.0 * peak.0 as f64 >= self.limits.full_memory_percent * total.0 as f64 {
            let message = format!(
                "Memory on {} peaked at {} of {}.",
                gpu_names(&[hold]),
                gib(peak),
                gib(total)
            );
            let advice = "This is fine if the program reserves all memory on purpose. Otherwise, \
                          use smaller batches, a GPU with more memory, or more GPUs:";
            let flag = format!("--gres=gpu:{}", self.gpus_per_node() + 1);
            return Some(finding_with_flag("memory_nearly_full", message, advice, &flag));
        }
        None
    }

    fn idle_sms(&self) -> Option<Finding> {
        let percent = self.utilization.filter(|percent| *percent >= self.limits.busy_percent)?;
        let sm_percent = self
            .reliable_mean(&self.detail.run.usage, Metric::Sm)
            .filter(|sm_percent| *sm_percent < self.limits.idle_sm_percent)?;
        let message = format!(
            "Utilization was {percent:.0}%, but only {sm_percent:.0}% of the GPU's compute units \
             (SMs) were active. The kernels are very small, or they wait for each other."
        );
        let advice = "Check whether communication between the GPUs hangs. If it does not, use \
                      larger batches or a smaller GPU:";
        Some(finding_with_flag("idle_sms", message, advice, ONE_SMALLER_GPU))
    }

    fn time_limit_too_long(&self) -> Option<Finding> {
        let run = &self.detail.run;
        let limit = run.job.time_limit?;
        let is_too_long = limit != NO_LIMIT
            && run.job.state == Some(JobState::Completed)
            && run.elapsed >= self.limits.least_time
            && 100.0 * run.elapsed.as_seconds()
                < self.limits.time_limit_percent * limit.as_seconds();
        if !is_too_long {
            return None;
        }
        let message = format!(
            "The job took {} of the {} that it asked for.",
            run.elapsed.to_text(),
            limit.to_text()
        );
        let advice = "A job with a shorter time limit can start sooner:";
        let flag = time_flag_for(run.elapsed);
        Some(finding_with_flag("time_limit_too_long", message, advice, &flag))
    }
}

/// Returns the spans in which every timeline is measured at 0%. All must have the same steps.
fn zero_spans(timelines: &[Timeline]) -> Vec<Span> {
    let Some(first) = timelines.first() else { return Vec::new() };
    let count = first.utilization.len();
    let step_start = |step: usize| {
        first.window.start + Millis(first.window.len().0 * step as i64 / count as i64)
    };
    let is_zero = |step: &usize| {
        timelines.iter().all(|timeline| timeline.utilization.get(*step) == Some(&Some(0.0)))
    };
    let mut spans: Vec<Span> = Vec::new();
    for step in (0..count).filter(is_zero) {
        match spans.last_mut().filter(|last| last.end == step_start(step)) {
            Some(last) => last.end = step_start(step + 1),
            None => spans.push(Span::new(step_start(step), step_start(step + 1))),
        }
    }
    spans
}

fn gib(mib: Mib) -> String {
    format!("{:.1} GiB", mib.0 as f64 / 1024.0)
}

/// Suggests one and a half times `time` as a limit, raised to the next multiple of five minutes.
fn time_flag_for(time: Millis) -> String {
    let minutes = (time.0 * 3 / 2 / 300_000 + 1) * 5;
    format!("--time={}:{:02}:00", minutes / 60, minutes % 60)
}

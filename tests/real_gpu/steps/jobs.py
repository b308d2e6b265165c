"""Step 11: runs jobs under sgpu's daemon and hooks, and compares its figures with the truth."""

from __future__ import annotations

import time
from typing import Any

from .. import series
from ..bench import Bench, Job
from ..child import CheckError
from ..daemon import Daemon
from ..load import Span
from ..plan import GOAL, GOAL_FROM_SECONDS, JOB_MARGIN_SECONDS, Pattern, limits_for
from ..report import Step, shown
from ..runs import MOST_UNMEASURED_SECONDS, unmeasured_seconds
from . import energy


def run_job(
    step: Step, bench: Bench, daemon: Daemon | None, number: int, pattern: Pattern, seconds: float
) -> None:
    """The load runs even if there is no daemon or a hook fails, because other steps need it."""

    def hook(kind: str) -> Span | None:
        with step.attempt():
            return daemon.hook(kind, number) if daemon else None
        return None

    bench.deadline.require(seconds)
    bench.load_process()
    prolog = hook("prolog")
    start = prolog.middle if prolog else time.monotonic()
    try:
        time.sleep(JOB_MARGIN_SECONDS)
        load = bench.run_load(pattern, seconds - 2 * JOB_MARGIN_SECONDS)
        time.sleep(JOB_MARGIN_SECONDS)
    finally:
        epilog = hook("epilog")
    end = epilog.middle if epilog else time.monotonic()
    bench.jobs.append(Job(number, seconds, prolog, epilog, Span(start, end), load))


def compare(step: Step, bench: Bench, runs: dict[int, dict[str, Any]]) -> None:
    if not runs:
        step.fail("sgpu gave no figures.")
        return
    curve, scale = _energy_reference(step, bench)
    step.note(f"{'':<22}{'Utilization in %':>23}{'Energy in J':>29}")
    step.note(f"{'Job':<22}{'true':>7}{'sgpu':>8}{'error':>8}{'true':>11}{'sgpu':>9}{'error':>9}")
    for job in sorted(bench.jobs, key=lambda job: job.planned_seconds):
        if job.number in runs:
            growth = curve.growth(job.span)
            _compare_job(step, bench, job, runs[job.number], growth * scale if growth else None)
    step.note(
        f"The limits are {GOAL.utilization_points} points and {GOAL.energy_percent}% for jobs of "
        f"{GOAL_FROM_SECONDS} s or more. Only a gross error fails a shorter job."
    )


def _energy_reference(step: Step, bench: Bench) -> tuple[series.Curve, float]:
    """The counter has sharper edges than the power reading, so it is used even if it is off."""
    try:
        ratio = energy.counter_over_power(bench)
    except CheckError:
        ratio = None
    if ratio is None:
        step.note("The true energy is integrated power, since the energy counter gave nothing.")
        return series.integrated_power(bench.power.rows), 1
    if energy.is_sound(ratio):
        return series.energy_counter(bench.power.rows), 1
    step.note("The true energy is the counter scaled to integrated power: see step 4.")
    return series.energy_counter(bench.power.rows), 1 / ratio


def _compare_job(
    step: Step, bench: Bench, job: Job, run: dict[str, Any], true_joules: float | None
) -> None:
    true = 100 * job.load.busy_seconds() / job.span.seconds
    percent, joules = run["utilization_percent"], run["energy_joules"]
    points = None if percent is None else percent - true
    energy_error = None if joules is None or not true_joules else 100 * (joules / true_joules - 1)
    step.note(
        f"{job.name:<22}{true:>7.1f}{shown(percent):>8}{shown(points, '+.1f'):>8}"
        f"{shown(true_joules, '.0f'):>11}{shown(joules, '.0f'):>9}"
        f"{shown(energy_error, '+.1f'):>8}{'' if energy_error is None else '%'}"
    )

    # The check knows a job's edges only as well as it could time the hooks and its own polls.
    hook_seconds = sum(hook.seconds / 2 for hook in (job.prolog, job.epilog) if hook)
    poll_seconds = sum(series.longest_pause(bench.power.rows, edge) / 2 for edge in job.span)
    unsure_points = true * hook_seconds / job.span.seconds
    unsure_percent = 100 * (hook_seconds + poll_seconds) / job.span.seconds
    step.data[job.name] = {
        "true_seconds": job.span.seconds,
        "true_percent": true,
        "true_joules": true_joules,
        "uncertainty_points": unsure_points,
        "uncertainty_energy_percent": unsure_percent,
        "sgpu": run,
    }

    limits, the_job = limits_for(job.planned_seconds), f'the job "{job.name}"'
    if abs((run["gpu_seconds"] or 0) - job.span.seconds) > hook_seconds + 0.1:
        step.fail(f"sgpu gives {run['gpu_seconds']} s for {the_job}, not {job.span.seconds:.1f}.")
    if unmeasured_seconds(run) > MOST_UNMEASURED_SECONDS:
        step.fail(f"sgpu did not measure {unmeasured_seconds(run):.1f} s of {the_job}.")
    if points is None:
        step.fail(f"sgpu has no utilization for {the_job}.")
    elif abs(points) > limits.utilization_points + unsure_points:
        step.fail(f"The utilization of {the_job} is off by {points:+.1f} points.")
    if true_joules and joules is None:
        step.fail(f"sgpu has no energy for {the_job}.")
    elif true_joules:
        peak_watts = max((poll.watts or 0 for poll in bench.power.rows), default=0)
        allowed_joules = max(
            true_joules * (limits.energy_percent + unsure_percent) / 100,
            peak_watts * limits.seconds_at_peak_power,
        )
        if abs(joules - true_joules) > allowed_joules:
            step.fail(f"The energy of {the_job} is off by {energy_error:+.1f}%.")

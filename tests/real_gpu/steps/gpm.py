"""Step 5: the scale and the truth of GPM, the activity counters of Hopper and later."""

from __future__ import annotations

from .. import series
from ..bench import Bench
from ..load import Load, Span
from ..nvml import Device
from ..plan import FULL_GRID, JOB_PATTERNS, ONE_THREAD, TENSOR, limits_for
from ..recorders import GPM_TOO_SHORT_SECONDS, GpmInterval
from ..report import Step, shown

# These are the least and the most that each load may show, in percent of its true busy time.
EXPECTED = {
    ONE_THREAD: {"graphics": (80, 120), "sm": (0, 15), "tensor": (0, 2)},
    FULL_GRID: {"graphics": (80, 120), "sm": (70, 120), "tensor": (0, 2)},
    TENSOR: {"graphics": (80, 120), "sm": (70, 120), "tensor": (5, 120)},
}


def run_kernels(step: Step, bench: Bench) -> None:
    if bench.ask(Device.has_gpm):
        for pattern in EXPECTED:
            with step.attempt():
                bench.run_load(pattern, bench.plan.kernel_seconds)


def compare(step: Step, bench: Bench) -> None:
    rows = bench.gpm.complete_rows()
    if not rows:
        step.skip("This GPU has no GPM. It came with Hopper.")
        return
    too_short = rows[0]
    answer = too_short.error or shown(too_short.percent.get("graphics")).replace("-", "no number")
    step.note(f"Samples 10 ms apart give {answer}. NVIDIA asks for more than 100 ms.")
    _check_values(step, rows)

    regular = _regular(bench, rows)
    step.note(f"{'Activity in %':<22}{'true':>7}{'graphics':>10}{'SM':>7}{'tensor':>8}")
    for load in bench.loads:
        if load.pattern in EXPECTED:
            _compare_kernel(step, bench, regular, load)
    for pattern in JOB_PATTERNS:
        with step.attempt():
            job = bench.longest_job(pattern)
            _compare_graphics(step, bench, job.name, regular, job.span, job.planned_seconds)
    for seconds in bench.plan.gpm_long_intervals:
        name, long = f"samples {seconds:g} s apart", _planned(rows, seconds)
        if long:
            _compare_graphics(step, bench, name, long, long[0].span, seconds)
        else:
            step.fail(f"The check ended before it had {name}.")

    second_rows = bench.second_gpm.complete_rows()
    _check_values(step, second_rows)
    second = _regular(bench, second_rows)
    if second:
        window = Span(second[0].start, second[-1].end)
        _compare_graphics(step, bench, "a second process", second, window, window.seconds)


def _planned(rows: list[GpmInterval], seconds: float) -> list[GpmInterval]:
    return [row for row in rows if row.planned_seconds == seconds]


def _regular(bench: Bench, rows: list[GpmInterval]) -> list[GpmInterval]:
    return _planned(rows, bench.plan.gpm_interval)


def _check_values(step: Step, rows: list[GpmInterval]) -> None:
    for row in rows:
        if row.planned_seconds == GPM_TOO_SHORT_SECONDS:
            continue
        where = f"for samples {row.planned_seconds:g} s apart"
        if row.error:
            step.fail(f"nvmlGpmMetricsGet gave {row.error} {where}.")
        elif "graphics" not in row.percent:
            step.fail(f"GPM gave no graphics activity {where}.")
        for metric, percent in row.percent.items():
            if percent is None or not -0.01 <= percent <= 101:
                step.fail(f"GPM gave a {metric} value that is not from 0 to 100 {where}.")


def _compare_kernel(step: Step, bench: Bench, rows: list[GpmInterval], load: Load) -> None:
    name = load.pattern.name
    # The first sample must not be so early that its counters are from before the load.
    window = Span(load.span.start + 2 * series.GPM_STEP_SECONDS, load.span.end)
    means = {metric: series.gpm_mean(rows, metric, window) for metric in EXPECTED[load.pattern]}
    if not means["graphics"]:
        step.note(f"{name:<22}No pair of samples fell inside this load.")
        return
    true = bench.true_percent(means["graphics"].span)
    percent = {metric: mean.percent if mean else None for metric, mean in means.items()}
    step.data[name] = {"true": true, **percent}
    graphics, sm, tensor = map(shown, percent.values())
    step.note(f"{name:<22}{true:>7.1f}{graphics:>10}{sm:>7}{tensor:>8}")
    for metric, (least, most) in EXPECTED[load.pattern].items():
        mean = means[metric]
        if not mean:
            continue
        # Timing errs in proportion to the activity, so it cannot excuse a reading of 0.
        slack = mean.uncertainty / 100
        low, high = least * true / 100 * (1 - slack), most * true / 100 * (1 + slack)
        if not low <= mean.percent <= high:
            step.fail(
                f'GPM reads {mean.percent:.1f}% {metric} activity for the load "{name}", '
                f"and should read {low:.0f}% to {high:.0f}%."
            )
    if load.pattern == ONE_THREAD:
        ring = series.ring_percent(bench.ring.rows, means["graphics"].span)
        step.note(f"{'  (its utilization)':<22}{true:>7.1f}{shown(ring):>10}")


def _compare_graphics(
    step: Step, bench: Bench, name: str, rows: list[GpmInterval], window: Span, seconds: float
) -> None:
    mean = series.gpm_mean(rows, "graphics", window)
    if not mean:
        step.fail(f'GPM has no graphics activity for "{name}".')
        return
    true = bench.true_percent(mean.span)
    step.data[name] = {"true": true, "graphics": mean.percent}
    step.note(f"{name:<22}{true:>7.1f}{mean.percent:>10.1f}")
    if abs(mean.percent - true) > limits_for(seconds).utilization_points + mean.uncertainty:
        step.fail(f'GPM reads {mean.percent:.1f}% for "{name}", and not {true:.1f}%.')

"""Step 16: whether the busy counters have the scale of the gauges. Only a busy card can show it."""

from __future__ import annotations

from ...report import Step
from ..table import BUSY, MEMORY_BUSY
from ..watch import Watch

# The two may differ by these together. The gauge is a whole number, and the firmware smooths it.
LIMIT_POINTS = 2
LIMIT_FRACTION = 0.05
# The scale counts as confirmed only if an error of this fraction would have failed the step.
LARGEST_HIDDEN_ERROR = 0.25
SOURCES = (
    ("utilization", BUSY, "busy_percent"),
    ("memory activity", MEMORY_BUSY, "memory_busy_percent"),
)


def judge(step: Step, watch: Watch) -> None:
    if not watch.has(BUSY):
        step.skip(f"{watch.name} has no busy counter, so sgpu uses its gauge.")
        return
    for figure, counter, gauge in SOURCES:
        if watch.has(counter):
            _compare(step, watch, figure, counter, gauge)


def _compare(step: Step, watch: Watch, figure: str, counter: str, gauge: str) -> None:
    subject = f"{watch.name}, {figure}"
    counted = watch.percent_by_ticks(watch.totals(counter))
    gauged = watch.mean(gauge, watch.window)
    if counted is None or not gauged:
        missing = "the card's clock" if counted is None else "the gauge"
        step.cannot_judge(f"{subject}: {missing} gives nothing to compare the counter with.")
        return
    step.data[subject] = {"counter_percent": counted, "gauge_percent": gauged._asdict()}
    line = f"{subject}: {counted:.1f}% by the counter, and {gauged.value:.1f}% by the gauge."
    allowed = LIMIT_POINTS + LIMIT_FRACTION * gauged.value + gauged.uncertainty

    if abs(counted - gauged.value) > allowed:
        if watch.sgpu_uses_busy_counter:
            step.note(line)
            step.fail(f"{subject}: the counter and the gauge differ by over {allowed:.1f} points.")
        else:
            step.skip(f"{line} They disagree, but sgpu does not use this counter.")
    elif allowed > LARGEST_HIDDEN_ERROR * gauged.value:
        step.cannot_judge(
            f"{line} The card was too idle, or its load too uneven, to show the scale."
        )
    elif counter == BUSY:
        step.confirm(line)
    else:
        # Memory activity alone must not make the step pass.
        step.note(line)

"""Step 15: the length of a tick and the speed of the firmware's time, by the host's clock."""

from __future__ import annotations

from ...report import Step
from .. import estimates
from ..table import FIRMWARE_COUNTS_PER_SECOND, FIRMWARE_TIME, TICKS
from ..watch import Watch

# Beyond this, sgpu takes the card's clock for wrong, and does not use its busy counter.
LIMIT_PERCENT = 2
# Each clock has its counts in a second, the name of one count, and that count's expected length.
CLOCKS = {
    TICKS: (1000.0, "a tick", 1, "ms"),
    FIRMWARE_TIME: (FIRMWARE_COUNTS_PER_SECOND, "a count of firmware time", 10, "ns"),
}


def judge(step: Step, watch: Watch) -> None:
    clocks = [clock for clock in CLOCKS if watch.has(clock)]
    if not clocks:
        step.skip(f"{watch.name} has no clock in its table.")
    for clock in clocks:
        _judge_clock(step, watch, clock)


def _judge_clock(step: Step, watch: Watch, clock: str) -> None:
    per_second, count, expected, unit = CLOCKS[clock]
    totals = watch.totals(clock)
    quick = estimates.quick_reads(totals)
    speed = estimates.slope([(read.middle, total / per_second) for read, total in quick])
    if not speed:
        step.cannot_judge(f"{watch.name} gave too few readings of its {clock}.")
        return
    repeats = sum(old == new for (_, old), (_, new) in zip(totals, totals[1:]))
    step.data[f"{watch.name}, {clock}"] = {
        "per_million_expected": speed.times(1e6)._asdict(),
        "reads": len(totals),
        "reads_with_no_change": repeats,
    }

    if speed.value:
        error = speed.uncertainty / speed.value**2
        line = (
            f"{watch.name}: {count} is {expected / speed.value:.4f} {unit}, "
            f"give or take {expected * error:.4f}."
        )
        if repeats:
            line += f" It did not change in {repeats} of {len(totals)} reads."
    else:
        line = f"{watch.name}: the counter of {clock} does not move."
    if not watch.sgpu_uses_busy_counter:
        step.skip(f"{line} sgpu does not use it.")
    elif 100 * (abs(speed.value - 1) - speed.uncertainty) > LIMIT_PERCENT:
        step.note(line)
        step.fail(f"On {watch.name}, {count} is over {LIMIT_PERCENT}% off {expected} {unit}.")
    elif 100 * speed.uncertainty > LIMIT_PERCENT:
        step.cannot_judge(f"{line} That is too unsure to judge.")
    else:
        step.confirm(line)

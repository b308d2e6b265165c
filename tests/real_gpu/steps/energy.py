"""Step 4: whether the energy counter agrees with integrated power. Neither is a true meter."""

from __future__ import annotations

import time

from .. import series
from ..bench import Bench
from ..child import CheckError, in_child
from ..load import Span
from ..nvml import open_device
from ..plan import SETTLE_SECONDS
from ..report import Step

# NVIDIA states this accuracy for the power reading.
LIMIT_PERCENT = 5


def counter_over_power(bench: Bench) -> float | None:
    """The counter's growth over all the jobs, as a multiple of integrated power."""
    polls = bench.power.complete_rows()
    if not bench.jobs:
        raise CheckError("No job ran: see step 11.")
    # The power reading lags by up to a second, so the window starts and ends on an idle GPU.
    window = Span(bench.jobs[0].span.start, bench.jobs[-1].load.span.end + SETTLE_SECONDS - 0.5)
    counted = series.energy_counter(polls).growth(window)
    integrated = series.integrated_power(polls).growth(window)
    return counted / integrated if counted and integrated else None


def is_sound(ratio: float) -> bool:
    return abs(ratio - 1) * 100 <= LIMIT_PERCENT


def compare(step: Step, bench: Bench) -> None:
    polls = bench.power.complete_rows()
    totals = [poll.joules for poll in polls if poll.joules is not None]
    if not totals or all(poll.watts is None for poll in polls):
        step.skip("This GPU lacks the energy counter or the power reading.")
        return
    if totals != sorted(totals):
        step.fail("The counter went backwards.")
    moves = series.energy_counter(polls).times
    if len(moves) < 2:
        step.fail("The counter does not move.")
        return
    step_seconds = (moves[-1] - moves[0]) / (len(moves) - 1)
    is_smooth = len(moves) > 0.9 * len(totals)
    step.note(
        f"It moves {'at least' if is_smooth else 'about'} every {1000 * step_seconds:.0f} ms."
    )

    ratio = counter_over_power(bench)
    step.data.update(step_seconds=step_seconds, counter_over_power=ratio)
    if ratio is None:
        step.fail("The counter or the power reading stopped during the jobs.")
        return
    step.note(f"Over all jobs, it differs from integrated power by {100 * (ratio - 1):+.1f}%.")
    if not is_sound(ratio):
        step.fail(f"The counter and the power reading differ by more than {LIMIT_PERCENT}%.")


def reopen(step: Step, bench: Bench) -> None:
    """This must run when no other process of the check has NVML or CUDA open."""

    def read_twice() -> list[float]:
        totals = []
        for pause in (0.5, 0):
            with open_device(bench.uuid) as device:
                totals.append(device.joules())
            time.sleep(pause)
        return totals

    recorded = [poll.joules for poll in bench.power.rows if poll.joules is not None]
    if not recorded:
        return
    try:
        totals = [recorded[-1], *in_child("NVML", read_twice, bench.deadline.allow())]
    except CheckError as error:
        # A driver without persistence mode may be slow to start again, which is no wrong reading.
        step.note(f"It could not be read after NVML was closed. {error}")
        return
    step.data["survives_reopening"] = survives = totals == sorted(totals)
    step.note(f"It {'keeps its value' if survives else 'starts again'} when NVML is reopened.")

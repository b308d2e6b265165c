"""Step 17: whether the energy counter agrees with integrated power. Neither is a true meter."""

from __future__ import annotations

from ...load import Span
from ...report import Step
from .. import estimates
from ..estimates import Estimate
from ..table import COUNTS_PER_JOULE, ENERGY
from ..topology import MI300A_ID
from ..watch import Watch

# This is also the limit for NVIDIA's GPUs.
LIMIT_PERCENT = 5
# The driver keeps a table for a moment, so its counter may be this much older than the read.
TABLE_AGE_SECONDS = 0.1


def judge(step: Step, watch: Watch) -> None:
    if watch.is_second_die:
        step.skip(f"{watch.name} is the second die of an MI250, and has no power reading.")
        return
    if not watch.has(ENERGY):
        step.skip(f"{watch.name} has no energy counter, so sgpu integrates its power.")
        return
    counted, power = _mean_watts(watch)
    if not counted or not power or not power.value:
        step.cannot_judge(f"{watch.name} gave too few readings of its energy and its power.")
        return

    error = 100 * (counted.value / power.value - 1)
    unsure = 100 * (counted.uncertainty + power.uncertainty) / power.value
    step.data[watch.name] = {"counter_watts": counted._asdict(), "power_watts": power._asdict()}
    line = (
        f"{watch.name}: {counted.value:.1f} W by the counter, and {power.value:.1f} W by the power "
        f"reading. The difference is {error:+.1f}%, give or take {unsure:.1f}."
    )
    if not watch.sgpu_uses_energy_counter:
        step.skip(f"{line} sgpu does not use this counter.")
    elif abs(error) > LIMIT_PERCENT + unsure:
        step.note(line)
        step.fail(f"The counter and the power of {watch.name} differ by over {LIMIT_PERCENT}%.")
    elif unsure > LIMIT_PERCENT:
        step.cannot_judge(f"{line} The power was too uneven to judge that.")
    else:
        step.confirm(line)
    if watch.card.device_id == MI300A_ID:
        step.note(f"{watch.name} is an MI300A. This step cannot tell if its CPU cores are counted.")


def _mean_watts(watch: Watch) -> tuple[Estimate | None, Estimate | None]:
    """The mean power by the counter and by the power reading, over the same time."""
    totals = estimates.quick_reads(watch.totals(ENERGY))
    if len(totals) < 2:
        return None, None
    (first, low), (last, high) = totals[0], totals[-1]
    window = Span(first.middle, last.middle)
    watts = (high - low) / COUNTS_PER_JOULE / window.seconds
    unsure_seconds = TABLE_AGE_SECONDS + (first.seconds + last.seconds) / 2
    return Estimate(watts, watts * unsure_seconds / window.seconds), watch.mean("watts", window)

"""Step 17: whether the energy counter agrees with integrated power. Neither is a true meter."""

from __future__ import annotations

from ...report import Step
from .. import estimates
from ..table import COUNTS_PER_JOULE, ENERGY
from ..topology import MI300A_ID
from ..watch import Watch

# This is also the limit for NVIDIA's GPUs.
LIMIT_PERCENT = 5


def judge(step: Step, watch: Watch) -> None:
    if watch.is_second_die:
        step.skip(f"{watch.name} is the second die of an MI250, and has no power reading.")
        return
    if not watch.has(ENERGY):
        step.skip(f"{watch.name} has no energy counter, so sgpu integrates its power.")
        return
    window = watch.window
    counts, power = estimates.growth(watch.totals(ENERGY), window), watch.mean("watts", window)
    if not counts or not power or not power.value:
        step.cannot_judge(f"{watch.name} gave too few readings of its energy and its power.")
        return

    counted = counts.times(1 / COUNTS_PER_JOULE / window.seconds)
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

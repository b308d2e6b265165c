"""Step 18: whether the table has the dies in the order of the partitions, as sgpu assumes.

A partition with no process cannot be busy. So the order shows when only some are in use.
"""

from __future__ import annotations

from statistics import fmean

from ...report import Step
from ..table import BUSY
from ..watch import Watch
from .busy import LIMIT_POINTS

# The driver's own work, or a process that came and went unseen, stays below this.
BUSY_PERCENT = 10


def judge(step: Step, watches: list[Watch]) -> None:
    partitioned = [watch for watch in watches if watch.card.is_partitioned]
    if not partitioned:
        step.skip("No card is partitioned.")
    for watch in partitioned:
        with step.attempt(watch.name):
            _judge_card(step, watch)


def _judge_card(step: Step, watch: Watch) -> None:
    if watch.why_no_counters:
        step.cannot_judge(watch.why_no_counters)
        return
    card, each = watch.card, watch.card.nodes[0].dies
    means = [watch.percent_by_ticks(watch.die_totals(die)) for die in range(card.partitions * each)]
    dies = [percent for percent in means if percent is not None]
    if len(dies) < len(means):
        step.fail(
            f"{watch.name} has no busy counter for each die, so its partitions have no "
            "utilization. That needs gpu_metrics 1.6 or later: upgrade the driver."
        )
        return

    percents = {node.partition: fmean(dies[node.partition * each :][:each]) for node in card.nodes}
    in_use = {number for poll in watch.polls for number in poll.partitions_in_use or []}
    step.data[watch.name] = {"die_percent": dies, "partitions_in_use": sorted(in_use)}
    shown = ", ".join(f"{percent:.1f}" for percent in percents.values())
    line = f"{watch.name}: the partitions are {shown}% busy. Those in use are {sorted(in_use)}."
    busy = {number for number, percent in percents.items() if percent >= BUSY_PERCENT}
    if busy - in_use:
        step.note(line)
        step.fail(
            f"On {watch.name}, the partitions {sorted(busy - in_use)} are busy but not in use."
        )
    elif busy and len(in_use) < len(percents):
        step.confirm(line)
    else:
        step.cannot_judge(f"{line} The order shows only if some are busy and others are free.")

    # In CPX mode, the last dies are not counted here if the topology lacks their partitions.
    has_all_dies = watch.table is not None and watch.table.dies == len(dies)
    whole = watch.percent_by_ticks(watch.totals(BUSY))
    if whole is not None and has_all_dies and abs(whole - fmean(dies)) > LIMIT_POINTS:
        step.fail(f"{watch.name} is {whole:.1f}% busy, but its dies' mean is {fmean(dies):.1f}%.")

"""Step 21: gives each device to a job that does nothing, and compares sgpu's figures for it.

Only the check's own daemon knows of these jobs. It measures whatever else runs on the devices.
"""

from __future__ import annotations

import math
import time
from statistics import pstdev
from typing import Any, NamedTuple

from ...daemon import Daemon
from ...load import Span
from ...plan import SETTLE_SECONDS, limits_for
from ...report import Step, shown
from ...runs import MOST_UNMEASURED_SECONDS, fetch_runs, unmeasured_seconds
from .. import estimates
from ..estimates import STANDARD_ERRORS, Estimate
from ..table import BUSY, COUNTS_PER_JOULE, ENERGY
from ..topology import Node
from ..watch import Watch, power_source

# Below this, a wrong utilization could hide inside the limit.
BUSY_PERCENT = 10
TICKS_PER_SECOND = 1000


class Job(NamedTuple):
    watch: Watch
    node: Node
    prolog: Span
    epilog: Span
    # These are the fields of `sgpu job --json`.
    run: dict[str, Any]

    @property
    def name(self) -> str:
        return self.watch.card.name_of(self.node)

    @property
    def span(self) -> Span:
        return Span(self.prolog.middle, self.epilog.middle)


def run(step: Step, watches: list[Watch], daemon: Daemon, seconds: float) -> list[Job]:
    """The devices are in the order of the daemon's `gpu_map`."""
    devices = [(watch, node) for watch in watches for node in watch.card.nodes]
    gpus = [gpu for gpu, (watch, _) in enumerate(devices) if not watch.is_unreadable]
    if not gpus:
        step.cannot_judge("No card can be read: see step 14.")
        return []
    # The daemon needs a first reading of each counter before it can measure anything.
    time.sleep(SETTLE_SECONDS)
    prologs = {gpu: daemon.hook("prolog", gpu + 1, gpu) for gpu in gpus}
    epilogs = {}
    for gpu in gpus:
        time.sleep(max(0, prologs[gpu].end + seconds - time.monotonic()))
        epilogs[gpu] = daemon.hook("epilog", gpu + 1, gpu)
    runs = fetch_runs(step, daemon, [gpu + 1 for gpu in gpus])
    ended = [gpu for gpu in gpus if gpu + 1 in runs]
    return [Job(*devices[gpu], prologs[gpu], epilogs[gpu], runs[gpu + 1]) for gpu in ended]


def judge(step: Step, watches: list[Watch], job: Job) -> None:
    watch, run = job.watch, job.run
    if watch.has_slept:
        step.cannot_judge(f"{job.name} slept, so the check has no readings to compare.")
        return
    share = _share(watches, job)
    hook_seconds = (job.prolog.seconds + job.epilog.seconds) / 2
    if abs((run["gpu_seconds"] or 0) / share - job.span.seconds) > hook_seconds + 0.1:
        expected = share * job.span.seconds
        step.fail(
            f"sgpu gives {run['gpu_seconds']} GPU-seconds for {job.name}, not {expected:.2f}."
        )

    percent, joules = _utilization(job), _energy(watches, job, share)
    step.data[job.name] = {
        "prolog": job.prolog,
        "epilog": job.epilog,
        "percent": percent and percent._asdict(),
        "joules": joules and joules._asdict(),
        "sgpu": run,
    }
    # The hooks read the clock at unknown moments, and the device may have been busiest just then.
    unsure_fraction = hook_seconds / job.span.seconds
    if percent:
        _judge_utilization(step, job, percent, share, 100 * unsure_fraction)
    if joules:
        _judge_energy(step, job, joules, unsure_fraction)

    line = (
        f"{job.name}: {shown(run['utilization_percent'])}% and "
        f"{shown(run['energy_joules'], '.0f')} J by sgpu, "
        f"{shown(percent.value if percent else None)}% and "
        f"{shown(joules.value if joules else None, '.0f')} J by the files."
    )
    if not percent:
        step.cannot_judge(line)
    elif percent.value >= BUSY_PERCENT:
        step.confirm(line)
    else:
        step.cannot_judge(f"{line} Only a busy device can confirm the utilization.")


def _share(watches: list[Watch], job: Job) -> float:
    """In CPX mode the topology may lack some dies, so the table and like cards are counted too."""
    card, table = job.watch.card, job.watch.table
    if card.mode != "CPX":
        return 1 / card.partitions
    alike = [each.card for each in watches if each.card.device_id == card.device_id]
    return 1 / max(table.dies if table else 0, *(each.partitions for each in alike))


def _utilization(job: Job) -> Estimate | None:
    watch, window = job.watch, job.span
    if watch.card.is_partitioned:
        first = job.node.partition * job.node.dies
        counters = [watch.die_totals(first + die) for die in range(job.node.dies)]
    elif watch.sgpu_uses_busy_counter:
        counters = [watch.totals(BUSY)]
    else:
        return _with_sgpus_sampling(watch, "busy_percent", window, readings_per_second=1)
    growths = [estimates.growth(totals, window) for totals in counters]
    known = [growth for growth in growths if growth]
    if len(known) < len(counters):
        return None
    total = Estimate(sum(each.value for each in known), sum(each.uncertainty for each in known))
    return total.times(1 / len(known) / TICKS_PER_SECOND / window.seconds)


def _energy(watches: list[Watch], job: Job, share: float) -> Estimate | None:
    source, part = power_source(watches, job.watch)
    if not source:
        return None
    if source.sgpu_uses_energy_counter:
        counts = estimates.growth(source.totals(ENERGY), job.span)
        return counts and counts.times(share * part / COUNTS_PER_JOULE)
    watts = _with_sgpus_sampling(source, "watts", job.span, readings_per_second=10)
    return watts and watts.times(share * part * job.span.seconds)


def _with_sgpus_sampling(
    watch: Watch, field: str, window: Span, readings_per_second: float
) -> Estimate | None:
    """sgpu reads a gauge at other moments than the check, so chance adds to the difference."""
    mean = watch.mean(field, window)
    if not mean:
        return None
    spread = pstdev(value for _, value in watch.gauge(field))
    chance = STANDARD_ERRORS * spread / math.sqrt(readings_per_second * window.seconds)
    return Estimate(mean.value, math.hypot(mean.uncertainty, chance))


def _judge_utilization(
    step: Step, job: Job, percent: Estimate, share: float, unsure_points: float
) -> None:
    run = job.run
    if run["utilization_percent"] is None:
        step.fail(f"sgpu has no utilization for {job.name}.")
        return
    points = run["utilization_percent"] - percent.value
    limit = limits_for(job.span.seconds).utilization_points
    if abs(points) > limit + percent.uncertainty + unsure_points:
        step.fail(f"The utilization of {job.name} is off by {points:+.1f} points.")
    unmeasured = unmeasured_seconds(run) / share
    if unmeasured > MOST_UNMEASURED_SECONDS:
        step.fail(f"sgpu did not measure {unmeasured:.1f} s of {job.name}.")
    by_gauge = (run["gauge_gpu_seconds"] or 0) / share
    if job.watch.sgpu_uses_busy_counter and by_gauge > MOST_UNMEASURED_SECONDS:
        step.fail(f"For {by_gauge:.1f} s, sgpu did not trust the busy counter of {job.name}.")


def _judge_energy(step: Step, job: Job, joules: Estimate, unsure_fraction: float) -> None:
    given = job.run["energy_joules"]
    if given is None:
        step.fail(f"sgpu has no energy for {job.name}.")
        return
    fraction = limits_for(job.span.seconds).energy_percent / 100 + unsure_fraction
    if abs(given - joules.value) > fraction * joules.value + joules.uncertainty:
        step.fail(f"The energy of {job.name} is off by {given - joules.value:+.0f} J.")

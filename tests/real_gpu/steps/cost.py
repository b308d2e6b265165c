"""Step 8: the time and memory that NVML takes, and whether it lets go of the GPU."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Callable, NamedTuple

from ..bench import Bench
from ..child import in_child
from ..nvml import NOT_FOUND, Device, Nvml, NvmlError
from ..report import Step
from .readings import READINGS

TIMED = (
    "UUID",
    "utilization",
    "samples",
    "used MiB",
    "power",
    "energy",
    "temperature",
    "SM clock",
    "throttle reasons",
    "power throttle time",
    "corrected ECC errors",
    "processes",
    "process utilization",
)
# A slow call is made fewer times, so that the step stays short.
MOST_SECONDS_A_CALL = 1.0


class Costs(NamedTuple):
    init_seconds: float
    handle_seconds: float
    added_kib: int
    added_threads: int
    call_seconds: dict[str, list[float]]
    files_left_open: list[str]


def run(step: Step, bench: Bench, first_init_seconds: float) -> None:
    measure = partial(_measure, bench.uuid, bench.plan.timed_calls)
    costs = in_child("NVML", measure, bench.deadline.allow(30))
    step.data.update(costs._asdict(), first_init_seconds=first_init_seconds)
    step.note(
        f"NVML started in {first_init_seconds:.3f} s at first, and in {costs.init_seconds:.3f} s "
        "while it was open elsewhere."
    )
    step.note(f"The first handle took {costs.handle_seconds:.3f} s.")
    step.note(f"It added {costs.added_kib / 1024:.1f} MiB and {costs.added_threads} threads.")
    step.note(f"{'Time in ms':<22}{'calls':>7}{'median':>9}{'worst':>9}")
    for name, times in costs.call_seconds.items():
        step.note(f"{name:<22}{len(times):>7}{1000 * median(times):>9.3f}{1000 * max(times):>9.3f}")
    if costs.files_left_open:
        step.fail(f"After nvmlShutdown, these are still open: {' '.join(costs.files_left_open)}")
    else:
        step.note("No device file stays open after nvmlShutdown.")


def _measure(uuid: str, count: int) -> Costs:
    kib, threads = _own_status("VmRSS"), _own_status("Threads")
    start = time.monotonic()
    with Nvml() as nvml:
        started = time.monotonic()
        device = nvml.by_uuid(uuid)
        handle_seconds = time.monotonic() - started
        kib, threads = _own_status("VmRSS") - kib, _own_status("Threads") - threads
        calls = {name: READINGS[name] for name in TIMED}
        calls["GPM sample"] = lambda device: device.free_gpm_sample(device.gpm_sample())
        times = {name: _time(call, device, count) for name, call in calls.items()}
    working = {name: each for name, each in times.items() if each}
    return Costs(started - start, handle_seconds, kib, threads, working, _open_device_files())


def _time(call: Callable[[Device], object], device: Device, count: int) -> list[float]:
    """Gives no times for a call that fails, which step 1 reports."""
    times: list[float] = []
    while len(times) < count and sum(times) < MOST_SECONDS_A_CALL:
        start = time.monotonic()
        try:
            call(device)
        except NvmlError as error:
            if error.code != NOT_FOUND:
                return []
        times.append(time.monotonic() - start)
    return times


def _own_status(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith(f"{key}:")), 0)


def _open_device_files() -> list[str]:
    targets = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            targets.append(os.readlink(link))
    return sorted(target for target in targets if target.startswith("/dev/nvidia"))

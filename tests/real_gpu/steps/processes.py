"""Step 6: how NVML lists two processes that share the GPU, and one that has exited."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import NamedTuple

from ..bench import Bench
from ..nvml import Device, NvmlError
from ..plan import STEADY
from ..report import Step

EXCLUSIVE_PROCESS = 3
SECONDS_TO_LEAVE_LIST = 5.0


class Listing(NamedTuple):
    v2: list[int]
    # In place of a list or the shares, these two may have the name of NVML's error.
    v3: list[int] | str
    shares: dict[int, float] | str


def run(step: Step, bench: Bench) -> None:
    if bench.ask(_is_exclusive):
        step.skip("The GPU's compute mode allows only one process.")
        return
    seconds = bench.plan.kernel_seconds
    bench.deadline.require(seconds)
    first, second = bench.load_process(), bench.second_load_process()
    try:
        after = bench.ask(_newest_sample)
        second.begin(STEADY, seconds)
        bench.run_load(STEADY, seconds)
        bench.loads.append(second.result(bench.deadline.allow()))
        listing = bench.ask(lambda device: _list(device, after))
    finally:
        second.child.stop()

    if len(listing.v2) != 2:
        step.fail(f"Two processes used the GPU, and NVML listed {len(listing.v2)}.")
    step.data["pids_are_ours"] = are_ours = set(listing.v2) == {first.child.pid, second.child.pid}
    step.note(
        "NVML gives the pids that the processes have here."
        if are_ours
        else "NVML's pids are not the ones here. Run the daemon in the host's PID namespace."
    )
    if isinstance(listing.v3, str):
        step.note(f"The _v3 list gave {listing.v3}.")
    else:
        agree = sorted(listing.v3) == sorted(listing.v2)
        step.note(f"The _v2 and _v3 lists {'agree' if agree else 'differ'}.")
    if isinstance(listing.shares, str):
        step.note(f"The utilization of processes gave {listing.shares}.")
    else:
        step.data["shares"] = shares = [listing.shares.get(pid, 0) for pid in listing.v2]
        parts = " + ".join(f"{share:.0f}%" for share in shares)
        step.note(f"Their shares are {parts} = {sum(shares):.0f}%. The driver only estimates them.")

    if bench.ask(_count_after_exit) > 1:
        step.fail(f"A process was still listed {SECONDS_TO_LEAVE_LIST:g} s after it exited.")
    else:
        step.note("A process that has exited is no longer listed.")


def _is_exclusive(device: Device) -> bool:
    with suppress(NvmlError):
        return device.number("ComputeMode") == EXCLUSIVE_PROCESS
    return False


def _newest_sample(device: Device) -> int:
    with suppress(NvmlError):
        return max((stamp for stamp, _ in device.ring()), default=0)
    return 0


def _list(device: Device, after: int) -> Listing:
    v3: list[int] | str
    shares: dict[int, float] | str
    try:
        v3 = device.pids("ComputeRunningProcesses_v3")
    except NvmlError as error:
        v3 = error.name
    try:
        by_pid: dict[int, list[int]] = {}
        for pid, percent in device.process_samples(after):
            by_pid.setdefault(pid, []).append(percent)
        shares = {pid: sum(parts) / len(parts) for pid, parts in by_pid.items()}
    except NvmlError as error:
        shares = error.name
    return Listing(device.pids(), v3, shares)


def _count_after_exit(device: Device) -> int:
    until = time.monotonic() + SECONDS_TO_LEAVE_LIST
    while len(device.pids()) > 1 and time.monotonic() < until:
        time.sleep(0.2)
    return len(device.pids())

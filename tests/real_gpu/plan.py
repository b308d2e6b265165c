"""How long everything takes, and how large an error may be."""

from __future__ import annotations

import time
from typing import NamedTuple

from .child import CheckError


class Pattern(NamedTuple):
    """A load: `kernel` runs for `busy` seconds, the GPU rests for `rest`, and this repeats."""

    name: str
    kernel: str
    busy: float
    rest: float


IDLE = Pattern("idle", "spin", 0, 1)
STEADY = Pattern("steady", "full", 1, 0)
SECOND_BURSTS = Pattern("3 s bursts", "full", 3, 7)
# With a period of exactly 100 ms, the driver's samples would all hit the same part of a burst.
MILLISECOND_BURSTS = Pattern("30 ms bursts", "full", 0.030, 0.073)
WITHOUT_DAEMON = STEADY._replace(name="steady, without the daemon")
ONE_THREAD = Pattern("one thread", "spin", 1, 0)
FULL_GRID = Pattern("full grid", "full", 1, 0)
TENSOR = Pattern("tensor cores", "tensor", 1, 0)

# The idle job lies between two busy ones, so that a leak from either side shows in it.
JOB_PATTERNS = (STEADY, IDLE, SECOND_BURSTS, MILLISECOND_BURSTS)
# Like a real job, each one leaves the GPU idle for a moment after its Prolog and before its Epilog.
JOB_MARGIN_SECONDS = 0.25
# The power reading is a mean over the last second, so it needs this long to show an idle GPU.
SETTLE_SECONDS = 1.5
# A child that is this late has hung.
PATIENCE_SECONDS = 20.0
# Without persistence mode, the driver of a large node is slow to start.
DRIVER_START_SECONDS = 120.0


class Plan(NamedTuple):
    job_seconds: tuple[float, ...]
    kernel_seconds: float
    seconds_without_daemon: float
    gpm_interval: float
    gpm_long_intervals: tuple[float, ...]
    timed_calls: int
    amd_job_seconds: float


# On NVIDIA's GPU, the jobs take 340 s, the other loads 25 s, and the rest 20 to 40 s.
FULL = Plan(
    job_seconds=(20, 60, 5),
    kernel_seconds=3,
    seconds_without_daemon=10,
    gpm_interval=1,
    gpm_long_intervals=(60, 300),
    timed_calls=200,
    amd_job_seconds=60,
)
SHORT = Plan(
    job_seconds=(6,),
    kernel_seconds=2,
    seconds_without_daemon=1,
    gpm_interval=0.5,
    gpm_long_intervals=(5, 20),
    timed_calls=10,
    amd_job_seconds=10,
)


class Limits(NamedTuple):
    utilization_points: float
    energy_percent: float
    # An energy error is also allowed if it is less than the card uses in this time at its peak.
    seconds_at_peak_power: float


GOAL_FROM_SECONDS = 20
GOAL = Limits(utilization_points=2, energy_percent=2, seconds_at_peak_power=0)
# One sample of the driver is a large part of a shorter job, so only a gross error fails it.
GROSS = Limits(utilization_points=10, energy_percent=20, seconds_at_peak_power=1)


def limits_for(seconds: float) -> Limits:
    return GOAL if seconds >= GOAL_FROM_SECONDS else GROSS


# These leave time to stop processes that hang, and to save the file, within 8 and 4 minutes.
NVIDIA_SECONDS = 455.0
AMD_SECONDS = 215.0


class Deadline:
    """Limits the time of one make's steps, however slow the driver is."""

    # Loads end this much earlier, which leaves time to collect the results of those that ran.
    RESERVE_SECONDS = 10.0

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def allow(self, seconds: float = PATIENCE_SECONDS) -> float:
        """How long a wait may take."""
        left = self._end - time.monotonic()
        if left <= 0:
            raise CheckError("The check ran out of time.")
        return min(seconds, left)

    def require(self, seconds: float) -> None:
        if time.monotonic() + seconds + self.RESERVE_SECONDS > self._end:
            raise CheckError("The check ran out of time.")

"""The readings of NVML that are recorded in the background, all through the check."""

from __future__ import annotations

import math
import time
from ctypes import c_void_p
from typing import Callable, Iterator, NamedTuple, TypeVar

from .load import Span
from .nvml import NOT_FOUND, Device, NvmlError, open_device
from .plan import Plan

Row = TypeVar("Row")
T = TypeVar("T")

# These two intervals divide none of the driver's, so some polls come just after a new value.
RING_POLL_SECONDS = 0.093
POWER_POLL_SECONDS = 0.043
SLOW_POLL_SECONDS = 0.5
# A driver may give the same sample a slightly different timestamp in each answer.
SAME_SAMPLE_MICROSECONDS = 2000


def on_device(uuid: str, source: Callable[[Device], Iterator[Row]]) -> Iterator[Row]:
    with open_device(uuid) as device:
        yield from source(device)


def _or_none(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except NvmlError:
        return None


class RingPoll(NamedTuple):
    at: float
    unix_time: float
    gauge_percent: int | None
    error: str | None
    length: int
    is_oldest_first: bool
    # These are the samples that no earlier poll had, as microseconds and percent.
    new_samples: list[tuple[int, float]]


def ring_polls(device: Device) -> Iterator[RingPoll]:
    newest = 0
    while True:
        samples, error = [], None
        try:
            samples = [sample for sample in device.ring() if sample[0]]
        except NvmlError as failure:
            error = None if failure.code == NOT_FOUND else failure.name
        at, unix_time = time.monotonic(), time.time()
        ordered = sorted(samples)
        new = [sample for sample in ordered if sample[0] > newest + SAME_SAMPLE_MICROSECONDS]
        newest = ordered[-1][0] if ordered else newest
        gauge = _or_none(device.utilization)
        yield RingPoll(at, unix_time, gauge, error, len(samples), samples == ordered, new)
        time.sleep(RING_POLL_SECONDS)


class PowerPoll(NamedTuple):
    before: float
    after: float
    watts: float | None
    joules: float | None


def power_polls(device: Device) -> Iterator[PowerPoll]:
    while True:
        before = time.monotonic()
        watts, joules = _or_none(device.watts), _or_none(device.joules)
        yield PowerPoll(before, time.monotonic(), watts, joules)
        time.sleep(POWER_POLL_SECONDS)


class ThrottlePoll(NamedTuple):
    before: float
    after: float
    nanoseconds: dict[str, float | None]


def heat_field(driver: str) -> int:
    """Driver 580.82 renumbered the counter of software thermal slowdown."""
    version = [int(part) for part in driver.split(".")[:2] if part.isdigit()]
    return 269 if version >= [580, 82] else 251


def throttle_polls(device: Device) -> Iterator[ThrottlePoll]:
    heat = heat_field(device.nvml.driver_version())
    counters: dict[str, Callable[[], float]] = {
        "field 74": lambda: device.field(74),
        "field 75": lambda: device.field(75),
        f"field {heat}": lambda: device.field(heat),
        "power violation": lambda: device.violation_nanoseconds(0),
        "thermal violation": lambda: device.violation_nanoseconds(1),
    }
    while True:
        before = time.monotonic()
        values = {name: _or_none(read) for name, read in counters.items()}
        yield ThrottlePoll(before, time.monotonic(), values)
        time.sleep(SLOW_POLL_SECONDS)


class ProcessPoll(NamedTuple):
    at: float
    processes: int | None


def process_polls(device: Device) -> Iterator[ProcessPoll]:
    while True:
        yield ProcessPoll(time.monotonic(), _or_none(lambda: len(device.users())))
        time.sleep(SLOW_POLL_SECONDS)


class GpmInterval(NamedTuple):
    planned_seconds: float
    start: float
    end: float
    # The two samples were taken somewhere inside calls that took this long together.
    call_seconds: float
    # A metric that was not a finite number is None.
    percent: dict[str, float | None]
    error: str | None

    @property
    def span(self) -> Span:
        return Span(self.start, self.end)


class _GpmSample(NamedTuple):
    call: Span
    handle: c_void_p


GPM_TOO_SHORT_SECONDS = 0.01


def gpm_intervals(device: Device, plan: Plan) -> Iterator[GpmInterval]:
    """Gives one interval of 10 ms, then back-to-back ones, and each long one when it is due."""
    if not device.has_gpm():
        return

    def take() -> _GpmSample:
        before = time.monotonic()
        handle = device.gpm_sample()
        return _GpmSample(Span(before, time.monotonic()), handle)

    def between(planned: float, older: _GpmSample, newer: _GpmSample) -> GpmInterval:
        values, error = {}, None
        try:
            values = device.gpm_metrics(older.handle, newer.handle)
        except NvmlError as failure:
            error = failure.name
        percent = {name: each if math.isfinite(each) else None for name, each in values.items()}
        calls = older.call.seconds + newer.call.seconds
        return GpmInterval(planned, older.call.middle, newer.call.middle, calls, percent, error)

    first = take()
    time.sleep(GPM_TOO_SHORT_SECONDS)
    previous = take()
    yield between(GPM_TOO_SHORT_SECONDS, first, previous)
    awaited = sorted(plan.gpm_long_intervals)
    while True:
        time.sleep(plan.gpm_interval)
        sample = take()
        yield between(plan.gpm_interval, previous, sample)
        if awaited and sample.call.start - first.call.end >= awaited[0]:
            yield between(awaited.pop(0), first, sample)
        device.free_gpm_sample(previous.handle)
        previous = sample

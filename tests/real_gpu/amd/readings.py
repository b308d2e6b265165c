"""What is read from a card: everything once, and then the moving figures again and again.

A read can hang, so all of this runs in child processes.
"""

from __future__ import annotations

import random
import time
from contextlib import suppress
from pathlib import Path
from typing import Iterator, NamedTuple

from ..child import CheckError
from ..load import Span
from . import table
from .sysfs import MIB, AsleepError, CardFiles, error_name, read_bytes
from .topology import Card, partitions_with_processes

# The pauses are random, so that work with a regular rhythm cannot fall between the readings.
PAUSE_SECONDS = (0.05, 0.15)
PROCESSES_EVERY_SECONDS = 1.0
READS_OF_EACH_FILE = 5
MICRO, MILLI = 1e6, 1e3
# The driver gives these errors for a sensor that a card does not have.
ABSENT = ("ENOENT", "EOPNOTSUPP", "ENOTSUP", "EINVAL")


class TimedRead(NamedTuple):
    seconds: list[float]
    error: str | None


class Snapshot(NamedTuple):
    # The keys are file names.
    reads: dict[str, TimedRead]
    raw_table: bytes | None
    power_limit_watts: float | None


def snapshot(card: Card) -> Snapshot | None:
    """Reads and times each file that sgpu uses. It gives None if the card sleeps."""
    files = CardFiles(card.address)
    names = ("gpu_metrics", "gpu_busy_percent", "mem_busy_percent", "mem_info_vram_used")
    sensors = [path for path in (files.power, files.power_limit, files.temperature) if path]
    try:
        reads = {
            path.name: _time_reads(files, path, READS_OF_EACH_FILE)
            for path in (*(files.folder / name for name in names), *sensors)
        }
        # Each of these reads makes the hardware look for errors, so once is enough.
        for path in sorted(files.folder.glob("ras/*_err_count")):
            reads[path.name] = _time_reads(files, path, 1)
        raw_table = None if reads["gpu_metrics"].error else files.sensor("gpu_metrics")
        return Snapshot(reads, raw_table, files.number(files.power_limit, MICRO))
    except AsleepError:
        return None


def _time_reads(files: CardFiles, path: Path, count: int) -> TimedRead:
    seconds: list[float] = []
    for _ in range(count):
        files.require_awake()
        start = time.monotonic()
        try:
            read_bytes(path)
        except OSError as error:
            return TimedRead(seconds, error_name(error))
        seconds.append(time.monotonic() - start)
    return TimedRead(seconds, None)


class Poll(NamedTuple):
    # The table was made between `before` and `after`, and the gauges were read from then to `end`.
    before: float
    after: float
    end: float
    is_asleep: bool = False
    totals: dict[str, int] | None = None
    busy_by_die: list[int | None] | None = None
    busy_percent: float | None = None
    memory_busy_percent: float | None = None
    watts: float | None = None
    celsius: float | None = None
    memory_used_mib: float | None = None
    # This is None in most polls, because the processes are listed only once a second.
    partitions_in_use: list[int] | None = None

    @property
    def table_time(self) -> float:
        return Span(self.before, self.after).middle

    @property
    def gauge_time(self) -> float:
        return Span(self.after, self.end).middle


def polls(card: Card) -> Iterator[Poll]:
    files, processes_due = CardFiles(card.address), 0.0
    while True:
        try:
            poll = _poll(card, files)
        except AsleepError:
            now = time.monotonic()
            poll = Poll(now, now, now, is_asleep=True)
        if card.is_partitioned and poll.end >= processes_due:
            poll = poll._replace(partitions_in_use=partitions_with_processes(card))
            processes_due = poll.end + PROCESSES_EVERY_SECONDS
        yield poll
        time.sleep(random.uniform(*PAUSE_SECONDS))


def _poll(card: Card, files: CardFiles) -> Poll:
    before, decoded = time.monotonic(), None
    # Steps 13 and 14 say why a table cannot be read.
    with suppress(OSError, CheckError):
        decoded = table.decode(files.sensor("gpu_metrics"))
    after = time.monotonic()
    return Poll(
        before=before,
        after=after,
        totals=decoded.totals if decoded else None,
        busy_by_die=decoded.busy_by_die(card.partitions, card.nodes[0].dies) if decoded else None,
        busy_percent=files.number("gpu_busy_percent"),
        watts=files.number(files.power, MICRO),
        memory_busy_percent=files.number("mem_busy_percent"),
        celsius=files.number(files.temperature, MILLI),
        memory_used_mib=files.number("mem_info_vram_used", MIB),
        end=time.monotonic(),
    )

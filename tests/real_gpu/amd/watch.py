"""One card, with everything that the check has seen of it."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Callable

from ..background import Recorder
from ..child import CheckError
from ..load import Span
from . import estimates, readings, table
from .estimates import Estimate
from .readings import Poll, Snapshot
from .table import BUSY, ENERGY, FIRMWARE_TIME, TICKS, Table
from .topology import MI210_IDS, MI250_IDS, Card

# Table 1.3 is also that of MI100 and of Radeons, whose counters sgpu does not trust.
FIRST_TRUSTED_VERSION = (1, 4)
FIRMWARE_COUNTS_PER_TICK = 100_000


class Watch:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.name = card.name
        # This stays None if the card sleeps, or cannot be read.
        self.snapshot: Snapshot | None = None
        self.is_unreadable = False
        self.recorder = Recorder(card.name, partial(readings.polls, card), Poll)

    @property
    def table(self) -> Table | None:
        with suppress(CheckError):
            if self.snapshot and self.snapshot.raw_table is not None:
                return table.decode(self.snapshot.raw_table)
        return None

    def has(self, counter: str) -> bool:
        return self.table is not None and counter in self.table.totals

    @property
    def why_unseen(self) -> str | None:
        """A sentence that says why the card has no readings, if it has none."""
        if self.is_unreadable:
            return f"{self.name} cannot be read: see step 14."
        return None if self.snapshot else f"{self.name} sleeps, so its sensors were not read."

    @property
    def why_no_counters(self) -> str | None:
        """Like `why_unseen`, and also for a table that is there but is refused or damaged."""
        if self.snapshot and not self.table:
            error = self.snapshot.reads["gpu_metrics"].error
            if error not in readings.ABSENT:
                return f"The table of {self.name} cannot be read: see step {14 if error else 13}."
        return self.why_unseen

    @property
    def has_slept(self) -> bool:
        return any(poll.is_asleep for poll in self.recorder.rows)

    @property
    def is_mi250(self) -> bool:
        return self.card.device_id in MI250_IDS

    @property
    def is_second_die(self) -> bool:
        """The second die of an MI250 has a power limit of 0, and no power reading."""
        return self.is_mi250 and self.snapshot is not None and self.snapshot.power_limit_watts == 0

    @property
    def _has_trusted_version(self) -> bool:
        return self.table is not None and self.table.version >= FIRST_TRUSTED_VERSION

    @property
    def sgpu_uses_busy_counter(self) -> bool:
        has_clock = self.has(TICKS) or self.has(FIRMWARE_TIME)
        return self._has_trusted_version and self.has(BUSY) and has_clock

    @property
    def sgpu_uses_energy_counter(self) -> bool:
        is_mi200 = self.card.device_id in (*MI210_IDS, *MI250_IDS)
        return self.has(ENERGY) and (self._has_trusted_version or is_mi200)

    @property
    def polls(self) -> list[Poll]:
        """The longest run of polls in which the card was awake."""
        runs = groupby(self.recorder.rows, lambda poll: poll.is_asleep)
        return max((list(run) for is_asleep, run in runs if not is_asleep), key=len, default=[])

    @property
    def window(self) -> Span:
        polls = self.polls
        return Span(polls[0].after, polls[-1].before) if len(polls) > 1 else Span(0, 0)

    def gauge(self, field: str) -> list[tuple[float, float]]:
        values = ((poll.gauge_time, getattr(poll, field)) for poll in self.polls)
        return [(at, value) for at, value in values if value is not None]

    def mean(self, field: str, window: Span) -> Estimate | None:
        return estimates.mean_of_gauge(self.gauge(field), window)

    def totals(self, counter: str) -> list[tuple[Span, float]]:
        bits = self.table.bits.get(counter) if self.table else None
        return self._unwrapped(lambda poll: (poll.totals or {}).get(counter), bits) if bits else []

    def die_totals(self, die: int) -> list[tuple[Span, float]]:
        def total(poll: Poll) -> int | None:
            return next(iter((poll.busy_by_die or [])[die:]), None)

        return self._unwrapped(total, 64)

    def _unwrapped(self, read: Callable[[Poll], int | None], bits: int) -> list[tuple[Span, float]]:
        """Counts from 0. A counter that went back seems to have grown by a huge amount."""
        totals: list[tuple[Span, float]] = []
        previous, grown = None, 0
        for poll in self.polls:
            value = read(poll)
            if value is not None:
                grown += 0 if previous is None else (value - previous) % (1 << bits)
                totals.append((Span(poll.before, poll.after), grown))
                previous = value
        return totals

    def percent_by_ticks(self, totals: list[tuple[Span, float]]) -> float | None:
        """A busy counter's mean over the whole recording, worked out as sgpu does it."""
        clock, per_tick = (
            (TICKS, 1) if self.has(TICKS) else (FIRMWARE_TIME, FIRMWARE_COUNTS_PER_TICK)
        )
        ticks = self.totals(clock)
        if not totals or not ticks or not ticks[-1][1]:
            return None
        return totals[-1][1] / (ticks[-1][1] / per_tick)


def first_die(watches: list[Watch], watch: Watch) -> Watch | None:
    """The die that reports an MI250's power. By sgpu's rule, the second follows it on the bus."""
    dies = [each for each in watches if each.is_mi250]
    for first, second in zip(dies, dies[1:]):
        is_pair = first.snapshot and first.snapshot.power_limit_watts and second.is_second_die
        if is_pair and watch in (first, second):
            return first
    return None


def power_source(watches: list[Watch], watch: Watch) -> tuple[Watch | None, float]:
    """The card whose sensors cover this one, and the part of their readings that sgpu gives it."""
    return (first_die(watches, watch), 0.5) if watch.is_mi250 else (watch, 1)

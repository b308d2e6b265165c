"""Turns recorded rows into means and totals over a window of time. It calls no driver."""

from __future__ import annotations

import bisect
from statistics import median
from typing import NamedTuple

from .load import Span
from .recorders import GpmInterval, PowerPoll, RingPoll

# The ring's clock drifts, so it is tied to ours by the polls that are this near to a window.
ANCHOR_REACH_SECONDS = 15.0
# GPM's counters may be this much older than the call that samples them.
GPM_STEP_SECONDS = 0.1


class Level(NamedTuple):
    span: Span
    percent: float


def ring_gaps(polls: list[RingPoll]) -> list[float]:
    """The seconds between each two samples."""
    stamps = [stamp for poll in polls for stamp, _ in poll.new_samples]
    return [(later - earlier) / 1e6 for earlier, later in zip(stamps, stamps[1:])]


def ring_offset(polls: list[RingPoll]) -> float | None:
    """Our clock minus the ring's. The poll that came soonest after its sample is the truest."""
    lags = [poll.at - poll.new_samples[-1][0] / 1e6 for poll in polls if poll.new_samples]
    return min(lags, default=None)


def ring_levels(polls: list[RingPoll], window: Span) -> list[Level]:
    """Takes each sample near the window as the mean since the sample before it."""
    reach = Span(window.start - ANCHOR_REACH_SECONDS, window.end + ANCHOR_REACH_SECONDS)
    near = [poll for poll in polls if reach.start <= poll.at <= reach.end]
    offset, gaps = ring_offset(near), ring_gaps(near)
    if offset is None or not gaps:
        return []
    spacing = median(gaps)
    samples = [sample for poll in near for sample in poll.new_samples]
    levels = []
    for gap, (stamp, percent) in zip([spacing, *gaps], samples):
        end = stamp / 1e6 + offset
        # A longer gap means that the ring had stopped, as some do while the GPU is idle.
        levels.append(Level(Span(end - (gap if gap <= 1.5 * spacing else spacing), end), percent))
    return levels


def ring_percent(polls: list[RingPoll], window: Span) -> float | None:
    """Time without samples counts as idle."""
    levels = ring_levels(polls, window)
    busy = sum(level.percent * level.span.overlap(window) for level in levels)
    return busy / window.seconds if levels else None


def gauge_percent(polls: list[RingPoll], window: Span, every_seconds: float) -> float | None:
    """What a monitor would get if it read the utilization gauge only so often."""
    readings, due = [], window.start + every_seconds / 2
    for poll in polls:
        if due <= poll.at <= window.end and poll.gauge_percent is not None:
            readings.append(poll.gauge_percent)
            due += every_seconds
    return sum(readings) / len(readings) if readings else None


class GpmMean(NamedTuple):
    span: Span
    percent: float
    # This many points of error could come from the timing of the samples alone.
    uncertainty: float


def gpm_mean(intervals: list[GpmInterval], metric: str, window: Span) -> GpmMean | None:
    """The mean of the back-to-back intervals that lie wholly inside the window."""
    inside = [each for each in intervals if window.contains(each.span)]
    values = [each.percent.get(metric) for each in inside]
    if not inside or None in values:
        return None
    span = Span(inside[0].start, inside[-1].end)
    total = sum((value or 0) * each.span.seconds for value, each in zip(values, inside))
    unsure_seconds = GPM_STEP_SECONDS + max(each.call_seconds for each in inside)
    return GpmMean(span, total / span.seconds, 100 * unsure_seconds / span.seconds)


class Curve:
    """A total over time, with straight lines between its points."""

    def __init__(self, points: list[tuple[float, float]]) -> None:
        self.times = [at for at, _ in points]
        self._totals = [total for _, total in points]

    def growth(self, window: Span) -> float | None:
        if not self.times or window.start <= self.times[0] or window.end > self.times[-1]:
            return None
        return self._at(window.end) - self._at(window.start)

    def _at(self, moment: float) -> float:
        later = bisect.bisect_left(self.times, moment)
        (start, end), (low, high) = (
            self.times[later - 1 : later + 1],
            self._totals[later - 1 : later + 1],
        )
        return low + (high - low) * (moment - start) / (end - start)


def energy_counter(polls: list[PowerPoll]) -> Curve:
    """The counter moves in steps, so it is exact only at the moments when it was seen to move."""
    read = [(poll, poll.joules) for poll in polls if poll.joules is not None]
    return Curve(
        [
            ((earlier.before + poll.after) / 2, joules)
            for (earlier, old_joules), (poll, joules) in zip(read, read[1:])
            if joules != old_joules
        ]
    )


def integrated_power(polls: list[PowerPoll]) -> Curve:
    read = [(poll.after, poll.watts) for poll in polls if poll.watts is not None]
    points, joules = [], 0.0
    for (start, old_watts), (end, watts) in zip(read, read[1:]):
        joules += (end - start) * (old_watts + watts) / 2
        points.append((end, joules))
    return Curve(points)


def longest_pause(polls: list[PowerPoll], moment: float) -> float:
    """The longest time between two polls within a second of the moment."""
    near = Span(moment - 1, moment + 1)
    pauses = [Span(earlier.before, poll.after) for earlier, poll in zip(polls, polls[1:])]
    return max((pause.seconds for pause in pauses if pause.overlap(near)), default=0.0)

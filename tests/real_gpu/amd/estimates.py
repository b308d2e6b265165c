"""Means and rates of recorded readings, each with its uncertainty. It reads no file."""

from __future__ import annotations

import math
from statistics import fmean, median
from typing import NamedTuple, Sequence, Tuple

from ..load import Span

# Each point is a time and a value.
Points = Sequence[Tuple[float, float]]

# An uncertainty is this many standard errors, so that chance alone hardly ever fails a step.
STANDARD_ERRORS = 4
# A gauge may be the firmware's mean over the time just before the read.
GAUGE_LAG_SECONDS = 1.0
FEWEST_POINTS = 10


class Estimate(NamedTuple):
    value: float
    uncertainty: float

    def times(self, factor: float) -> Estimate:
        return Estimate(self.value * factor, self.uncertainty * factor)


def mean_of_gauge(points: Points, window: Span) -> Estimate | None:
    """The mean of instant readings. The more they jump, the less sure it is."""
    inside = [point for point in points if window.start <= point[0] <= window.end]
    if len(inside) < FEWEST_POINTS:
        return None
    seconds = inside[-1][0] - inside[0][0]
    area = variance = 0.0
    for (start, old), (end, new) in zip(inside, inside[1:]):
        area += (end - start) * (old + new) / 2
        variance += ((end - start) * (new - old)) ** 2 / 2
    # The window's two ends are seen late or not at all, which matters if the readings differ.
    mean, values = area / seconds, [value for _, value in inside]
    unseen = (window.seconds - seconds) * max(max(values) - mean, mean - min(values))
    lag = GAUGE_LAG_SECONDS * abs(values[-1] - values[0])
    return Estimate(mean, (STANDARD_ERRORS * math.sqrt(variance) + unseen + lag) / seconds)


def slope(points: Points) -> Estimate | None:
    """The growth in each second, by least squares. The delays of single reads cancel out in it."""
    if len(points) < FEWEST_POINTS:
        return None
    mean_time, mean_value = fmean(at for at, _ in points), fmean(value for _, value in points)
    centred = [(at - mean_time, value - mean_value) for at, value in points]
    spread = sum(at * at for at, _ in centred)
    rate = sum(at * value for at, value in centred) / spread
    # An error near either end tilts the line most, so it counts for more.
    variance = sum((at * (value - rate * at)) ** 2 for at, value in centred) / spread**2
    return Estimate(rate, STANDARD_ERRORS * math.sqrt(variance))


def quick_reads(totals: Sequence[tuple[Span, float]]) -> list[tuple[Span, float]]:
    """The faster half of the reads, whose moments are known best."""
    usual = median(read.seconds for read, _ in totals) if totals else 0
    return [(read, total) for read, total in totals if read.seconds <= usual]


def growth(totals: Sequence[tuple[Span, float]], window: Span) -> Estimate | None:
    """How much a counter grew in the window. Each total was read at some moment of its span."""
    start, end = _total_at(totals, window.start), _total_at(totals, window.end)
    if not start or not end:
        return None
    return Estimate(end.value - start.value, end.uncertainty + start.uncertainty)


def _total_at(totals: Sequence[tuple[Span, float]], moment: float) -> Estimate | None:
    """A counter never falls, so its true value lies between the reads on either side."""
    earlier = [(read.middle, total) for read, total in totals if read.end <= moment]
    later = [(read.middle, total) for read, total in totals if read.start >= moment]
    if not earlier or not later:
        return None
    (start, low), (end, high) = earlier[-1], later[0]
    total = low + (high - low) * (moment - start) / (end - start) if end > start else low
    return Estimate(total, max(total - low, high - total))

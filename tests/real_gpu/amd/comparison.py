"""Compares the figures that a program printed with those in a card's files."""

from __future__ import annotations

from ..report import Step
from .watch import Watch

# A program reads at another moment than the check, so a figure may lie a little outside the range
# that was recorded. Each margin is a fixed amount, and a fraction of the highest reading.
MARGINS = {
    "busy_percent": (10, 0.0),
    "watts": (2, 0.1),
    "celsius": (3, 0.0),
    "memory_used_mib": (1, 0.05),
}


class Comparison:
    def __init__(self, step: Step, program: str, subject: str) -> None:
        self.agreeing = 0
        self._step = step
        self._program = program
        self._subject = subject

    def same(self, figure: str, given: object, expected: object) -> None:
        self._count(given == expected, figure, given, str(expected))

    def rounded(self, figure: str, given: float | None, expected: float | None) -> None:
        """The program may round to a whole number. A figure that the files lack is left out."""
        if expected is not None:
            is_near = given is not None and abs(given - expected) <= 1
            self._count(is_near, figure, given, f"{expected:.0f}")

    def in_range(
        self, figure: str, given: float | None, watch: Watch, field: str, part: float = 1
    ) -> None:
        values = [part * value for _, value in watch.gauge(field)]
        if not values:
            return
        low, high = min(values), max(values)
        fixed, fraction = MARGINS[field]
        # A reading that moves may have gone further between two polls.
        self.between(figure, given, low, high, margin=fixed + fraction * high + (high - low))

    def between(
        self, figure: str, given: float | None, low: float, high: float, margin: float
    ) -> None:
        is_inside = given is not None and low - margin <= given <= high + margin
        self._count(is_inside, figure, given, f"{low:.0f} to {high:.0f}")

    def _count(self, agrees: bool, figure: str, given: object, expected: str) -> None:
        if agrees:
            self.agreeing += 1
        else:
            self._step.fail(
                f"For the {figure} of {self._subject}, {self._program} gives "
                f"{'nothing' if given is None else given}, and the files give {expected}."
            )

"""What each step found: printed for the admin, and saved for a bug report."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

from .child import describe
from .privacy import scrub


class Step:
    def __init__(self, key: str, title: str) -> None:
        self.key = key
        self.title = title
        # Only numbers and the makers' own names go here, because this is saved as it is.
        self.data: dict[str, object] = {}
        self._lines: list[str] = []
        self._problems: list[str] = []
        self._is_skipped = False
        self._has_doubt = False
        self._has_proof = False

    def note(self, line: str) -> None:
        self._lines.append(line)

    def fail(self, problem: str) -> None:
        if problem not in self._problems:
            self._problems.append(problem)

    def skip(self, reason: str) -> None:
        """The step does not apply to this GPU. A step that could not be run has failed."""
        self._is_skipped = True
        self.note(reason)

    def confirm(self, line: str) -> None:
        """A comparison could have shown an error, and did not."""
        self._has_proof = True
        self.note(line)

    def cannot_judge(self, line: str) -> None:
        """The readings could not show an error. Unless another is confirmed, the step says so."""
        self._has_doubt = True
        self.note(line)

    @contextmanager
    def attempt(self, subject: str | None = None) -> Iterator[None]:
        """Any error inside fails this step, and the check goes on."""
        try:
            yield
        except Exception as error:
            self.fail(f"{subject}: {describe(error)}" if subject else describe(error))

    @property
    def result(self) -> str:
        if self._problems:
            return "failed"
        if self._has_proof:
            return "passed"
        if self._has_doubt:
            return "not judged"
        return "skipped" if self._is_skipped else "passed"

    def text(self) -> str:
        lines = [*self._lines, *(f"Problem: {problem}" for problem in self._problems)]
        head = f"Step {self.key}. {self.title}: {self.result.upper()}"
        return "\n    ".join([head, *lines])

    def for_file(self) -> dict[str, object]:
        return {
            "title": self.title,
            "result": self.result,
            "lines": [scrub(line) for line in self._lines],
            "problems": [scrub(problem) for problem in self._problems],
            "data": self.data,
        }


class Steps:
    def __init__(self) -> None:
        self.readings = Step("1", "Readings")
        self.ring = Step("2", "The sample ring")
        self.utilization = Step("3", "The ring against the true load")
        self.energy = Step("4", "The energy counter against power")
        self.gpm = Step("5", "GPM")
        self.processes = Step("6", "Two processes")
        self.throttling = Step("7", "Throttling counters")
        self.cost = Step("8", "The cost of calls")
        self.overhead = Step("9", "The daemon's effect on a job")
        self.mig = Step("10", "MIG")
        self.jobs = Step("11", "sgpu's figures for jobs")

    def __iter__(self) -> Iterator[Step]:
        return iter(vars(self).values())


class AmdSteps:
    def __init__(self) -> None:
        self.topology = Step("12", "AMD's topology")
        self.tables = Step("13", "The gpu_metrics table")
        self.reads = Step("14", "The time of a read")
        self.clocks = Step("15", "The card's clocks")
        self.busy = Step("16", "The busy counter against the gauge")
        self.energy = Step("17", "The energy counter against power")
        self.partitions = Step("18", "The dies of each partition")
        self.pairs = Step("19", "The two dies of an MI250")
        self.listing = Step("20", "`sgpu gpus` against the files")
        self.jobs = Step("21", "The daemon's figures against the files")
        self.tools = Step("22", "AMD's own tools against the files")

    def __iter__(self) -> Iterator[Step]:
        return iter(vars(self).values())


def shown(value: float | None, form: str = ".1f") -> str:
    return "-" if value is None else format(value, form)

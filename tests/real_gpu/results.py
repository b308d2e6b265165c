"""The one file that the check saves. Nothing in it identifies the site."""

from __future__ import annotations

import json
import math
import platform
from typing import Any, Iterable, TextIO

from .background import Recorder
from .report import Step

FORMAT = 1


class Results:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        # These are saved as they are, so every message in them must have been scrubbed.
        self.facts: dict[str, object] = {}

    def write(self, file: TextIO) -> None:
        document = {
            "format": FORMAT,
            "python": platform.python_version(),
            "processor": platform.machine(),
            "steps": {step.key: step.for_file() for step in self.steps},
            **self.facts,
        }
        json.dump(_rounded(document), file, separators=(",", ":"))
        file.write("\n")


def recordings(recorders: Iterable[Recorder[Any]]) -> dict[str, object]:
    return {recorder.name: _table(recorder) for recorder in recorders}


def _table(recorder: Recorder[Any]) -> dict[str, object]:
    columns = recorder.rows[0]._fields if recorder.rows else ()
    return {"columns": columns, "rows": recorder.rows}


def _rounded(value: object) -> object:
    """Microseconds are enough. JSON has no NaN, so it becomes null."""
    if isinstance(value, float):
        return round(value, 6) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_rounded(each) for each in value]
    return value

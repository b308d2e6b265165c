"""The one file that the check saves. Nothing in it identifies the site."""

from __future__ import annotations

import json
import math
import platform
from typing import Any, TextIO

from .bench import Bench
from .privacy import scrub
from .recorders import Recorder
from .report import Step

FORMAT = 1


def write(
    file: TextIO, about: dict[str, object], steps: list[Step], bench: Bench | None, log: list[str]
) -> None:
    document = {
        "format": FORMAT,
        **about,
        "python": platform.python_version(),
        "processor": platform.machine(),
        "steps": {step.key: step.for_file() for step in steps},
        "daemon_log": [scrub(line) for line in log],
        **(_raw(bench) if bench else {}),
    }
    json.dump(_rounded(document), file, separators=(",", ":"))
    file.write("\n")


def _raw(bench: Bench) -> dict[str, object]:
    loads = [{**load._asdict(), "pattern": load.pattern._asdict()} for load in bench.loads]
    jobs = [{"name": job.name, "prolog": job.prolog, "epilog": job.epilog} for job in bench.jobs]
    recordings = {recorder.name: _table(recorder) for recorder in bench.recorders}
    return {"loads": loads, "jobs": jobs, "recordings": recordings}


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

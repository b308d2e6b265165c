"""Fetches sgpu's figures for the jobs that the check has run."""

from __future__ import annotations

import time
from typing import Any

from .daemon import Daemon
from .report import Step

# These are the fields of `sgpu job --json` that go into the file.
SAVED_FIELDS = (
    "gpu_seconds",
    "measured_gpu_seconds",
    "gauge_gpu_seconds",
    "utilization_percent",
    "graphics_percent",
    "sm_percent",
    "energy_joules",
    "power_watts",
    "memory_peak_mib",
)
# sgpu may get a job's last samples only at its next poll.
SECONDS_FOR_LAST_SAMPLES = 12.0
MOST_UNMEASURED_SECONDS = 1.0


def fetch_runs(step: Step, daemon: Daemon, numbers: list[int]) -> dict[int, dict[str, Any]]:
    """A query makes the daemon poll, so none is made until all jobs have ended."""
    runs = {}
    with step.attempt():
        until = time.monotonic() + SECONDS_FOR_LAST_SAMPLES
        while numbers and unmeasured_seconds(daemon.ended_run(numbers[-1])) > 0.01:
            if time.monotonic() > until:
                break
            time.sleep(0.5)
        for number in numbers:
            run = daemon.ended_run(number)
            runs[number] = {field: run.get(field) for field in SAVED_FIELDS}
    return runs


def unmeasured_seconds(run: dict[str, Any]) -> float:
    return float((run["gpu_seconds"] or 0) - (run["measured_gpu_seconds"] or 0))

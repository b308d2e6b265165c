"""The chosen GPU with its load process and its recorders, and everything that they have seen."""

from __future__ import annotations

import time
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, TypeVar

from . import child, recorders
from .background import Recorder
from .child import CheckError
from .load import Load, LoadProcess, Span
from .nvml import Device, open_device
from .plan import PATIENCE_SECONDS, SETTLE_SECONDS, Deadline, Pattern, Plan
from .recorders import GpmInterval

T = TypeVar("T")

SECONDS_TO_CREATE_CONTEXT = 60.0


class Job(NamedTuple):
    number: int
    planned_seconds: float
    prolog: Span | None
    epilog: Span | None
    # This is the time from Prolog to Epilog, or the same time if there is no daemon.
    span: Span
    load: Load

    @property
    def name(self) -> str:
        return f"{self.planned_seconds:g} s, {self.load.pattern.name}"


class Bench:
    def __init__(self, uuid: str, plan: Plan, folder: Path, deadline: Deadline) -> None:
        self.uuid = uuid
        self.plan = plan
        self.deadline = deadline
        self.loads: list[Load] = []
        self.jobs: list[Job] = []
        self._folder = folder
        self._load_process: LoadProcess | None = None
        self._own_processes = 1
        self._is_taken = False

        self.ring = self._recorder("ring", recorders.ring_polls, recorders.RingPoll)
        self.power = self._recorder("power", recorders.power_polls, recorders.PowerPoll)
        self.throttle = self._recorder("throttle", recorders.throttle_polls, recorders.ThrottlePoll)
        self.processes = self._recorder("process", recorders.process_polls, recorders.ProcessPoll)
        gpm_source = partial(recorders.gpm_intervals, plan=plan)
        self.gpm = self._recorder("GPM", gpm_source, GpmInterval)
        self.second_gpm = self._recorder("second GPM", gpm_source, GpmInterval)
        self.recorders: list[Recorder[Any]] = [
            self.ring,
            self.power,
            self.throttle,
            self.processes,
            self.gpm,
            self.second_gpm,
        ]

    def _recorder(
        self, name: str, source: Callable[[Device], Iterator[T]], row_type: Callable[..., T]
    ) -> Recorder[T]:
        return Recorder(name, partial(recorders.on_device, self.uuid, source), row_type)

    def ask(self, work: Callable[[Device], T], seconds: float = PATIENCE_SECONDS) -> T:
        """Runs `work` on the GPU in a new process."""

        def with_device() -> T:
            with open_device(self.uuid) as device:
                return work(device)

        return child.in_child("NVML", with_device, self.deadline.allow(seconds))

    def start_recording(self) -> None:
        for recorder in self.recorders:
            recorder.start(self._folder)
        self.settle()

    def settle(self) -> None:
        """Leaves the GPU idle for a moment, until the recorders of its activity have seen it so."""
        watchers = (self.ring, self.power, self.gpm)
        for pause in (0, SETTLE_SECONDS):
            moment = time.monotonic() + pause
            while not all(recorder.has_caught_up(moment) for recorder in watchers):
                time.sleep(self.deadline.allow(0.1))

    def stop_recording(self, *only: Recorder[Any]) -> None:
        chosen = only or self.recorders
        for recorder in chosen:
            recorder.finish()
        child.stop([recorder.child for recorder in chosen if recorder.child])

    def load_process(self) -> LoadProcess:
        """Starts one if there is none, or if the last one failed."""
        self._require_gpu_to_ourselves()
        if not self._load_process:
            self._load_process = self._new_load_process()
        return self._load_process

    def second_load_process(self) -> LoadProcess:
        self._require_gpu_to_ourselves()
        self._own_processes = 2
        return self._new_load_process()

    def _new_load_process(self) -> LoadProcess:
        return LoadProcess(self.uuid, self.deadline.allow(SECONDS_TO_CREATE_CONTEXT))

    def stop_load_process(self) -> None:
        if self._load_process:
            self._load_process.child.stop()
            self._load_process = None

    def run_load(self, pattern: Pattern, seconds: float) -> Load:
        self.deadline.require(seconds)
        process = self.load_process()
        process.begin(pattern, seconds)
        until = time.monotonic() + self.deadline.allow(seconds + PATIENCE_SECONDS)
        try:
            while not process.child.has_message(0.5) and time.monotonic() < until:
                self._require_gpu_to_ourselves()
            load = process.result(0)
        except CheckError:
            self.stop_load_process()
            raise
        self.loads.append(load)
        return load

    def _require_gpu_to_ourselves(self) -> None:
        # Processes are counted, because in a container NVML's pids may not be ours.
        self.processes.update()
        latest = self.processes.rows[-1].processes if self.processes.rows else None
        self._is_taken |= (latest or 0) > self._own_processes
        if self._is_taken:
            self.stop_load_process()
            raise CheckError(
                "Another process began to use the GPU, so the check stopped its loads."
            )

    def longest_job(self, pattern: Pattern) -> Job:
        jobs = [job for job in self.jobs if job.load.pattern == pattern]
        if not jobs:
            raise CheckError(f'No job with the load "{pattern.name}" ran: see step 11.')
        return max(jobs, key=lambda job: job.planned_seconds)

    def true_percent(self, window: Span) -> float:
        return 100 * sum(load.busy_seconds(window) for load in self.loads) / window.seconds

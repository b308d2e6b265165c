"""The order of events. Every card is recorded all the time, and the steps are judged at the end."""

from __future__ import annotations

import platform
import re
import time
from multiprocessing.connection import Connection
from pathlib import Path

from .. import child
from ..child import CheckError, Child, in_child
from ..daemon import Daemon
from ..plan import AMD_SECONDS, Deadline, Plan
from ..privacy import scrub
from ..report import AmdSteps, Step
from ..results import Results, recordings
from . import readings, topology
from .steps import (
    busy,
    clocks,
    devices,
    energy,
    jobs,
    listing,
    pairs,
    partitions,
    reads,
    tables,
    tools,
)
from .sysfs import optional_text
from .watch import Watch

# Only a driver that was installed apart from the kernel has this file.
DRIVER_VERSION = Path("/sys/module/amdgpu/version")


def check(results: Results, program: Path, folder: Path, plan: Plan) -> None:
    """Raises CheckError if no AMD card can be found."""
    deadline, steps = Deadline(AMD_SECONDS), AmdSteps()
    found = in_child("The search for AMD's cards", topology.read, deadline.allow())
    if found.refused_nodes and not found.cards:
        raise CheckError("This process may not use any AMD card. Run the check outside a job.")
    if not found.cards:
        raise CheckError("The amdgpu driver shows no GPU. Check that it is loaded.")

    watches = [Watch(card) for card in found.cards]
    files = [f"/dev/dri/renderD{node.minor}" for card in found.cards for node in card.nodes]
    daemon = Daemon(program, folder, files, deadline)
    version = scrub(daemon.version())
    print(f"Reading AMD's cards for about {plan.amd_job_seconds:g} s, with {version}.", flush=True)
    try:
        with steps.topology.attempt():
            devices.describe(steps.topology, found)
        _take_snapshots(steps.reads, watches, deadline)
        _record_and_judge(steps, watches, daemon, folder, plan, deadline)
        with steps.pairs.attempt():
            pairs.judge(steps.pairs, watches, sees_every_card=not found.refused_nodes)
    finally:
        child.stop_all()
        daemon.stop()
    results.steps.extend(steps)
    results.facts["sgpu"] = version
    results.facts["amd"] = {
        # A site's own kernel may have the site's name after its number.
        "kernel": re.split(r"[^\d.]", platform.release())[0],
        "driver": optional_text(DRIVER_VERSION),
        "daemon_log": [scrub(line) for line in daemon.log()],
        "recordings": recordings(watch.recorder for watch in watches),
    }


def _take_snapshots(step: Step, watches: list[Watch], deadline: Deadline) -> None:
    def start(watch: Watch) -> Child:
        def work(_: Connection) -> readings.Snapshot | None:
            return readings.snapshot(watch.card)

        return Child(watch.name, work)

    children = [start(watch) for watch in watches]
    until = time.monotonic() + deadline.allow()
    for watch, each in zip(watches, children):
        try:
            watch.snapshot = each.receive(until - time.monotonic())
        except CheckError as error:
            watch.is_unreadable = True
            step.fail(str(error))
    child.stop(children)


def _record_and_judge(
    steps: AmdSteps,
    watches: list[Watch],
    daemon: Daemon,
    folder: Path,
    plan: Plan,
    deadline: Deadline,
) -> None:
    recorders = [watch.recorder for watch in watches if not watch.is_unreadable]
    for recorder in recorders:
        recorder.start(folder)

    def catch_up() -> None:
        moment = time.monotonic()
        while not all(recorder.has_caught_up(moment) for recorder in recorders):
            time.sleep(deadline.allow(0.1))

    listed, answers, ended_jobs = None, [], []
    with steps.reads.attempt():
        catch_up()
    # With no daemon yet, `sgpu gpus` reads the cards itself.
    with steps.listing.attempt():
        listed = daemon.gpus()
    with steps.tools.attempt():
        answers = tools.ask(steps.tools, watches, deadline)
    until = time.monotonic() + plan.amd_job_seconds
    with steps.jobs.attempt():
        daemon.start()
        ended_jobs = jobs.run(steps.jobs, watches, daemon, plan.amd_job_seconds)
    daemon.stop()
    # The other steps need a full recording, even if the daemon did not start.
    time.sleep(max(0, until - time.monotonic()))
    with steps.reads.attempt():
        catch_up()
    for recorder in recorders:
        recorder.finish()

    _judge_cards(steps, watches)
    with steps.listing.attempt():
        if listed is not None:
            listing.judge(steps.listing, watches, listed)
    for job in ended_jobs:
        with steps.jobs.attempt(job.name):
            jobs.judge(steps.jobs, watches, job)
    for answer in answers:
        with steps.tools.attempt(answer.tool):
            tools.judge(steps.tools, watches, answer)


def _judge_cards(steps: AmdSteps, watches: list[Watch]) -> None:
    for watch in watches:
        for step, judge in ((steps.tables, tables.judge), (steps.reads, reads.judge)):
            with step.attempt(watch.name):
                judge(step, watch)
        for step, judge in (
            (steps.clocks, clocks.judge),
            (steps.busy, busy.judge),
            (steps.energy, energy.judge),
        ):
            with step.attempt(watch.name):
                if watch.why_no_counters:
                    step.cannot_judge(watch.why_no_counters)
                else:
                    judge(step, watch)
    with steps.partitions.attempt():
        partitions.judge(steps.partitions, watches)

"""The order of events. The steps share the loads, and most are judged when all loads are over."""

from __future__ import annotations

from itertools import product
from pathlib import Path
from typing import Any

from . import child, choose
from .bench import Bench
from .child import CheckError, Child
from .choose import Survey
from .daemon import Daemon
from .plan import JOB_PATTERNS, NVIDIA_SECONDS, WITHOUT_DAEMON, Deadline, Plan
from .privacy import scrub
from .report import Steps
from .results import Results, recordings
from .runs import fetch_runs
from .steps import cost, energy, gpm, jobs, mig, overhead, processes, readings, ring, throttling


def check(results: Results, program: Path, folder: Path, plan: Plan) -> None:
    """Raises CheckError if no NVIDIA GPU can be loaded."""
    deadline, steps = Deadline(NVIDIA_SECONDS), Steps()
    survey, holder = choose.survey(deadline)
    for reason in survey.passed_over:
        print(reason)
    results.facts["driver"] = survey.driver
    gpu = survey.free
    if not gpu:
        if any(each.is_in_mig_mode for each in survey.gpus):
            with steps.mig.attempt():
                mig.run(steps.mig, survey.gpus, deadline)
            results.steps.append(steps.mig)
        raise CheckError("No whole GPU is free, so no load was run. Try again when one is idle.")

    bench = Bench(gpu.uuid, plan, folder, deadline)
    daemon = Daemon(program, folder, [gpu.uuid], deadline)
    version = scrub(daemon.version())
    print(f"Checking GPU {gpu.nvml_index}: {gpu.model}, driver {survey.driver}, {version}.")
    try:
        _run(steps, bench, daemon, survey, holder)
    finally:
        child.stop_all()
        daemon.stop()
    results.steps.extend(steps)
    results.facts.update(
        model=gpu.model,
        sgpu=version,
        daemon_log=[scrub(line) for line in daemon.log()],
        loads=[{**load._asdict(), "pattern": load.pattern._asdict()} for load in bench.loads],
        jobs=[{"name": job.name, "prolog": job.prolog, "epilog": job.epilog} for job in bench.jobs],
        recordings=recordings(bench.recorders),
    )


def _run(steps: Steps, bench: Bench, daemon: Daemon, survey: Survey, holder: Child) -> None:
    # The context comes first, so that other programs see at once that the GPU is taken.
    with steps.jobs.attempt():
        bench.load_process()
    _progress("Making each reading, and timing the calls.")
    _read_idle_gpu(steps, bench, survey)

    with steps.ring.attempt():
        bench.start_recording()
    holder.stop()
    _progress("Running the loads for GPM, and one without the daemon.")
    _run_first_loads(steps, bench)
    runs = _run_jobs(steps, bench, daemon)

    _progress("Running two processes at once.")
    with steps.processes.attempt():
        processes.run(steps.processes, bench)
    bench.stop_load_process()
    bench.stop_recording()

    for step, judge in (
        (steps.ring, ring.describe),
        (steps.utilization, ring.compare),
        (steps.energy, energy.compare),
        (steps.energy, energy.reopen),
        (steps.gpm, gpm.compare),
        (steps.throttling, throttling.compare),
        (steps.overhead, overhead.compare),
    ):
        with step.attempt():
            judge(step, bench)
    with steps.jobs.attempt():
        jobs.compare(steps.jobs, bench, runs)


def _progress(line: str) -> None:
    print(line, flush=True)


def _read_idle_gpu(steps: Steps, bench: Bench, survey: Survey) -> None:
    with steps.readings.attempt():
        readings.run(steps.readings, bench)
    with steps.cost.attempt():
        cost.run(steps.cost, bench, survey.first_init_seconds)
    with steps.ring.attempt():
        ring.dump(steps.ring, bench, "while idle")
    with steps.overhead.attempt():
        overhead.register_for_xids(steps.overhead, bench)
    with steps.mig.attempt():
        mig.run(steps.mig, survey.gpus, bench.deadline)


def _run_first_loads(steps: Steps, bench: Bench) -> None:
    with steps.gpm.attempt():
        gpm.run_kernels(steps.gpm, bench)
    with steps.overhead.attempt():
        bench.run_load(WITHOUT_DAEMON, bench.plan.seconds_without_daemon)
    with steps.ring.attempt():
        ring.dump(steps.ring, bench, "after a load")
    bench.stop_recording(bench.second_gpm)


def _run_jobs(steps: Steps, bench: Bench, daemon: Daemon) -> dict[int, dict[str, Any]]:
    step, started = steps.jobs, None
    with step.attempt():
        daemon.start()
        started = daemon
    with step.attempt():
        bench.settle()
    planned = list(product(bench.plan.job_seconds, JOB_PATTERNS))
    for number, (seconds, pattern) in enumerate(planned, start=1):
        _progress(f"Job {number} of {len(planned)}: {seconds:g} s, {pattern.name}.")
        with step.attempt():
            jobs.run_job(step, bench, started, number, pattern, seconds)
    with step.attempt():
        bench.settle()
    runs = fetch_runs(step, daemon, [job.number for job in bench.jobs if job.prolog and job.epilog])
    daemon.stop()
    return runs

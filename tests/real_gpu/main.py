"""The command line: chooses a GPU, runs the check, prints the steps and saves the file."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from . import child, choose, procedure, results
from .bench import Bench
from .child import CheckError
from .daemon import Daemon
from .plan import FULL, SHORT, Deadline
from .privacy import scrub
from .report import Step, Steps
from .steps import mig

PASSED, FAILED, NOT_RUN = 0, 1, 2


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tests/real-gpu",
        description="Checks NVML's readings and sgpu's figures against loads of known duty, on a "
        "GPU that is not in use. It takes under 8 minutes, and changes no setting.",
        epilog="Set CUDA_VISIBLE_DEVICES to choose the GPU. The exit status is 0 if no step "
        "failed, 1 if one did, and 2 if the check could not run. See docs/real-gpu.md.",
    )
    parser.add_argument(
        "sgpu", nargs="?", default="sgpu", help="the sgpu program (default: the one on PATH)"
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        type=Path,
        default=time.strftime("sgpu-real-gpu-%Y%m%d-%H%M%S.json"),
        help="where to save the results (default: %(default)s)",
    )
    parser.add_argument(
        "--short", action="store_true", help="take about a minute, and find only gross errors"
    )
    return parser.parse_args()


def main() -> int:
    arguments = _parse_arguments()
    for number in child.STOP_SIGNALS:
        # A signal that the caller ignores, as nohup does, stays ignored.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    # TMPDIR is often on a network file system, or too long for a socket. sgpu can use neither.
    parent = "/tmp" if os.access("/tmp", os.W_OK) else None
    try:
        with tempfile.TemporaryDirectory(prefix="sgpu-real-gpu-", dir=parent) as folder:
            try:
                return _check(arguments, Path(folder))
            finally:
                child.stop_all()
    except (CheckError, OSError) as error:
        print(f"real-gpu: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("real-gpu: The check was interrupted.", file=sys.stderr)
    return NOT_RUN


def _check(arguments: argparse.Namespace, folder: Path) -> int:
    deadline, steps = Deadline(), Steps()
    program, output = shutil.which(arguments.sgpu), arguments.output
    if not program:
        raise CheckError(
            f"Cannot find the program {arguments.sgpu}. "
            "Give its path, as in `tests/real-gpu target/release/sgpu`."
        )
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise CheckError(f"Cannot write {output}. Name another file with --output.")

    survey, holder = choose.survey(deadline)
    for reason in survey.passed_over:
        print(reason)
    about: dict[str, object] = {"driver": survey.driver, "short": arguments.short}
    gpu = survey.free
    if not gpu:
        if any(each.is_in_mig_mode for each in survey.gpus):
            with steps.mig.attempt():
                mig.run(steps.mig, survey.gpus, deadline)
            _report(output, about, [steps.mig], None, [])
        raise CheckError("No whole GPU is free, so no load was run. Try again when one is idle.")

    bench = Bench(gpu.uuid, SHORT if arguments.short else FULL, folder, deadline)
    daemon = Daemon(Path(program).absolute(), folder, gpu.uuid, deadline)
    about.update(model=gpu.model, sgpu=scrub(daemon.version()))
    print(f"Checking GPU {gpu.nvml_index}: {gpu.model}, driver {survey.driver}, {about['sgpu']}.")
    try:
        procedure.run(steps, bench, daemon, survey, holder)
    finally:
        child.stop_all()
        daemon.stop()
    about["seconds"] = deadline.seconds_used()
    _report(output, about, list(steps), bench, daemon.log())
    return FAILED if any(step.result == "failed" for step in steps) else PASSED


def _report(
    output: Path, about: dict[str, object], steps: list[Step], bench: Bench | None, log: list[str]
) -> None:
    for step in steps:
        print(f"\n{step.text()}")
    outcomes = [step.result for step in steps]
    counts = [f"{outcomes.count(result)} {result}" for result in ("passed", "failed", "skipped")]
    print(f"\nSteps: {', '.join(counts)}.")
    with output.open("w", encoding="utf-8") as file:
        results.write(file, about, steps, bench, log)
    print(f"The results are in {output}. It has no host names, user names, paths or UUIDs.")

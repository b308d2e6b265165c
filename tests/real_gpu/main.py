"""The command line: runs the check for each make of GPU, prints the steps and saves the file."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from . import child, procedure, vendors
from .amd import procedure as amd_procedure
from .child import CheckError
from .plan import FULL, SHORT
from .results import Results

PASSED, FAILED, NOT_RUN = 0, 1, 2
CHECKS = {vendors.AMD: amd_procedure.check, vendors.NVIDIA: procedure.check}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tests/real-gpu",
        description="Checks the driver's readings and sgpu's figures, and changes no setting. On "
        "an NVIDIA GPU that is not in use, it runs loads of known duty for under 8 minutes. It "
        "only reads AMD's cards, for about a minute.",
        epilog="Set CUDA_VISIBLE_DEVICES to choose the NVIDIA GPU. The exit status is 0 if no step "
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
    parser.add_argument(
        "--vendor", choices=CHECKS, help="check only this make (default: each that the node has)"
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
    start, results = time.monotonic(), Results()
    program, output = shutil.which(arguments.sgpu), arguments.output
    if not program:
        raise CheckError(
            f"Cannot find the program {arguments.sgpu}. "
            "Give its path, as in `tests/real-gpu target/release/sgpu`."
        )
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise CheckError(f"Cannot write {output}. Name another file with --output.")

    plan, obstacles, has_failed = SHORT if arguments.short else FULL, [], False
    for vendor in [arguments.vendor] if arguments.vendor else vendors.present():
        (folder / vendor).mkdir()
        try:
            CHECKS[vendor](results, Path(program).absolute(), folder / vendor, plan)
            has_failed |= any(step.result == "failed" for step in results.steps)
        except CheckError as error:
            # The other make can still be checked.
            obstacles.append(str(error))
    if results.steps:
        results.facts.update(short=arguments.short, seconds=time.monotonic() - start)
        _report(output, results)
    for obstacle in obstacles:
        print(f"real-gpu: {obstacle}", file=sys.stderr)
    if has_failed:
        return FAILED
    return NOT_RUN if obstacles else PASSED


def _report(output: Path, results: Results) -> None:
    results.steps.sort(key=lambda step: int(step.key))
    for step in results.steps:
        print(f"\n{step.text()}")
    outcomes = [step.result for step in results.steps]
    counts = [f"{outcomes.count(result)} {result}" for result in ("passed", "failed", "skipped")]
    if "not judged" in outcomes:
        counts.append(f"{outcomes.count('not judged')} not judged")
    print(f"\nSteps: {', '.join(counts)}.")
    with output.open("w", encoding="utf-8") as file:
        results.write(file)
    print(
        f"The results are in {output}. It has no host names, user names, paths or UUIDs.",
        flush=True,
    )

"""Step 22: whether amd-smi and rocm-smi, if they are installed, read the files as the check does.

They are not asked for the memory in use, because rocm-smi opens /dev/kfd to get it for partitions.
"""

from __future__ import annotations

import json
import shutil
import subprocess
import time
from typing import Any, Callable, NamedTuple

from ...child import CheckError, in_child
from ...load import Span
from ...plan import Deadline
from ...report import Step
from ..comparison import Comparison
from ..sysfs import CardFiles
from ..table import COUNTS_PER_JOULE, ENERGY
from ..watch import Watch

# AMD's tools round the unit of the energy counter to 15.3 microjoules, which is 0.27% too much.
ENERGY_LIMIT_FRACTION = 0.005
ROCM_SMI_OPTIONS = ("--showbus", "--showuse", "--showpower", "--showtemp", "--showmaxpower")


class Figures(NamedTuple):
    busy_percent: float | None
    watts: float | None
    celsius: float | None
    power_limit_watts: float | None = None
    joules: float | None = None


class Answer(NamedTuple):
    tool: str
    asked: Span
    # The keys are PCI addresses.
    cards: dict[str, Figures]


def ask(step: Step, watches: list[Watch], deadline: Deadline) -> list[Answer]:
    readers = {"amd-smi": _read_amd_smi, "rocm-smi": _read_rocm_smi}
    installed = [tool for tool in readers if shutil.which(tool)]
    if not installed:
        step.skip("Neither amd-smi nor rocm-smi is installed.")
    answers = []
    for tool in installed:
        # These tools open every card, whichever one they are asked about.
        if any(CardFiles(watch.card.address).is_asleep() for watch in watches):
            step.skip(f"{tool} was not run, because it would wake a card that sleeps.")
            continue
        try:
            answers.append(_ask_one(tool, readers[tool], deadline))
        except CheckError as error:
            # An old tool fails on a new table, which says nothing against sgpu.
            step.cannot_judge(f"{tool} gave no figures. {error}")
    return answers


def _ask_one(tool: str, read: Callable[[float], dict[str, Figures]], deadline: Deadline) -> Answer:
    start, seconds = time.monotonic(), deadline.allow()
    # Each run of the tool ends before the child gives up, so that none is left behind.
    cards = in_child(tool, lambda: read(0.45 * seconds), seconds)
    return Answer(tool, Span(start, time.monotonic()), cards)


def _run(seconds: float, *command: str) -> Any:
    try:
        answer = subprocess.run(
            [*command, "--json"], capture_output=True, timeout=seconds, check=False
        )
    except subprocess.TimeoutExpired:
        raise CheckError("It did not answer.") from None
    try:
        return json.loads(answer.stdout)
    except ValueError:
        raise CheckError(f"It printed no JSON, and its status was {answer.returncode}.") from None


def _number(fields: Any, *path: str) -> float | None:
    """The tools print "N/A" for what they do not know, and newer ones add a unit to each value."""
    for key in path:
        fields = fields.get(key) if isinstance(fields, dict) else None
    try:
        return float(fields["value"] if isinstance(fields, dict) else fields)
    except (KeyError, TypeError, ValueError):
        return None


def _read_amd_smi(seconds: float) -> dict[str, Figures]:
    def gpus(*arguments: str) -> Any:
        answer = _run(seconds, "amd-smi", *arguments)
        return answer["gpu_data"] if isinstance(answer, dict) else answer

    addresses = {gpu["gpu"]: gpu["bdf"].lower() for gpu in gpus("list")}
    return {
        addresses[gpu["gpu"]]: Figures(
            busy_percent=_number(gpu, "usage", "gfx_activity"),
            watts=_number(gpu, "power", "socket_power"),
            celsius=_number(gpu, "temperature", "hotspot"),
            joules=_number(gpu, "energy", "total_energy_consumption"),
        )
        for gpu in gpus("metric", "--usage", "--power", "--temperature", "--energy")
    }


def _read_rocm_smi(seconds: float) -> dict[str, Figures]:
    return {
        card["PCI Bus"].lower(): Figures(
            busy_percent=_number(card, "GPU use (%)"),
            watts=_number(card, "Current Socket Graphics Package Power (W)")
            or _number(card, "Average Graphics Package Power (W)"),
            celsius=_number(card, "Temperature (Sensor junction) (C)"),
            power_limit_watts=_number(card, "Max Graphics Package Power (W)"),
        )
        for card in _run(seconds, "rocm-smi", *ROCM_SMI_OPTIONS).values()
        if "PCI Bus" in card
    }


def judge(step: Step, watches: list[Watch], answer: Answer) -> None:
    agreeing = 0
    for watch in watches:
        figures = answer.cards.get(watch.card.address)
        if not figures:
            step.note(f"{answer.tool} does not list {watch.name}.")
        elif watch.snapshot:
            comparison = Comparison(step, answer.tool, watch.name)
            _compare(comparison, watch, figures, answer.asked)
            agreeing += comparison.agreeing
    if agreeing:
        step.confirm(f"{answer.tool}: {agreeing} figures agree.")
    else:
        step.cannot_judge(f"{answer.tool} gave no figure that agrees with the files.")


def _compare(comparison: Comparison, watch: Watch, figures: Figures, asked: Span) -> None:
    names = {"busy_percent": "utilization", "watts": "power", "celsius": "temperature"}
    for field, name in names.items():
        given = getattr(figures, field)
        if given is not None:
            comparison.in_range(name, given, watch, field)
    if figures.power_limit_watts is not None and watch.snapshot:
        expected = watch.snapshot.power_limit_watts
        comparison.rounded("power limit", figures.power_limit_watts, expected)

    totals = [(poll, (poll.totals or {}).get(ENERGY)) for poll in watch.polls]
    earlier = [total for poll, total in totals if total and poll.after <= asked.start]
    later = [total for poll, total in totals if total and poll.before >= asked.end]
    if figures.joules is not None and earlier and later and watch.sgpu_uses_energy_counter:
        low, high = earlier[-1] / COUNTS_PER_JOULE, later[0] / COUNTS_PER_JOULE
        comparison.between(
            "energy counter", figures.joules, low, high, ENERGY_LIMIT_FRACTION * high
        )

"""Step 1: makes every reading once, and compares it with nvidia-smi."""

from __future__ import annotations

import os
import shutil
import subprocess
from typing import Callable, NamedTuple
from xml.etree import ElementTree

from ..bench import Bench
from ..child import CheckError, in_child
from ..nvml import NOT_FOUND, Device, NvmlError, open_device
from ..report import Step

NOBODY = 65534
ALL_LINKS = 0xFFFFFFFF

READINGS: dict[str, Callable[[Device], object]] = {
    "driver": lambda device: device.nvml.driver_version(),
    "model": lambda device: device.text("Name"),
    "UUID": lambda device: device.text("UUID"),
    "PCI id": Device.pci_bus_id,
    "minor": lambda device: device.number("MinorNumber"),
    "persistence mode": lambda device: device.number("PersistenceMode"),
    "compute mode": lambda device: device.number("ComputeMode"),
    "utilization": Device.utilization,
    "samples": lambda device: len(device.ring()),
    "total MiB": lambda device: device.memory().total_mib,
    "used MiB": lambda device: device.memory().used_mib,
    "power": Device.watts,
    "mean power": lambda device: device.field(185) / 1000,
    "instant power": lambda device: device.field(186) / 1000,
    "power limit": lambda device: device.number("EnforcedPowerLimit") / 1000,
    "energy": Device.joules,
    "temperature": lambda device: device.number("Temperature", 0),
    "memory temperature": lambda device: device.field(82),
    "SM clock": lambda device: device.number("ClockInfo", 1),
    "throttle reasons": lambda device: device.counter("CurrentClocksThrottleReasons"),
    "power throttle time": lambda device: device.field(74),
    "corrected ECC errors": lambda device: device.counter("TotalEccErrors", 0, 0),
    "uncorrected ECC errors": lambda device: device.counter("TotalEccErrors", 1, 0),
    "remapped rows": lambda device: [device.field(number) for number in range(142, 146)],
    "PCIe throughput": lambda device: device.number("PcieThroughput", 0),
    "PCIe bytes": lambda device: [device.field(197), device.field(198)],
    "NVLink KiB": lambda device: [device.field(138, ALL_LINKS), device.field(139, ALL_LINKS)],
    "processes": lambda device: len(device.pids()),
    "process utilization": lambda device: len(device.process_samples()),
    "GPM support": Device.has_gpm,
}
# These identify the site, so they are compared and then dropped.
PRIVATE = ("UUID", "PCI id")
# sgpu cannot measure a job without these.
REQUIRED = ("UUID", "utilization")
# sgpu uses none of these, and drivers refuse them with various errors.
UNUSED = ("NVLink KiB", "PCIe bytes", "PCIe throughput", "remapped rows", "memory temperature")


class SmiReading(NamedTuple):
    # These are the places in `nvidia-smi -q -x` where various drivers have it.
    paths: tuple[str, ...]
    # None is for a reading that changes too fast to compare.
    tolerance: float | None = 0


SMI_READINGS = {
    "driver": SmiReading(("driver_version",)),
    "model": SmiReading(("gpu/product_name",)),
    "UUID": SmiReading(("gpu/uuid",)),
    "PCI id": SmiReading(("gpu/pci/pci_bus_id",)),
    "minor": SmiReading(("gpu/minor_number",)),
    "total MiB": SmiReading(("gpu/fb_memory_usage/total",), 2),
    "used MiB": SmiReading(("gpu/fb_memory_usage/used",), 64),
    "power limit": SmiReading(
        ("gpu/gpu_power_readings/current_power_limit", "gpu/power_readings/enforced_power_limit"), 1
    ),
    "temperature": SmiReading(("gpu/temperature/gpu_temp",), 10),
    "memory temperature": SmiReading(("gpu/temperature/memory_temp",), 10),
    "utilization": SmiReading(("gpu/utilization/gpu_util",), None),
    "SM clock": SmiReading(("gpu/clocks/sm_clock",), None),
    "power": SmiReading(
        (
            "gpu/gpu_power_readings/average_power_draw",
            "gpu/gpu_power_readings/power_draw",
            "gpu/power_readings/power_draw",
        ),
        None,
    ),
}


class Readings(NamedTuple):
    values: dict[str, object]
    # Both of these give the name of NVML's error for each reading.
    unavailable: dict[str, str]
    failed: dict[str, str]


def read_all(device: Device) -> Readings:
    readings = Readings({}, {}, {})
    for name, read in READINGS.items():
        try:
            readings.values[name] = read(device)
        except NvmlError as error:
            if error.code == NOT_FOUND and name in ("samples", "process utilization"):
                readings.values[name] = 0
            else:
                errors = readings.unavailable if error.is_unavailable else readings.failed
                errors[name] = error.name
    return readings


def list_errors(errors: dict[str, str]) -> str:
    return ", ".join(f"{name} ({error})" for name, error in errors.items()) or "none"


def run(step: Step, bench: Bench) -> None:
    values, unavailable, failed = bench.ask(read_all)
    step.data["readings"] = {name: value for name, value in values.items() if name not in PRIVATE}
    step.data["errors"] = errors = {**unavailable, **failed}
    step.note(f"{len(values)} readings work. Its device file is /dev/nvidia{values.get('minor')}.")
    step.note(f"Not available: {list_errors(errors)}.")
    for name, error in errors.items():
        if name in REQUIRED or (name in failed and name not in UNUSED):
            step.fail(f'The reading "{name}" gave {error}.')
    with step.attempt():
        _compare_with_smi(step, bench, values)
    _compare_with_plain_user(step, bench, values)


def _compare_with_smi(step: Step, bench: Bench, values: dict[str, object]) -> None:
    program = shutil.which("nvidia-smi")
    if not program:
        step.note("nvidia-smi is not installed, so the readings were not compared with it.")
        return

    def query() -> bytes:
        command = [program, "-q", "-x", "-i", bench.uuid]
        answer = subprocess.run(command, capture_output=True, check=False)
        if answer.returncode:
            raise CheckError(f"nvidia-smi exited with status {answer.returncode}.")
        return answer.stdout

    document = ElementTree.fromstring(in_child("nvidia-smi", query, bench.deadline.allow()))
    agreeing = 0
    for name, (paths, tolerance) in SMI_READINGS.items():
        texts = [document.findtext(path, "").strip() for path in paths]
        ours, theirs = values.get(name), next((text for text in texts if text), "N/A")
        if ours is None or "N/A" in theirs:
            continue
        if tolerance is None:
            step.note(f"{name}: {ours} from NVML, and {theirs} from nvidia-smi a moment later.")
        elif _agree(ours, theirs, tolerance):
            agreeing += 1
        else:
            step.fail(f'The reading "{name}" is {ours}, but nvidia-smi says {theirs}.')
    step.note(f"{agreeing} readings agree with nvidia-smi.")


def _agree(ours: object, theirs: str, tolerance: float) -> bool:
    if not isinstance(ours, (int, float)):
        return str(ours).lower() == theirs.lower()
    try:
        return abs(ours - float(theirs.split()[0])) <= tolerance
    except ValueError:
        return False


def _compare_with_plain_user(step: Step, bench: Bench, values: dict[str, object]) -> None:
    if os.geteuid():
        step.note("These are a plain user's readings. Run the check with sudo to see both.")
        return

    def read_as_nobody() -> Readings:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        with open_device(bench.uuid) as device:
            return read_all(device)

    try:
        plain = in_child("NVML", read_as_nobody, bench.deadline.allow())
    except CheckError as error:
        step.note(f"A plain user could make no reading. {error}")
        return
    errors = {**plain.unavailable, **plain.failed}
    lost = {name: error for name, error in errors.items() if name in values}
    step.note(f"Readings that a plain user lacks: {list_errors(lost)}.")

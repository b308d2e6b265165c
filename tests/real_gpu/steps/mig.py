"""Step 10: which calls work on a GPU that is already in MIG mode, and on its instances.

It only reads, and puts no load on that GPU.
"""

from __future__ import annotations

import time
from typing import NamedTuple

from ..child import in_child
from ..choose import Gpu
from ..nvml import NOT_FOUND, Device, NvmlError, open_device
from ..plan import Deadline
from ..report import Step
from .readings import list_errors, read_all

GPM_SECONDS = 0.2


class Answers(NamedTuple):
    name: str
    errors: dict[str, str]
    gpm: str


def run(step: Step, gpus: list[Gpu], deadline: Deadline) -> None:
    gpu = next((gpu for gpu in gpus if gpu.is_in_mig_mode), None)
    if not gpu:
        step.skip("No GPU is in MIG mode.")
        return
    uuid = gpu.uuid
    slots, parent, instances = in_child("NVML", lambda: _survey(uuid), deadline.allow())
    step.note(f"GPU {gpu.nvml_index} has {slots} slots, and {len(instances)} of them are in use.")
    told: list[dict[str, str]] = []
    for each in [parent, *instances]:
        step.data[each.name] = {"errors": each.errors, "gpm": each.gpm}
        errors = "as above" if told[-1:] == [each.errors] else list_errors(each.errors)
        step.note(f"{each.name}. GPM: {each.gpm}. Not available: {errors}.")
        told.append(each.errors)
    for instance in instances:
        if "UUID" in instance.errors:
            step.fail(f"{instance.name} has no UUID, so sgpu cannot tell whose it is.")


def _survey(uuid: str) -> tuple[int, Answers, list[Answers]]:
    with open_device(uuid) as parent:
        slots = parent.number("MaxMigDeviceCount")
        instances = []
        for slot in range(slots):
            try:
                instance = parent.mig_instance(slot)
            except NvmlError as error:
                if error.code == NOT_FOUND:
                    continue
                raise
            gpu_instance = instance.number("GpuInstanceId")
            name = f"Slot {slot} (GI {gpu_instance}, CI {instance.number('ComputeInstanceId')})"
            instances.append(Answers(name, _errors(instance), _gpm(parent, gpu_instance)))
        return slots, Answers("The whole GPU", _errors(parent), _gpm(parent, None)), instances


def _errors(device: Device) -> dict[str, str]:
    readings = read_all(device)
    return {**readings.unavailable, **readings.failed}


def _gpm(parent: Device, gpu_instance: int | None) -> str:
    """The process is about to exit, so the samples are not freed."""
    try:
        older = parent.gpm_sample(gpu_instance)
        time.sleep(GPM_SECONDS)
        metrics = parent.gpm_metrics(older, parent.gpm_sample(gpu_instance))
    except NvmlError as error:
        return error.name
    return ", ".join(f"{name} {value:.0f}%" for name, value in metrics.items()) or "no metrics"

"""Finds a GPU that nobody is using. It only reads, and creates no CUDA context."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from . import cuda
from .child import CheckError, Child, in_child
from .nvml import Device, Nvml, NvmlError
from .plan import DRIVER_START_SECONDS, Deadline

# An idle GPU uses a few MiB, and the smallest CUDA context more than this. In a container, this
# may be the only sign of another container's process.
MOST_IDLE_MIB = 100
# Utilization reads high for a moment after the driver starts, so a GPU gets some time to settle.
SECONDS_TO_SETTLE = 4.0
IDLE_READINGS = 5


class Gpu(NamedTuple):
    nvml_index: int
    uuid: str
    model: str
    is_in_mig_mode: bool
    # This is the reason why the check cannot load it, if there is one.
    obstacle: str | None


class Survey(NamedTuple):
    driver: str
    first_init_seconds: float
    # These are the GPUs that answered and that CUDA_VISIBLE_DEVICES allows.
    gpus: list[Gpu]
    # These sentences say why each GPU that cannot be used was passed over.
    passed_over: list[str]

    @property
    def free(self) -> Gpu | None:
        return next((gpu for gpu in self.gpus if not gpu.obstacle), None)


def survey(deadline: Deadline) -> tuple[Survey, Child]:
    """Also gives a child that keeps NVML open, so that the driver starts only once."""
    holder = Child("NVML", _hold_open)
    driver, count, init_seconds = holder.receive(deadline.allow(DRIVER_START_SECONDS))
    visible = None
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        # Only CUDA knows which GPUs its numbers stand for.
        visible = in_child("CUDA", cuda.visible_uuids, deadline.allow(DRIVER_START_SECONDS))

    gpus, passed_over = [], []
    children = [_start_inspection(index) for index in range(count)]
    until = time.monotonic() + deadline.allow()
    for index, child in enumerate(children):
        try:
            gpu: Gpu = child.receive(until - time.monotonic())
        except CheckError as error:
            passed_over.append(f"GPU {index} cannot be read. {error}")
            continue
        finally:
            child.stop()
        if visible is not None and gpu.uuid not in visible:
            passed_over.append(f"GPU {index} is not in CUDA_VISIBLE_DEVICES.")
            continue
        gpus.append(gpu)
        if gpu.obstacle:
            passed_over.append(f"GPU {index} {gpu.obstacle}.")
    return Survey(driver, init_seconds, gpus, passed_over), holder


def _hold_open(pipe: Connection) -> None:
    start = time.monotonic()
    with Nvml() as nvml:
        seconds = time.monotonic() - start
        pipe.send((nvml.driver_version(), nvml.number("nvmlDeviceGetCount_v2"), seconds))
        pipe.recv()


def _start_inspection(index: int) -> Child:
    def inspect(_: Connection) -> Gpu:
        with Nvml() as nvml:
            device = nvml.by_index(index)
            is_split = device.is_in_mig_mode()
            obstacle = "is in MIG mode" if is_split else _obstacle(device)
            return Gpu(index, device.text("UUID"), device.text("Name"), is_split, obstacle)

    return Child("NVML", inspect)


def _obstacle(device: Device) -> str | None:
    """An error from the process list or the utilization is passed on: such a GPU may be in use."""
    processes = len(device.users())
    if processes:
        return f"is in use by {processes} process{'es' if processes > 1 else ''}"
    with suppress(NvmlError):
        used = device.memory().used_mib
        if used > MOST_IDLE_MIB:
            return f"is in use: {used} MiB of its memory are taken"
    give_up, idle_readings = time.monotonic() + SECONDS_TO_SETTLE, 0
    while idle_readings < IDLE_READINGS:
        percent = device.utilization()
        if percent and time.monotonic() > give_up:
            return f"is in use: its utilization is {percent}%"
        idle_readings = 0 if percent else idle_readings + 1
        time.sleep(0.2)
    return None

"""Makes loads of known duty, and reports when the GPU was truly busy.

Each kernel reads the GPU's own timer at its start and end. Everything is compared with those
times, never with the intended ones, so a slow or busy host makes no error.
"""

from __future__ import annotations

import os
import struct
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

from .child import CheckError, Child
from .cuda import Context
from .plan import Pattern

# A kernel's record has its start and end in nanoseconds, and room for a result that nobody reads.
RECORD = struct.Struct("QQ8x")
EMPTY_RECORD = RECORD.pack(2**64 - 1, 0)
MOST_KERNELS = 4096
# Short kernels stay clear of a display's watchdog, and let the load stop at once when told to.
LONGEST_KERNEL_SECONDS = 0.25
# This many threads fit on a multiprocessor of any GPU, so all blocks run at the same time.
BLOCKS_PER_MULTIPROCESSOR = 2
THREADS_PER_BLOCK = 256


class Span(NamedTuple):
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2

    def overlap(self, other: Span) -> float:
        return max(0.0, min(self.end, other.end) - max(self.start, other.start))

    def contains(self, other: Span) -> bool:
        return self.start <= other.start and other.end <= self.end


class Load(NamedTuple):
    pattern: Pattern
    span: Span
    kernels: list[Span]

    def busy_seconds(self, window: Span | None = None) -> float:
        return sum(kernel.overlap(window or self.span) for kernel in self.kernels)


class LoadProcess:
    """A child that holds a CUDA context. Creating one is slow, so it serves many loads."""

    def __init__(self, uuid: str, seconds_to_start: float) -> None:
        self.child = Child("The load", lambda pipe: _serve(uuid, pipe))
        try:
            self.child.receive(seconds_to_start)
        except CheckError:
            self.child.stop()
            raise

    def begin(self, pattern: Pattern, seconds: float) -> None:
        self.child.send((pattern, seconds))

    def result(self, seconds: float) -> Load:
        load: Load = self.child.receive(seconds)
        return load


def _serve(uuid: str, pipe: Connection) -> None:
    # CUDA gets the chosen GPU alone, writes no cache into the user's home, and does not start
    # the node's MPS server.
    os.environ.update(
        CUDA_VISIBLE_DEVICES=uuid, CUDA_CACHE_DISABLE="1", CUDA_MPS_PIPE_DIRECTORY="/nonexistent"
    )
    with Context(uuid, MOST_KERNELS * RECORD.size) as context:
        # The first launch is slow, and must not be part of a job.
        _run(context, Pattern("warm-up", "full", 0.001, 1), 0.01)
        context.kernel("spin")
        pipe.send("ready")
        while True:
            pipe.send(_run(context, *pipe.recv()))


def _run(context: Context, pattern: Pattern, seconds: float) -> Load:
    kernel = context.kernel(pattern.kernel)
    blocks, threads = BLOCKS_PER_MULTIPROCESSOR * context.multiprocessors, THREADS_PER_BLOCK
    if pattern.kernel == "spin":
        blocks = threads = 1
    context.write(EMPTY_RECORD * MOST_KERNELS)

    calls: list[Span] = []
    start = time.monotonic()
    end = start + seconds
    while time.monotonic() < end:
        left = pattern.busy
        while left > 1e-6 and len(calls) < MOST_KERNELS and (now := time.monotonic()) < end:
            length = min(left, LONGEST_KERNEL_SECONDS, end - now)
            context.run(kernel, blocks, threads, len(calls) * RECORD.size, length)
            calls.append(Span(now, time.monotonic()))
            left -= length
        time.sleep(max(0, min(pattern.rest, end - time.monotonic())))
    span = Span(start, time.monotonic())

    records = context.read(MOST_KERNELS * RECORD.size)[: len(calls) * RECORD.size]
    return Load(pattern, span, _on_host_clock(list(RECORD.iter_unpack(records)), calls))


def _on_host_clock(records: list[tuple[int, ...]], calls: list[Span]) -> list[Span]:
    """Each kernel ran inside the call that launched it and waited, which ties the two clocks."""
    if not records:
        return []
    if any(end < start for start, end in records):
        raise CheckError("A kernel did not record its start and end.")
    zero = records[0][0]
    kernels = [Span((start - zero) / 1e9, (end - zero) / 1e9) for start, end in records]
    least_offset = max(call.start - kernel.start for call, kernel in zip(calls, kernels))
    most_offset = min(call.end - kernel.end for call, kernel in zip(calls, kernels))
    allowed_drift = 0.005 + 0.001 * (calls[-1].end - calls[0].start)
    if least_offset - most_offset > allowed_drift:
        raise CheckError(
            f"The GPU's timer moved {least_offset - most_offset:.3f} s against the host's clock "
            "during one load, so the true busy time is unknown."
        )
    return [Span(kernel.start + least_offset, kernel.end + least_offset) for kernel in kernels]

"""Runs work in a forked process, so that a crash or a hang in the driver becomes a message."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Callable, NamedTuple, TypeVar, cast

T = TypeVar("T")

PR_SET_PDEATHSIG = 1
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SECONDS_TO_STOP = 5.0
CALL_NAME_BYTES = 64


class CheckError(Exception):
    """Something could not be done. The message is a sentence for the report."""


class _Raised(NamedTuple):
    message: str


# A child writes the name of its driver call here, and its parent reads it after a hang or a crash.
_current_call = mmap.mmap(-1, CALL_NAME_BYTES)
_children: list[Child] = []


def note_call(name: str) -> None:
    _current_call[:] = name.encode().ljust(CALL_NAME_BYTES)[:CALL_NAME_BYTES]


def describe(error: Exception) -> str:
    if isinstance(error, CheckError):
        return str(error)
    return f"Unexpected {type(error).__name__}: {error}"


def end_with_parent() -> None:
    """Asks Linux to stop this process when its parent dies, so that no load is left running."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


class Child:
    """A process that runs `work` and sends back its result. `work` may send more before that."""

    def __init__(self, name: str, work: Callable[[Connection], object]) -> None:
        self._name = name
        self._call = mmap.mmap(-1, CALL_NAME_BYTES)
        self._status: int | None = None
        self._pipe, child_end = Pipe()
        # Until the child has its own handlers, a signal would run the parent's cleanup in it.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    self._run_in_child(work, child_end)
                finally:
                    os._exit(0)
            _children.append(self)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        child_end.close()

    def _run_in_child(self, work: Callable[[Connection], object], pipe: Connection) -> None:
        global _current_call
        _current_call = self._call
        self._pipe.close()
        os.setsid()
        end_with_parent()
        # A child that is stuck in the driver must not keep the caller's pipes open.
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(nowhere, stream)
        # Python runs this handler between driver calls, so the child never dies inside one.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        try:
            pipe.send(work(pipe))
        except Exception as error:
            pipe.send(_Raised(describe(error)))

    def send(self, message: object) -> None:
        # If the child is dead, the next `receive` says why.
        with suppress(OSError):
            self._pipe.send(message)

    def has_message(self, seconds: float = 0) -> bool:
        """Also true when the child has died."""
        return self._pipe.poll(max(seconds, 0))

    def receive(self, seconds: float) -> Any:
        if not self.has_message(seconds):
            raise CheckError(self.describe_hang())
        try:
            message = self._pipe.recv()
        except (EOFError, OSError):
            raise CheckError(self._describe_death()) from None
        if isinstance(message, _Raised):
            raise CheckError(message.message)
        return message

    def describe_hang(self) -> str:
        return f"{self._name} hung{self._where()}."

    def _describe_death(self) -> str:
        self._wait(time.monotonic() + SECONDS_TO_STOP)
        if self._status is not None and os.WIFSIGNALED(self._status):
            return f"{self._name} crashed{self._where()} (signal {os.WTERMSIG(self._status)})."
        return f"{self._name} exited{self._where()}."

    def _where(self) -> str:
        call = self._call[:].decode(errors="replace").strip("\0 ")
        return f" in {call}" if call else ""

    def _wait(self, until: float) -> None:
        while self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self._status = status
            elif time.monotonic() >= until:
                return
            else:
                time.sleep(0.01)

    def _signal(self, number: int) -> None:
        if self._status is None:
            os.kill(self.pid, number)

    def stop(self) -> None:
        stop([self])


def stop(children: list[Child]) -> None:
    """Asks first, and kills later. A process that is stuck in the kernel is not waited for."""
    running = [child for child in children if child in _children]
    for child in running:
        child._signal(signal.SIGTERM)
    until = time.monotonic() + SECONDS_TO_STOP
    for child in running:
        child._wait(until)
        child._signal(signal.SIGKILL)
        child._wait(time.monotonic() + 0.1)
        _children.remove(child)


def stop_all() -> None:
    stop(_children)


def in_child(name: str, work: Callable[[], T], seconds: float) -> T:
    child = Child(name, lambda _: work())
    try:
        return cast(T, child.receive(seconds))
    finally:
        child.stop()

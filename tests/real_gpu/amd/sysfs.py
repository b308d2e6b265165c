"""Reads the files of one card, and never a sensor of a card that sleeps."""

from __future__ import annotations

import errno
import os
from pathlib import Path

from ..child import note_call

PCI_DEVICES = Path("/sys/bus/pci/devices")
# The driver gives at most one page, and gives it in one call.
PAGE_BYTES = 4096
MIB = 1 << 20


class AsleepError(Exception):
    """The card sleeps, so its sensor was not read."""


def read_bytes(path: Path) -> bytes:
    """Reads with one call, as sgpu does, since each further call could ask the firmware again."""
    note_call(f"a read of {path.name}")
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, PAGE_BYTES)
    finally:
        os.close(descriptor)


def optional_text(path: Path) -> str | None:
    try:
        return read_bytes(path).decode(errors="replace").strip()
    except OSError:
        return None


def error_name(error: OSError) -> str:
    """The error's own text would have the card's PCI address in it."""
    return errno.errorcode.get(error.errno or 0, "an unknown error")


class CardFiles:
    """Paths are relative to the card's PCI folder."""

    def __init__(self, address: str) -> None:
        self.folder = PCI_DEVICES / address
        self.power = self._first("hwmon/*/power1_input") or self._first("hwmon/*/power1_average")
        self.power_limit = self._first("hwmon/*/power1_cap")
        labels = {optional_text(path): path for path in self.folder.glob("hwmon/*/temp*_label")}
        label = labels.get("junction") or labels.get("edge")
        self.temperature = label.with_name(label.name.replace("label", "input")) if label else None

    def _first(self, pattern: str) -> Path | None:
        return next(self.folder.glob(pattern), None)

    def is_asleep(self) -> bool:
        return optional_text(self.folder / "power/runtime_status") in ("suspended", "suspending")

    def require_awake(self) -> None:
        if self.is_asleep():
            raise AsleepError

    def sensor(self, file: str | Path) -> bytes:
        """Every read that reaches the hardware goes through here, because it could wake a card."""
        self.require_awake()
        return read_bytes(self.folder / file)

    def number(self, file: str | Path | None, per_unit: float = 1) -> float | None:
        try:
            return int(self.sensor(file)) / per_unit if file else None
        except (OSError, ValueError):
            return None

"""Finds out which makes of GPU the node has, without asking any card."""

from __future__ import annotations

from .amd import topology
from .amd.sysfs import PCI_DEVICES, optional_text

AMD, NVIDIA = "amd", "nvidia"
# AMD's cards for data centres have these classes. Its display adapters do not.
AMD_ACCELERATOR = ("0x1002", ("0x0380", "0x1200"))
NVIDIA_GPU = ("0x10de", ("0x03",))


def present() -> list[str]:
    """A node with no AMD card is taken for an NVIDIA node, whose GPUs need not be on the bus."""
    if not (topology.has_gpu() or _has_device(*AMD_ACCELERATOR)):
        return [NVIDIA]
    return [AMD, NVIDIA] if _has_device(*NVIDIA_GPU) else [AMD]


def _has_device(vendor: str, classes: tuple[str, ...]) -> bool:
    """A device that is passed to a virtual machine does not count."""
    return any(
        optional_text(device / "vendor") == vendor
        and (optional_text(device / "class") or "").startswith(classes)
        and (device / "driver").resolve().name != "vfio-pci"
        for device in PCI_DEVICES.glob("*")
    )

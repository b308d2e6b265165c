"""The NVML calls that the check makes. None of them changes a setting.

Layouts and numbers are those of nvml.h on 64-bit Linux. Use this module only in a child process.
"""

from __future__ import annotations

import ctypes
import struct
from contextlib import contextmanager, suppress
from ctypes import byref, c_uint, c_ulonglong, c_void_p, create_string_buffer
from typing import Iterator, NamedTuple

from .child import CheckError, note_call

NOT_SUPPORTED = 3
NO_PERMISSION = 4
NOT_FOUND = 6
INSUFFICIENT_SIZE = 7
FUNCTION_NOT_FOUND = 13
ERROR_NAMES = {
    1: "UNINITIALIZED",
    2: "INVALID_ARGUMENT",
    NOT_SUPPORTED: "NOT_SUPPORTED",
    NO_PERMISSION: "NO_PERMISSION",
    NOT_FOUND: "NOT_FOUND",
    INSUFFICIENT_SIZE: "INSUFFICIENT_SIZE",
    9: "DRIVER_NOT_LOADED",
    10: "TIMEOUT",
    FUNCTION_NOT_FOUND: "FUNCTION_NOT_FOUND",
    15: "GPU_IS_LOST",
    16: "RESET_REQUIRED",
    17: "OPERATING_SYSTEM",
    18: "LIB_RM_VERSION_MISMATCH",
    21: "NO_DATA",
    25: "ARGUMENT_VERSION_MISMATCH",
    26: "DEPRECATED",
    27: "NOT_READY",
    999: "UNKNOWN",
}

# These are the formats of nvmlValue_t, in the order of nvmlValueType_t.
VALUE_FORMATS = ("d", "I", "L", "Q", "q", "i", "H")
SAMPLE = struct.Struct("Q8s")  # timeStamp, sampleValue
FIELD = struct.Struct("IIqqII8s")  # fieldId, scopeId, timestamp, latency, type, status, value
MEMORY_V2 = struct.Struct("IQQQQ")  # version, total, reserved, free, used
PCI_INFO = struct.Struct("16sIIIII32s")  # old bus id, domain, bus, device, two ids, bus id
PROCESS = struct.Struct("IQII")  # pid, memory, GPU instance, compute instance
PROCESS_SAMPLE = struct.Struct("IQIIII")  # pid, timeStamp, SM, memory, encoder, decoder
GPM_REQUEST = struct.Struct("IIPP")  # version, numMetrics, sample1, sample2; the metrics follow
GPM_METRIC = struct.Struct("IIdPPP")  # metricId, status, value, three names

UTILIZATION_SAMPLES = 1
XID_EVENTS = 0x8
GPM_METRICS = {"graphics": 1, "sm": 2, "occupancy": 3, "tensor": 5, "dram": 10}
# The array of metrics grows with each release of NVML, which may touch all of it.
GPM_METRIC_SLOTS = 2048
PROCESS_SLOTS = 1024
MIB = 1 << 20


class NvmlError(CheckError):
    def __init__(self, call: str, code: int) -> None:
        self.code = code
        self.name = ERROR_NAMES.get(code, f"error {code}")
        super().__init__(f"{call} gave {self.name}.")

    @property
    def is_unavailable(self) -> bool:
        """True if this card, driver or user lacks the call, which is no fault."""
        return self.code in (NOT_SUPPORTED, NO_PERMISSION, FUNCTION_NOT_FOUND)


class Memory(NamedTuple):
    total_mib: int
    reserved_mib: int
    used_mib: int


def _value(kind: int, raw: bytes) -> float:
    if kind >= len(VALUE_FORMATS):
        raise CheckError(f"NVML gave a value of the unknown type {kind}.")
    value: float = struct.unpack_from(VALUE_FORMATS[kind], raw)[0]
    return value


class Nvml:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libnvidia-ml.so.1")
        except OSError as error:
            raise CheckError(f"Cannot load NVML. Is the NVIDIA driver installed? {error}") from None
        self.call("nvmlInit_v2")

    def __enter__(self) -> Nvml:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(NvmlError):
            self.call("nvmlShutdown")

    def call(self, name: str, *arguments: object) -> None:
        """ctypes passes a plain number as a C int, so wider arguments need their ctypes type."""
        function = getattr(self._library, name, None)
        note_call(name)
        status = function(*arguments) if function else FUNCTION_NOT_FOUND
        note_call("")
        if status:
            raise NvmlError(name, status)

    def number(self, name: str, *arguments: object) -> int:
        result = c_uint()
        self.call(name, *arguments, byref(result))
        return result.value

    def text(self, name: str, *arguments: object) -> str:
        result = create_string_buffer(96)
        self.call(name, *arguments, result, len(result))
        return result.value.decode(errors="replace")

    def handle(self, name: str, *arguments: object) -> c_void_p:
        result = c_void_p()
        self.call(name, *arguments, byref(result))
        return result

    def driver_version(self) -> str:
        return self.text("nvmlSystemGetDriverVersion")

    def by_index(self, index: int) -> Device:
        return Device(self, self.handle("nvmlDeviceGetHandleByIndex_v2", index))

    def by_uuid(self, uuid: str) -> Device:
        return Device(self, self.handle("nvmlDeviceGetHandleByUUID", uuid.encode()))


@contextmanager
def open_device(uuid: str) -> Iterator[Device]:
    with Nvml() as nvml:
        yield nvml.by_uuid(uuid)


class Device:
    """A GPU or a MIG instance. `what` is always a call's name without `nvmlDeviceGet`."""

    def __init__(self, nvml: Nvml, handle: c_void_p) -> None:
        self.nvml = nvml
        self._handle = handle

    def _get(self, what: str, *arguments: object) -> None:
        self.nvml.call(f"nvmlDeviceGet{what}", self._handle, *arguments)

    def number(self, what: str, *arguments: int) -> int:
        return self.nvml.number(f"nvmlDeviceGet{what}", self._handle, *arguments)

    def numbers(self, what: str, count: int) -> list[int]:
        results = [c_uint() for _ in range(count)]
        self._get(what, *map(byref, results))
        return [result.value for result in results]

    def counter(self, what: str, *arguments: int) -> int:
        result = c_ulonglong()
        self._get(what, *arguments, byref(result))
        return result.value

    def text(self, what: str) -> str:
        return self.nvml.text(f"nvmlDeviceGet{what}", self._handle)

    def pci_bus_id(self) -> str:
        result = create_string_buffer(PCI_INFO.size)
        self._get("PciInfo_v3", result)
        bus_id: bytes = PCI_INFO.unpack(result.raw)[-1]
        return bus_id.split(b"\0")[0].decode(errors="replace")

    def utilization(self) -> int:
        gpu_and_memory = (c_uint * 2)()
        self._get("UtilizationRates", gpu_and_memory)
        return int(gpu_and_memory[0])

    def memory(self) -> Memory:
        version = MEMORY_V2.size | 2 << 24
        result = create_string_buffer(MEMORY_V2.pack(version, 0, 0, 0, 0), MEMORY_V2.size)
        self._get("MemoryInfo_v2", result)
        _, total, reserved, _, used = MEMORY_V2.unpack(result.raw)
        return Memory(total // MIB, reserved // MIB, used // MIB)

    def watts(self) -> float:
        return self.number("PowerUsage") / 1000

    def joules(self) -> float:
        return self.counter("TotalEnergyConsumption") / 1000

    def violation_nanoseconds(self, policy: int) -> int:
        reference_and_violation = (c_ulonglong * 2)()
        self._get("ViolationStatus", policy, reference_and_violation)
        return int(reference_and_violation[1])

    def field(self, number: int, scope: int = 0) -> float:
        result = create_string_buffer(FIELD.pack(number, scope, 0, 0, 0, 0, b""), FIELD.size)
        self._get("FieldValues", 1, result)
        *_, kind, status, raw = FIELD.unpack(result.raw)
        if status:
            raise NvmlError(f"Field {number}", status)
        return _value(kind, raw)

    def ring(self, after: int = 0) -> list[tuple[int, float]]:
        """The utilization samples as microseconds and percent, in the driver's order."""
        kind, count = c_uint(), c_uint()
        request = (UTILIZATION_SAMPLES, c_ulonglong(after), byref(kind), byref(count))
        self._get("Samples", *request, None)
        if not count.value:
            return []
        samples = create_string_buffer(count.value * SAMPLE.size)
        self._get("Samples", *request, samples)
        filled = samples.raw[: count.value * SAMPLE.size]
        return [(stamp, _value(kind.value, raw)) for stamp, raw in SAMPLE.iter_unpack(filled)]

    def pids(self, what: str = "ComputeRunningProcesses_v2") -> list[int]:
        count = c_uint(PROCESS_SLOTS)
        # Some drivers of the 535 series write larger entries than the header says.
        entries = create_string_buffer(2 * PROCESS_SLOTS * PROCESS.size)
        self._get(what, byref(count), entries)
        filled = entries.raw[: count.value * PROCESS.size]
        return [entry[0] for entry in PROCESS.iter_unpack(filled)]

    def users(self) -> set[int]:
        """The pids of all processes on the GPU."""
        pids = set(self.pids())
        for what in ("GraphicsRunningProcesses_v2", "MPSComputeRunningProcesses_v2"):
            with suppress(NvmlError):
                pids.update(self.pids(what))
        return pids

    def process_samples(self, after: int = 0) -> list[tuple[int, int]]:
        """Pairs of a pid and its SM utilization."""
        count = c_uint()
        try:
            self._get("ProcessUtilization", None, byref(count), c_ulonglong(after))
        except NvmlError as error:
            if error.code != INSUFFICIENT_SIZE:
                raise
        if not count.value:
            return []
        samples = create_string_buffer(count.value * PROCESS_SAMPLE.size)
        self._get("ProcessUtilization", samples, byref(count), c_ulonglong(after))
        filled = samples.raw[: count.value * PROCESS_SAMPLE.size]
        return [(pid, sm) for pid, _, sm, *_ in PROCESS_SAMPLE.iter_unpack(filled) if pid]

    def register_for_xids(self) -> None:
        events = self.nvml.handle("nvmlEventSetCreate")
        try:
            request = (self._handle, c_ulonglong(XID_EVENTS), events)
            self.nvml.call("nvmlDeviceRegisterEvents", *request)
        finally:
            self.nvml.call("nvmlEventSetFree", events)

    def is_in_mig_mode(self) -> bool:
        try:
            return self.numbers("MigMode", 2)[0] == 1
        except NvmlError as error:
            if error.is_unavailable:
                return False
            raise

    def mig_instance(self, slot: int) -> Device:
        handle = self.nvml.handle("nvmlDeviceGetMigDeviceHandleByIndex", self._handle, slot)
        return Device(self.nvml, handle)

    def has_gpm(self) -> bool:
        version_and_answer = (c_uint * 2)(1, 0)
        try:
            self.nvml.call("nvmlGpmQueryDeviceSupport", self._handle, version_and_answer)
        except NvmlError as error:
            if error.is_unavailable:
                return False
            raise
        return bool(version_and_answer[1])

    def gpm_sample(self, gpu_instance: int | None = None) -> c_void_p:
        """The caller passes the result to `free_gpm_sample`."""
        sample = self.nvml.handle("nvmlGpmSampleAlloc")
        try:
            if gpu_instance is None:
                self.nvml.call("nvmlGpmSampleGet", self._handle, sample)
            else:
                self.nvml.call("nvmlGpmMigSampleGet", self._handle, gpu_instance, sample)
        except NvmlError:
            self.free_gpm_sample(sample)
            raise
        return sample

    def free_gpm_sample(self, sample: c_void_p) -> None:
        self.nvml.call("nvmlGpmSampleFree", sample)

    def gpm_metrics(self, older: c_void_p, newer: c_void_p) -> dict[str, float]:
        """The means between two samples. A metric that the card lacks is left out."""
        head = GPM_REQUEST.pack(1, len(GPM_METRICS), older.value, newer.value)
        wanted = b"".join(GPM_METRIC.pack(each, 0, 0, 0, 0, 0) for each in GPM_METRICS.values())
        size = GPM_REQUEST.size + GPM_METRIC_SLOTS * GPM_METRIC.size
        request = create_string_buffer(head + wanted, size)
        self.nvml.call("nvmlGpmMetricsGet", request)
        answers = GPM_METRIC.iter_unpack(request.raw[len(head) : len(head) + len(wanted)])
        return {
            name: value for name, (_, status, value, *_) in zip(GPM_METRICS, answers) if not status
        }

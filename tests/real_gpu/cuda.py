"""The calls of the CUDA driver API that the loads make. They come with the driver, not the toolkit.

Names and numbers are those of cuda.h. Use this module only in a child process.
"""

from __future__ import annotations

import ctypes
import uuid
from contextlib import suppress
from ctypes import addressof, byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

from .child import CheckError, note_call

KERNELS = Path(__file__).parent / "kernels"

ERROR_NO_DEVICE = 100
ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
CTX_SCHED_BLOCKING_SYNC = 0x4
JIT_ERROR_LOG_BUFFER = 5
JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6


class CudaError(CheckError):
    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class Cuda:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise CheckError(f"Cannot load the driver's CUDA library. {error}") from None
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object) -> None:
        """ctypes passes a plain number as a C int, so wider arguments need their ctypes type."""
        function = getattr(self._library, name, None)
        if function is None:
            raise CheckError(f"The driver's CUDA library has no {name}.")
        note_call(name)
        status = function(*arguments)
        note_call("")
        if status:
            error_name = c_char_p()
            self._library.cuGetErrorName(status, byref(error_name))
            shown = error_name.value.decode() if error_name.value else f"error {status}"
            raise CudaError(f"{name} gave {shown}.", status)

    def number(self, name: str, *arguments: int) -> int:
        result = c_int()
        self.call(name, byref(result), *arguments)
        return result.value

    def devices(self) -> dict[str, int]:
        """The visible devices by NVML's form of their UUID. This creates no context."""
        found = {}
        for ordinal in range(self.number("cuDeviceGetCount")):
            device = self.number("cuDeviceGet", ordinal)
            raw = ctypes.create_string_buffer(16)
            # For a MIG instance, this first version of the call gives the UUID of its GPU.
            self.call("cuDeviceGetUuid", raw, device)
            found[f"GPU-{uuid.UUID(bytes=raw.raw)}"] = device
        return found


def visible_uuids() -> list[str]:
    try:
        return list(Cuda().devices())
    except CudaError as error:
        if error.code == ERROR_NO_DEVICE:
            return []
        raise


class Context:
    """A context on one GPU, with one buffer in its memory."""

    def __init__(self, gpu_uuid: str, buffer_bytes: int) -> None:
        self._cuda = cuda = Cuda()
        device = cuda.devices().get(gpu_uuid)
        if device is None:
            raise CheckError("CUDA has no device with the UUID that NVML gave.")
        self._device = device
        self._kernels: dict[str, c_void_p] = {}
        self.multiprocessors = cuda.number(
            "cuDeviceGetAttribute", ATTRIBUTE_MULTIPROCESSOR_COUNT, device
        )
        # The flag makes this process sleep while it waits for a kernel. It affects no other.
        with suppress(CheckError):
            cuda.call("cuDevicePrimaryCtxSetFlags_v2", device, CTX_SCHED_BLOCKING_SYNC)
        context = c_void_p()
        cuda.call("cuDevicePrimaryCtxRetain", byref(context), device)
        cuda.call("cuCtxSetCurrent", context)
        self._buffer = c_uint64()
        cuda.call("cuMemAlloc_v2", byref(self._buffer), c_size_t(buffer_bytes))

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(CheckError):
            self._cuda.call("cuDevicePrimaryCtxRelease_v2", self._device)

    def kernel(self, name: str) -> c_void_p:
        """Has the driver compile kernels/NAME.ptx for this GPU, the first time."""
        if name not in self._kernels:
            module, function = c_void_p(), c_void_p()
            log = ctypes.create_string_buffer(2048)
            options = (c_int * 2)(JIT_ERROR_LOG_BUFFER, JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            values = (c_void_p * 2)(addressof(log), len(log))
            ptx = (KERNELS / f"{name}.ptx").read_bytes()
            try:
                self._cuda.call("cuModuleLoadDataEx", byref(module), ptx, 2, options, values)
            except CudaError as error:
                reason = log.value.decode(errors="replace")
                raise CheckError(f"Cannot compile the {name} kernel. {error} {reason}") from None
            self._cuda.call("cuModuleGetFunction", byref(function), module, name.encode())
            self._kernels[name] = function
        return self._kernels[name]

    def write(self, data: bytes) -> None:
        self._cuda.call("cuMemcpyHtoD_v2", self._buffer, data, c_size_t(len(data)))

    def read(self, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        self._cuda.call("cuMemcpyDtoH_v2", data, self._buffer, c_size_t(size))
        return data.raw

    def run(self, kernel: c_void_p, blocks: int, threads: int, offset: int, seconds: float) -> None:
        """Runs a kernel to its end. It writes its record at `offset` in the buffer."""
        record, nanoseconds = c_uint64(self._buffer.value + offset), c_uint64(int(seconds * 1e9))
        parameters = (c_void_p * 2)(addressof(record), addressof(nanoseconds))
        grid, block = (blocks, 1, 1), (threads, 1, 1)
        self._cuda.call("cuLaunchKernel", kernel, *grid, *block, 0, None, parameters, None)
        self._cuda.call("cuCtxSynchronize")

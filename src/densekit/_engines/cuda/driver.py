"""The CUDA driver: a device, its memory, streams, kernels and graphs.

Each call makes the device's primary context current and then restores the caller's, so other
libraries in the process are not disturbed.
"""

import ctypes
import os
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.bindings import driver as cu

from densekit._engines.base import DeviceError, too_large
from densekit._engines.cuda import jit, lookup
from densekit._engines.cuda.pinned import Pinned
from densekit._engines.cuda.tuning import THREADS
from densekit._engines.forks import freed_in_child
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._engines.cuda.blas import Blas

_OLDEST_DRIVER, _OLDEST_ARCH = 13000, 75
_devices: dict[int, "Device"] = {}
_opening = freed_in_child(threading.Lock())
#: The process that has started CUDA, or is starting it.
_starter: int | None = None
_FORKED = (
    "CUDA was started before this process was forked, and cannot be used in it. "
    'Start worker processes with the "spawn" method.'
)


def _checked(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        kind = MemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else DeviceError
        raise kind(f"{function.__name__} failed with {status.name}.")
    return results[0] if len(results) == 1 else results


def _launch_config(blocks: int, shared_bytes: int, stream: Any, lanes: int = 1) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.blockDimX = blocks, lanes, THREADS
    config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    return config


def _check_process() -> None:
    """Comes before any call of the driver, whose own locks a forked child may wait on for ever."""
    if _starter is not None and os.getpid() != _starter:
        raise DeviceError(_FORKED)


def _start() -> None:
    global _starter
    _check_process()
    before, _starter = _starter, os.getpid()
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError as error:
        _starter = before
        raise DeviceError("no NVIDIA driver is installed.") from error
    if status == cu.CUresult.CUDA_SUCCESS:
        return
    _starter = before
    reason = f"the NVIDIA driver found no usable GPU: cuInit failed with {status.name}."
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:  # another library may have started it
        reason += f" Most likely, {_FORKED}"
    raise DeviceError(reason)


def device_count() -> int:
    """The number of GPUs. Raises `DeviceError`, with the reason, if none can be used."""
    _start()
    if (version := _checked(cu.cuDriverGetVersion)) < _OLDEST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, but "
            "densekit needs 13.0 (driver 580 or later)."
        )
    return int(_checked(cu.cuDeviceGetCount))


def has_started() -> bool:
    """Whether this process has already paid for starting CUDA."""
    return any(device.started for device in list(_devices.values()))


def get_device(ordinal: int) -> "Device":
    _check_process()
    with _opening:
        if ordinal not in _devices:
            if ordinal >= (count := device_count()):
                raise DeviceError(f"there is no GPU {ordinal}: this machine has {count}.")
            _devices[ordinal] = Device(ordinal)
        return _devices[ordinal]


class Device:
    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._handle = _checked(cu.cuDeviceGet, ordinal)
        self._process = os.getpid()
        self._kernels: dict[tuple[str, str], Any] = {}
        self.name: str = _checked(cu.cuDeviceGetName, 128, self._handle).split(b"\0")[0].decode()
        self.total_bytes: int = _checked(cu.cuDeviceTotalMem, self._handle)
        major, minor = (
            self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
        )
        self.arch = 10 * major + minor
        self.sms = self._attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        #: What densekit holds now, and the most that it has held.
        self.allocated_bytes = self.peak_bytes = 0
        if self.arch < _OLDEST_ARCH:
            raise DeviceError(
                f"{self.name} has compute capability {major}.{minor}, but densekit needs 7.5."
            )

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_checked(cu.cuDeviceGetAttribute, attribute, self._handle))

    @cached_property
    def _context(self) -> Any:
        return _checked(cu.cuDevicePrimaryCtxRetain, self._handle)

    @property
    def identity(self) -> bytes:
        """The same in every process, whatever number it has there."""
        return bytes(_checked(cu.cuDeviceGetUuid, self._handle).bytes)

    @property
    def started(self) -> bool:
        return "_context" in vars(self) and os.getpid() == self._process

    @cached_property
    def blas(self) -> "Blas":
        """The device's one cuBLASLt handle. The library is loaded on first use."""
        from densekit._engines.cuda.blas import Blas

        return Blas(self)

    @cached_property
    def sigmoid_texture(self) -> int:
        """A texture object that interpolates in `lookup`'s table. It is never freed."""
        table, layout = lookup.sigmoid_table(), cu.CUDA_ARRAY_DESCRIPTOR()
        layout.Width, layout.Height, layout.NumChannels = len(table), 0, 1
        layout.Format = cu.CUarray_format.CU_AD_FORMAT_FLOAT
        array = self.call(cu.cuArrayCreate, layout)
        self.call(cu.cuMemcpyHtoA, array, 0, table.ctypes.data, table.nbytes)
        self.wait_for(0)  # our streams do not wait for that copy's
        resource, reading = cu.CUDA_RESOURCE_DESC(), cu.CUDA_TEXTURE_DESC()
        resource.resType, resource.res.array.hArray = (
            cu.CUresourcetype.CU_RESOURCE_TYPE_ARRAY,
            array,
        )
        reading.addressMode = [cu.CUaddress_mode.CU_TR_ADDRESS_MODE_CLAMP] * 3
        reading.filterMode = cu.CUfilter_mode.CU_TR_FILTER_MODE_LINEAR
        return int(self.call(cu.cuTexObjectCreate, resource, reading, None))

    @contextmanager
    def current(self) -> Iterator[None]:
        _check_process()
        _checked(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self.is_current():
            return _checked(function, *arguments)
        with self.current():
            return _checked(function, *arguments)

    def is_current(self) -> bool:
        _check_process()
        status, context = cu.cuCtxGetCurrent()
        return not status and int(context) == int(self._context)

    def releaser(self, owner: object, release: Callable[[], object]) -> Callable[[], object]:
        """A function that calls `release` once: when it is called, or when `owner` is dropped."""

        def run() -> None:
            if os.getpid() == self._process:
                with self.current():
                    release()

        finalizer = weakref.finalize(owner, run)
        finalizer.atexit = False
        return finalizer

    def wait_for(self, stream: Any) -> None:
        """Waits for a raw stream, which may be another library's."""
        self.call(cu.cuStreamSynchronize, stream)

    def free_bytes(self) -> int:
        return int(self.call(cu.cuMemGetInfo)[0])

    def allocate(self, size: int, purpose: str) -> "Allocation":
        return Allocation(self, size, purpose)

    def pinned(self, size: int) -> Pinned:
        return Pinned(self, size)

    def stream(self) -> "Stream":
        return Stream(self)

    def kernels(self, wanted: Sequence[tuple[str, str, int]]) -> list[Any]:
        """A kernel for each (source, name, shared bytes). New ones compile in parallel."""
        _check_process()
        missing = [entry for entry in wanted if entry[:2] not in self._kernels]
        if missing:
            with ThreadPoolExecutor(jit.compile_threads()) as pool:
                cubins = list(pool.map(lambda entry: jit.cubin(entry[0], self.arch), missing))
            for (source, name, shared_bytes), code in zip(missing, cubins, strict=True):
                self._kernels[source, name] = self._load(code, name, shared_bytes)
        return [self._kernels[entry[:2]] for entry in wanted]

    def capacity(self, kernel: Any, cluster: int, shared_bytes: int) -> int:
        """How many of a kernel's blocks, or of its clusters of several, run at once."""
        if cluster > 1:
            config = _launch_config(cluster, shared_bytes, 0)
            return int(self.call(cu.cuOccupancyMaxActiveClusters, kernel, config))
        each = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
        return self.sms * int(self.call(each, kernel, THREADS, shared_bytes))

    def launcher(
        self, kernel: Any, blocks: int, shared_bytes: int, pointers: int, numbers: Sequence[int]
    ) -> Callable[..., None]:
        """A function of a raw stream and that many addresses, which launches `kernel` at once.

        The kernel's one argument is a struct of the addresses and then `numbers`, in 64 bits each.
        """
        argument = (ctypes.c_int64 * (pointers + len(numbers)))(*[0] * pointers, *numbers)
        table, config = ctypes.pointer(argument), _launch_config(blocks, shared_bytes, 0)
        write, lock = struct.Struct(f"={pointers}Q").pack_into, threading.Lock()
        start, address_of, last_stream = cu.cuLaunchKernelEx, ctypes.addressof, 0

        def launch(stream: int, *addresses: int) -> None:
            nonlocal last_stream
            _check_process()
            with lock:
                write(argument, 0, *addresses)
                if stream != last_stream:
                    config.hStream = last_stream = stream
                # The driver refuses a kernel outside its own context, which is seldom the case.
                if start(config, kernel, address_of(table), 0)[0]:
                    self.call(start, config, kernel, address_of(table), 0)

        return launch

    def _load(self, code: bytes, name: str, shared_bytes: int) -> Any:
        kernel = self.call(
            cu.cuModuleGetFunction, self.call(cu.cuModuleLoadData, code), name.encode()
        )
        attribute = cu.CUfunction_attribute
        limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call(cu.cuFuncSetAttribute, kernel, limit, shared_bytes)
        # Two kernels can share an SM only if they divide its cache and shared memory alike.
        carveout = attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        self.call(cu.cuFuncSetAttribute, kernel, carveout, 100)
        return kernel


class Allocation:
    """Device memory, which is freed when this is closed or dropped."""

    def __init__(self, device: Device, size: int, purpose: str) -> None:
        try:
            pointer = int(device.call(cu.cuMemAlloc, max(size, 1)))
        except MemoryError:
            raise too_large(purpose, size, device.free_bytes(), device.name) from None
        self.pointer, self.size = pointer, size
        device.allocated_bytes += size
        device.peak_bytes = max(device.peak_bytes, device.allocated_bytes)

        def free() -> None:
            cu.cuMemFree(pointer)
            device.allocated_bytes -= size

        self.close = device.releaser(self, free)


class Stream:
    """Work in order. Host arrays may be reused as soon as a copy returns."""

    def __init__(self, device: Device) -> None:
        self.device = device
        handle = device.call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self.handle = handle
        self.close = device.releaser(self, lambda: cu.cuStreamDestroy(handle))

    def upload(self, pointer: int, array: Array) -> None:
        array = np.ascontiguousarray(array)
        if array.nbytes:
            self.device.call(
                cu.cuMemcpyHtoDAsync, pointer, array.ctypes.data, array.nbytes, self.handle
            )

    def download(self, array: Array, pointer: int) -> Array:
        """Fills a contiguous array, once the work before has finished."""
        if array.nbytes:
            self.device.call(
                cu.cuMemcpyDtoHAsync, array.ctypes.data, pointer, array.nbytes, self.handle
            )
        self.synchronize()
        return array

    def fill(self, pointer: int, size: int, byte: int = 0) -> None:
        if size:
            self.device.call(cu.cuMemsetD8Async, pointer, byte, size, self.handle)

    def synchronize(self) -> None:
        self.device.wait_for(self.handle)

    def mark(self) -> "Mark":
        return Mark(self)

    def launch(
        self,
        kernel: Any,
        blocks: int,
        shared_bytes: int,
        argument: bytes,
        *,
        overlap: bool = False,
        together: bool = False,
        lanes: int = 1,
    ) -> None:
        """Runs a kernel of one struct argument.

        With `overlap`, it starts before the last one has ended. With `together`, it starts only
        when all its blocks can run at once.
        """
        config = _launch_config(blocks, shared_bytes, self.handle, lanes)
        if overlap:
            early = cu.CUlaunchAttribute()
            early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        elif together:
            whole = cu.CUlaunchAttribute()
            whole.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            whole.value.cooperative = 1
            config.attrs, config.numAttrs = [whole], 1
        pointers = (ctypes.c_char_p * 1)(argument)
        self.device.call(cu.cuLaunchKernelEx, config, kernel, ctypes.addressof(pointers), 0)

    def capture(self, enqueue: Callable[[], None]) -> "Graph":
        """Records the work that `enqueue` puts on this stream, without running it."""
        # In a stricter mode, the garbage collector freeing another model would end the capture.
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self.device.call(cu.cuStreamBeginCapture, self.handle, mode)
        try:
            enqueue()
        finally:
            recording = self.device.call(cu.cuStreamEndCapture, self.handle)
        try:
            return Graph(self, self.device.call(cu.cuGraphInstantiate, recording, 0))
        finally:
            self.device.call(cu.cuGraphDestroy, recording)


class Mark:
    """The end of the work that a stream has been given so far."""

    def __init__(self, stream: Stream) -> None:
        self._device = device = stream.device
        untimed = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        self._event = event = device.call(cu.cuEventCreate, untimed)
        device.releaser(self, lambda: cu.cuEventDestroy(event))
        device.call(cu.cuEventRecord, event, stream.handle)

    def synchronize(self) -> None:
        self._device.call(cu.cuEventSynchronize, self._event)


class Graph:
    def __init__(self, stream: Stream, handle: Any) -> None:
        self._stream, self._handle = stream, handle
        self.close = stream.device.releaser(self, lambda: cu.cuGraphExecDestroy(handle))

    def launch(self) -> None:
        self._stream.device.call(cu.cuGraphLaunch, self._handle, self._stream.handle)

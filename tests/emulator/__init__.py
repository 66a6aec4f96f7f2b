"""A stand-in for `driver.Device` that runs the real kernels on the CPU.

It checks their indexing, barriers and copies where there is no GPU. It is no substitute for
`make test-gpu`: PTX, the driver and cuBLAS are imitated here, not run.
"""

import ctypes
import platform
import re
import shutil
import struct
import subprocess
import threading
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import densekit
from densekit._engines.cuda.lookup import sigmoid_table

HERE = Path(__file__).parent
NATIVE = Path(densekit.__file__).parent / "_native"
COMPILER = shutil.which("g++")
USABLE = bool(COMPILER) and (platform.system(), platform.machine()) == ("Linux", "x86_64")
#: All streams share one queue of kernels.
_RUNTIME = threading.RLock()


def _alone(work):
    with _RUNTIME:
        work()


def _compile(*arguments):
    common = ["-std=c++17", "-fPIC", "-pipe", "-w", "-fno-gnu-unique", "-fno-strict-aliasing"]
    folders = [f"-I{HERE}", f"-I{NATIVE}"]
    subprocess.run([COMPILER, *arguments, *common, *folders], check=True)


def memory(pointer, count, dtype=np.uint8):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(pointer), dtype)


class Device:
    ordinal, name, arch, shared_bytes = 0, "the emulator", 90, 227 << 10
    identity = b"the one that all processes share"
    sms = 4  # so that small shapes get the tiles of large ones

    def __init__(self, folder):
        self.folder = folder
        self.allocated_bytes = self.peak_bytes = 0
        self.blas = SimpleNamespace(prepare=Matmul, prepare_stacked=partial(StackedMatmul, self))
        self._kernels = {}
        self._table = np.insert(sigmoid_table(), 0, len(sigmoid_table()))
        self.sigmoid_texture = self._table.ctypes.data
        self.runtime = self._build(HERE / "runtime.cpp", "-O2", mode=ctypes.RTLD_GLOBAL)
        self.runtime.synchronize.restype = ctypes.c_char_p
        (folder / "cuda").mkdir()  # g++ looks here first, for the header in its parsed form
        _compile("-x", "c++-header", NATIVE / "cuda/jobs.cuh", "-o", folder / "cuda/jobs.cuh.gch")

    def _build(self, source, *flags, mode=ctypes.RTLD_LOCAL):
        library = self.folder / f"{source.stem}.so"
        _compile("-shared", *flags, source, "-o", library)
        return ctypes.CDLL(str(library), mode)

    def kernels(self, wanted):
        missing = [entry[:2] for entry in wanted if entry[:2] not in self._kernels]
        if missing:
            lines = list(dict.fromkeys(source.split("\n", 1)[0] for source, _ in missing))
            for i, (source, name) in enumerate(missing):
                body = source.split("\n", 1)[1]
                kernel = f"k{i}::phase{i}" if name == "phase" else name
                body = body.replace("_KERNEL(phase", f"_KERNEL(phase{i}")
                lines += [f"namespace k{i} {{ {body} }}"]
                lines += [
                    f'extern "C" void entry{i}(const void *a) {{ call_kernel({kernel}, a); }}'
                ]
            path = self.folder / f"kernels{len(self._kernels)}.cpp"
            path.write_text("\n".join(lines))
            library = self._build(path, "-Wl,-Bsymbolic")
            for i, key in enumerate(missing):
                cluster = re.search(r"__cluster_dims__\((\d+)", key[0])
                self._kernels[key] = library[f"entry{i}"], int(cluster[1]) if cluster else 1
        return [self._kernels[entry[:2]] for entry in wanted]

    def launcher(self, kernel, blocks, shared_bytes, pointers, numbers):
        def launch(stream, *addresses):
            argument = struct.pack(f"={pointers}Q{len(numbers)}q", *addresses, *numbers)
            Stream(self).launch(kernel, blocks, shared_bytes, argument)

        return launch

    def capacity(self, kernel, cluster, shared_bytes):
        return max(2, self.sms // 10)

    def free_bytes(self):
        return (1 << 30) - self.allocated_bytes

    def allocate(self, size, purpose):
        return Allocation(self, size)

    def pinned(self, size):
        return SimpleNamespace(bytes=np.full(size, 0xFF, np.uint8), close=lambda: None)

    def stream(self):
        return Stream(self)


class Allocation:
    def __init__(self, device, size):
        held = [np.full(size + 256, 0xFF, np.uint8)]
        self.pointer, self.size = -(-held[0].ctypes.data // 256) * 256, size
        device.allocated_bytes += size
        device.peak_bytes = max(device.peak_bytes, device.allocated_bytes)

        def free():
            held.clear()
            device.allocated_bytes -= size

        self.close = weakref.finalize(self, free)


class Stream:
    handle = 0

    def __init__(self, device):
        self.device = device
        self._recording = None

    def synchronize(self):
        with _RUNTIME:
            fault = self.device.runtime.synchronize()
        assert not fault, fault

    close = synchronize

    def mark(self):
        return self

    def upload(self, pointer, array):
        self.synchronize()
        memory(pointer, array.size, array.dtype)[:] = array.ravel()

    def download(self, array, pointer):
        self.synchronize()
        array[...] = memory(pointer, array.size, array.dtype).reshape(array.shape)
        return array

    def fill(self, pointer, size, byte=0):
        self.upload(pointer, np.full(size, byte, np.uint8))

    def enqueue(self, work):
        if self._recording is None:
            _alone(work)
        else:
            self._recording.append(work)

    def launch(
        self, kernel, blocks, shared_bytes, argument, *, overlap=False, together=False, lanes=1
    ):
        sizes = blocks, lanes, shared_bytes
        run = self.device.runtime.launch
        self.enqueue(lambda: run(*kernel, *sizes, argument, len(argument), overlap))

    def capture(self, enqueue):
        self._recording = recorded = []
        enqueue()
        self._recording = None
        return SimpleNamespace(launch=lambda: [*map(_alone, recorded)], close=recorded.clear)


class Matmul:
    def __init__(self, product, precision, workspace):
        self.p = product
        self.real = np.float64 if precision == "float64" else np.float32
        self.operand = {"bf16": np.uint16, "fp16": np.float16}.get(precision, self.real)

    def close(self):
        self.p = None

    def run(self, stream, a, b, out, biases, workspace):
        p = self.p
        out_type = self.real if p.out.exact else self.operand

        def matrix(pointer, rows, columns, ld, dtype):
            flat = memory(pointer, (rows - 1) * ld + columns, dtype)
            strides = ld * flat.itemsize, flat.itemsize
            return np.lib.stride_tricks.as_strided(flat, (rows, columns), strides)

        def read(*where):
            values = matrix(*where)
            if values.dtype == np.uint16:
                return (values.astype(np.uint32) << 16).view(np.float32)
            return values.astype(self.real)

        def operand(pointer, extent, view, k_major):
            if k_major:
                return read(pointer, extent, p.k, view.ld, self.operand)
            return read(pointer, p.k, extent, view.ld, self.operand).T

        @np.errstate(all="ignore")
        def work():
            stream.synchronize()
            sums = operand(a, p.m, p.a, p.a_k_major) @ operand(b, p.n, p.b, p.b_k_major).T
            if biases:
                sums += read(biases, 1, p.n, p.n, out_type)
            sums = np.maximum(sums, 0) if p.relu else sums
            if out_type is np.uint16:
                sums = (sums.view(np.uint32) + 0x8000) >> 16
            matrix(out, p.m, p.n, p.out.ld, out_type)[:] = sums

        stream.enqueue(work)


class StackedMatmul:
    """Reads each stack as cuBLAS does: by its `ld`, its orientation and its matrices' spacing."""

    workspace_bytes = 512

    def __init__(self, device, call):
        self.device, self.call = device, call

    @staticmethod
    def _array(pointer, stack):
        dtype = np.dtype(np.uint16 if stack.dtype == "bfloat16" else stack.dtype)
        assert pointer % stack.alignment == 0
        shape = stack.matrices.size, stack.rows.size, stack.columns.size
        steps = stack.matrices.stride, *((stack.ld, 1) if stack.by_rows else (1, stack.ld))
        assert stack.ld >= shape[2 if stack.by_rows else 1]
        assert stack.matrices.stride >= 0
        strides = [step * dtype.itemsize for step in steps]
        return np.lib.stride_tricks.as_strided(memory(pointer, 1, dtype), shape, strides)

    @staticmethod
    def _widened(values):
        if values.dtype == np.uint16:
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float64)

    @np.errstate(all="ignore")
    def run(self, stream, a, b, bias, out, workspace):
        Stream(self.device).synchronize()
        call, result = self.call, self._array(out, self.call.out)
        assert call.out.by_rows
        memory(workspace, self.workspace_bytes)[:] = 0xFF
        sums = self._widened(self._array(a, call.a)) @ self._widened(self._array(b, call.b))
        if call.bias:
            sums += self._widened(memory(bias, sums.shape[-1], result.dtype))
        sums = np.maximum(sums, 0) if call.relu else sums
        if result.dtype == np.uint16:
            sums = (sums.astype(np.float32).view(np.uint32) + 0x8000) >> 16
        result[:] = sums

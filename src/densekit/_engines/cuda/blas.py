"""cuBLASLt, for large products and for float64."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from nvmath.bindings import cublas, cublasLt

from densekit._engines.base import DeviceError
from densekit._engines.cuda import jobs
from densekit._engines.cuda.ops.problem import ALIGNMENT
from densekit._engines.cuda.ops.stacks import Stack
from densekit._engines.cuda.ops.steps import LibraryCall

if TYPE_CHECKING:
    from densekit._engines.cuda.driver import Device, Stream

_FLOAT32, _FLOAT64, _FP16, _BF16 = 0, 1, 2, 14  # cudaDataType
# For each precision: the operands' type, the type of sums, and how to multiply.
_TYPES = {
    "float64": (_FLOAT64, _FLOAT64, cublas.ComputeType.COMPUTE_64F),
    "float32": (_FLOAT32, _FLOAT32, cublas.ComputeType.COMPUTE_32F),
    "tf32": (_FLOAT32, _FLOAT32, cublas.ComputeType.COMPUTE_32F_FAST_TF32),
    "bf16": (_BF16, _FLOAT32, cublas.ComputeType.COMPUTE_32F),
    "fp16": (_FP16, _FLOAT32, cublas.ComputeType.COMPUTE_32F),
}
_ALIGNMENT = 32  # what padding guarantees for every matrix
_ELEMENTS = {"float64": _FLOAT64, "float32": _FLOAT32, "bfloat16": _BF16, "float16": _FP16}
_MOST_WORKSPACE = 32 << 20


def _describe(description: int, name: str, value: int) -> None:
    attribute = cublasLt.MatmulDescAttribute[name]
    held = np.array(value, cublasLt.get_matmul_desc_attribute_dtype(attribute))
    cublasLt.matmul_desc_set_attribute(description, attribute, held.ctypes.data, held.nbytes)


class Blas:
    def __init__(self, device: "Device") -> None:
        self.device = device
        with self.calling():
            self.handle = cublasLt.create()

    @contextmanager
    def calling(self) -> Iterator[None]:
        try:
            with self.device.current():
                yield
        except (cublasLt.cuBLASLtError, RuntimeError) as error:
            raise DeviceError(f"cuBLAS failed: {error}") from error

    def prepare(self, product: jobs.LibraryProduct, precision: str, workspace: int) -> "Matmul":
        return Matmul(self, product, precision, workspace)

    def prepare_stacked(self, call: LibraryCall) -> "StackedMatmul":
        return StackedMatmul(self, call)

    def search(
        self,
        description: int,
        layouts: Sequence[int],
        alignments: Sequence[int],
        workspace: int,
        shape: tuple[int, int, int],
    ) -> Any:
        """The first algorithm that cuBLAS suggests, given its two operands and its result."""
        pairs = zip("ABCD", (*alignments, alignments[-1]), strict=True)
        wishes = {f"MIN_ALIGNMENT_{matrix}_BYTES": alignment for matrix, alignment in pairs}
        wishes["MAX_WORKSPACE_BYTES"] = workspace
        wishes["REDUCTION_SCHEME_MASK"] = cublasLt.ReductionScheme.COMPUTE_TYPE
        found, count = cublasLt.MatmulHeuristicResult(), np.zeros(1, np.int32)
        preference = cublasLt.matmul_preference_create()
        try:
            for name, value in wishes.items():
                attribute = cublasLt.MatmulPreferenceAttribute[name]
                held = np.array(value, cublasLt.get_matmul_preference_attribute_dtype(attribute))
                cublasLt.matmul_preference_set_attribute(
                    preference, attribute, held.ctypes.data, held.nbytes
                )
            problem = description, *layouts, layouts[-1]
            cublasLt.matmul_algo_get_heuristic(
                self.handle, *problem, preference, 1, found.ptr, count.ctypes.data
            )
        finally:
            cublasLt.matmul_preference_destroy(preference)
        if not count[0]:
            m, n, k = shape
            raise RuntimeError(f"no algorithm for a {m} x {k} by {k} x {n} product.")
        return found


class Matmul:
    """One product, with the first algorithm that cuBLAS suggests, so that runs repeat exactly.

    cuBLAS is column-major, so it is asked for the transpose: B's transpose times A's.
    """

    def __init__(self, blas: Blas, p: jobs.LibraryProduct, precision: str, workspace: int) -> None:
        self._blas, self._workspace_bytes = blas, workspace
        operand, real, compute = _TYPES[precision]
        self._scalars = np.array([1, 0], np.float64 if real == _FLOAT64 else np.float32)
        cleanup = ExitStack()
        self.close = blas.device.releaser(self, cleanup.close)

        def layout(kind: int, contiguous: int, strided: int, view: jobs.View) -> int:
            handle: int = cublasLt.matrix_layout_create(kind, contiguous, strided, view.ld)
            cleanup.callback(cublasLt.matrix_layout_destroy, handle)
            return handle

        with blas.calling():
            self._b = layout(operand, *((p.k, p.n) if p.b_k_major else (p.n, p.k)), p.b)
            self._a = layout(operand, *((p.k, p.m) if p.a_k_major else (p.m, p.k)), p.a)
            self._out = layout(real if p.out.exact else operand, p.n, p.m, p.out)
            self._description = cublasLt.matmul_desc_create(compute, real)
            cleanup.callback(cublasLt.matmul_desc_destroy, self._description)
            self._describe("TRANSA", p.b_k_major)
            self._describe("TRANSB", not p.a_k_major)
            if p.biases is not None:
                self._describe("EPILOGUE", cublasLt.Epilogue["RELU_BIAS" if p.relu else "BIAS"])
                self._describe("BIAS_POINTER", _ALIGNMENT)  # the search reads only its alignment
            layouts = self._b, self._a, self._out
            self._algorithm = blas.search(
                self._description, layouts, [_ALIGNMENT] * 3, workspace, (p.m, p.n, p.k)
            )

    def _describe(self, name: str, value: int) -> None:
        _describe(self._description, name, value)

    def run(self, stream: "Stream", a: int, b: int, out: int, biases: int, workspace: int) -> None:
        one = self._scalars.ctypes.data
        zero = one + self._scalars.itemsize
        with self._blas.calling():
            if biases:
                self._describe("BIAS_POINTER", biases)
            # The algorithm is the first field of a search's result.
            cublasLt.matmul(
                *(self._blas.handle, self._description, one, b, self._b, a, self._a, zero),
                *(out, self._out, out, self._out, self._algorithm.ptr),
                *(workspace, self._workspace_bytes, int(stream.handle)),
            )


class StackedMatmul:
    """A product of stacks of matrices, on any stream. Like `Matmul`, it asks for the transpose."""

    def __init__(self, blas: Blas, call: LibraryCall) -> None:
        a, b, out = call.a, call.b, call.out
        _, real, compute = _TYPES[call.precision]
        self._blas, self._lock = blas, threading.Lock()
        self._scalars = np.array([1, 0], np.float64 if real == _FLOAT64 else np.float32)
        self._one, self._zero = self._scalars.ctypes.data, self._scalars[1:].ctypes.data
        self._has_bias, self._bias = call.bias is not None, np.zeros(1, np.uint64)
        self._bias_field = cublasLt.MatmulDescAttribute.BIAS_POINTER, self._bias.ctypes.data, 8
        cleanup = ExitStack()
        blas.device.releaser(self, cleanup.close)
        with blas.calling():
            self._description = description = cublasLt.matmul_desc_create(compute, real)
            cleanup.callback(cublasLt.matmul_desc_destroy, description)
            _describe(description, "TRANSA", not b.by_rows)
            _describe(description, "TRANSB", not a.by_rows)
            if call.bias:
                epilogue = cublasLt.Epilogue["RELU_BIAS" if call.relu else "BIAS"]
                _describe(description, "EPILOGUE", epilogue)
                _describe(description, "BIAS_POINTER", ALIGNMENT)
            self._layouts = [self._layout(stack, cleanup) for stack in (b, a, out)]
            self._found = blas.search(
                description,
                self._layouts,
                [stack.alignment for stack in (b, a, out)],
                _MOST_WORKSPACE,
                (a.rows.size, b.columns.size, a.columns.size),
            )
        self._algorithm = self._found.ptr
        self.workspace_bytes = int(self._found.workspace_size)

    @staticmethod
    def _layout(stack: Stack, cleanup: ExitStack) -> int:
        sizes = stack.columns.size, stack.rows.size
        handle: int = cublasLt.matrix_layout_create(
            _ELEMENTS[stack.dtype], *(sizes if stack.by_rows else sizes[::-1]), stack.ld
        )
        cleanup.callback(cublasLt.matrix_layout_destroy, handle)
        for name, value in zip(
            ("BATCH_COUNT", "STRIDED_BATCH_OFFSET"), stack.matrices, strict=True
        ):
            attribute = cublasLt.MatrixLayoutAttribute[name]
            held = np.array(value, cublasLt.get_matrix_layout_attribute_dtype(attribute))
            cublasLt.matrix_layout_set_attribute(handle, attribute, held.ctypes.data, held.nbytes)
        return handle

    def run(self, stream: int, a: int, b: int, bias: int, out: int, workspace: int = 0) -> None:
        if not self._blas.device.is_current():
            with self._blas.device.current():
                return self.run(stream, a, b, bias, out, workspace)
        b_layout, a_layout, out_layout = self._layouts
        try:
            with self._lock:  # the bias's address is part of the description, which threads share
                if self._has_bias:
                    self._bias[0] = bias
                    cublasLt.matmul_desc_set_attribute(self._description, *self._bias_field)
                cublasLt.matmul(
                    *(self._blas.handle, self._description, self._one, b, b_layout, a, a_layout),
                    *(self._zero, out, out_layout, out, out_layout, self._algorithm),
                    *(workspace, self.workspace_bytes, stream),
                )
        except cublasLt.cuBLASLtError as error:
            raise DeviceError(f"cuBLAS failed: {error}") from error
        return None

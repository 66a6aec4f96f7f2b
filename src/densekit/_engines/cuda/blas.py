"""cuBLASLt, for large products and for float64."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from nvmath.bindings import cublas, cublasLt

from densekit._engines.base import DeviceError
from densekit._engines.cuda import jobs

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
            self._algorithm = self._search(p)

    def _describe(self, name: str, value: int) -> None:
        attribute = cublasLt.MatmulDescAttribute[name]
        held = np.array(value, cublasLt.get_matmul_desc_attribute_dtype(attribute))
        cublasLt.matmul_desc_set_attribute(
            self._description, attribute, held.ctypes.data, held.nbytes
        )

    def _search(self, p: jobs.LibraryProduct) -> Any:
        wishes = {f"MIN_ALIGNMENT_{matrix}_BYTES": _ALIGNMENT for matrix in "ABCD"}
        wishes["MAX_WORKSPACE_BYTES"] = self._workspace_bytes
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
            problem = self._description, self._b, self._a, self._out, self._out
            cublasLt.matmul_algo_get_heuristic(
                self._blas.handle, *problem, preference, 1, found.ptr, count.ctypes.data
            )
        finally:
            cublasLt.matmul_preference_destroy(preference)
        if not count[0]:
            raise RuntimeError(f"no algorithm for a {p.m} x {p.k} by {p.k} x {p.n} product.")
        return found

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

"""The CUDA engine. Only `driver`, `jit`, `blas` and `dlpack` import NVIDIA's packages."""

"""Host memory that the GPU reads directly, so that a copy from it runs beside kernels."""

import ctypes
from typing import TYPE_CHECKING

import numpy as np
from cuda.bindings import driver as cu

if TYPE_CHECKING:
    from densekit._engines.cuda.driver import Device


class Pinned:
    """After an upload from `bytes`, wait for its stream before changing them."""

    def __init__(self, device: "Device", size: int) -> None:
        pointer = int(device.call(cu.cuMemHostAlloc, size, 0))
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(pointer))
        self.close = device.releaser(self, lambda: cu.cuMemFreeHost(pointer))

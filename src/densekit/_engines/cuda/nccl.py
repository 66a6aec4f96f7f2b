"""Sums arrays across GPUs by NCCL. No other file calls it."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from densekit._engines.base import DeviceError
from densekit._engines.ranks import Ranks

if TYPE_CHECKING:
    from densekit._engines.cuda.driver import Device, Stream


def is_installed() -> bool:
    return find_spec("nccl") is not None


class Link:
    """A communicator of all the ranks, each of which must have a GPU of its own."""

    def __init__(self, ranks: Ranks, device: "Device") -> None:
        from nccl.bindings import nccl

        self._nccl, self._device = nccl, device
        name = ranks.first(bytes(self._call(nccl.get_unique_id)) if ranks.rank == 0 else b"")
        place = ranks.size, ranks.rank
        self._comm = self._call(nccl.comm_init_rank_scalable, *place, 1, bytearray(name), 0)

    def _call(self, function: Any, *arguments: Any) -> Any:
        try:
            with self._device.current():
                return function(*arguments)
        except (self._nccl.NCCLError, RuntimeError) as error:
            raise DeviceError(f"NCCL failed: {error}") from error

    def add_up(self, pointer: int, count: int, dtype: np.dtype[Any], stream: "Stream") -> None:
        """In place, in the stream's order."""
        nccl = self._nccl
        kind = nccl.DataType.Float64 if dtype == np.float64 else nccl.DataType.Float32
        how = int(kind), int(nccl.RedOp.Sum), self._comm, int(stream.handle)
        self._call(nccl.all_reduce, pointer, pointer, count, *how)

    def close(self) -> None:
        self._call(self._nccl.comm_destroy, self._comm)

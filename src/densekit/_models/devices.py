"""Which engine a model runs on, and the one that it keeps between calls."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from densekit._engines import ranks, select
from densekit._engines.base import Engine
from densekit._engines.forks import freed_in_child
from densekit._plan.inputs import Dataset, DeviceArray, Order, Settings, State
from densekit._plan.network import Architecture
from densekit._plan.primitives import Plan
from densekit._typing import Array

_HELD_BYTES = 32 << 20


class EngineKeeper:
    """Keeps a GPU's buffers and graphs for the next `predict` or `partial_fit`.

    They are freed when it is closed or dropped. Threads take turns on a GPU; on the CPU each call
    has an engine of its own.
    """

    def __init__(self) -> None:
        self._lock, self._process = freed_in_child(threading.RLock()), os.getpid()
        self._key: tuple[Architecture, str, str] | None = None
        self._engine: Engine | None = None
        #: A copy of the parameters that the engine holds, if it has only predicted since.
        self._held: bytearray | None = None
        #: The name of the engine that was last handed out.
        self.last_used: str | None = None

    @contextmanager
    def using(self, network: Architecture, device: str, precision: str) -> Iterator[Engine]:
        key = network, device, precision
        if not device.startswith("cuda"):
            engine = select.open_engine(*key)
            self.last_used = engine.name
            yield engine
            return
        with self._lock:
            if self._engine is None or key != self._key:
                self.close()
                self._engine, self._key = select.open_engine(*key), key
                self._process = os.getpid()
            self.last_used, self._held = self._engine.name, None
            try:
                yield self._engine
            except BaseException:
                self.close()
                raise

    @contextmanager
    def predicting(
        self, network: Architecture, parameters: Array, device: str, precision: str, *, keeps: bool
    ) -> Iterator[tuple[Engine, Callable[[], bool]]]:
        """An engine, and a function that brings its parameters up to date.

        If it `keeps` them, a GPU has those of the last prediction. The function then writes only if
        they have changed since, and says whether it did.
        """
        keeps = keeps and device.startswith("cuda") and parameters.nbytes <= _HELD_BYTES
        with self._lock if keeps else nullcontext():
            held = self._held if keeps and self._key == (network, device, precision) else None
            with self.using(network, device, precision) as engine:

                def write() -> bool:
                    engine.write(State.fresh(parameters[None]))
                    if keeps:
                        self._held = bytearray(parameters.data)
                    return True

                if held is None:
                    write()
                else:
                    self._held = held
                yield engine, lambda: held is not None and held != parameters.data and write()

    def close(self) -> None:
        with self._lock:
            engine, self._engine, self._held = self._engine, None, None
            if engine is not None and os.getpid() == self._process:  # or else it is the parent's
                engine.close()


def forward_beside(
    engine: Engine,
    plan: Plan,
    data: Dataset,
    order: Order,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    settings: Settings | None = None,
) -> Any:
    """A plan's output in that shape and type, on the device of the data."""
    if isinstance(X := data.X, DeviceArray) and engine.dtype == dtype:
        pointer, export = X.allocate_like(shape, dtype)
        engine.forward_into(pointer, plan, data, order, settings)
        return export()
    result = engine.forward(plan, data, order, settings).astype(dtype, copy=False).reshape(shape)
    return X.upload_like(result) if isinstance(X, DeviceArray) else result


def portable_choice(device: str, precision: str) -> tuple[str, str]:
    """A stored model's device and precision, or the CPU's if they need a GPU that is absent."""
    ordinal = select.gpu_ordinal(device)
    needs_gpu = precision in select.GPU_PRECISIONS
    if (ordinal is None and not needs_gpu) or select.why_no_gpu(ordinal or 0) is None:
        return device, precision
    return device if ordinal is None else "cpu", "auto" if needs_gpu else precision


def precision_on(device: str, precision: str) -> str:
    """What only a GPU has does not follow a model to the CPU."""
    stays_behind = device in ("cpu", "reference") and precision in select.GPU_PRECISIONS
    return "auto" if stays_behind else precision


def choose_engine(
    model: Any,
    X: Any,
    precision: str,
    dtype: np.dtype[Any],
    flops: float,
    *,
    predicting: bool = False,
) -> tuple[str, str]:
    """The device and precision for a job. An array on a GPU is used where it is.

    Ranks that train together must give the `flops` of them all, so that they choose alike.
    """
    device = f"cuda:{X.ordinal}" if isinstance(X, DeviceArray) else model.device
    job = ranks.current()
    chosen, precision = select.resolve(device, precision, dtype, flops, predicting=predicting)
    if job.are_joined and chosen != device and chosen.startswith("cuda"):
        from densekit._engines.cuda.driver import device_count

        chosen = f"cuda:{job.local_rank % device_count()}"
    return chosen, precision

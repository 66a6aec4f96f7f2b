"""A layer on its own: its forward and backward passes, by the plans that a model's would use."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from densekit._engines import select
from densekit._engines.base import Engine
from densekit._models.devices import EngineKeeper, choose_engine
from densekit._models.limits import check_precision
from densekit._models.sequential import running
from densekit._models.sequential.layer import Layer
from densekit._models.sequential.layers import Embedding
from densekit._models.sequential.objectives import product_formula
from densekit._models.sequential.samples import Samples, as_array, on_host
from densekit._plan import backprop
from densekit._plan.inputs import DeviceArray, Settings, State
from densekit._plan.network import Stack
from densekit._training.orders import draw_key
from densekit._typing import Array


class Solo:
    """What `forward` leaves for `backward`, which runs the forward pass again."""

    device = "auto"

    def __init__(self) -> None:
        self._keeper, self._random = EngineKeeper(), np.random.RandomState()
        self._samples: Samples | None = None

    def forward(self, layer: Layer, x: Any, training: bool, mask: Any, precision: str) -> Any:
        check_precision(precision)
        x, self._samples = as_array(x), None
        x = x.clone() if hasattr(x, "clone") else x.copy()  # the caller may reuse its memory
        layer._fit_to(tuple(x.shape[1:]), self._random)
        samples = Samples.of(self, [layer], x, mask, alone=True)
        lowered, X = samples.lowered, samples.data.X
        if not training:
            stages = tuple(replace(stage, batch_statistics=False) for stage in lowered.stages)
            lowered = replace(lowered, stages=stages, dropout=(0.0,) * len(lowered.dropout))
        self._dtype = np.dtype(np.float64 if "float64" in (X.dtype.name, precision) else np.float32)
        self._choice = choose_engine(self, X, precision, self._dtype, 0)
        self._flat, self._shape = lowered.flat(np.dtype(np.float64)), tuple(x.shape)
        self._settings = Settings(draw_key(self._random), dropout=lowered.dropout)
        # A power of two, so that few sizes of batch need kernels of their own.
        self._batch = lowered.steps << (samples.count - 1).bit_length()
        samples = replace(samples, lowered=lowered)
        with self._engine(samples) as (engine, stack):
            plan = backprop.training_output_plan(stack, self._batch, lowered.sites)
            result = running.output(
                engine, plan, samples, samples.output_shape, self._dtype, self._settings
            )
            if any(stage.batch_statistics for stage in stack.stages):
                for owner, name, view in lowered.views(engine.read_parameters()[0]):
                    if "moving" in name:
                        owner._arrays[name][:] = view
        self._samples = samples
        return result

    @contextmanager
    def _engine(self, samples: Samples) -> Iterator[tuple[Engine, Stack]]:
        # The loss whose derivative by the output is the target.
        stack = samples.lowered.stack(product_formula(1))
        with self._keeper.using(stack, *self._choice) as engine:
            engine.write(State.fresh(self._flat[None].copy()))
            yield engine, stack

    def backward(self, layer: Layer, dy: Any) -> Any:
        if (samples := self._samples) is None:
            raise ValueError(f"The last forward pass of the layer {layer.name!r} failed.")
        dy, lowered = as_array(dy, "dy"), samples.lowered
        if tuple(dy.shape) != samples.output_shape:
            raise ValueError(
                f"dy has the shape {tuple(dy.shape)}, but the layer {layer.name!r} gave "
                f"{samples.output_shape}."
            )
        with self._engine(samples) as (engine, stack):
            targets = _targets(dy.reshape(-1, dy.shape[-1]), engine, samples.data.X)
            samples = replace(samples, data=replace(samples.data, y=targets))
            with engine.holding(samples.data):
                layer.gradients = self._gradients(layer, engine, stack, samples)
                if isinstance(layer, Embedding):
                    return None
                plan = backprop.input_gradient_plan(stack, self._batch, lowered.sites)
                return running.output(
                    engine, plan, samples, self._shape, self._dtype, self._settings
                )

    def _gradients(
        self, layer: Layer, engine: Engine, stack: Stack, samples: Samples
    ) -> list[Array]:
        if not any(stage.trains for stage in stack.stages):
            return []
        plan = backprop.training_plan(stack, self._batch, None, dropout_sites=samples.lowered.sites)
        _, flat = engine.gradient(plan, samples.data, samples.order, self._settings)
        views = {name: view for _, name, view in samples.lowered.views(flat)}
        return [views[name].astype(self._dtype) for name in layer._trainable_names]


def _targets(dy: Any, engine: Engine, X: Any) -> Any:
    """`dy` where it is, if the engine can read it there."""
    borrowed = select.borrow(dy, "dy")
    beside = borrowed is not None and isinstance(X, DeviceArray) and borrowed.ordinal == X.ordinal
    if (
        borrowed
        and beside
        and (borrowed.dtype, borrowed.strides) == (engine.dtype, (dy.shape[1], 1))
    ):
        return borrowed
    return on_host(dy, "dy")

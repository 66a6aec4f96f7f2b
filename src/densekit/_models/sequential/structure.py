"""A `Sequential`'s layers, with their shapes and weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import count, islice
from typing import Any

import numpy as np

from densekit._models.sequential.layer import Layer, Shape, checked_shape, shown
from densekit._models.sequential.layers import KINDS, Embedding, Flatten, Input, layer_from
from densekit._typing import Array


class Structure(ABC):
    def __init__(self, layers: Iterable[Any], name: str, random: np.random.RandomState) -> None:
        self.name, self._random = name, random
        self._layers: list[Layer] = []
        #: Once it is built, the shape of a sample before each layer and after the last.
        self._shapes: list[Shape] = []
        for layer in layers:
            self.add(layer)

    @property
    @abstractmethod
    def _dtype(self) -> np.dtype[Any]: ...

    @abstractmethod
    def _changed(self) -> None:
        """The list of layers has."""

    @property
    def layers(self) -> list[Layer]:
        """Without the `Input`."""
        return list(self._layers)

    def add(self, layer: Layer) -> None:
        if type(layer) not in KINDS:
            names = ", ".join(kind.__name__ for kind in KINDS)
            raise TypeError(f"A model takes densekit's own layers ({names}), not {layer!r}.")
        if any(layer._core is other._core for other in self._layers):
            raise ValueError(f"The layer {layer.name!r} is in the model already.")
        if isinstance(layer, Input | Embedding) and (
            self._layers or (self._shapes and isinstance(layer, Input))
        ):
            raise ValueError(f"The layer {layer.name!r} must be the model's first.")
        declared = layer.input_shape
        if declared and self._shapes and not _matches(declared, self._shapes[-1]):
            raise ValueError(
                f"The layer {layer.name!r} expects inputs of shape {shown(declared)}, but gets "
                f"{shown(self._shapes[-1])}."
            )
        shapes = self._shapes or ([declared] if declared and not self._layers else [])
        if not isinstance(layer, Input):
            self._name(layer)
            shapes = [*shapes, self._built(layer, shapes[-1])] if shapes else shapes
            self._layers.append(layer)
        self._shapes = shapes
        self._changed()

    def pop(self) -> Layer:
        """Remove the last layer, and return it."""
        if not self._layers:
            raise ValueError("The model has no layers.")
        del self._shapes[len(self._layers) :]
        self._changed()
        return self._layers.pop()

    def _name(self, layer: Layer) -> None:
        """Only a name that nobody has chosen or seen in another model is changed."""
        taken, stem = {other.name for other in self._layers}, layer.name
        if stem in taken and not layer._named:
            layer.name = next(name for i in count(1) if (name := f"{stem}_{i}") not in taken)
        layer._named = True

    def _built(self, layer: Layer, shape: Shape) -> Shape:
        """Weights that were made earlier lose no precision, as another model may share them."""
        fresh = not layer.built
        result, arrays = layer._fit_to(shape, self._random), layer._core._arrays
        for name, array in arrays.items():
            dtype = self._dtype if fresh else np.promote_types(array.dtype, self._dtype)
            arrays[name] = array.astype(dtype, copy=False)
        return result

    @property
    def built(self) -> bool:
        return bool(self._shapes)

    def build(self, input_shape: Any) -> None:
        """Make the weights, for inputs of this shape, which starts with the batch axis."""
        shapes = [checked_shape(tuple(input_shape)[1:])]
        for layer in self._layers:
            shapes.append(self._built(layer, shapes[-1]))
        self._shapes = shapes

    def _accept(self, shape: Shape) -> None:
        """Checks the shape of some data, or builds the model for it."""
        if not self._layers:
            raise ValueError("The model has no layers.")
        if not self.built:
            kinds = {type(layer) for layer in self._layers}
            any_length = (len(shape) > 2 or Embedding in kinds) and Flatten not in kinds
            self.build((None, None, *shape[2:]) if any_length else shape)
        if not _matches(self._shapes[0], shape[1:]):
            raise ValueError(
                f"The layer {self._layers[0].name!r} expects inputs of shape "
                f"{shown(self._shapes[0])}, but x has the shape {shape}."
            )

    def _require_built(self) -> None:
        if not self.built:
            raise ValueError("The model has no weights yet. Start it with an Input, or call build.")

    @property
    def input_shape(self) -> Shape:
        self._require_built()
        return None, *self._shapes[0]

    @property
    def output_shape(self) -> Shape:
        self._require_built()
        return None, *self._shapes[-1]

    def get_layer(self, name: str | None = None, index: int | None = None) -> Layer:
        names = [layer.name for layer in self._layers]
        if index is None and name not in names:
            raise ValueError(f"There is no layer {name!r}, only {', '.join(names)}.")
        return self._layers[names.index(str(name)) if index is None else index]

    @property
    def trainable(self) -> bool:
        """Whether any layer is. Setting it sets every layer's."""
        return any(layer.trainable for layer in self._layers)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        for layer in self._layers:
            layer.trainable = value

    @property
    def weights(self) -> list[Array]:
        return [array for layer in self._layers for array in layer.weights]

    @property
    def trainable_weights(self) -> list[Array]:
        return [array for layer in self._layers for array in layer.trainable_weights]

    def get_weights(self) -> list[Array]:
        """Copies of each layer's weights, in Keras's order and layouts."""
        return [array.copy() for array in self.weights]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Replace all the weights or, if any is wrong, none."""
        self._require_built()
        if len(weights) != len(self.weights):
            raise ValueError(f"The model has {len(self.weights)} weights, not {len(weights)}.")
        rest = iter(weights)
        checked = [layer._replacing([*islice(rest, len(layer.weights))]) for layer in self._layers]
        for layer, arrays in zip(self._layers, checked, strict=True):
            layer._assign(arrays)

    def count_params(self) -> int:
        self._require_built()
        return sum(layer.count_params() for layer in self._layers)

    def summary(self, print_fn: Callable[[str], object] = print) -> None:
        """Print each layer's output shape and number of parameters."""
        for line in self._describe():
            print_fn(line)

    def _describe(self) -> list[str]:
        total, trainable = self.count_params(), sum(array.size for array in self.trainable_weights)
        rows = [("Layer (type)", "Output Shape", "Param #")] + [
            (f"{layer.name} ({type(layer).__name__})", shown(shape), f"{layer.count_params():,}")
            for layer, shape in zip(self._layers, self._shapes[1:], strict=True)
        ]
        a, b, c = (max(map(len, column)) for column in zip(*rows, strict=True))
        return [
            f'Model: "{self.name}"',
            *(f"{name:<{a}}  {shape:<{b}}  {size:>{c}}" for name, shape, size in rows),
            f"Total params: {total:,}",
            f"Trainable params: {trainable:,}",
            f"Non-trainable params: {total - trainable:,}",
        ]

    def _described_layers(self) -> list[dict[str, Any]]:
        first = [Input(self._shapes[0])] if self.built else []
        return [layer._described() for layer in (*first, *self._layers)]

    @staticmethod
    def _layers_from(described: Iterable[dict[str, Any]]) -> list[Layer]:
        return [layer_from(layer) for layer in described]


def _matches(wanted: Shape, shape: Shape) -> bool:
    pairs = zip(wanted, shape, strict=False)
    return len(wanted) == len(shape) and all(None in (a, b) or a == b for a, b in pairs)

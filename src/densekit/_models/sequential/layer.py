"""What every layer has: weights, a configuration, and passes of its own."""

import inspect
import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import check_random_state

from densekit._models import inputs
from densekit._models.sequential import initializers
from densekit._models.sequential.parts import Part, regularizer
from densekit._plan.network import NO_PENALTY, Penalty, Stage
from densekit._typing import Array

#: The shape of one sample. Its first axis may be None, for sequences of any length.
Shape = tuple[Any, ...]


def checked_shape(shape: Any) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    fixed = sizes[1:] if sizes and sizes[0] is None else sizes
    if not sizes or not all(isinstance(size, Integral) and int(size) > 0 for size in fixed):
        raise ValueError(
            f"A shape is positive whole numbers, without the batch. The first may be None. It is "
            f"not {shape!r}."
        )
    return tuple(size and int(size) for size in sizes)


def shown(shape: Shape) -> str:
    """With the batch axis, as Keras prints it."""
    return str((None, *shape))


class Layer:
    """The base of densekit's layers. They run on its engines, so a subclass cannot add one.

    Parameters
    ----------
    name : str, optional
    trainable : bool, default=True
    input_shape : tuple, optional
        For a model's first layer, in place of an `Input`.
    """

    #: The names of all the weights that it can have, in Keras's order.
    _weight_names: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, *, name: str | None = None, trainable: bool = True, input_shape: Any = None
    ) -> None:
        if type(self) is Layer:
            raise TypeError("Layer is only the base of the layers. Use one of them, such as Dense.")
        self._named = name is not None
        kind = type(self).__name__.replace("1D", "1d")
        self.name = str(name or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower())
        self.trainable = trainable
        self.input_shape = None if input_shape is None else checked_shape(input_shape)
        self._arrays: dict[str, Array] = {}
        #: The shape that the weights were made for.
        self._built_for: Shape | None = None
        #: After `backward`, the gradient of each of `trainable_weights`.
        self.gradients: list[Array] = []

    # What differs between layers.

    def _output_shape(self, shape: Shape) -> Shape:
        return shape

    def _weight_shapes(self, shape: Shape) -> dict[str, tuple[int, ...]]:
        return {}

    def _stage(self, shape: Shape) -> Stage | None:
        """Its work before any activation or dropout, on samples of that shape."""
        return None

    @property
    def _core(self) -> "Layer":
        """The layer that a wrapper holds."""
        return self

    def _initializer(self, weight: str) -> Any:
        return getattr(self, f"{weight}_initializer")

    def _penalty(self, weight: str) -> Penalty:
        found = regularizer(getattr(self, f"{weight}_regularizer", None))
        return found._penalty if found and weight in self._arrays else NO_PENALTY

    # Weights.

    @property
    def built(self) -> bool:
        return self._core._built_for is not None

    def build(self, input_shape: Any, random_state: Any = None) -> None:
        """Make the weights, for inputs of this shape, which starts with the batch axis."""
        self._fit_to(checked_shape(tuple(input_shape)[1:]), check_random_state(random_state))

    def _fit_to(self, shape: Shape, random: np.random.RandomState | None) -> Shape:
        """Makes the weights, or checks that those it has suit `shape`. Returns the output's."""
        core, result = self._core, self._output_shape(shape)
        shapes = core._weight_shapes(shape)
        if core._built_for is None:
            assert random is not None
            values = [
                initializers.initial(core._initializer(name), size, random)
                for name, size in shapes.items()
            ]
            core._assign(self._checked(values, shapes))
            core._built_for = shape
        elif shapes != {name: array.shape for name, array in core._arrays.items()}:
            raise ValueError(
                f"The layer {self.name!r} was built for inputs of shape {shown(core._built_for)}, "
                f"but gets {shown(shape)}."
            )
        return result

    def _checked(self, values: Sequence[Any], shapes: dict[str, Any]) -> dict[str, Array]:
        if len(values) != len(shapes):
            unbuilt = "" if self.built else " Build it first."
            raise ValueError(
                f"The layer {self.name!r} has {len(shapes)} weights, not {len(values)}.{unbuilt}"
            )
        arrays = {}
        for (name, shape), value in zip(shapes.items(), values, strict=True):
            arrays[name] = array = np.array(inputs.to_host(value, name), np.float64)
            if array.shape != shape:
                raise ValueError(
                    f"The {name} of {self.name!r} has the shape {shape}, not {array.shape}."
                )
            if not np.isfinite(array).all():
                raise ValueError(f"The {name} of the layer {self.name!r} must be finite.")
        return arrays

    def _assign(self, arrays: dict[str, Array]) -> None:
        """A weight keeps the type that it has."""
        kept = self._core._arrays
        kept.update({name: a.astype(kept.get(name, a).dtype) for name, a in arrays.items()})

    def __getattr__(self, name: str) -> Any:
        if name in self._weight_names and "_arrays" in vars(self):
            return self._arrays.get(name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._weight_names:
            if name not in self._arrays:
                raise ValueError(f"The layer {self.name!r} has no {name} to set. Is it built?")
            self._assign(self._checked([value], {name: self._arrays[name].shape}))
        else:
            super().__setattr__(name, value)

    @property
    def weights(self) -> list[Array]:
        """The arrays themselves. Changing one in place takes effect."""
        return list(self._core._arrays.values())

    @property
    def _trainable_names(self) -> list[str]:
        core = self._core
        return [name for name in core._arrays if core.trainable and "moving" not in name]

    @property
    def trainable_weights(self) -> list[Array]:
        return [self._core._arrays[name] for name in self._trainable_names]

    def get_weights(self) -> list[Array]:
        """Copies of the weights."""
        return [array.copy() for array in self.weights]

    def _replacing(self, weights: Sequence[Any]) -> dict[str, Array]:
        return self._checked(weights, {name: a.shape for name, a in self._core._arrays.items()})

    def set_weights(self, weights: Sequence[Any]) -> None:
        self._assign(self._replacing(weights))

    def count_params(self) -> int:
        return sum(array.size for array in self.weights)

    # Configuration.

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments, as plain data. An initialiser that is code is left out."""
        parameters = inspect.signature(type(self).__init__).parameters
        config = {"name": self.name, "trainable": bool(self.trainable)}
        for name in (name for name in parameters if name not in ("self", "options", "input_shape")):
            value = getattr(self, name)
            if not callable(value) or isinstance(value, Layer):
                config[name] = value._described() if isinstance(value, Part | Layer) else value
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def _described(self) -> dict[str, Any]:
        return {"class_name": type(self).__name__, "config": self.get_config()}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} name={self.name}, built={self.built}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_solo"}

    # On its own.

    def forward(
        self, x: Any, *, training: bool = False, mask: Any = None, precision: str = "auto"
    ) -> Any:
        """The layer's output, on the device of `x`. The first call makes the weights.

        With `training`, units are dropped and a batch is normalised by its own statistics.
        """
        from densekit._models.sequential.solo import Solo  # which lowers layers like this one

        return vars(self).setdefault("_solo", Solo()).forward(self, x, training, mask, precision)

    __call__ = forward

    def backward(self, dy: Any) -> Any:
        """The derivative by the last `forward`'s input, given that by its output.

        It sets `gradients`. An `Embedding` returns None.
        """
        if "_solo" not in vars(self):
            raise ValueError(f"Call forward on the layer {self.name!r} before backward.")
        return self._solo.backward(self, dy)

"""The layers. Each also takes `name`, `trainable` and `input_shape`."""

import math
from typing import Any, Self

from densekit._models.limits import check_count, check_number
from densekit._models.sequential import activations, initializers
from densekit._models.sequential.layer import Layer, Shape, checked_shape, shown
from densekit._models.sequential.parts import regularizer
from densekit._plan.network import Stage

#: An engine holds an entry's number in a float32.
_MOST_ENTRIES = 2**24


def _width(layer: Layer, shape: Shape) -> int:
    if shape[-1] is None:
        raise ValueError(
            f"The layer {layer.name!r} needs a fixed last axis, but gets {shown(shape)}."
        )
    return int(shape[-1])


def _require_steps(layer: Layer, shape: Shape, *, exactly: bool) -> None:
    if len(shape) < 2 or (exactly and len(shape) > 2):
        raise ValueError(
            f"The layer {layer.name!r} takes inputs of shape (None, steps, features), but gets "
            f"{shown(shape)}."
        )


class Input(Layer):
    """The shape of a sample. Its first axis may be None, for sequences of any length.

    Keras's `dtype` is ignored, since any type of number is read as it comes.
    """

    def __init__(self, shape: Any, **options: Any) -> None:
        options.pop("dtype", None)
        super().__init__(input_shape=shape, **options)
        self.shape = checked_shape(shape)


class Dense(Layer):
    """activation(x @ kernel + bias), on the last axis. `kernel` is (inputs, units).

    `activation` is a name, or a formula in x such as "x * tanh(softplus(x))". An initialiser is one
    of Keras's names, a number, or a function of the shape. A regulariser is `L1`, `L2` or `L1L2`.
    `input_dim=n` stands for `input_shape=(n,)`.
    """

    _weight_names = ("kernel", "bias")

    def __init__(
        self,
        units: int,
        activation: str | None = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        **options: Any,
    ) -> None:
        if "input_dim" in options:
            options["input_shape"] = (options.pop("input_dim"),)
        super().__init__(**options)
        self.units, self.use_bias = check_count(units, "units"), bool(use_bias)
        self.activation = activations.checked(activation)
        self.kernel_initializer = initializers.checked(kernel_initializer)
        self.bias_initializer = initializers.checked(bias_initializer)
        self.kernel_regularizer = regularizer(kernel_regularizer)
        self.bias_regularizer = regularizer(bias_regularizer)

    def _output_shape(self, shape: Shape) -> Shape:
        return *shape[:-1], self.units

    def _weight_shapes(self, shape: Shape) -> dict[str, tuple[int, ...]]:
        kernel: dict[str, tuple[int, ...]] = {"kernel": (_width(self, shape), self.units)}
        return kernel | {"bias": (self.units,)} if self.use_bias else kernel

    def _stage(self, shape: Shape) -> Stage:
        return Stage(
            "dense",
            self.units,
            trains=bool(self.trainable),
            has_biases=self.use_bias,
            weight_penalty=self._penalty("kernel"),
            bias_penalty=self._penalty("bias"),
        )


class Activation(Layer):
    """An activation by name, or as a formula in x."""

    def __init__(self, activation: str, **options: Any) -> None:
        super().__init__(**options)
        self.activation = activations.checked(activation)


class Dropout(Layer):
    """In training, zeroes a share `rate` of the values and scales the others up to match."""

    def __init__(self, rate: float, **options: Any) -> None:
        super().__init__(**options)
        self.rate = check_number(rate, "rate", below=1)


class _Normalization(Layer):
    def _initializer(self, weight: str) -> Any:
        running = {"moving_mean": "zeros", "moving_variance": "ones"}
        return running.get(weight) or super()._initializer(weight)

    def _keep(self, axis: int, epsilon: float, center: bool, scale: bool, *penalties: Any) -> None:
        self.axis, self.center, self.scale = axis, bool(center), bool(scale)
        self.epsilon = check_number(epsilon, "epsilon", zero=False)
        self.beta_regularizer, self.gamma_regularizer = map(regularizer, penalties)

    def _weight_shapes(self, shape: Shape) -> dict[str, tuple[int, ...]]:
        if self.axis not in (-1, len(shape)):
            raise ValueError(f"Only the last axis can be normalised, not axis={self.axis!r}.")
        wanted = {"gamma": self.scale, "beta": self.center}
        return {
            name: (_width(self, shape),) for name in self._weight_names if wanted.get(name, True)
        }

    def _normalising(self, kind: str, shape: Shape, **rest: Any) -> Stage:
        return Stage(
            kind,
            shape[-1],
            trains=bool(self._trainable_names),
            has_biases=self.center,
            has_scales=self.scale,
            weight_penalty=self._penalty("gamma"),
            bias_penalty=self._penalty("beta"),
            epsilon=self.epsilon,
            **rest,
        )


class BatchNormalization(_Normalization):
    """Standardises each feature over the batch and its steps, then scales and shifts it.

    Prediction uses running statistics, and so does training if the layer is not trainable. The
    running variance is unbiased.
    """

    _weight_names = ("gamma", "beta", "moving_mean", "moving_variance")

    def __init__(
        self,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        *,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._keep(axis, epsilon, center, scale, beta_regularizer, gamma_regularizer)
        self.momentum = check_number(momentum, "momentum", below=1)
        self.beta_initializer = initializers.checked(beta_initializer)
        self.gamma_initializer = initializers.checked(gamma_initializer)

    def _stage(self, shape: Shape) -> Stage:
        live = bool(self.trainable)
        return self._normalising("batch_norm", shape, momentum=self.momentum, batch_statistics=live)


class LayerNormalization(_Normalization):
    """Standardises each row over its features, then scales and shifts each feature."""

    _weight_names = ("gamma", "beta")

    def __init__(
        self,
        axis: int = -1,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        *,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._keep(axis, epsilon, center, scale, beta_regularizer, gamma_regularizer)
        self.beta_initializer = initializers.checked(beta_initializer)
        self.gamma_initializer = initializers.checked(gamma_initializer)

    def _stage(self, shape: Shape) -> Stage:
        return self._normalising("layer_norm", shape)


class Embedding(Layer):
    """Looks each whole number up in a table of `input_dim` rows. It must be the first layer.

    With `mask_zero`, a 0 marks a padded step. `input_length=n` stands for `input_shape=(n,)`.
    """

    _weight_names = ("embeddings",)

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        mask_zero: bool = False,
        **options: Any,
    ) -> None:
        if "input_length" in options:
            options["input_shape"] = (options.pop("input_length"),)
        super().__init__(**options)
        self.input_dim = check_count(input_dim, "input_dim")
        if self.input_dim > _MOST_ENTRIES:
            raise ValueError(f"input_dim can be at most {_MOST_ENTRIES:,}, not {input_dim:,}.")
        self.output_dim, self.mask_zero = check_count(output_dim, "output_dim"), bool(mask_zero)
        self.embeddings_initializer = initializers.checked(embeddings_initializer)
        self.embeddings_regularizer = regularizer(embeddings_regularizer)

    def _output_shape(self, shape: Shape) -> Shape:
        return *shape, self.output_dim

    def _weight_shapes(self, shape: Shape) -> dict[str, tuple[int, ...]]:
        return {"embeddings": (self.input_dim, self.output_dim)}

    def _stage(self, shape: Shape) -> Stage:
        return Stage(
            "embedding",
            self.output_dim,
            trains=bool(self.trainable),
            weight_penalty=self._penalty("embeddings"),
            entries=self.input_dim,
        )


class Flatten(Layer):
    """Makes each sample one row. A masked step gives zeros."""

    def _output_shape(self, shape: Shape) -> Shape:
        if None in shape:
            raise ValueError(
                f"The layer {self.name!r} needs a fixed shape, but gets {shown(shape)}."
            )
        return (math.prod(shape),)

    def _stage(self, shape: Shape) -> Stage | None:
        return Stage("flatten", math.prod(shape)) if len(shape) > 1 else None


class GlobalAveragePooling1D(Layer):
    """The mean over a sequence's steps that are not masked, or zeros if all are."""

    def _output_shape(self, shape: Shape) -> Shape:
        _require_steps(self, shape, exactly=True)
        return shape[1:]

    def _stage(self, shape: Shape) -> Stage:
        return Stage("pool", shape[-1])


class TimeDistributed(Layer):
    """Applies a layer to each step of a sequence, with one set of weights."""

    def __init__(self, layer: Layer, **options: Any) -> None:
        if not isinstance(layer, Dense | Activation | Dropout | _Normalization):
            raise ValueError(
                f"TimeDistributed wraps Dense, Activation, Dropout or a norm, not {layer!r}."
            )
        self.layer = layer
        options.setdefault("trainable", layer.trainable)
        super().__init__(**options)

    @property
    def _core(self) -> Layer:
        return self.layer

    @property
    def trainable(self) -> bool:
        return self.layer.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self.layer.trainable = value

    def _output_shape(self, shape: Shape) -> Shape:
        _require_steps(self, shape, exactly=False)
        return self.layer._output_shape(shape)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config | {"layer": layer_from(config["layer"])})


KINDS = (
    *(Input, Dense, TimeDistributed, Activation, Dropout, BatchNormalization, LayerNormalization),
    *(Embedding, Flatten, GlobalAveragePooling1D),
)


def layer_from(described: dict[str, Any]) -> Layer:
    for kind in KINDS:
        if kind.__name__ == described["class_name"]:
            return kind.from_config(described["config"])
    raise ValueError(f"this densekit has no layer {described['class_name']!r}. Upgrade densekit.")

"""The small values that configure a model: regularisers, optimizers and losses."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, asdict, dataclass, fields
from typing import Any, ClassVar, TypeVar

from densekit._math.optimizers import Moments
from densekit._models.limits import check_number
from densekit._plan.network import Penalty

_FRACTIONS = ("momentum", "rho", "beta_1", "beta_2", "label_smoothing")
P = TypeVar("P", bound="Part")


@dataclass
class Part:
    """Plain numbers and flags, which a model file can hold."""

    #: The short names that stand for it, with its defaults.
    _aliases: ClassVar[tuple[str, ...]] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        kinds = {field.name: field.type for field in fields(self)}
        if name not in kinds:
            raise AttributeError(f"{type(self).__name__} has no {name}, only {', '.join(kinds)}.")
        if kinds[name] is float:
            below = 1 if name in _FRACTIONS else float("inf")
            value = check_number(value, name, below=below, zero=name not in ("epsilon", "delta"))
        super().__setattr__(name, value)

    def get_config(self) -> dict[str, Any]:
        return asdict(self)

    def _described(self) -> dict[str, Any]:
        return {"class_name": type(self).__name__, "config": self.get_config()}


def find(given: Any, kinds: tuple[type[P], ...], what: str) -> P:
    """One of `kinds`, from an instance, a short name or a description."""
    if isinstance(given, kinds):
        return given
    for kind in kinds:
        if isinstance(given, str) and given.lower() in kind._aliases:
            return kind()
        if isinstance(given, dict) and given.get("class_name") == kind.__name__:
            return kind(**given["config"])
    names = ", ".join(kind._aliases[0] for kind in kinds)
    raise ValueError(f"{given!r} is not {what} that densekit has. Use one of: {names}.")


@dataclass
class Regularizer(Part):
    @property
    def _penalty(self) -> Penalty:
        return Penalty(**self.get_config())


@dataclass
class L1(Regularizer):
    """Adds `l1` times the sum of absolute values to the loss."""

    _aliases = ("l1",)
    l1: float = 0.01


@dataclass
class L2(Regularizer):
    """Adds `l2` times the sum of squares to the loss."""

    _aliases = ("l2",)
    l2: float = 0.01


@dataclass
class L1L2(Regularizer):
    """Both `L1` and `L2`."""

    _aliases = ("l1_l2",)
    l1: float = 0.0
    l2: float = 0.0


def regularizer(given: Any) -> Regularizer | None:
    if isinstance(given, str) and given.lower() in L1L2._aliases:
        return L1L2(0.01, 0.01)
    return None if given is None else find(given, (L1, L2, L1L2), "a regulariser")


@dataclass
class Optimizer(Part, ABC):
    """`weight_decay` is decoupled, and applies to every trainable weight."""

    learning_rate: float = 0.001
    _: KW_ONLY
    weight_decay: float = 0.0

    @abstractmethod
    def _rule(self) -> tuple[str, Moments]: ...


@dataclass
class SGD(Optimizer):
    """Gradient descent, with momentum if asked."""

    _aliases = ("sgd",)
    learning_rate: float = 0.01
    momentum: float = 0.0
    nesterov: bool = False

    def _rule(self) -> tuple[str, Moments]:
        return "nesterov" if self.nesterov else "momentum", Moments(self.momentum)


@dataclass
class RMSprop(Optimizer):
    """Divides by a running root mean square. `epsilon` is added outside the root."""

    _aliases = ("rmsprop",)
    rho: float = 0.9
    epsilon: float = 1e-7

    def _rule(self) -> tuple[str, Moments]:
        return "rmsprop", Moments(0, self.rho, self.epsilon)


@dataclass
class Adam(Optimizer):
    """Adam, with `epsilon` added before the bias correction."""

    _aliases = ("adam",)
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7

    def _rule(self) -> tuple[str, Moments]:
        return "adam", Moments(self.beta_1, self.beta_2, self.epsilon)


@dataclass
class AdamW(Adam):
    """Adam with weight decay by default."""

    _aliases = ("adamw",)
    _: KW_ONLY
    weight_decay: float = 0.004


OPTIMIZERS = SGD, RMSprop, Adam, AdamW


@dataclass
class Loss(Part):
    pass


@dataclass
class MeanSquaredError(Loss):
    """The squared error, averaged over the outputs."""

    _aliases = ("mean_squared_error", "mse")


@dataclass
class MeanAbsoluteError(Loss):
    """The absolute error, averaged over the outputs."""

    _aliases = ("mean_absolute_error", "mae")


@dataclass
class Huber(Loss):
    """Half the squared error up to `delta`, and linear beyond."""

    _aliases = ("huber",)
    delta: float = 1.0


@dataclass
class Crossentropy(Loss):
    #: Whether the model ends before its softmax or sigmoid.
    from_logits: bool = False
    label_smoothing: float = 0.0


@dataclass
class BinaryCrossentropy(Crossentropy):
    """For a target from 0 to 1 for each output."""

    _aliases = ("binary_crossentropy", "bce")


@dataclass
class CategoricalCrossentropy(Crossentropy):
    """For one-hot targets, or other distributions over the classes."""

    _aliases = ("categorical_crossentropy",)


@dataclass
class SparseCategoricalCrossentropy(Crossentropy):
    """For classes numbered from 0."""

    _aliases = ("sparse_categorical_crossentropy",)


LOSSES = (
    *(MeanSquaredError, MeanAbsoluteError, Huber),
    *(BinaryCrossentropy, CategoricalCrossentropy, SparseCategoricalCrossentropy),
)

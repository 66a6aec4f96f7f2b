"""`Sequential`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state

from densekit._engines import ranks, select
from densekit._engines.base import Engine
from densekit._models.devices import EngineKeeper, choose_engine, precision_on
from densekit._models.limits import check_count, check_number, check_precision
from densekit._models.sequential import feeding, objectives, parts, resuming, running
from densekit._models.sequential.callbacks import Callback, History, Logs, Printer, logged
from densekit._models.sequential.samples import Samples, as_array, on_host
from densekit._models.sequential.structure import Structure
from densekit._models.sequential.training import Training
from densekit._plan.backprop import prediction_plan
from densekit._plan.inputs import State
from densekit._training import checkpoints
from densekit._training.orders import draw_key
from densekit._typing import Array, Seed


@dataclass
class Compiled:
    optimizer: parts.Optimizer
    loss: parts.Loss | str
    metrics: list[str | objectives.Metric]
    #: It keys the shuffles and the dropout.
    seed: int
    slots: Array | None = None
    steps: int = 0


class Sequential(Structure):
    """Layers in a row, with Keras's methods.

    Parameters
    ----------
    layers : list of layers, optional
        Without an `Input`, the weights are made when the first data comes.
    name : str, default="sequential"
    device : {"auto", "cpu", "cuda", "cuda:N", "reference"}, default="auto"
    precision : {"auto", "float64", "float32", "tf32", "bf16"}, default="auto"
        Weights are float32, unless this is "float64", or "auto" on the reference engine.
    max_data_memory : int or None, default=None
        The most bytes of training data to hold at once. Larger data streams, in shuffled blocks.
    random_state : int, RandomState or None, default=None
        Seeds the initial weights, the shuffles and dropout.

    Attributes
    ----------
    engine_ : str
        The engine that last trained it.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from densekit import nn
    >>> X, y = load_digits(return_X_y=True)
    >>> model = nn.Sequential([nn.Dense(64, "relu"), nn.Dense(10, "softmax")], random_state=0)
    >>> model.compile("adam", "sparse_categorical_crossentropy", ["accuracy"])
    >>> model.fit(X / 16, y, epochs=20, verbose=0).history["accuracy"][-1] > 0.95
    True
    """

    engine_: str
    max_data_memory: float | None = None

    def __init__(
        self,
        layers: Iterable[Any] | None = None,
        name: str = "sequential",
        *,
        device: str = "auto",
        precision: str = "auto",
        random_state: Seed = None,
        max_data_memory: float | None = None,
    ) -> None:
        self.max_data_memory = max_data_memory
        self.device, self.precision, self.random_state = device, precision, random_state
        self._check_choice()
        self._keeper = EngineKeeper()
        self._compilation: Compiled | None = None
        self.stop_training, self.history = False, History()
        super().__init__(layers or (), name, check_random_state(random_state))

    def _check_choice(self) -> None:
        select.gpu_ordinal(self.device)
        if self.max_data_memory is not None:
            check_number(self.max_data_memory, "max_data_memory", zero=False)
        check_precision(self.precision)

    @property
    def _dtype(self) -> np.dtype[Any]:
        wide = self.precision == "float64" or (self.precision, self.device) == ("auto", "reference")
        return np.dtype(np.float64 if wide else np.float32)

    def _changed(self) -> None:
        if self._compilation is not None:
            self._compilation.slots, self._compilation.steps = None, 0

    # Compiling.

    def compile(self, optimizer: Any = "rmsprop", loss: Any = None, metrics: Any = None) -> None:
        """Choose how to train. The optimizer starts afresh.

        Parameters
        ----------
        optimizer : {"sgd", "rmsprop", "adam", "adamw"}, or one of those classes' instances
        loss : str, or an instance of a loss's class
            One of Keras's names, or a formula in y_true and y_pred, which is averaged over outputs.
        metrics : list, optional
            "accuracy", "mse", "mae", "rmse", or functions of (y_true, y_pred).
        """
        chosen = parts.find(optimizer, parts.OPTIMIZERS, "an optimizer")
        checked = objectives.checked_loss(loss), objectives.checked_metrics(metrics)
        self._compilation = Compiled(chosen, *checked, draw_key(self._random))

    def _compiled(self) -> Compiled:
        if self._compilation is None:
            raise ValueError("Call compile, with an optimizer and a loss, first.")
        return self._compilation

    @property
    def optimizer(self) -> parts.Optimizer:
        """Its numbers, such as `learning_rate`, may be set at any time."""
        return self._compiled().optimizer

    @property
    def loss(self) -> parts.Loss | str:
        return self._compiled().loss

    def _objective(self, samples: Samples) -> objectives.Objective:
        lowered = samples.lowered
        return objectives.Objective.of(self.loss, lowered.ending, lowered.stages[-1].width)

    # Data and engines.

    def _samples(self, x: Any, mask: Any) -> Samples:
        self._check_choice()
        x = as_array(x)
        self._accept(tuple(x.shape))
        return Samples.of(self, self.layers, x, mask)

    def _examples(
        self, x: Any, y: Any, weights: Any, mask: Any, class_weight: Any = None
    ) -> Samples:
        self._compiled()
        samples = self._samples(x, mask)
        return samples.with_targets(self._objective(samples), y, weights, class_weight)

    @contextmanager
    def _engine(
        self, samples: Samples, passes: float, keeper: EngineKeeper | None = None
    ) -> Iterator[Engine]:
        """For that many passes forward through the samples; with a `keeper`, to train."""
        stack = samples.lowered.stack()
        flops = passes * len(samples.data) * prediction_plan(stack, stack.steps).flops_per_row
        choice = choose_engine(
            self, samples.data.X, self.precision, self._dtype, flops, predicting=keeper is None
        )
        with (keeper or self._keeper).using(stack, *choice) as engine:
            if keeper is None:
                engine.write(State.fresh(samples.lowered.flat(engine.dtype)[None]))
            yield engine

    def close(self) -> None:
        """Free the model's GPU memory now. The model can still be used."""
        self._keeper.close()

    # Training.

    def fit(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Sequence[Callback] | None = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: dict[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        *,
        mask: Any = None,
    ) -> History:
        """Train, going on from the weights and the optimizer's state. Returns the `History`.

        Parameters
        ----------
        x : array, sparse matrix or GPU array; or an iterable of batches
            A batch is (x, y), (x, y, sample_weight) or (x, y, sample_weight, mask).
        y : array
            A target for each sample or, if the output has steps, for each step.
        batch_size : int, default=32
        shuffle : bool, default=True
            Whether arrays' samples are shuffled for each epoch.
        initial_epoch, epochs : int, default=0 and 1
            The epochs are numbered from the first up to, but not including, the second.
        steps_per_epoch, validation_steps : int, optional
            The batches in an epoch and in a validation. By default, all.
        validation_split : float, default=0.0
            The share of the samples, from the end, that is measured and not trained on.
        validation_data : one such batch, or an iterable of them, which is read once and kept
        mask : array of shape (n_samples, n_steps), optional
            False at padded steps, whose values and targets then change nothing.
        """
        read = partial(self._examples, class_weight=class_weight)
        given, validation = (x, y, sample_weight, mask), list[Samples]()
        steps, share = (
            _count(steps_per_epoch, "steps_per_epoch"),
            check_number(validation_split, "validation_split", below=1),
        )
        numbers = range(
            check_count(initial_epoch, "initial_epoch", 0), check_count(epochs, "epochs", 0)
        )
        if strangers := [c for c in callbacks or () if not isinstance(c, Callback)]:
            raise TypeError(f"A callback must be an instance of nn.Callback, not {strangers[0]!r}.")
        feed: feeding.Arrays | feeding.Batches
        if _gives_batches(x, y, sample_weight, mask, batch_size, share or None):
            feed = feeding.Batches(x, read, steps)
        else:
            if share and validation_data is None:
                first, *validation = feeding.split(read, self._examples, given, share)
                feeding.warn_of_held_classes(self._objective(first), first, *validation)
            else:
                first = read(*given)
            feed = feeding.Arrays(
                first, _count(batch_size, "batch_size") or 32, steps, shuffle=shuffle
            )
        if feeding.is_feed(validation_data):
            validation = feeding.collected(
                validation_data, self._examples, _count(validation_steps, "validation_steps")
            )
        elif validation_data is not None:
            validation = [self._examples(*feeding.four_parts(validation_data, "validation_data"))]
        history = History()
        reporters = [history, *[Printer()] * bool(verbose and not ranks.current().rank)]
        training = Training(self, feed.first, callbacks or (), reporters)
        self.stop_training, self.history = False, history
        for callback in (*(callbacks or ()), *reporters):
            callback.model = self
            callback.params = {"epochs": epochs, "verbose": verbose, "steps": feed.steps}
        data = {"x": x, "y": y, "sample_weight": sample_weight, "mask": mask}
        if not feed.held:  # the first batch stands for the rest
            data = {"x": feed.first.data.X, "y": feed.first.y}
        for i, samples in enumerate(validation):
            data |= {f"validation x {i}": samples.data.X, f"validation y {i}": samples.y}
        arguments: dict[str, Any] = {"batch_size": batch_size, "epochs": epochs}
        arguments |= {"shuffle": shuffle, "class_weight": class_weight, "callbacks": callbacks}
        arguments |= {
            "steps_per_epoch": steps,
            "validation_split": share,
            "initial_epoch": initial_epoch,
        }
        with (
            checkpoints.fitting(lambda: resuming.settings(self, arguments), data),
            resuming.undone_if_stopped(self),
            closing(EngineKeeper()) as keeper,
            training.session(keeper, 3 * len(numbers) * feed.passes),
        ):
            page = checkpoints.next_page()
            with checkpoints.suspended():  # callbacks and loaders may fit models of their own
                training.fit(feed, numbers, validation, page)
        return history

    def train_on_batch(
        self,
        x: Any,
        y: Any,
        sample_weight: Any = None,
        class_weight: dict[int, float] | None = None,
        return_dict: bool = False,
        *,
        mask: Any = None,
    ) -> Any:
        """Take one step. Returns its loss, and any metrics as `evaluate` would have before it."""
        samples = self._examples(x, y, sample_weight, mask, class_weight)
        training = Training(self, samples)
        with training.session(self._keeper, 3), training.engine.holding(samples.data):
            metrics = training.metrics([samples], len(samples.data))
            # A power of two, so that few sizes of batch need kernels of their own.
            batch = 1 << (ranks.current().summed(samples.count) - 1).bit_length()
            ((count, total),) = training.run(feeding.Run(samples, batch, range(1)))
        return _answer({"loss": total / count} | metrics, return_dict)

    # Use.

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        *,
        mask: Any = None,
        return_dict: bool = False,
    ) -> Any:
        """The loss, or a list of it and the metrics. `batch_size` changes nothing."""
        if _gives_batches(x, y, sample_weight, mask):
            batches = feeding.collected(x, self._examples, _count(steps, "steps"))
        else:
            batches = [self._examples(x, y, sample_weight, mask)]
        first, metrics = batches[0], self._compiled().metrics
        with self._engine(first, len(batches)) as engine:
            logs = running.scores_of(
                engine, [s.beside(first) for s in batches], self._objective(first), metrics
            )
        logs["loss"] += first.lowered.penalty(first.lowered.flat(np.dtype(np.float64)))
        if verbose not in (0, "auto"):
            print(logged(logs))
        return _answer(logs, return_dict)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        *,
        mask: Any = None,
    ) -> Any:
        """The outputs, on the device of `x`, with zeros at masked steps.

        An iterable of batches gives one NumPy array. `batch_size` and `verbose` change nothing.
        """
        if feeding.is_feed(x) and _gives_batches(x, None, mask):
            each = (b if isinstance(b, tuple | list) else [b] for b in feeding.each_batch(x))
            results = (self.predict(b[0], mask=b[3] if len(b) > 3 else None) for b in each)
            return np.concatenate([on_host(result, "The prediction") for result in results])
        samples = self._samples(x, mask)
        with self._engine(samples, 1) as engine:
            plan = prediction_plan(samples.lowered.predictor(), running.batch_for(engine, samples))
            return running.output(engine, plan, samples, samples.output_shape, self._dtype)

    def __call__(self, x: Any, training: bool = False, mask: Any = None) -> Any:
        if training:
            raise ValueError("Only a layer can be called with training=True. Use train_on_batch.")
        return self.predict(x, mask=mask)

    # Storing.

    def get_config(self) -> dict[str, Any]:
        """The structure, as plain data, from which `from_config` makes a model with new weights."""
        seed = int(self.random_state) if isinstance(self.random_state, int | np.integer) else None
        return {
            "name": self.name,
            "layers": self._described_layers(),
            "device": self.device,
            "precision": self.precision,
            "random_state": seed,
            "max_data_memory": self.max_data_memory,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        arguments: dict[str, Any] = dict(config, layers=cls._layers_from(config["layers"]))
        return cls(**arguments)

    def save(self, filepath: str | os.PathLike[str]) -> None:
        """The same as `densekit.save`."""
        from densekit._models.persistence import save  # which imports this class

        save(self, filepath)

    def _move(self, device: str) -> None:
        self.device, self.precision = device, precision_on(device, self.precision)

    def __getstate__(self) -> dict[str, Any]:
        from densekit._models.sequential import storing  # which imports this class

        extra = {name: vars(self)[name] for name in vars(self).keys() - vars(Sequential()).keys()}
        return {"config": self.get_config(), "state": storing.state_of(self), "extra": extra}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        from densekit._models.sequential import storing

        vars(self).update(kept["extra"] | vars(storing.rebuilt(kept["config"], kept["state"])))


def _count(value: Any, name: str) -> int | None:
    return None if value is None else check_count(value, name)


def _gives_batches(x: Any, y: Any, *only_for_arrays: Any) -> bool:
    gives = y is None and not hasattr(x, "shape")
    if gives and any(argument is not None for argument in only_for_arrays):
        raise ValueError(
            "An iterable brings its own batches, weights and masks, and cannot be split."
        )
    return gives


def _answer(logs: Logs, as_dict: bool) -> Any:
    return logs if as_dict else list(logs.values()) if len(logs) > 1 else logs["loss"]

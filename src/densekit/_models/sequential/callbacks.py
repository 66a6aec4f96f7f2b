"""Callbacks, with Keras's hooks."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from densekit._engines import ranks
from densekit._io.files import check_writable
from densekit._models.limits import check_count

Logs = dict[str, float]


class Callback:
    """Subclass it, and override any hook.

    A hook may read and set `self.model`'s weights and its optimizer's numbers, predict with it, and
    set its `stop_training`. Overriding a batch hook makes training wait for Python at each step.
    """

    model: Any = None
    params: dict[str, Any]
    #: The attributes that a checkpoint keeps, and those that must not change under it.
    _kept: tuple[str, ...] = ()
    _arguments: tuple[str, ...] = ()

    def on_train_begin(self, logs: Logs | None = None) -> None: ...

    def on_train_end(self, logs: Logs | None = None) -> None: ...

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None: ...

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None: ...

    def on_batch_begin(self, batch: int, logs: Logs | None = None) -> None: ...

    def on_batch_end(self, batch: int, logs: Logs | None = None) -> None: ...

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self.on_batch_end(batch, logs)

    def _overrides(self, hook: str) -> bool:
        own = getattr(self, hook)
        return getattr(own, "__func__", own) is not getattr(Callback, hook)


class History(Callback):
    """What `fit` returns. `history` has a list for each logged value, and `epoch` their numbers."""

    _kept = ("history", "epoch")

    def __init__(self) -> None:
        self.history: dict[str, list[float]] = {}
        self.epoch: list[int] = []

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.epoch.append(epoch)
        for name, value in (logs or {}).items():
            self.history.setdefault(name, []).append(value)


class Printer(Callback):
    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        seconds = time.perf_counter() - self._start
        print(f"Epoch {epoch + 1}/{self.params['epochs']} - {seconds:.2f}s - {logged(logs or {})}")


def logged(logs: Logs) -> str:
    return " - ".join(f"{name}: {value:.4g}" for name, value in logs.items())


class _Watcher(Callback):
    _kept: tuple[str, ...] = ("best",)

    def __init__(self, monitor: str, mode: str) -> None:
        if mode not in ("auto", "min", "max"):
            raise ValueError(f'mode must be "auto", "min" or "max", not {mode!r}.')
        rises = mode == "max" or (mode == "auto" and "acc" in monitor)
        self.monitor, self.mode, self._sign = monitor, mode, -1 if rises else 1
        self.best = self._sign * math.inf

    def _improves(self, logs: Logs | None, margin: float = 0) -> bool:
        if not logs or self.monitor not in logs:
            raise ValueError(
                f"{type(self).__name__} watches {self.monitor!r}, but only {', '.join(logs or ())} "
                "are logged. Names that start with val_ need validation data."
            )
        better = self._sign * logs[self.monitor] < self._sign * self.best - margin
        self.best = logs[self.monitor] if better else self.best
        return better


class EarlyStopping(_Watcher):
    """Stops once `monitor` has not improved by over `min_delta` for `patience` epochs.

    With `restore_best_weights`, the best epoch's weights are kept, however training ends.
    """

    _kept = ("best", "best_epoch", "wait", "stopped_epoch", "best_weights")
    _arguments = (
        *("monitor", "mode", "min_delta", "patience"),
        *("restore_best_weights", "start_from_epoch"),
    )

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: str = "auto",
        *,
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
    ) -> None:
        super().__init__(monitor, mode)
        self.min_delta, self.patience = abs(min_delta), check_count(patience, "patience", 0)
        self.verbose, self.start_from_epoch = verbose, start_from_epoch
        self.restore_best_weights = restore_best_weights

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.best, self.best_epoch, self.wait, self.stopped_epoch = self._sign * math.inf, 0, 0, 0
        self.best_weights = None

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if epoch < self.start_from_epoch:
            return
        if self._improves(logs, self.min_delta):
            self.best_epoch, self.wait = epoch, 0
            self.best_weights = self.model.get_weights() if self.restore_best_weights else None
            return
        self.wait += 1
        if self.wait >= self.patience:
            self.stopped_epoch, self.model.stop_training = epoch, True
            if self.verbose and not ranks.current().rank:
                print(f"Epoch {epoch + 1}: early stopping")

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self.best_weights is not None:
            self.model.set_weights(self.best_weights)


class ModelCheckpoint(_Watcher):
    """Saves the model after each epoch or, with `save_best_only`, when `monitor` improves.

    `filepath` may name `{epoch}`, from 1, and any logged value. `densekit.load` reads the file.
    """

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        *,
        mode: str = "auto",
    ) -> None:
        super().__init__(monitor, mode)
        self.filepath, self.verbose, self.save_best_only = (
            os.fspath(filepath),
            verbose,
            save_best_only,
        )

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if "{" not in str(folder := Path(self.filepath).parent):
            folder.mkdir(parents=True, exist_ok=True)
            check_writable(Path(self.filepath))

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if (self.save_best_only and not self._improves(logs)) or ranks.current().rank:
            return
        try:
            path = Path(self.filepath.format(epoch=epoch + 1, **logs or {}))
        except (KeyError, IndexError) as error:
            raise ValueError(f"{self.filepath} names {error}, which is not logged.") from None
        path.parent.mkdir(parents=True, exist_ok=True)
        self.model.save(path)
        if self.verbose:
            print(f"Epoch {epoch + 1}: saved {path}")


class LearningRateScheduler(Callback):
    """Sets each epoch's rate to `schedule(epoch, the rate so far)`."""

    _arguments = ("schedule",)

    def __init__(self, schedule: Callable[[int, float], float]) -> None:
        self.schedule = schedule

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        optimizer = self.model.optimizer
        optimizer.learning_rate = self.schedule(epoch, optimizer.learning_rate)

"""Training's progress on standard error: a bar in a terminal, and some lines in a log."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from densekit._models.base import Interrupted
from densekit._training.loop import Observer

_MOST_LINES = 20


class ProgressBar(Observer):
    def __init__(self, score_name: str = "", loss_name: str = "loss") -> None:
        self._score_name, self._loss_name = score_name, loss_name
        self._console = Console(stderr=True, markup=False, highlight=False)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[figures]}"),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            disable=not self._console.is_terminal,
        )
        self._rows = 0

    def stop(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def started(self, epochs: int, rows: int) -> None:
        self._epochs, self._start = epochs, time.perf_counter()
        self._task = self._bar.add_task(f"epoch 0/{epochs}", total=epochs * rows, figures="")
        self._bar.start()

    def resumed(self, epochs: int, rows: int) -> None:
        self._bar.update(self._task, description=f"epoch {epochs}/{self._epochs}", advance=rows)

    def advanced(self, rows: int) -> None:
        self._rows += rows
        self._bar.advance(self._task, rows)

    def epoch_ended(self, number: int, loss: float, score: float | None) -> None:
        now = time.perf_counter()
        figures = f"{self._loss_name} {loss:.4g}"
        figures += "" if score is None else f"  {self._score_name} {score:.4f}"
        figures += f"  {self._rows / (now - self._start):,.0f} rows/s"
        if number == 1:  # the first epoch may have waited for the compiler
            self._rows, self._start = 0, now
        epoch = f"epoch {number}/{self._epochs}"
        self._bar.update(self._task, description=epoch, figures=figures)
        due = number % -(-self._epochs // _MOST_LINES) == 0 or number == self._epochs
        if self._bar.disable and due:
            self._console.print(f"{epoch}  {figures}", soft_wrap=True)


@contextmanager
def showing(bar: ProgressBar) -> Iterator[ProgressBar]:
    """For a fit that `bar` observes. Ctrl-C ends the command."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Interrupted)
            yield bar
    except Interrupted:
        raise KeyboardInterrupt from None
    finally:
        bar.stop()

"""Reports the training of an ensemble's members as that of one model."""

import math
import threading

from densekit._training.loop import Observer


class Chorus(Observer):
    """An epoch ends when the members have run one each on average, in whatever order they run.

    Its loss is the lowest that any has reached, and its score the highest.
    """

    def __init__(self, observer: Observer, members: int) -> None:
        self._observer, self._members, self._lock = observer, members, threading.Lock()
        self._started, self._epochs = False, 0
        self._loss, self._score = math.inf, -math.inf

    def started(self, epochs: int, rows: int) -> None:
        with self._lock:
            if not self._started:
                self._started = True
                self._observer.started(epochs, rows * self._members)

    def resumed(self, epochs: int, rows: int) -> None:
        with self._lock:
            self._epochs += epochs
            self._observer.resumed(self._epochs // self._members, rows)

    def advanced(self, rows: int) -> None:
        with self._lock:
            self._observer.advanced(rows)

    def epoch_ended(self, number: int, loss: float, score: float | None) -> None:
        with self._lock:
            self._epochs, self._loss = self._epochs + 1, min(self._loss, loss)
            if score is not None:
                score = self._score = max(self._score, score)
            if self._epochs % self._members == 0:
                self._observer.epoch_ended(self._epochs // self._members, self._loss, score)

"""Brings a pass's windows into a loader's two slots, on other threads, ahead of their use."""

from concurrent.futures import Future, ThreadPoolExecutor, wait

from densekit._engines.base import Loader
from densekit._plan.inputs import Dataset
from densekit._plan.windows import Window, Windows


class Feed:
    """Windows take the slots in turn, also from one pass to the next."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._stagers, self._thread = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._windows: Windows | None = None
        #: By their numbers: the windows that have been asked for, and those in the two slots.
        self._staged: dict[int, Future[Window]] = {}
        self._loads: dict[int, Future[tuple[Window, Dataset]]] = {}
        #: The slot of the window last taken, which may still be in use, and that of window 0.
        self._last_slot = self._shift = 0

    def take(self, windows: Windows, number: int) -> tuple[Window, Dataset]:
        """Waits for that window. All but the last one taken must be out of use."""
        if windows is not self._windows or number not in self._loads:
            wait(self._staged.values())
            wait(self._loads.values())
            self._windows, self._staged, self._loads = windows, {}, {}
            self._shift = self._last_slot + 1 - number
            self.request(number)
            self._staged[number].result()
            self._stage(number + 1)
        loaded, self._last_slot = self._loads[number].result(), self._slot(number)
        self._stage(number + 2)
        self._staged.pop(number - 1, None)
        self._loads.pop(number - 1, None)
        return loaded

    def request(self, number: int) -> None:
        """Starts to load that window of the pass, if there is one. Its slot must be free."""

        def load(staged: Future[Window], slot: int) -> tuple[Window, Dataset]:
            return staged.result(), self._loader.load(staged.result(), slot)

        self._stage(number)
        if number in self._staged and number not in self._loads:
            staged, slot = self._staged[number], self._slot(number)
            self._loads[number] = self._thread.submit(load, staged, slot)

    def _slot(self, number: int) -> int:
        return (self._shift + number) % 2

    def _stage(self, number: int) -> None:
        def stage(windows: Windows, slot: int) -> Window:
            self._loader.stage(window := windows[number], slot)
            return window

        if self._windows and number < len(self._windows) and number not in self._staged:
            self._staged[number] = self._stagers.submit(stage, self._windows, self._slot(number))

    def close(self) -> None:
        self._thread.shutdown()
        self._stagers.shutdown()

"""The estimators' epoch loop: in each round, every model with a place runs its next steps."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from densekit._engines import ranks
from densekit._engines.base import Engine
from densekit._engines.halting import abandoned_if
from densekit._engines.places import Course, Places, Rows
from densekit._engines.ranked import sharing_work
from densekit._training.checkpoints import recall_from
from densekit._training.loop import Loop
from densekit._training.signals import Signals, are_heard
from densekit._typing import Array

_Round = tuple[dict[int, tuple[Loop, Course]], Callable[[], dict[int, Array]]]


def run_loops(engine: Engine, loops: Sequence[Loop], halt: threading.Event | None = None) -> bool:
    """Trains models of one plan. False if Ctrl-C or `halt` cut that short.

    The loops that were then training keep their work, and those still waiting have no `ending`.
    """
    validations, page = [x.validation.rows.data for x in loops if x.validation], loops[0].page
    signals = page.signals if page else Signals()

    def is_halted() -> bool:
        return bool((halt and halt.is_set()) or (page.is_stopping() if page else signals.received))

    datasets = [*(loop.data for loop in loops), *validations]
    engine = sharing_work(engine, datasets, loops[0].most_bytes, recall_from(page))
    with engine.holding(*datasets):
        rounds = _Rounds(engine.places(loops[0].plan, loops[0].data, len(loops)), loops, is_halted)
        # With a checkpoint, Ctrl-C waits for the round's end, and is raised once that is saved.
        # Without one it ends only the fit, unless other ranks or a checkpoint must hear of it.
        answered = () if ranks.current().are_joined or are_heard() else (KeyboardInterrupt,)
        with signals.deferred() if page else suppress(*answered), ExitStack() as stack:
            if answered and rounds.ahead and not page:  # or epochs would be trained but not counted
                stack.enter_context(signals.listening([signal.SIGINT]))
                stack.enter_context(signals.deferred())
            while (rounds.waiting or rounds.seated) and not is_halted():
                rounds.run_one()
                if page and rounds.is_due():
                    rounds.save()
                    page.flush()
            rounds.settle()
            if page:
                rounds.save()
                page.flush_if_stopping()
        whole = not (rounds.waiting or rounds.seated or (signals.received and not page))
        for place, loop in rounds.seated.items():
            loop.finish(rounds.places.read(place))
    return whole


class _Rounds:
    def __init__(
        self, places: Places, loops: Sequence[Loop], is_halted: Callable[[], bool]
    ) -> None:
        self._is_halted = is_halted
        self.places, self.waiting, self.seated = places, deque(loops), dict[int, Loop]()
        self._free = list(reversed(range(places.count)))
        # The host's work would leave a GPU idle. So a round's losses are looked at only once the
        # next has been started, unless one model's checkpoints must fall on their epochs.
        self.ahead = places.count > 1 or (places.engine.queues and loops[0].page is None)
        self._most = places.most_steps
        self._flying: _Round | None = None

    def run_one(self) -> None:
        self._seat()
        self._validate()
        landed, self._flying = self._flying, self._start()
        if not self.ahead:
            landed, self._flying = self._flying, None
        self._land(landed)

    def is_due(self) -> bool:
        return any(x.page and x.page.is_due(x.epochs_run) for x in self.seated.values())

    def settle(self) -> None:
        """Hears the round that is under way, if there is one."""
        landed, self._flying = self._flying, None
        if landed:
            self._land(landed)

    def save(self) -> None:
        self.settle()
        for place, loop in self.seated.items():
            loop.save(self.places.read(place))

    def _land(self, landed: _Round | None) -> None:
        if landed:
            for place, parts in landed[1]().items():
                loop, course = landed[0][place]
                loop.hear(course, parts)
        self._validate()
        if ended := {place: loop for place, loop in self.seated.items() if loop.ending}:
            self._release(ended)

    def _seat(self) -> None:
        while self.waiting and self._free:
            place, loop = self._free.pop(), self.waiting[0]
            loop.begin(partial(self.places.read_parameters, place))
            self.places.write(place, loop.state)
            self.seated[place] = self.waiting.popleft()

    def _start(self) -> _Round | None:
        courses = {
            place: (loop, course)
            for place, loop in self.seated.items()
            if (course := loop.next_course(self._most, ahead=self.ahead))
        }
        if not courses:
            return None
        return courses, self.places.start({place: pair[1] for place, pair in courses.items()})

    def _validate(self) -> None:
        asked = {
            place: loop.validation.rows
            for place, loop in self.seated.items()
            if loop.awaits_validation and loop.validation
        }
        tallies = {}
        if asked:
            with abandoned_if(self._is_halted):
                tallies = self.places.tallies(asked)
        for place, tally in tallies.items():
            self.seated[place].validated(ranks.current().summed(tally))

    def _release(self, ended: dict[int, Loop]) -> None:
        for place, loop in ended.items():
            state = self.places.read(place)
            if loop.page:
                loop.save(state)
                loop.page.flush()
            loop.finish(state)
            del self.seated[place]
            self._free.append(place)
            if loop.asked and loop.patience.keeps_best:
                self.places.write(place, loop.state)
        for turn in range(max(len(loop.asked) for loop in ended.values())):
            asked = {
                p: Rows(x.data, x.asked[turn]) for p, x in ended.items() if turn < len(x.asked)
            }
            for place, scores in self.places.scores(asked).items():
                ended[place].answers.append(scores)

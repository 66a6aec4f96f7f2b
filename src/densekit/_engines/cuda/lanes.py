"""A batch of models on one GPU. Every kernel runs for all of them, each in a lane of its own."""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, final

import numpy as np

from densekit._engines.cuda import tuning
from densekit._engines.cuda.carried import get_carried, put_carried
from densekit._engines.cuda.graph import LANE_KERNELS, Program
from densekit._engines.cuda.resident import path_name, resident_schedule
from densekit._engines.cuda.schedule import schedule
from densekit._engines.cuda.source import Source
from densekit._engines.cuda.step import Schedule
from densekit._engines.cuda.transfer import Scratch
from densekit._engines.cuda.tuning import ceil_div
from densekit._engines.places import Course, Places, Rows
from densekit._engines.records import ADDRESS_WORDS, TICKET_WORDS, pack_task, struct_name, tickets
from densekit._math.tallies import classifies, tally_size
from densekit._plan.inputs import Dataset, Order, Settings, State, Stretch
from densekit._plan.primitives import Plan
from densekit._typing import Array

if TYPE_CHECKING:
    from densekit._engines.cuda.engine import CudaEngine

#: The rows that each lane scores at a time, and the most that all lanes' scores take at once.
_SCORING_BATCH, _SCORES_BYTES = 512, 64 << 20
#: Two rounds can be under way when Ctrl-C comes.
_ROUND_SECONDS = 0.25
#: The GPU waits while the host works on the first round's steps, of all lanes, and on the last's.
#: But each lane's part of a round has a cost of its own.
_ROUND_STEPS, _LANE_STEPS = 1 << 17, 1024


@final
class Lanes(Places):
    engine: "CudaEngine"

    @classmethod
    def open(cls, engine: "CudaEngine", plan: Plan, data: Dataset, wanted: int) -> "Lanes | None":
        """None if there is no room for two, or cuBLAS has the products: models then take turns."""
        target = engine.target
        training = resident_schedule(plan, target, Source.of(data), wanted)
        if training is None and schedule(plan, target).library_products:
            return None
        training = training or schedule(plan, target.shared_by(wanted))
        state = engine.state.bytes_for(training.layout.slots)
        blocks = training.phases[-2].blocks if training.resident else 0
        scoring = 4 * _SCORING_BATCH * 2 * sum(tuning.padded(n) for n in plan.network.widths)
        room = (engine.device.free_bytes() - 2 * _SCORES_BYTES) * 3 // 4
        fitting = room // (state + training.arena.size + scoring)
        count = min(fitting, tuning.lane_count(wanted, state, blocks, target))
        return cls(engine, plan, training, count) if count > 1 else None

    def __init__(self, engine: "CudaEngine", plan: Plan, training: Schedule, count: int) -> None:
        super().__init__(engine, plan)
        self.count, self._stream, self._state = count, engine.stream, engine.state
        self._state.reserve(count, training.layout.slots)
        self._training, engine.name = (
            Program(training, self._stream, lanes=count),
            path_name(training),
        )
        self._capacity = self._training.capacity()
        self._scoring: Program | None = None
        self._collect: Callable[[], dict[int, Array]] = dict
        self._rows: dict[int, tuple[Array, int]] = {}
        self._scratch = [
            Scratch(self._stream, "The batch's schedules and results") for _ in range(6)
        ]

    @property
    def most_steps(self) -> int:
        plan, resident = self.plan, self._training.schedule.resident
        flops = (3 if resident else 0.6) * self.engine.flops_per_second * _ROUND_SECONDS
        steps = int(flops / (plan.flops_per_row * (plan.batch + 30) * self.count))
        brief = max(_LANE_STEPS, _ROUND_STEPS // self.count)
        return max(1, min(steps, brief, super().most_steps))

    def write(self, place: int, state: State) -> None:
        self._state.write(place, state)
        put_carried(
            self._training, place, {k: v[0] for k, v in state.carried.items()}, self._stream
        )

    def read(self, place: int) -> State:
        carried = get_carried(self._training, place, self._stream)
        return replace(self._state.read(place, 1), carried={k: v[None] for k, v in carried.items()})

    def read_parameters(self, place: int) -> Array:
        return self._state.read_parameters(place, 1)

    def _task(self, data: Dataset, order: Order, settings: Settings, **others: int) -> bytes:
        rows = order.rows
        if rows is not None and id(rows) not in self._rows:
            self._rows[id(rows)] = rows, self.engine.uploads.acquire(rows)
        address = 0 if rows is None else self._rows[id(rows)][1]
        return pack_task(self.engine.held[data], order, settings, rows=address, **others)

    def start(self, courses: Mapping[int, Course]) -> Callable[[], dict[int, Array]]:
        plan, steps_done, texture = self.plan, self._state.steps, self.engine.texture(self.plan)
        assert plan.optimizer is not None
        passes = [len(courses[p].orders) if p in courses else 0 for p in range(self.count)]
        turns = tuning.take_turns(passes, self._capacity)
        table = np.zeros((*turns.shape, TICKET_WORDS), np.uint64)
        dropouts, schedules, spans, done = list[float](), [], {}, 0
        # The addresses count from 0 until the last round has finished with the memory.
        for place, course in courses.items():
            settings, order, steps = course.settings, course.orders[0], int(steps_done[place])
            stretch = Stretch(settings, order, course.first, course.rates.ravel())
            schedules.append(stretch.schedule(plan.optimizer, steps))
            task = self._task(
                course.data,
                order,
                settings,
                batch=plan.batch,
                first=course.first,
                steps_done=steps,
                dropout=8 * len(dropouts),
                schedule=16 * done,
                losses=16 * done,
                texture=texture,
            )
            keys = [order.key for order in course.orders]
            table[turns[:, place], place] = tickets(task, keys, course.rates.shape[1])
            dropouts += settings.dropout
            spans[place], done = slice(done, done + course.rates.size), done + course.rates.size
        numbers = np.concatenate([dropouts, *(part.ravel() for part in schedules)])
        self._collect()
        given, results = self._scratch[0].put(numbers), self._scratch[1].reserve(16 * done)
        table[..., ADDRESS_WORDS] += np.array(
            [given, given + 8 * len(dropouts), results], np.uint64
        )
        address = self._scratch[2].put(table)
        for place, course in courses.items():
            steps_done[place] += course.rates.size
        for turn, longest in enumerate(table[..., -1].max(axis=1).tolist()):
            at = address + turn * table[0].nbytes
            self._training.run_lanes(self._state.memory(0), at, longest)

        @cache
        def collect() -> dict[int, Array]:
            losses = self._stream.download(np.empty((done, 2)), results)
            return {
                p: losses[span].reshape(*courses[p].rates.shape, 2) for p, span in spans.items()
            }

        self._collect = collect
        return collect

    def _scored(self, asked: Mapping[int, Rows]) -> Iterator[tuple[dict[int, slice], int, int]]:
        """Scores some lanes at a time: each one's rows of the result, its address, the tickets'."""
        plan = self._scoring_plan(_SCORING_BATCH)
        if self._scoring is None:
            scheduled = schedule(plan, self.engine.target.shared_by(self.count))
            self._scoring = Program(scheduled, self._stream, lanes=self.count)
        row_bytes, waiting = 4 * plan.output.width, list(asked)
        while waiting:
            spans, rows = dict[int, slice](), 0
            while waiting and rows * row_bytes < _SCORES_BYTES:
                place = waiting.pop()
                spans[place] = slice(rows, rows := rows + asked[place].order.count)
            output = self._scratch[3].reserve(rows * row_bytes)
            table = np.zeros((self.count, TICKET_WORDS), np.uint64)
            for place, span in spans.items():
                at = output + span.start * row_bytes
                task = self._task(*asked[place], _NO_SETTINGS, batch=plan.batch, output=at)
                table[place] = tickets(task, [None], ceil_div(span.stop - span.start, plan.batch))
            address = self._scratch[4].put(table)
            self._scoring.run_lanes(self._state.memory(0), address, int(table[:, -1].max()))
            yield spans, output, address

    def scores(self, asked: Mapping[int, Rows]) -> dict[int, Array]:
        found: dict[int, Array] = {}
        for spans, output, _ in self._scored(asked):
            shape = max(span.stop for span in spans.values()), self._network.widths[-1]
            scores = self._stream.download(np.empty(shape, np.float32), output)
            found |= {place: scores[span] for place, span in spans.items()}
        return found

    def tallies(self, asked: Mapping[int, Rows]) -> dict[int, Array]:
        loss, width = str(self._network.loss), self._network.widths[-1]
        found: dict[int, Array] = {}
        (kernel,) = self.engine.device.kernels([(LANE_KERNELS, f"tally{struct_name(loss)}Loss", 0)])
        for spans, _, address in self._scored(asked):
            sums = np.empty((self.count, tally_size(loss, width)))
            out = self._scratch[5].reserve(sums.nbytes)
            argument = struct.pack("=2Q2q", address, out, width, classifies(loss))
            self._stream.launch(kernel, self.count, 0, argument)
            self._stream.download(sums, out)
            found |= {place: sums[place] for place in spans}
        return found

    def close(self) -> None:
        for part in (self._training, self._scoring, *self._scratch):
            if part:
                part.close()
        while self._rows:
            self.engine.uploads.release(self._rows.popitem()[1][0])


_NO_SETTINGS = Settings()

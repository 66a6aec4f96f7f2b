"""`densekit train`, whose beginning and end `densekit search` shares."""

import json
import re
import time
from typing import Any

import numpy as np

from densekit._cli import arrays
from densekit._cli.data import names_a_table
from densekit._cli.flags import by_their_own_names
from densekit._cli.launching import own_source
from densekit._cli.problem import Outputs, Problem, Sources
from densekit._cli.progress import ProgressBar, showing
from densekit._cli.results import Result, Search
from densekit._cli.tables import posing
from densekit._cli.writing import say
from densekit._engines import ranks, select
from densekit._models.mlp.classifier import MLPClassifier
from densekit._models.persistence import save_with_notes
from densekit._models.tabular.columns import USED


def parse_widths(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.split(",")] if text.strip() else []
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,8}", part) for part in parts):
        raise ValueError(
            f"--hidden takes positive widths with commas between, like 512,512, not {text!r}."
        )
    return tuple(map(int, parts))


def parse_kinds(pairs: list[str], ignored: list[str]) -> dict[str, str]:
    kinds = {}
    for pair in pairs:
        name, _, kind = pair.rpartition("=")
        if not name or kind not in USED:
            raise ValueError(f"--kind takes COL=number, COL=category or COL=date, not {pair!r}.")
        kinds[name] = kind
    return kinds | dict.fromkeys(ignored, "ignore")


def pose(sources: Sources, task: str, arguments: dict[str, Any], outputs: Outputs) -> Problem:
    """Checks the flags, and reads the data. An argument that is None takes its default."""
    arguments = {name: value for name, value in arguments.items() if value is not None}
    with by_their_own_names():
        MLPClassifier(**arguments).set_params(scaling=None)._validate_params()
    select.resolve(arguments["device"], arguments["precision"], np.dtype(np.float32), 0)
    outputs.check(sources)
    if names_a_table(own_source(sources.data)):
        if "{rank}" in sources.data:
            raise ValueError(
                "{rank} is for arrays. Give all the ranks one table, and each takes a part."
            )
        return posing.pose(sources, task, arguments)
    return arrays.pose(sources, task, arguments)


def train(problem: Problem, outputs: Outputs, search: Search | None = None) -> None:
    start = time.perf_counter()
    with by_their_own_names(), showing(ProgressBar(problem.score_name)) as bar:
        problem.fit(bar)
    seconds = time.perf_counter() - start
    problem.tell(*problem.findings())
    result = Result.of(problem, seconds, search)
    if outputs.model is None:
        say("The model was not saved: add -o FILE to keep it.")
    else:
        save_with_notes(problem.model, outputs.model, problem.notes)
        say(f"Saved {outputs.model}")
    if outputs.report is not None and ranks.current().rank == 0:
        from densekit._cli import reporting

        reporting.write(outputs.report, result)
        say(f"Wrote {outputs.report}")
    print(json.dumps(result.as_json()) if outputs.as_json else result.as_text())

"""`densekit search --scheduler`."""

import json
import socket
import sys

import pytest

from tests.cli.tables import QUICK
from tests.models.search.cases import local_cluster

distributed = pytest.importorskip("distributed")

SEARCH = f"search customers.csv --target churn --trials 3 --cv 2 {QUICK} --json"


def test_the_workers_run_the_trials_and_find_the_same_best(run, frame):
    with local_cluster(1) as client, distributed.get_task_stream(client) as tasks:
        said = run(f"{SEARCH} --scheduler {client.scheduler.address}")
    assert "Using 1 Dask worker" in said.err
    assert any(task["key"].startswith("run-") for task in tasks.data)
    there, here = (json.loads(one.out) | {"seconds": 0} for one in (said, run(SEARCH)))
    assert there == here


def test_a_scheduler_that_cannot_be_used_is_named(run, frame, monkeypatch):
    from dask import config

    with socket.socket() as deaf, config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        deaf.bind(("127.0.0.1", 0))
        flag = f"--scheduler tcp://127.0.0.1:{deaf.getsockname()[1]}"
        assert f"{flag} cannot be reached" in run(f"{SEARCH} {flag}", 2).err
    assert "needs an address" in run(f"{SEARCH} --scheduler=", 2).err
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert 'needs the "dask" extra' in run(f"{SEARCH} {flag}", 2).err

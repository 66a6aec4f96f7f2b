import os
import signal
from pathlib import Path

import numpy as np
import pytest

from densekit._engines.cpu.engine import NativeEngine
from densekit._io import model_file
from tests.cli.tables import QUICK

COMMANDS = [
    "train digits --epochs 4 --hidden 8",
    f"train customers.csv --target churn {QUICK}",
    f"search customers.csv --target churn --trials 2 --cv 2 {QUICK}",
    "rbm train digits --epochs 4 --hidden 8",
]


@pytest.mark.usefixtures("frame")
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_stopped_command_resumes_to_the_same_file(run, monkeypatch, command, number, status):
    run(f"{command} --device cpu -o whole")
    calls, train = [], NativeEngine.train

    def signalling(*arguments):
        calls.append(None)
        if len(calls) == 2:
            os.kill(os.getpid(), number)
        return train(*arguments)

    monkeypatch.setattr(NativeEngine, "train", signalling)
    line = f"{command} --device cpu -o resumed --checkpoint work"
    assert "The work is in work: add --resume" in run(line, status).err
    assert not Path("resumed").exists()
    assert "work exists. Go on from it with --resume" in run(line, 2).err
    assert "other data or settings: " in run(f"{line} --resume --seed 1", 2).err
    assert "Resuming from work" in run(f"{line} --resume").err
    np.testing.assert_equal(model_file.read(Path("resumed")), model_file.read(Path("whole")))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--resume", "--resume needs --checkpoint FILE"),
        ("--checkpoint same -o same", "needs a file of its own"),
        ("--checkpoint nowhere/work", "no such folder"),
    ],
)
def test_misuse(run, flags, message):
    assert message in run(f"train digits {flags}", 2).err

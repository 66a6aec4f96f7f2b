import sys
import warnings
from types import SimpleNamespace

import pytest

from densekit._cli.main import main
from tests.cli.tables import THOROUGH, customers, write


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        monkeypatch.setattr(sys, "argv", ["densekit", *line.split()])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == code, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def frame(run):
    """The customers, who are also in customers.csv."""
    write(table := customers(), "customers.csv")
    return table


@pytest.fixture
def trained(run, frame):
    """The customers, with a model of their churn in the file `model`."""
    run(f"train customers.csv --target churn {THOROUGH} -o model")
    return frame

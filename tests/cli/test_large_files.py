"""Files that count as large are mapped, and what is made from them goes to files too."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import densekit as dk
from densekit._cli import problem
from densekit._io import spool
from densekit._io.tables import reading, source
from tests.cli.tables import THOROUGH, customers, write


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch, tmp_path):
    monkeypatch.setattr(spool, "LARGE_BYTES", 2000)
    monkeypatch.setattr(spool, "_PIECE_BYTES", 1 << 16)
    monkeypatch.setenv("DENSEKIT_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("dtype", "order", "target"),
    [("f4", "C", 99), ("f4", "C", 0), ("f8", "F", 7), ("f2", "C", 99), ("i2", "C", 7)],
)
def test_an_array_is_never_in_memory(run, monkeypatch, dtype, order, target):
    monkeypatch.setattr(problem, "_MOST_HELD_CELLS", 20_000)
    monkeypatch.setattr("densekit._models.scaling._BLOCK_VALUES", 1 << 14)
    monkeypatch.setattr("densekit._cli.data._BLOCK_VALUES", 1 << 14)
    X = np.random.default_rng(0).integers(-9, 9, (20_000, 100)).astype(dtype, order=order)
    X[:, target] = X[:, 50] > 0
    np.save("big.npy", X)
    line = f"train big.npy --target {target} --hidden 8 --epochs 2 --lr 0.05 --json"
    line += " --max-data-memory 0.5MB"
    run(line)  # for its imports
    tracemalloc.start()
    result = json.loads(run(line).out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result["rows"], result["accuracy"] > 0.9, peak < 4e6) == (19_798, True, True)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_spooled_table_is_the_table(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(source, "piece_rows", lambda _: 50)
    monkeypatch.setattr(source, "PIECE_CELLS", 500)
    frame = customers().assign(count=pd.array([*range(399), None]), note=[None] * 399 + ["x"])
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"t.{suffix}", index=False)
    plain, large = (
        reading.read(path, reading.Options(), spools=spools) for spools in (False, True)
    )
    assert (plain.is_spooled, large.is_spooled) == (False, True)
    for name, column in plain.frame.items():
        assert large.frame[name].dropna().tolist() == column.dropna().tolist()
        assert large.frame[name].isna().tolist() == column.isna().tolist()


def test_a_numeric_table_loads_as_a_mapped_array(tmp_path):
    frame = pd.DataFrame({"a": np.arange(900), "b": np.r_[np.nan, np.ones(899)], "y": 2})
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=100)
    data = dk.load_dataset(tmp_path / "t.parquet", target="y")
    assert spool.is_mapped(data.X_train)
    np.testing.assert_array_equal(np.c_[data.X_train, data.y_train], frame)


@pytest.mark.parametrize(
    "command", [f"train {THOROUGH}", "search --trials 2 --epochs 30 --models 1"]
)
def test_a_table_trains_without_its_held_out_and_unlabelled_rows(run, command):
    frame = customers()
    frame.loc[:19, ["churn", "plan"]] = None, "trial"
    write(frame, "big.csv")
    result = json.loads(
        run(f"{command} big.csv --target churn -o model --report r.html --json").out
    )
    assert (result["rows"] in range(340, 347), result["accuracy"] > 0.85) == (True, True)
    model = dk.load("model")
    assert [part["values"].tolist() for part in model._parts_learnt if "values" in part] in (
        [["basic", "gold"]],
        [["gold", "basic"]],
    )
    assert model.column_kinds_["id"] == "identifier"


def test_a_bad_size_is_named(run):
    assert "a size such as 500MB" in run("train digits --max-data-memory lots", 2).err
    assert "Raise --max-data-memory" in run("rbm train digits --max-data-memory 1kb", 2).err

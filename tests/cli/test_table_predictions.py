import json
import os
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

import densekit as dk
from densekit._io.tables import source
from tests.cli.tables import QUICK, THOROUGH, cells, customers, write


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(source, "PIECE_CELLS", 50)
    assert source.piece_rows(6) < 200


def chances(run, name, flags=""):
    rows = cells(run(f"predict model {name} --proba {flags}").out)[1:]
    return np.array([row[1:] for row in rows], float)


def test_pieces_keep_the_order_and_share_one_warning(run, trained, small_pieces):
    new = trained.assign(plan=trained.plan.mask(trained.id % 50 == 0, "platinum"))
    write(new, "new.csv")
    said = run("predict model new.csv --proba")
    header, *rows = cells(said.out)
    with pytest.warns(UserWarning, match="8 in 'plan'"):
        expected = dk.load("model").predict_proba(new)
    assert header == ["prediction", "proba_no", "proba_yes"]
    np.testing.assert_allclose(np.array(rows)[:, 1:].astype(float), expected, atol=2e-3)
    assert [row[0] for row in rows] == np.array(["no", "yes"])[expected.argmax(axis=1)].tolist()
    for text in (said.err, run("evaluate model new.csv").err):
        assert (text.count("never saw"), "8 in 'plan'" in text) == (1, True)


def test_memory_does_not_grow_with_the_rows(run, trained, monkeypatch):
    monkeypatch.setattr(source, "PIECE_CELLS", 10_000)
    peaks = []
    for rows in (3000, 15_000):
        write(customers(rows), "long.csv")
        tracemalloc.start()
        run("predict model long.csv -o out.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(Path("out.csv").read_text().splitlines()) == rows + 1
    assert peaks[1] < 1.5 * peaks[0]


def test_columns_reordered_added_or_in_another_case(run, trained):
    changed = trained.iloc[:, ::-1].drop(columns="id").rename(columns=str.upper)
    write(changed.assign(extra=1.5, exported="03/04/2024"), "changed.csv")
    np.testing.assert_array_equal(chances(run, "changed.csv"), chances(run, "customers.csv"))
    assert run("evaluate model changed.csv").out == run("evaluate model customers.csv").out


def test_one_row_is_read_as_the_training_was(run, frame):
    write(table := frame.assign(plan=np.resize(["1.10", "1.1", "x"], 400)), "table.csv")
    run(f"train table.csv --target churn {QUICK} -o model")
    write(table[:1], "named.csv")
    write(table[:1], "bare.csv", header=False)
    for name in ("named.csv", "bare.csv"):
        np.testing.assert_allclose(chances(run, name), chances(run, "table.csv")[:1], atol=2e-3)


@pytest.mark.parametrize("trained_with_header", [True, False])
def test_with_no_header_columns_go_by_place_with_or_without_the_target(
    run, frame, trained_with_header
):
    write(frame, "bare.csv", header=False)
    write(frame.drop(columns="churn"), "features.csv", header=False)
    write(frame.drop(columns=["churn", "noise"]), "short.csv", header=False)
    run(f"train {'customers' if trained_with_header else 'bare'}.csv --target 3 {QUICK} -o model")
    for name in ("bare.csv", "features.csv"):
        np.testing.assert_array_equal(chances(run, name), chances(run, "customers.csv"))
    assert run("evaluate model bare.csv").out == run("evaluate model customers.csv").out
    assert "lacks the target" in run("evaluate model features.csv", 2).err
    assert "has 4 columns" in run("predict model short.csv", 2).err


def test_a_first_row_of_words_is_not_lost_as_a_header(run):
    words = pd.DataFrame(np.random.default_rng(0).choice(["red", "green", "blue"], (200, 3)))
    write(words, "words.csv", header=False)
    run(f"train words.csv --no-header --target -1 {QUICK} -o model")
    Path("two.csv").write_text("red,green\nblue,blue\n")
    assert len(chances(run, "two.csv")) == 2


def test_the_flags_that_settled_the_training_are_remembered(run, frame):
    dates = [f"{1 + i % 12:02}/{1 + i % 7:02}/2024" for i in range(400)]
    write(frame.assign(joined=dates), "doubt.csv")
    write(frame.assign(joined=pd.to_datetime(dates, dayfirst=True)), "plain.csv")
    assert "--day-first" in run("train doubt.csv --target churn", 2).err
    run(f"train doubt.csv --target churn --day-first {QUICK} -o model")
    assert "with --day-first, as in training" in run("predict model doubt.csv").err
    np.testing.assert_array_equal(chances(run, "doubt.csv"), chances(run, "plain.csv"))
    assert (chances(run, "doubt.csv", "--month-first") != chances(run, "plain.csv")).any()
    run(f"train plain.csv --target churn {QUICK} -o model")
    assert "--day-first" in run("predict model doubt.csv", 2).err


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read_once(run, trained):
    os.mkfifo("pipe")
    text = trained.to_csv(index=False, header=False)
    threading.Thread(target=Path("pipe").write_text, args=[text], daemon=True).start()
    np.testing.assert_array_equal(chances(run, "pipe"), chances(run, "customers.csv"))


def test_labels_stay_text_in_a_spreadsheet(run, frame):
    write(frame.assign(churn=frame.churn.map({"yes": "=1+1", "no": "<b>x</b>"})), "labels.csv")
    run(f"train labels.csv --target churn {THOROUGH} -o model")
    header, *rows = cells(run("predict model labels.csv --proba").out)
    assert header == ["prediction", "proba_<b>x</b>", "proba_=1+1"]
    assert {row[0] for row in rows} == {"'=1+1", "<b>x</b>"}


def test_labels_spelt_another_way_are_matched_and_new_ones_count_as_wrong(run, trained):
    right = json.loads(run("evaluate model customers.csv --json").out)["accuracy"]
    write(trained.assign(churn=trained.churn.str.upper()).rename(columns={"churn": "left"}), "loud")
    said = run("evaluate model loud --target left --json")
    assert (json.loads(said.out)["accuracy"], "'YES' is 'yes'" in said.err) == (right, True)
    write(trained.assign(churn=trained.churn.mask(trained.id < 200, "maybe")), "new")
    said = run("evaluate model new --json")
    assert json.loads(said.out)["accuracy"] <= 0.5
    assert "200 rows count as wrong" in said.err


def test_numbered_classes_meet_a_label_that_is_a_word(run, frame):
    numbered = frame.assign(churn=(frame.churn == "yes").astype(int))
    write(numbered, "numbered.csv")
    write(numbered.assign(churn=numbered.churn.astype(str).mask(frame.id < 200, "?!")), "new.csv")
    line = f"train numbered.csv --target churn --test new.csv {THOROUGH} --report page.html --json"
    said = run(line)
    assert 0.4 < json.loads(said.out)["accuracy"] <= 0.5
    assert "200 rows count as wrong" in said.err


@pytest.mark.parametrize("highest", [20, 5000], ids=["frame", "sparse"])
def test_a_libsvm_file_may_lack_indices_or_have_new_ones(run, highest):
    y = np.arange(200) % 2
    X = sparse.lil_array((200, highest))
    X[np.arange(200), y], X[:100, highest - 1] = 1, 2
    dump_svmlight_file(X.toarray(), y, "train", zero_based=False)
    said = run(f"train train {THOROUGH} -o model --report page.html --json")
    assert json.loads(said.out)["accuracy"] == 1
    Path("narrow").write_text("0 1:1\n1 2:1\n")
    Path("wide").write_text("0 1:1 9000:5\n1 2:1\n")
    assert run("predict model narrow").out == "prediction\n0\n1\n"
    np.testing.assert_array_equal(chances(run, "narrow"), chances(run, "wide"))
    assert "100.00% on 2 rows" in run("evaluate model wide").out
    assert "test accuracy 100.00%" in run(f"train train --test narrow {THOROUGH}").out


def test_a_model_fitted_in_python_reads_tables_and_arrays(run, frame):
    X = frame[["spend", "noise"]]
    model = dk.TabularClassifier((8,), n_models=1, max_iter=2, random_state=0).fit(X, frame.churn)
    dk.save(model, "model")
    np.save("X.npy", X.to_numpy())
    for name in ("customers.csv", "X.npy"):
        np.testing.assert_allclose(chances(run, name), model.predict_proba(X))
    assert "--target" in run("evaluate model customers.csv", 2).err
    scored = json.loads(run("evaluate model customers.csv --target churn --json").out)
    assert scored["accuracy"] == model.score(X, frame.churn)


def test_a_model_of_arrays_reads_a_table_of_numbers(run, frame):
    X = frame[["spend", "noise"]].to_numpy()
    np.savez("set.npz", X=X, y=frame.churn.to_numpy(str))
    write(pd.DataFrame(X), "X.csv", header=False)
    run(f"train set.npz {QUICK} -o model")
    np.testing.assert_array_equal(chances(run, "X.csv"), chances(run, "set.npz"))


def test_the_training_file_s_habits_settle_a_lone_row(run):
    rows = ["1,250;03/04/2020", "2,500;25/04/2020", "0,75;01/01/2021", "3,1;07/03/2020"] * 50
    lines = [f"{row};{i % 4 / 3:.2f}".replace(".", ",") for i, row in enumerate(rows)]
    Path("all.csv").write_text("\n".join(["size;day;y", *lines]))
    Path("lone.csv").write_text(f"size;day\n{rows[0]}\n")
    run(f"train all.csv --target y --task regression {QUICK} -o habits")
    among, lone = (cells(run(f"predict habits {name}.csv").out)[1] for name in ("all", "lone"))
    assert float(lone[0]) == pytest.approx(float(among[0]))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_booleans_durations_and_zones_survive_a_file(run, suffix):
    count = np.arange(200)
    frame = pd.DataFrame({"flag": count % 2 == 0, "wait": pd.to_timedelta(count, "h")})
    frame["at"] = pd.date_range("2020-01-01", periods=200, freq="17h", tz="Asia/Tokyo")
    model = dk.TabularRegressor((8,), n_models=1, max_iter=3).fit(frame, count)
    dk.save(model, "typed")
    getattr(frame, f"to_{suffix}")(f"typed.{suffix}", index=False)
    got = np.array(cells(run(f"predict typed typed.{suffix}").out)[1:], float).ravel()
    np.testing.assert_allclose(got, model.predict(frame), 1e-5)


@pytest.mark.parametrize("name", ["out.parquet", "out.XLSX", "out.csv.gz"])
def test_csv_is_not_written_under_another_format_s_name(run, trained, name):
    assert "plain CSV" in run(f"predict model customers.csv -o {name}", 2).err
    assert not Path(name).exists()


def test_a_missing_extra_is_named(run, trained, monkeypatch):
    pytest.importorskip("openpyxl")
    trained.to_excel("customers.xlsx", index=False)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert "densekit[tables]" in run("predict model customers.xlsx", 2).err

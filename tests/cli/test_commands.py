import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest

import densekit as dk
from densekit._cli.progress import ProgressBar

X = np.random.default_rng(0).random((300, 3)) * [1, 1e4, 1e-3] + [0, 1e6, 0]
Y = (X[:, 1] > 1.005e6).astype(int)


@pytest.fixture
def run(run):
    np.savez("set.npz", X=X, y=Y)
    return run


def table(text):
    return list(csv.reader(io.StringIO(text)))


def test_train_evaluate_predict_and_info_on_digits(run, device, tmp_path):
    trained = run(f"train digits --hidden 64 --epochs 30 --device {device} -o model --json")
    result = json.loads(trained.out)
    assert (result["rows"], result["engine"]) == (1438, dk.load("model").engine_)
    assert result["accuracy"] > 0.94
    assert all(
        word in trained.err
        for word in ("epoch 30/30", "loss", "accuracy", "rows/s", "scaling: max")
    )
    scored = json.loads(run("evaluate model digits --json").out)
    assert (scored["accuracy"], scored["rows"], scored["engine"]) == (
        result["accuracy"],
        359,
        result["engine"].replace("resident", "graph"),  # only training is ever resident
    )
    run("predict model digits --proba -o out.csv")
    header, *rows = table((tmp_path / "out.csv").read_text())
    values = np.array(rows, float)
    assert header == ["prediction", *(f"proba_{i}" for i in range(10))]
    assert np.mean(values[:, 0] == dk.load_dataset("digits").y_test) == result["accuracy"]
    np.testing.assert_array_equal(values[:, 1:].argmax(axis=1), values[:, 0])
    assert "layers: 64-64-10, relu, softmax output" in run("info model").out


@pytest.mark.gpu
def test_the_main_job_reaches_its_accuracy(data_folder, run, gpu):
    path = "cuda-resident" if gpu.arch == 90 else "cuda-graph"
    result = json.loads(run("train mnist --hidden 800 --epochs 20 --json").out)
    assert (result["engine"], result["accuracy"] >= 0.983) == (path, True)


def test_the_defaults_learn_from_unscaled_columns_and_targets(run):
    assert json.loads(run("train set.npz --hidden 32 --json").out)["accuracy"] > 0.95
    np.save("table.npy", np.column_stack([5e5 + 1e8 * X[:, 2], X]))
    assert (
        json.loads(run("train table.npy --target 0 --hidden 32 -o model --json").out)["rmse"] < 1500
    )
    assert json.loads(run("evaluate model table.npy --json").out)["rmse"] < 1500
    np.save("features.npy", X)
    with_target, without = (run(f"predict model {name}.npy").out for name in ("table", "features"))
    assert (with_target, len(table(without))) == (without, 301)


def test_the_test_set_never_changes_the_model(run):
    np.savez("flipped.npz", X=X * 2, y=1 - Y)
    for test in ("set", "flipped"):
        run(f"train set.npz --test {test}.npz --epochs 15 --hidden 8 -o {test}.model")
    np.testing.assert_array_equal(
        dk.load("set.model").coefs_[0], dk.load("flipped.model").coefs_[0]
    )


def test_an_ensemble_shows_its_progress_as_one_model(run):
    said = run("train set.npz --hidden 4 --epochs 2 --models 3 -o model").err
    assert (said.count("epoch 1/2"), said.count("epoch 2/2")) == (1, 1)
    assert dk.load("model").n_models == 3


def test_one_hot_targets_in_their_own_file(run):
    np.save("X.npy", X)
    np.save("y.npy", np.eye(2)[Y])
    run("train X.npy --labels y.npy --hidden 16 -o model")
    assert json.loads(run("evaluate model X.npy --labels y.npy --json").out)["accuracy"] > 0.95


def test_named_columns_are_matched_by_name(run):
    columns = {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "label": Y, "extra": Y}
    for name, order in (
        ("train", "a b c label"),
        ("mixed", "label extra c b a"),
        ("short", "a c label"),
    ):
        np.save(
            name, np.rec.fromarrays([columns[key] for key in order.split()], names=order.split())
        )
    trained = run("train train.npy --target label --test mixed.npy --hidden 16 -o model --json")
    assert json.loads(trained.out)["accuracy"] > 0.95
    assert run("predict model mixed.npy").out == run("predict model train.npy").out
    assert "lacks the column 'b'" in run("evaluate model short.npy", 2).err


def test_an_unlabelled_test_part_is_predicted_and_scored_by_labels(run):
    np.savez("contest.npz", X_train=X, y_train=Y, X_test=X[:50])
    np.save("wrong.npy", 1 - Y[:50])
    assert "30 held-out rows" in run("train contest.npz --hidden 16 -o model").err
    assert len(table(run("predict model contest.npz").out)) == 51
    assert "test part of contest.npz has no targets" in run("evaluate model contest.npz", 2).err
    assert (
        json.loads(run("evaluate model contest.npz --labels wrong.npy --json").out)["accuracy"]
        < 0.1
    )


def test_a_few_distinct_whole_numbers_are_not_classes(run):
    np.savez("prices.npz", X=X[:12], y=100 * np.arange(12))
    assert "rmse" in json.loads(run("train prices.npz --hidden 4 --json").out)


def test_labels_stay_text(run):
    labels = np.array(["=1+1", '[/b] "x",\ny', "-3"])
    np.savez("text.npz", X=np.eye(3).repeat(20, axis=0), y=labels.repeat(20))
    run("train text.npz --hidden 8 --lr 0.05 -o model")
    assert [row[0] for row in table(run("predict model text.npz").out)[1::20]] == [
        "'=1+1",
        labels[1],
        "-3",
    ]
    assert repr(labels[1].item()) in run("info model").out
    np.savez("more.npz", X=np.eye(3), y=[labels[0], labels[1], "new"])
    scored = run("evaluate model more.npz")
    assert ("66.67%" in scored.out, "1 rows count as wrong" in scored.err) == (True, True)
    assert "None of the targets is a class" in run("evaluate model set.npz", 2).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train nan.npz -o model", "nan.npz has NaN at row 7, column 2"),
        ("train empty.npz -o model", "empty.npz is an empty set"),
        ("train cut.idx -o model", "cut.idx cannot be read: it is truncated"),
        ("train nothing -o model", "There is no file or folder nothing"),
        ("train X.npy -o model", "X.npy has no targets"),
        ("train X.npy --target 9 -o model", "has no column '9'"),
        (
            "train set.npz --test digits -o model",
            "digits has 64 features, but the training data has 3",
        ),
        ("train set.npz --device cuda -o model", 'device="cuda" cannot be used: no NVIDIA driver'),
        ("train set.npz --precision half -o model", "--precision must be"),
        ("train set.npz --hidden 8,x -o model", "--hidden takes positive widths"),
        ("train set.npz --hidden 3000000,3000000 -o model", "The model would take"),
        ("train X.npy --target 0 --task classification", "the targets have fractions"),
        ("predict model set.npz -o X.npy", "would overwrite the input file X.npy"),
        ("evaluate model set.npz --device cuda", "cannot be used"),
        ("train set.npz --lr 0 -o model", "--lr must be"),
        ("train set.npz -o nowhere/model", "nowhere: There is no such folder"),
        ("train set.npz -o set.npz", "would overwrite the input file set.npz"),
        ("predict model digits", "digits has 64 features, but the training data has 3"),
        ("predict model nan.npz -o out.csv", "has NaN at row 7"),
        ("predict model set.npz -o model", "would overwrite the input file model"),
        ("predict cut.model set.npz", "cut.model is truncated"),
        ("evaluate absent set.npz", "absent: No such file"),
        ("info set.npz", "is not a densekit model file"),
    ],
)
def test_bad_input_gets_one_message_and_changes_no_file(run, tmp_path, no_gpu, line, message):
    run("train set.npz --hidden 2 --epochs 1 -o model")
    np.savez("nan.npz", X=np.where(np.arange(900).reshape(300, 3) == 23, np.nan, X), y=Y)
    np.savez("empty.npz", X=X[:0], y=Y[:0])
    np.save("X.npy", X)
    (tmp_path / "cut.idx").write_bytes(b"\0\0\x08\1\0\0\0\x09abc")
    (tmp_path / "cut.model").write_bytes((tmp_path / "model").read_bytes()[:-5])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run(line, 2)
    assert (result.out, result.err.count("Error:")) == ("", 1)
    assert message in result.err.splitlines()[-1]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_ctrl_c_saves_nothing(run, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ProgressBar, "advanced", interrupt)
    assert "Nothing was saved" in run("train set.npz -o model", 130).err
    assert not (tmp_path / "model").exists()


def test_a_terminal_gets_a_bar(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "120")
    shown = run("train set.npz --hidden 4 --epochs 2").err
    assert all(part in shown for part in ("━", "epoch 2/2", "loss", "accuracy", "rows/s"))


def test_as_a_program_usage_errors_exit_2_and_info_lists_engines():
    def program(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "densekit", *arguments], capture_output=True, text=True
        )

    wrong, info = program("train", "digits", "--epochs", "0"), program("info")
    assert (wrong.returncode, "--epochs" in wrong.stderr, "Traceback" in wrong.stderr) == (
        2,
        True,
        False,
    )
    assert [line.split(":")[0] for line in info.stdout.splitlines()[1:4]] == [
        "reference",
        "cpu",
        "cuda",
    ]

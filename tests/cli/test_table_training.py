import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import densekit as dk
from densekit._cli.progress import ProgressBar
from tests.cli.tables import QUICK, THOROUGH, cells, customers, write


def same_model(first, second):
    return np.array_equal(dk.load(first)._parameters, dk.load(second)._parameters)


@pytest.fixture
def published(data_folder, monkeypatch, request):
    folder = data_folder.resolve() / "tables"
    if not folder.is_dir():
        pytest.skip("DENSEKIT_DATA holds no tables/")
    request.getfixturevalue("run")
    Path("tables").symlink_to(folder)


def test_it_says_what_it_read_and_beats_the_baseline(run, frame, device):
    said = run(f"train customers.csv --target churn {THOROUGH} --device {device} -o model --json")
    result = json.loads(said.out)
    assert (result["rows"], result["engine"]) == (360, dk.load("model").engine_)
    assert result["accuracy"] > 0.85
    assert result["baseline"] == pytest.approx((frame.churn == "no").mean(), abs=0.03)
    for fact in (
        "Read customers.csv (CSV): 400 rows of 5 features.",
        "classification, with the labels 'no', 'yes'.",
        "40 held-out rows",
        "Used as numbers: spend, noise.",
        "Used as categories: plan.",
        "Used as dates: joined.",
        "Left out as identifiers: id.",
    ):
        assert fact in said.err
    assert run("info model").out.startswith("TabularClassifier")


def test_a_regression_is_set_beside_the_mean(run, frame):
    write(test := customers(50, seed=1), "test.csv")
    line = f"train customers.csv --target spend --test test.csv {THOROUGH} -o model"
    result = json.loads(run(f"{line} --json").out)
    assert result["baseline"] == pytest.approx(
        np.sqrt(((test.spend - frame.spend.mean()) ** 2).mean())
    )
    assert result["rmse"] < 0.8 * result["baseline"]
    assert json.loads(run("evaluate model test.csv --json").out)["rmse"] == result["rmse"]
    assert f"against {result['baseline']:.6g} for the training mean" in run(line).out


@pytest.mark.parametrize(
    ("line", "metric"),
    [
        ("adult.data --target -1", "accuracy"),
        ("adult.test --target 14", "accuracy"),
        ("covtype-subset.csv.gz --target Cover_Type", "accuracy"),
        ("heart_scale", "accuracy"),
        ("housing.csv --target median_house_value", "rmse"),
        ("penguins-raw.csv --target Species", "accuracy"),
        ("titanic.csv --target Survived", "accuracy"),
        ("vote.arff --target Class", "accuracy"),
        ("winequality-red.csv --target quality", "accuracy"),
    ],
)
def test_published_tables_train_and_predict(published, run, line, metric):
    result = json.loads(run(f"train tables/{line} {THOROUGH} --epochs 5 -o model --json").out)
    assert (result[metric] > result["baseline"]) == (metric == "accuracy")
    predicted = cells(run(f"predict model tables/{line.split()[0]}").out)
    assert len(predicted) - 1 == pytest.approx(result["rows"] / 0.9, abs=1.2)


def test_adult_has_no_header_and_a_test_file_whose_labels_end_in_a_dot(published, run):
    line = f"train tables/adult.data --target -1 --test tables/adult.test {QUICK} -o model --json"
    said, scored = run(line), run("evaluate model tables/adult.test --json")
    first, second = json.loads(said.out), json.loads(scored.out)
    assert (first["rows"], second["rows"]) == (32561, 16281)
    assert first["accuracy"] == second["accuracy"] > 0.83
    for text in (said.err, scored.err):
        assert "end in a dot" in text
        assert "Skipped 1 line" in text
    assert not any("?" in part.get("values", ()) for part in dk.load("model")._parts_learnt)


def test_titanic_loses_its_identifiers_and_keeps_rows_with_no_age(published, run):
    said = run(f"train tables/titanic.csv --target Survived --holdout 0 {QUICK} -o model").err
    left_out = " ".join(line for line in said.splitlines() if line.startswith("Left out"))
    assert ("PassengerId" in left_out, "Name" in left_out) == (True, True)
    assert "891 training rows" in said
    assert dk.load("model").column_kinds_["Age"] == "number"
    chances = np.array(cells(run("predict model tables/titanic.csv --proba").out)[1:], float)
    assert (chances.shape, np.isfinite(chances).all()) == ((891, 3), True)


def test_a_european_export_gives_the_clean_file_s_model(run, frame):
    lines = frame.to_csv(index=False, sep=";", decimal=",").splitlines()
    Path("export.csv").write_text("".join(f"{line};;\r\n" for line in lines) + ";;;;;;;\r\n" * 3)
    run(f"train customers.csv --target churn {QUICK} -o clean")
    said = run(f"train export.csv --target churn {QUICK} -o export").err
    assert same_model("clean", "export")
    assert ("3 empty rows" in said, "decimal commas" in said) == (True, True)


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "jsonl"])
def test_other_formats_give_the_same_model_and_predictions(run, frame, suffix):
    if suffix == "jsonl":
        frame.to_json("other.jsonl", orient="records", lines=True)
    else:
        pytest.importorskip({"parquet": "pyarrow", "xlsx": "openpyxl"}[suffix])
        (frame.to_excel if suffix == "xlsx" else frame.to_parquet)(f"other.{suffix}", index=False)
    run(f"train customers.csv --target churn {QUICK} -o clean")
    run(f"train other.{suffix} --target churn {QUICK} -o other")
    assert same_model("clean", "other")
    expected = run("predict clean customers.csv --proba").out
    assert run(f"predict clean other.{suffix} --proba").out == expected


@pytest.mark.parametrize(("cell", "meaning"), [("n/a", ""), ("1,234.5", "1234.5")])
def test_one_odd_cell_leaves_a_column_numeric(run, frame, cell, meaning):
    for name, value in (("odd", cell), ("plain", meaning)):
        write(frame.assign(spend=frame.spend.astype(str).mask(frame.id == 7, value)), name)
        run(f"train {name} --target churn --holdout 0 {QUICK} -o {name}.model")
    assert dk.load("odd.model").column_kinds_["spend"] == "number"
    assert same_model("odd.model", "plain.model")


def test_rows_with_no_target_are_counted(run, frame):
    write(frame.assign(churn=frame.churn.mask(frame.id < 7)), "gaps.csv")
    said = run(f"train gaps.csv --target churn --test gaps.csv {QUICK} -o model --json")
    assert said.err.count("Dropped 7 rows of gaps.csv with no target") == 2
    assert json.loads(said.out)["rows"] == 393
    scored = run("evaluate model gaps.csv")
    assert ("Dropped 7 rows" in scored.err, "on 393 rows" in scored.out) == (True, True)
    assert len(cells(run("predict model gaps.csv").out)) == 401


def test_the_test_rows_never_change_the_model(run, frame):
    write(frame.assign(spend=frame.spend * 9, plan="new", churn="yes"), "odd.csv")
    for test in ("customers", "odd"):
        run(f"train customers.csv --target churn --test {test}.csv {QUICK} -o {test}.model")
    assert same_model("customers.model", "odd.model")


def test_a_class_of_one_row_is_never_held_out(run, frame):
    write(frame.assign(churn=frame.churn.mask(frame.id < 15, "r" + frame.id.astype(str))), "rare")
    run(f"train rare --target churn --holdout 0.5 {QUICK} -o model")
    assert len(dk.load("model").classes_) == 17


def test_an_ignored_column_is_not_needed_later(run, frame):
    write(frame.drop(columns=["id", "noise", "joined"]), "less.csv")
    flags = f"--ignore NOISE --ignore 4 --test less.csv {QUICK} -o model"
    assert "as asked: joined, noise." in run(f"train customers.csv --target churn {flags}").err
    assert run("predict model less.csv").out == run("predict model customers.csv").out


def test_a_column_s_kind_can_be_given(run, frame):
    write(frame.assign(zip=np.resize([10115, 80331, 20095], 400))[["id", "zip", "churn"]], "t.csv")
    run(f"train t.csv --target churn --kind zip=category --kind 0=number {QUICK} -o model")
    assert dk.load("model").column_kinds_ == {"id": "number", "zip": "category"}
    assert "--kind" in run(f"train t.csv --target churn --ignore zip {QUICK}", 2).err


def test_a_divergence_names_the_flag_to_lower(run, frame):
    assert "Lower --lr" in run(f"train customers.csv --target churn {QUICK} --lr 1e30", 2).err


def test_the_manual_s_examples_run(run, frame):
    write(customers(20, seed=1), "new.csv")
    manual = (Path(__file__).parents[2] / "docs/command-line.md").read_text()
    for command, rest in re.findall(r"(?m)^\$ densekit (\w+) (.*)", manual):
        run(f"{command} {rest} {QUICK * (command in ('train', 'search'))}")
    assert len(cells(Path("predictions.csv").read_text())) == 21
    assert Path("best.safetensors").exists()


@pytest.mark.parametrize(
    ("labels", "flag", "classes"),
    [
        (["1", "2", "3"], "", [1, 2, 3]),
        (["1", "2", "3"], "--task regression", None),
        (["0.5", "1.5", "2.5"], "", None),
        (["0.5", "1.5", "2.5"], "--task classification", ["0.5", "1.5", "2.5"]),
        (list(map(str, range(40))), "--task classification", list(range(40))),
        (["1"] * 99 + ["other"], "--task classification", ["1", "other"]),
    ],
)
def test_the_task_is_inferred_unless_given(run, frame, labels, flag, classes):
    write(frame.assign(churn=np.resize(labels, 400)), "table.csv")
    run(f"train table.csv --target churn {flag} {QUICK} -o model")
    found = getattr(dk.load("model"), "classes_", None)
    assert (found if found is None else found.tolist()) == classes
    scored = run("evaluate model table.csv")
    assert ("label" in scored.err.lower(), "on 400 rows" in scored.out) == (False, True)


def test_targets_in_their_own_file(run, frame):
    write(frame.drop(columns="churn"), "features.csv")
    write(frame.churn, "labels.csv", header=False)
    np.save("labels.npy", frame.churn.to_numpy(str))
    run(f"train customers.csv --target churn {QUICK} -o whole")
    for labels in ("labels.csv", "labels.npy"):
        run(f"train features.csv --labels {labels} {QUICK} -o apart")
        assert same_model("whole", "apart")
        scored = run(f"evaluate apart features.csv --labels {labels}")
        assert scored.out == run("evaluate whole customers.csv").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train customers.csv", "with --target: one of id, spend, plan"),
        ("train customers.csv --target chrun", "The nearest names are 'churn'"),
        ("train customers.csv --target churn --ignore nois", "The nearest names are 'noise'"),
        ("train customers.csv --target churn --ignore churn", "is the target"),
        ("train customers.csv --target joined", "holds dates"),
        ("train customers.csv --target plan --task regression", "needs numbers"),
        ("train customers.csv --target churn --scaling max", "--scaling is for arrays"),
        ("train customers.csv --target churn --decimal x", "--decimal"),
        ("train customers.csv --target churn --lr 0", "--lr must be"),
        ("train customers.csv --target churn -o customers.csv", "would overwrite"),
        ("train customers.csv --target churn --report customers.csv", "would overwrite"),
        ("train customers.csv --target churn -o x --report x", "a file each"),
        ("train customers.csv --target churn --report no/x.html", "no such folder"),
        ("train customers.csv --target churn --test short.csv", "'spend'"),
        ("train customers.csv --target churn --test odd.csv", "None of the targets is a class"),
        ("train customers.csv --labels customers.csv", "400 targets in one column"),
        ("train odd.csv --target churn", "nothing to learn"),
        ("train odd.csv --target name", "looks like an identifier"),
        ("train odd.csv --target empty", "missing in every row"),
        ("train ragged.csv --target churn", "Line 402 of ragged.csv"),
        ("train digits --ignore 3", "are for tables"),
        ("train customers.csv --target churn --kind plan=word", "--kind takes COL=number"),
        ("train digits --no-header", "--no-header is for"),
        ("search customers.csv --target churn --cv 300", "--cv 300 needs"),
        ("predict model short.csv -o out.csv", "The column 'spend'"),
        ("predict model ragged.csv", "Line 402 of ragged.csv"),
        ("predict model customers.csv -o customers.csv", "would overwrite"),
        ("predict model digits", "the model needs its 5 in the training's order"),
        ("predict model absent.csv", "There is no file or folder absent.csv"),
        ("evaluate model unlabelled.csv", "lacks the target 'churn'"),
        ("evaluate model odd.csv", "None of the targets is a class"),
        ("export model -o model.onnx", "TabularClassifier cannot be exported to ONNX"),
    ],
)
def test_bad_input_gets_one_message_and_changes_no_file(run, frame, tmp_path, line, message):
    run("train customers.csv --target churn --epochs 1 --models 1 --hidden 2 -o model")
    write(frame.drop(columns="spend"), "short.csv")
    write(frame.drop(columns="churn"), "unlabelled.csv")
    write(frame.assign(churn="maybe", name="n" + frame.id.astype(str), empty=pd.NA), "odd.csv")
    Path("ragged.csv").write_text(frame.to_csv(index=False) + "1,2,3\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run(line, 2)
    assert (result.out, result.err.count("Error:"), "epoch" in result.err) == ("", 1, False)
    assert message in result.err.splitlines()[-1]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_ctrl_c_saves_nothing(run, frame, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ProgressBar, "advanced", interrupt)
    said = run(f"train customers.csv --target churn {QUICK} -o model", 130)
    assert ("Nothing was saved" in said.err, Path("model").exists()) == (True, False)

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import densekit as dk
from densekit._io.fasta import read_alignment

FAMILY = "".join(f">={i}\n{'MKVLE' if i % 2 else 'W-FPQ'}\n" for i in range(60))


def test_images_are_learnt_drawn_and_scored(run, device):
    flags = f"--hidden 12 --epochs 25 --lr 0.3 -k 1 --device {device} --filters filters.png"
    trained = run(f"rbm train digits {flags} -o model --json")
    model, result = dk.load("model"), json.loads(trained.out)
    assert "64 bernoulli units" in trained.err
    assert (result["rows"], result["engine"]) == (1438, model.engine_)
    assert (
        result["reconstruction_error"] < 0.7 * dk.load_dataset("digits").X_test.var(axis=0).mean()
    )
    sheet = np.asarray(Image.open("filters.png"))[2:50:6, 52:100:6, 0]
    second = model.components_[1] / np.abs(model.components_[1]).max()
    np.testing.assert_allclose(sheet.ravel(), 127.5 + 127.5 * second, atol=0.51)
    run("rbm sample model -n 5 --steps 20 -o samples.png")
    assert Image.open("samples.png").size == (152, 102)
    run("rbm sample model -n 5 --steps 20 -o samples.npy")
    np.testing.assert_array_equal(np.load("samples.npy"), model.sample(5, 20).reshape(5, 8, 8))
    exact, annealed = (
        json.loads(run(f"rbm score model digits {flags} --json").out)
        for flags in ("", "--method reverse-ais --chains 32 --temperatures 300")
    )
    assert (exact["method"], exact["rows"], exact["stderr"]) == ("exact", 359, 0)
    assert -28 < exact["log_likelihood"] == pytest.approx(annealed["log_likelihood"], abs=0.2)


def test_sequences_are_learnt_sampled_and_scored_by_name(run):
    Path("family.txt").write_text(FAMILY)
    assert (
        "5 softmax units" in run("rbm train family.txt --hidden 6 --lr 1 --method pt -o model").err
    )
    run("rbm sample model -n 40 --steps 50 -o new.fasta")
    assert Path("new.fasta").read_text() == run("rbm sample model -n 40 --steps 50").out
    assert sum(line in ("MKVLE", "W-FPQ") for line in Path("new.fasta").read_text().split()) > 30
    assert read_alignment(Path("new.fasta")).states.shape == (40, 5)
    Path("asked.fa").write_text(">=known\nMKVLE\n>odd\nACGTA\n")
    assert "on 2 rows" in run("rbm score model asked.fa -o scores.csv").out
    header, known, odd = (line.split(",") for line in Path("scores.csv").read_text().split())
    assert (header, known[0]) == (["name", "log_likelihood"], "'=known")
    assert float(known[1]) > -2 > -10 > float(odd[1])
    assert "5 softmax of 21 states" in run("info model").out


@pytest.mark.parametrize(
    ("values", "visible"), [((-1, 1), "spin"), ((0, 1), "bernoulli"), ((3.5, 70), "gaussian")]
)
def test_the_units_follow_the_data(run, values, visible):
    np.save("rows.npy", np.random.default_rng(0).choice(values, (50, 3)))
    run("rbm train rows.npy --hidden 2 --epochs 2 -o model")
    assert dk.load("model").visible == visible
    lines = run("rbm sample model -n 4 --steps 2").out.split()
    assert (lines[0], len(lines)) == ("x0,x1,x2", 5)
    assert "pseudo-likelihood -" in run("rbm score model rows.npy --method pseudo").out


def test_models_saved_from_python_are_served(run):
    bits = np.random.default_rng(0).random((20, 4)) < 0.5
    np.save("rows.npy", bits)
    dk.save(dk.BernoulliRBM(3).fit(bits), "plain")
    dk.save(dk.DBN((3, 2)).fit(bits), "deep")
    assert "exact" in run("rbm score plain rows.npy").out
    run("rbm sample deep --steps 3 -o deep.png")
    assert "layer 1" in run("info deep").out
    assert "holds a DBN, not an RBM" in run("rbm score deep rows.npy", 2).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rbm train ragged.fasta", "record 61 ('short', line 121) has 2 sites, but most have 5"),
        ("rbm train rows.npy --method gibbs", "--method must be"),
        ("rbm train rows.npy --hidden-units softmax", "--hidden-units must be"),
        ("rbm train rows.npy --hidden-units gaussian", "no finite partition function"),
        ("rbm train rows.npy --filters f.png", "Give --shape"),
        ("rbm train rows.npy --filters f.png --shape 2x2", "of 3 values in all"),
        ("rbm train rows.npy -o ragged.fasta", "would overwrite the input"),
        ("rbm sample model -o model", "would overwrite the model"),
        ("rbm sample model -o out.fasta", "trained on a FASTA file"),
        ("rbm sample model -o out.doc", "must end in"),
        ("rbm score model digits", "has 64 features, but the training data has 3"),
        ("predict model rows.npy", "Use densekit rbm"),
    ],
)
def test_bad_usage_exits_with_one_message(run, line, message):
    rows = np.random.default_rng(0).normal(size=(9, 3))
    np.save("rows.npy", rows)
    dk.save(dk.RBM(2, visible="gaussian").fit(rows), "model")
    Path("ragged.fasta").write_text(FAMILY + ">short\nMK\n")
    assert message in run(line, 2).err

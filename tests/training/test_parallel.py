"""Real ranks, under a real mpiexec."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import densekit as dk
from densekit._engines import ranks
from tests.cli.tables import THOROUGH, customers
from tests.training import ranked_programs as programs
from tests.training.programs import flattened

pytest.importorskip("mpi4py")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
ROOT = Path(__file__).parents[2]
MPIEXEC = shutil.which(
    "mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
)
#: Open MPI refuses root, and more ranks than cores, unless it is told not to.
_LENIENT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
_LENIENT |= {"OMPI_MCA_rmaps_base_oversubscribe": "1", "OPENBLAS_NUM_THREADS": "1"}


def launch(size, *arguments, folder=ROOT):
    if MPIEXEC is None:
        pytest.skip("mpiexec is not installed")
    command = [MPIEXEC, "-n", str(size), sys.executable, "-m", *map(str, arguments)]
    paths = [str(Path(dk.__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    env = os.environ | _LENIENT | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


def run(size, folder, device, *names):
    done = launch(size, programs.__name__, folder, device, *names)
    assert done.returncode == 0, done.stderr
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(size)], done


def assert_as_one_process(results, names):
    for name in names:
        want = programs.as_one_process(name, len(results), device="reference")
        first, *others = (flattened(result[name]) for result in results)
        np.testing.assert_allclose(first, flattened(want), 1e-9, 1e-12, err_msg=name)
        np.testing.assert_array_equal(others, [first] * len(others))


@pytest.mark.parametrize("counts", [[5], [7, 3], [1, 100, 1], [33, 34, 35, 2]])
def test_shares_add_up_and_never_fall(counts):
    totals = np.arange(sum(counts) + 1)
    given = ranks.shares(totals, counts)
    assert (given.sum(axis=0).tolist(), given[:, -1].tolist()) == (totals.tolist(), counts)
    assert np.diff(given).min() >= 0
    assert np.abs(given - np.outer(counts, totals) / sum(counts)).max() < 2


@pytest.mark.parametrize(
    ("size", "device"),
    [(2, "reference"), (3, "cpu"), pytest.param(2, "cuda", marks=pytest.mark.gpu)],
)
def test_uneven_shards_give_the_model_of_one_process(size, device, tmp_path):
    assert_as_one_process(run(size, tmp_path, device, *programs.EXACT)[0], programs.EXACT)


@pytest.mark.emulated
def test_two_ranks_share_an_emulated_gpu(tmp_path):
    names = ["classifier", "pooled", "persistent"]
    assert_as_one_process(run(2, tmp_path, "emulated", *names)[0], names)


@pytest.mark.gpu
def test_nccl_with_one_rank():
    pytest.importorskip("nccl.bindings")
    from mpi4py import MPI

    token = ranks.active.set(job := ranks.Ranks(MPI.COMM_SELF))
    try:
        on = {"device": "cuda", "precision": "float64"}
        results = {name: program(slice(None), **on) for name, program in programs.EXACT.items()}
    finally:
        ranks.active.reset(token)
    assert len(job.links) == 1
    assert_as_one_process([results], programs.EXACT)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return *run(2, folder, "cpu", "free_running", "refusals", "resumed", "lopsided"), folder


def test_with_shuffles_and_no_seed_the_ranks_learn_and_end_alike(two):
    (first, second), done, folder = two
    results = first["free_running"]
    np.testing.assert_equal(results, second["free_running"])
    for name in ("mlp", "table", "sequential"):
        assert np.mean(results[name].argmax(axis=1) == programs.Y) > 0.9, name
    assert (len(results["epochs"]), results["chains"].shape) == (9, (72, 4))
    assert done.stdout.count("Iteration 1,") == 1
    assert [file.name for file in folder.glob("from-*")] == ["from-0"]


def test_what_ranks_cannot_do_is_refused_on_all(two):
    causes = [
        "lbfgs",
        "models differ",
        "batches differ",
        "search",
        "DBN",
        "taus",
        "chains",
        "BatchN",
    ]
    for results in two[0]:
        for cause, message in zip(causes, results["refusals"], strict=True):
            assert cause in message


def test_ranks_resume_from_the_first_one_s_checkpoint(two):
    for rank, results in enumerate(two[0]):
        fits, writes = results["resumed"]
        np.testing.assert_equal(fits[::2], fits[1::2])
        assert (writes > 0) == (rank == 0)


def test_one_rank_may_score_alone_or_have_one_row_of_a_class(two):
    assert [results["lopsided"] for results in two[0]] == [(120, 2), (0, 2)]


def test_a_fit_on_only_one_rank_ends_the_job(tmp_path):
    done = launch(2, programs.__name__, tmp_path, "cpu", "stray")
    assert done.returncode != 0
    assert "The ranks are out of step" in done.stderr


def test_a_rank_that_fails_ends_the_job_with_its_message(tmp_path):
    done = launch(2, programs.__name__, tmp_path, "cpu", "failure")
    assert done.returncode != 0
    assert "Rank 1 failed" in done.stderr
    assert "the disk caught fire" in done.stderr


@pytest.mark.parametrize(
    ("command", "rows"),
    [
        ("train digits --epochs 20 --hidden 32 --report page.html", 1438),
        ("train part-{rank}.npy --target -1 --epochs 30 --hidden 8 --batch-size 32", 540),
        (f"train customers.csv --target churn {THOROUGH} --report page.html", 360),
        ("rbm train digits --epochs 2 --hidden 8 --filters f.png", 1438),
    ],
)
def test_commands_print_and_write_once(tmp_path, command, rows):
    customers().to_csv(tmp_path / "customers.csv", index=False)
    for rank, count in enumerate((400, 200)):
        X = np.random.default_rng(rank).normal(3 * rank, 1, (count, 3))
        np.save(tmp_path / f"part-{rank}.npy", np.c_[X, np.full(count, rank)])
    flags = [*command.split(), "--device", "cpu", "-o", "model", "--json"]
    done = launch(2, "densekit", *flags, folder=tmp_path)
    assert (done.returncode, done.stderr.count("Saved model")) == (0, 1), done.stderr
    result = json.loads(done.stdout)
    assert (result["rows"], dk.load(tmp_path / "model").engine_) == (rows, "cpu")
    assert result.get("accuracy", 1) > 0.8


def test_a_command_ends_when_one_rank_s_shard_is_bad(tmp_path):
    X = np.ones((100, 3))
    X[70, 1] = np.nan
    np.save(tmp_path / "rows.npy", X)
    done = launch(2, "densekit", "train", "rows.npy", "--target", "-1", folder=tmp_path)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (2, "", False)
    assert "Error on rank 1: rows.npy has NaN at row 70, column 1" in done.stderr

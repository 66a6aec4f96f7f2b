"""The manual's examples run, and its links lead somewhere."""

import doctest
import re
import shlex
import subprocess
import sys
import warnings
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from densekit._cli.main import main
from tests.cli.tables import customers, write
from tests.training.test_parallel import launch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_OUTPUT_FLAGS = ("-o", "--report", "--filters", "--checkpoint")


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)


def python(*arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_command(words, folder):
    """A command that trains is cut to two epochs."""
    words = [*words, "--epochs", "2"] if {"train", "search"} & set(words) else words
    if words[0] == "mpiexec":
        done = launch(words[2], *words[3:], folder=folder)
        assert done.returncode == 0, done.stderr
    else:
        with (
            chdir(folder),
            patch("sys.argv", words),
            warnings.catch_warnings(),
            pytest.raises(SystemExit, match="^0$"),
        ):
            main()
    outputs = [words[i + 1] for i, word in enumerate(words) if word in _OUTPUT_FLAGS]
    assert [name for name in outputs if not (folder / name).exists()] == []


@pytest.fixture
def folder(tmp_path):
    """The files that the examples suppose a reader to have."""
    write(customers(150), tmp_path / "customers.csv")
    write(customers(20, seed=1), tmp_path / "new.csv")
    rows = np.random.default_rng(0).normal(size=(200, 4)).round(2)
    np.savetxt(tmp_path / "wine.csv", rows, "%.2f", ",", header="a,b,c,quality", comments="")
    np.save(tmp_path / "rows.npy", rows)
    for rank, part in enumerate(np.split(rows, 4)):
        np.save(tmp_path / f"part-{rank}.npy", part)
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_examples(page, folder, request, monkeypatch):
    """A page's Python is one program, and its commands follow."""
    program, commands = [], []
    for language, text in blocks(page):
        if language == "python":
            program.append(text)
        elif language == "pycon":
            script = doctest.script_from_examples(text)
            program.append(
                script.replace('"tcp://HOST:8786"', "n_workers=1, dashboard_address=None")
            )
        else:
            commands += [shlex.split(line.removeprefix("$ ")) for line in text.splitlines()]
    python("-c", "\n".join(program), folder=folder)
    for words in commands:
        if "mnist" in words:
            monkeypatch.setenv(
                "DENSEKIT_DATA", str(request.getfixturevalue("data_folder").resolve())
            )
        if words[0] != "pip":
            run_command(words, folder)


def test_the_slurm_example_s_command(folder):
    """On two CPU ranks, with a small network."""
    text = (ROOT / "examples/slurm.sbatch").read_text().replace("\\\n", "")
    command = text[text.index("densekit train") :] + " --device cpu --precision auto --hidden 8"
    run_command(["mpiexec", "-n", "2", *shlex.split(command)], folder)


def test_the_dropout_example_learns_in_one_epoch(data_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("DENSEKIT_DATA", str(data_folder.resolve()))
    printed = python(ROOT / "examples/mnist_dropout.py", "--epochs", "1", folder=tmp_path)
    assert float(printed.split("%")[0]) < 7


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)

"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def python(*arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples(page, tmp_path):
    python("-c", "\n".join(blocks(page, "python")), folder=tmp_path)


def test_command_line_examples(tmp_path):
    for line in blocks(ROOT / "docs/command-line.md", "sh")[0].splitlines():
        python("-m", *shlex.split(line), folder=tmp_path)
    assert (tmp_path / "predictions.csv").exists()


def test_rbm_command_examples(tmp_path):
    for line in blocks(ROOT / "docs/command-line.md", "sh")[1].splitlines():
        python("-m", *shlex.split(line), folder=tmp_path)
    assert (tmp_path / "samples.png").exists()


def test_the_dropout_example_learns_in_one_epoch(data_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("DENSEKIT_DATA", str(data_folder.resolve()))
    printed = python(ROOT / "examples/mnist_dropout.py", "--epochs", "1", folder=tmp_path)
    assert float(printed.split("%")[0]) < 7


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

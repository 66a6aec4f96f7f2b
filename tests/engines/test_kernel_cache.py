"""The kernel cache, when it is shared, damaged or closed to writing."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

jit = pytest.importorskip("densekit._engines.cuda.jit")

SOURCES = [f'extern "C" __global__ void put(int *p) {{ *p = {n}; }}' for n in range(4)]
NOBODY = 65534


@pytest.fixture
def kernels(monkeypatch):
    """The cache's folder, in a place that any user can reach."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        monkeypatch.setenv("DENSEKIT_CACHE", folder)
        yield Path(folder, "kernels")


@pytest.fixture
def compiled(monkeypatch):
    """The sources that have been compiled, by a stand-in whose code is the source itself."""
    sources = []
    monkeypatch.setattr(jit, "compile_source", lambda s, _: sources.append(s) or (s.encode(), ""))
    return sources


@contextmanager
def not_as_root():
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


def test_processes_fill_one_cache_at_once(kernels, compiled):
    script = f"""
from densekit._engines.cuda import jit
jit.compile_source("", 90)
print(flush=True), input()
for source in {SOURCES}:
    print(jit.cubin(source, 90).hex())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(3)]
    assert [child.stdout.readline() for child in children] == ["\n"] * 3
    with ThreadPoolExecutor(3) as pool:
        printed = list(pool.map(lambda child: child.communicate("\n")[0].split(), children))
    assert printed == [[jit.cubin(source, 90).hex() for source in SOURCES]] * 3
    assert (compiled, len(list(kernels.iterdir()))) == ([], len(SOURCES))


def test_threads_compile_a_kernel_once_and_different_ones_side_by_side(kernels, monkeypatch):
    barrier, calls = threading.Barrier(2, timeout=60), []

    def compiling(source, _):
        calls.append(source)
        barrier.wait()
        return source.encode(), ""

    monkeypatch.setattr(jit, "compile_source", compiling)
    sources = sorted(SOURCES[:2] * 3)
    with ThreadPoolExecutor(6) as pool:
        assert [code.decode() for code in pool.map(jit.cubin, sources, [90] * 6)] == sources
    assert sorted(calls) == SOURCES[:2]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path, _: path.write_bytes(b""),
        lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
        lambda path, _: path.write_bytes(path.read_bytes().replace(b"= 0", b"= 7")),
        lambda path, other: shutil.copy(other, path),
    ],
    ids=["emptied", "zeroed", "altered", "another's"],
)
def test_a_damaged_file_is_never_used_and_is_repaired(kernels, compiled, damage):
    jit.cubin(SOURCES[0], 90)
    (path,) = kernels.iterdir()
    jit.cubin(SOURCES[1], 90)
    damage(path, *set(kernels.iterdir()) - {path})
    assert [jit.cubin(SOURCES[0], 90).decode() for _ in range(2)] == [SOURCES[0]] * 2
    assert compiled == [*SOURCES[:2], SOURCES[0]]


@pytest.mark.parametrize("obstruct", [Path.mkdir, lambda path: path.symlink_to(path)])
def test_something_else_in_a_file_s_place_costs_only_time(kernels, compiled, obstruct):
    jit.cubin(SOURCES[0], 90)
    (path,) = kernels.iterdir()
    path.unlink()
    obstruct(path)
    assert jit.cubin(SOURCES[0], 90).decode() == SOURCES[0]


def test_a_read_only_cache_is_read_and_left_as_it_is(kernels, compiled):
    jit.cubin(SOURCES[0], 90)
    (path,) = kernels.iterdir()
    path.chmod(0o444)
    kernels.chmod(0o555)
    with not_as_root():
        assert [jit.cubin(source, 90).decode() for source in SOURCES[:2]] == SOURCES[:2]
    assert (compiled, list(kernels.iterdir())) == (SOURCES[:2], [path])

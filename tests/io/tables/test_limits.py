import gzip
import tracemalloc

import pytest

from densekit._io import limits
from densekit._io.tables import reading, source
from tests.io.tables.test_formats import PACKERS, WRITERS, parquet, xlsx


@pytest.mark.parametrize("index", [limits.MOST_LIBSVM_INDEX + 1, 10**30])
def test_a_libsvm_index(read, index):
    with pytest.raises(ValueError, match="Line 2 of .* above the limit of 20,000,000"):
        read(f"1 1:1\n0 {index}:1\n")


def test_a_header_of_too_many_columns(read):
    with pytest.raises(ValueError, match="100,001 columns, and the limit is 100,000"):
        read("a," * limits.MOST_COLUMNS + "a\n")


@pytest.mark.parametrize("limit", ["MOST_COLUMNS", "MOST_CELLS"])
@pytest.mark.parametrize("format", WRITERS)
def test_columns_and_cells_in_every_format(read, monkeypatch, format, limit):
    monkeypatch.setattr(limits, limit, 4)
    with pytest.raises(ValueError, match="columns, and the limit is 4"):
        read(WRITERS[format]())


@pytest.mark.parametrize("pack", PACKERS)
def test_a_file_that_unpacks_too_far(read, monkeypatch, pack):
    monkeypatch.setattr(limits, "ANY_RATIO_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "MOST_RATIO", 100)
    with pytest.raises(ValueError, match="unpacks to more than 1 MiB"):
        read(pack(b"0,0\n" * (1 << 19)))


@pytest.mark.parametrize("make", [parquet, xlsx])
def test_a_container_s_stated_size(read, monkeypatch, make):
    monkeypatch.setattr(limits, "ANY_RATIO_BYTES", 100)
    monkeypatch.setattr(limits, "MOST_RATIO", 0)
    with pytest.raises(ValueError, match="unpacks to more than"):
        read(make())


def test_a_long_line_and_a_long_json_list(read, monkeypatch):
    monkeypatch.setattr(limits, "MOST_LINE_CHARACTERS", 100)
    monkeypatch.setattr(limits, "MOST_JSON_CHARACTERS", 100)
    with pytest.raises(ValueError, match="Line 2 of .* longer than the limit of 100"):
        read("a\n" + "x" * 200)
    with pytest.raises(ValueError, match="Save it as JSON Lines"):
        read(WRITERS["json"]())


def test_a_stream_s_memory_does_not_grow_with_the_rows(write, monkeypatch):
    monkeypatch.setattr(source, "PIECE_CELLS", 5000)

    def peak(rows):
        lines = (f"{row},{row:x>500}\n" for row in range(rows))
        path = write(gzip.compress("".join(["a,b\n", *lines]).encode(), 1))
        tracemalloc.start()
        try:
            assert (
                sum(len(piece.frame) for piece in reading.stream(path, reading.Options())) == rows
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20_000) < 1.5 * peak(5_000)

import pandas as pd
import pytest

from densekit._io.tables import reading, source


@pytest.fixture
def write(tmp_path):
    def write(content, name="data"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def read(write):
    """Reads the content whole, and checks that its stream is the same table."""

    def read(content, kinds=None, **options):
        arguments = write(content), reading.Options(**options), kinds
        table, pieces = reading.read(*arguments), list(reading.stream(*arguments))
        joined = pd.concat([piece.frame for piece in pieces], ignore_index=True)
        pd.testing.assert_frame_equal(joined, table.frame, check_exact=True)
        assert [note for piece in pieces for note in piece.notes] == table.notes
        return table

    return read


@pytest.fixture
def small_pieces(monkeypatch):
    """Makes a piece of a narrow table 10 rows or so."""
    monkeypatch.setattr(source, "PIECE_CELLS", 2)

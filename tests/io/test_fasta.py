import gzip
import io

import numpy as np
import pytest

from densekit._io import fasta

CLEAN = ">a one\nMKV-LE\n>b\nMRVALE\n>c\n-KVALW\n"


@pytest.fixture
def read(tmp_path):
    def read(content, alphabet=None):
        path = tmp_path / "sequences"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return fasta.read_alignment(path, alphabet)

    return read


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        gzip.compress(CLEAN.encode()),
        "; a comment\n\n" + CLEAN.replace("V", "V \n\n ").rstrip(),
        CLEAN.replace("MKV-LE", "mkv.le").replace("LW", "LW*"),
    ],
    ids=range(7),
)
def test_files_as_people_save_them_read_alike(read, content, tmp_path):
    clean, other = read(CLEAN), read(content)
    assert (other.names, other.alphabet) == (["a one", "b", "c"], fasta.PROTEIN)
    np.testing.assert_array_equal(other.states, clean.states)
    assert fasta.holds_sequences(tmp_path / "sequences")


def test_what_is_written_reads_back(read):
    states = np.random.default_rng(0).integers(5, size=(3, 170))
    written = io.StringIO()
    fasta.write_alignment(written, fasta.Alignment(list("xyz"), states, fasta.RNA))
    back = read(written.getvalue())
    assert back.alphabet == fasta.RNA
    np.testing.assert_array_equal(back.states, states)


def test_insertions_and_unknown_letters_are_reported(read):
    with pytest.warns(UserWarning, match="insertions"):
        np.testing.assert_array_equal(
            read(CLEAN.replace("MRV", "MRggV")).states, read(CLEAN).states
        )
    with pytest.warns(UserWarning, match="2 letters .* count as gaps: N"):
        assert read(">a\nACGTN\n>b\nNTGCA\n").states.tolist() == [[1, 2, 3, 4, 0], [0, 4, 3, 2, 1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CLEAN.replace("MRVALE", "MRVA") + ">d\nM\n",
            r"record 2 \('b', line 3\) has 4 sites, but most have 6",
        ),
        (CLEAN.replace("MKV-LE", "MKV-LEE"), r"record 1 \('a one', line 1\) has 7 sites"),
        (CLEAN + ">d\n", r"record 4 \('d', line 7\) has 0 sites"),
        (">a\nAC\n>b\nACG\n", "record 2"),
        (">a\nacgt\n>b\nacg\n>c\nacgt", "record 2 .* has 3 sites"),
        (">a\nACgt\n>b\nACg\n>c\nACgt", "record 2 .* has 3 sites"),
        (">a\n>b\n", "record 1 .* has 0 sites"),
        (CLEAN.replace("LW", "L7"), "record 3 .* has '7'"),
        ("MKV\n" + CLEAN, "line 1 comes before any > header"),
        ("", "holds no sequence"),
        (gzip.compress(CLEAN.encode())[:-9], "truncated"),
    ],
    ids=range(11),
)
def test_a_bad_file_names_its_first_bad_record(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_the_wrong_kind_of_sequence_for_an_alphabet_is_refused(read):
    with pytest.raises(ValueError, match="Most letters"):
        read(CLEAN, fasta.DNA)

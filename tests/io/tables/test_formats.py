import bz2
import gzip
import io
import json
import lzma
import os
import sys
import threading
import zipfile

import numpy as np
import pandas as pd
import pytest

from densekit._io.tables import reading

FRAME = pd.DataFrame(
    {
        "count": range(30),
        "size": [1.234, np.nan, -2.5] * 10,
        "name": ["Zoë", "a, b", np.nan] * 10,
        "day": pd.to_datetime(["2024-01-02", "2023-12-31", None] * 10).as_unit("us"),
        "flag": [True, False, True] * 10,
    }
)
CSV = FRAME.to_csv(index=False).encode()
ARFF_HEAD = """% about
@RELATION a table
@attribute count integer
@attribute 'size' REAL % in cm
@attribute name string
@attribute day date "yyyy-MM-dd"
@attribute flag {True, False}
@data
"""
LIBSVM = "# about\n+1 1:0.5 3:2\n-1\n\n+1 qid:4 2:-1 # why\n"


def parquet(frame=FRAME, **arguments):
    pytest.importorskip("pyarrow")
    return frame.to_parquet(**arguments)


def xlsx(**sheets):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(file := io.BytesIO(), engine="openpyxl") as writer:
        for name, frame in (sheets or {"data": FRAME}).items():
            frame.to_excel(writer, sheet_name=name, index=False, startrow=2, startcol=1)
    return file.getvalue()


def zipped(content, *others):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("in/data", "README.txt", "__MACOSX/._data", *others):
            archive.writestr(name, content)
    return file.getvalue()


def zstd(content):
    return pytest.importorskip("pyarrow").compress(content, "zstd", asbytes=True)


def arff():
    rows = FRAME.to_csv(index=False, header=False, na_rep="?", quotechar="'")
    return (ARFF_HEAD + rows).encode()


WRITERS = {
    "csv": lambda: CSV,
    "parquet": parquet,
    "xlsx": xlsx,
    "jsonl": lambda: FRAME.to_json(orient="records", lines=True, date_format="iso").encode(),
    "json": lambda: FRAME.to_json(orient="records", indent=1, date_format="iso").encode(),
    "arff": arff,
}
PACKERS = [gzip.compress, bz2.compress, lzma.compress, zipped, zstd]


@pytest.mark.parametrize("pack", [bytes, *PACKERS])
@pytest.mark.parametrize("format", WRITERS)
def test_every_format_and_compression_gives_one_frame(read, write, small_pieces, format, pack):
    content = pack(WRITERS[format]())
    expected = FRAME.astype({"flag": "str"})
    pd.testing.assert_frame_equal(read(content).frame, expected, check_exact=True)
    assert reading.is_table(write(content))


@pytest.mark.parametrize("make", [parquet, xlsx, *(lambda pack=p: pack(CSV) for p in PACKERS)])
def test_a_truncated_or_damaged_file_is_named(read, make):
    content = make()
    for length in range(12, len(content), len(content) // 12):
        with pytest.raises(ValueError, match="data is (truncated|not a sound)"):
            read(content[:length])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zipped(CSV, "more.csv"), "holds in/data, more.csv"),
        (b"\xd0\xcf\x11\xe0" + bytes(50), "Excel 97-2003"),
        ("<!DOCTYPE html>\n<p>Not found</p>", "a web page"),
        (bytes(range(256)), "not a table in CSV"),
        ('{"a": 1}\n\n{"a": }\n', "Line 3 of .* not valid JSON"),
        ('{"a": 1}\n[1]\n', "Line 2 of .* not an object"),
        ('[{"a": 1},\n{"a": 2', "Line 2 of .* not valid JSON"),
        ('{"a":' * 5000, "Line 1 of .* not valid JSON"),
        ("{}\n{}\n", "no rows of data"),
        (LIBSVM + "1 3:1 2:1\n", "Line 6 of .* rising order: '1 3:1 2:1'"),
        (LIBSVM + "1 3:x\n", "Line 6 of .* index:value"),
        ("1,2 1:1\n3 2:1\n", "Line 1 of .* one label"),
        (ARFF_HEAD + "1,2,x\n", "Line 9 of .* one value for each attribute"),
        (ARFF_HEAD + "1,2,x,?,Maybe\n", "Line 9 of .* does not list"),
        (ARFF_HEAD + "1,big,x,?,True\n", "Line 9 of .* has text"),
        (ARFF_HEAD.replace("string", "relational"), "Line 5 of .* has a type other"),
        (ARFF_HEAD.replace("@data", ""), "ends there too soon"),
        (ARFF_HEAD.replace(" count integer", ""), "Line 3 of .* is not ARFF"),
        (zipped(CSV)[:-4] + b"\xff\x7f\0\0", "truncated or damaged"),
        (ARFF_HEAD, "no rows of data"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_files_are_named(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_arrays_sequences_and_models_are_not_tables(write, tmp_path):
    np.savez(archive := io.BytesIO(), X=np.eye(2))
    np.save(array := io.BytesIO(), np.eye(2))
    model = (64).to_bytes(8, "little") + json.dumps({"weights": "x" * 9000}).encode()
    idx = b"\0\0\x08\1\0\0\x10\0" + b"\xff" * 4096
    for content in (archive.getvalue(), array.getvalue(), idx, b">protein\nMKV\n", model):
        assert not reading.is_table(write(content))
        assert not reading.is_table(write(gzip.compress(content)))
    assert not reading.is_table(tmp_path)


def test_a_sheet_is_chosen_by_the_user_if_several_have_tables(read):
    about = pd.DataFrame({"About": ["Some words"]})
    assert "and not 'About'" in read(xlsx(About=about, data=FRAME)).notes[0]
    content = xlsx(first=FRAME, second=FRAME[:2])
    assert [len(read(content, sheet=sheet).frame) for sheet in ("SECOND", 0, "1")] == [2, 30, 2]
    with pytest.raises(ValueError, match="sheets 'first', 'second'.*--sheet"):
        read(content)
    with pytest.raises(ValueError, match="no sheet 'third'. Its sheets are 'first'"):
        read(content, sheet="third")


def test_parquet_s_own_types(read):
    frame = pd.DataFrame(
        {
            "kind": pd.Categorical(["a", "b"]),
            "when": pd.to_datetime(["2024-01-01T01:00+01:00"] * 2),
            "inner": [{"x": 1}, {"x": 2}],
            "code": [1.0, 2.0],
        },
        index=["p", "q"],
    )
    table = read(parquet(frame), {"code": "text"})
    first = {"kind": "a", "when": pd.Timestamp("2024-01-01 01:00+01:00"), "inner.x": 1, "code": "1"}
    assert table.frame.iloc[0].to_dict() == first
    assert "index" in table.notes[0]


def test_json_keys_may_be_nested_or_come_late(read, small_pieces):
    frame = read('{"a": 1}\n' * 50 + '// more\n{"b": {"c": 2, "d": [1]}, "a": null}\n').frame
    assert frame.count().to_dict() == {"a": 50, "b.c": 1, "b.d": 1}
    assert frame.iloc[-1].tolist()[1:] == [2, "[1]"]


def test_sparse_arff_and_its_declared_kinds(read):
    frame = read("@relation r\n@attribute x numeric\n@attribute y {0,1}\n@data\n{0 2}\n{1 1}").frame
    assert frame.to_dict("list") == {"x": [2, 0], "y": ["0", "1"]}


def test_libsvm_columns_are_named_by_index(read):
    table = read(LIBSVM)
    columns = {"1": [0.5, 0, 0], "2": [0, 0, -1], "3": [2, 0, 0], "label": [1, -1, 1]}
    assert (table.frame.to_dict("list"), table.target, table.matrix) == (columns, "label", None)
    frame = read(LIBSVM, {"0": "number", "4": "text", "label": "text"}).frame
    assert frame.iloc[0].to_dict() == {"0": 0, "1": 0.5, "2": 0, "3": 2, "4": "0", "label": "1"}


def test_a_wide_libsvm_file_stays_sparse(read, write, small_pieces):
    content = "1 2:3\n" * 5 + "0 1000000:4\n"
    table = read(content)
    assert (list(table.frame), table.matrix.shape) == (["label"], (6, 1_000_001))
    assert (table.matrix[0, 2], table.matrix[5, 1_000_000], table.matrix.nnz) == (3, 4, 6)
    pieces = list(reading.stream(write(content), reading.Options()))
    assert {piece.matrix.shape[1] for piece in pieces} == {1_000_001}


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[gzip.compress(CSV)], daemon=True).start()
    assert reading.is_table(pipe)
    assert reading.read(pipe, reading.Options()).frame.shape == FRAME.shape


def test_a_missing_library_is_named(read, monkeypatch):
    content = xlsx()
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ImportError, match=r"needs openpyxl.*densekit\[tables\]"):
        read(content)

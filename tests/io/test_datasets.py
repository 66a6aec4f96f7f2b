import gzip
import hashlib
import http.server
import io
import threading
from functools import partial

import numpy as np
import pytest
from scipy import sparse

import densekit as dk
from densekit._io import downloads
from densekit._io.arrays import read_arrays

IMAGES = np.arange(72, dtype=np.uint8).reshape(6, 3, 4)
LABELS = np.arange(6, dtype=np.uint8) % 3
CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}


def idx(array):
    header = (
        bytes([0, 0, CODES[array.dtype.str[1:]], array.ndim])
        + np.array(array.shape, ">u4").tobytes()
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def packed(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


@pytest.fixture
def write(tmp_path):
    def write(content, name="data"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("kind", CODES)
@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
def test_every_type_layout_and_byte_order(write, kind, wrap):
    array = IMAGES.astype(kind)
    others = (array, np.asfortranarray(array), array.astype(f">{kind}"))
    for content in (idx(array), *(packed(np.save, other) for other in others)):
        np.testing.assert_array_equal(read_arrays(write(wrap(content))), array, strict=True)


@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "content",
    [idx(IMAGES), packed(np.save, IMAGES), packed(np.savez_compressed, X=IMAGES)],
    ids=["idx", "npy", "npz"],
)
def test_every_truncation_is_named(write, content, wrap):
    whole = wrap(content)
    for length in range(len(whole)):
        with pytest.raises(ValueError, match="data (is|cannot be read)"):
            read_arrays(write(whole[:length]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            idx(IMAGES)[:-1],
            r"truncated. Its header gives the shape \(6, 3, 4\), which is 72 bytes, but 71",
        ),
        (idx(IMAGES) + b"\0", "more data than"),
        (b"\0\0\x08\3" + b"\xff" * 12, "the limit is 64 GiB"),
        (bytes(range(20)), "not an IDX, NPY or NPZ file"),
        (packed(np.save, np.array([{}])), "pickled Python objects"),
        (packed(np.save, np.zeros((0, 3))), "empty set"),
        (packed(np.save, np.array([["a"]])), "features must be numbers"),
        (packed(np.savez, a=IMAGES, b=IMAGES, c=LABELS), "not clear which are the features"),
        (packed(np.savez, X=IMAGES, data=IMAGES), "both X and data"),
        (packed(np.savez, X=IMAGES, y=LABELS[:5]), r"6 rows, but targets of shape \(5,\)"),
        (
            packed(np.savez, X_train=IMAGES, X_test=IMAGES[:, 0]),
            "has 4 features, but the training data has 12",
        ),
        (packed(sparse.save_npz, sparse.eye_array(3, format="csr")), "SciPy sparse matrix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(write, content, message):
    with pytest.raises(ValueError, match=message):
        dk.load_dataset(write(content))


@pytest.mark.parametrize(
    "names",
    [
        ("X", "y"),
        ("x_train", "y_train"),
        ("data", "target"),
        ("trainImages", "trainLabels"),
        ("arr_0", "arr_1"),
        ("X_test", "y_test"),
    ],
)
def test_an_npz_s_usual_names(write, names):
    data = dk.load_dataset(
        write(packed(np.savez, **dict(zip(names, (IMAGES, LABELS[:, None]), strict=True))))
    )
    np.testing.assert_equal(
        list(vars(data).values()),
        [IMAGES.reshape(6, 12), LABELS, None, None, None, IMAGES.shape[1:]],
    )


def test_a_target_is_an_array_a_field_or_a_column(write):
    table = IMAGES[:, 0]
    records = np.rec.fromarrays(table.T, names="a,0,c,d")
    for content, target in [
        (packed(np.savez, rows=table[:, [0, 2, 3]], price=table[:, 1], y=LABELS), "price"),
        (packed(np.save, records), "0"),
        (packed(np.save, records), 1),
        (packed(np.save, table), -3),
    ]:
        data = dk.load_dataset(write(content), target=target)
        np.testing.assert_equal([data.X_train, data.y_train], [table[:, [0, 2, 3]], table[:, 1]])
    with pytest.raises(
        ValueError, match="no column 'b'. Give one of a, 0, c, d, or an index from 0 to 3"
    ):
        dk.load_dataset(write(packed(np.save, records)), target="b")


def test_a_folder_and_a_file_beside_its_labels(write, tmp_path):
    write(idx(IMAGES), "train-images.idx3-ubyte")
    write(gzip.compress(idx(IMAGES)), "train-images.idx3-ubyte.gz")
    write(gzip.compress(idx(LABELS)), "train-labels-idx1-ubyte.gz")
    test_images = write(idx(IMAGES[:2]), "t10k-images-idx3-ubyte")
    write(gzip.compress(idx(LABELS[:2])), "t10k-labels-idx1-ubyte.gz")
    rows = IMAGES.reshape(6, 12)
    np.testing.assert_equal(
        list(vars(dk.load_dataset(tmp_path)).values()),
        [rows, LABELS, rows[:2], LABELS[:2], None, IMAGES.shape[1:]],
    )
    np.testing.assert_array_equal(dk.load_dataset(test_images).y_train, LABELS[:2])


def test_a_download_is_checked_cached_and_falls_back_to_a_mirror(tmp_path, monkeypatch):
    contents = [idx(IMAGES), idx(LABELS)] * 2
    for mirror, change in (("bad", b"\0"), ("good", b"")):
        (tmp_path / mirror).mkdir()
        for name, content in zip(downloads._FILES, contents, strict=True):
            (tmp_path / mirror / name).write_bytes(gzip.compress(content + change))
    monkeypatch.delenv("DENSEKIT_DATA", raising=False)
    monkeypatch.setenv("DENSEKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        mirrors = [
            f"http://127.0.0.1:{server.server_port}/{name}/" for name in ("none", "bad", "good")
        ]
        checksums = [hashlib.sha256(content).hexdigest() for content in contents]
        monkeypatch.setitem(downloads.SOURCES, "mnist", downloads.Source(mirrors[:2], checksums))
        with pytest.raises(OSError, match="404.*wrong checksum.*DENSEKIT_DATA"):
            dk.load_dataset("mnist")
        assert not (tmp_path / "cache").exists()
        monkeypatch.setitem(downloads.SOURCES, "mnist", downloads.Source(mirrors, checksums))
        dk.load_dataset("mnist")
        server.shutdown()
    np.testing.assert_array_equal(dk.load_dataset("mnist").y_test, LABELS)


def test_mnist_and_its_checksums(data_folder):
    data = dk.load_dataset("mnist")
    assert (data.X_train.shape, data.X_test.shape, data.X_train.dtype) == (
        (60000, 784),
        (10000, 784),
        np.uint8,
    )
    for name, checksum in zip(downloads._FILES, downloads.SOURCES["mnist"].checksums, strict=True):
        assert (
            hashlib.sha256(gzip.decompress((data_folder / "mnist" / name).read_bytes())).hexdigest()
            == checksum
        )

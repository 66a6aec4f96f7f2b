import numpy as np
import pytest
import safetensors.numpy

from densekit._io import model_file


def test_the_library_reads_every_type_and_layout_that_is_written(tmp_path):
    types = ["?", "i1", "u1", "i2", "u2", "f2", ">i4", "u4", "f4", "i8", "u8", ">f8"]
    arrays = {f"é {kind}": np.arange(15).reshape(3, 5).astype(kind).T for kind in types}
    arrays |= {"empty": np.zeros((0, 3)), "scalar": np.array(2.5)}
    model_file.write(tmp_path / "file", arrays)
    for read in (safetensors.numpy.load_file, model_file.read):
        found = read(tmp_path / "file")
        for name, array in arrays.items():
            want = array.astype(array.dtype.newbyteorder("<"))
            np.testing.assert_array_equal(found[name], want, strict=True)


def test_a_header_that_could_not_be_read_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(model_file, "_MOST_HEADER_BYTES", 1000)
    with pytest.raises(ValueError, match="too many for its file"):
        model_file.write(tmp_path / "file", {"labels": ["a"] * 1000})
    assert not list(tmp_path.iterdir())

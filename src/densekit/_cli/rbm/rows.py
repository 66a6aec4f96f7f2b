"""The rows that an RBM's commands read: arrays, images or sequences."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from densekit._cli.data import require_finite
from densekit._io.datasets import NAMES, load_dataset
from densekit._io.fasta import holds_sequences, read_alignment
from densekit._io.pictures import is_image
from densekit._typing import Array

_FASTA_NAME = re.compile(r"\.(fa|fas|fasta|faa|fna|afa|aln|a2m|a3m)(\.gz)?$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Rows:
    X: Array
    test: Array | None = None
    shape: tuple[int, ...] | None = None
    columns: tuple[str, ...] | None = None
    #: For sequences: their letters, and their headers.
    alphabet: str | None = None
    names: list[str] | None = None

    @classmethod
    def read(cls, source: str, alphabet: str | None = None) -> "Rows":
        path = Path(source)
        if source not in NAMES and path.is_file() and (holds_sequences(path) or is_fasta(path)):
            alignment = read_alignment(path, alphabet)
            return cls(alignment.states, alphabet=alignment.alphabet, names=alignment.names)
        data = load_dataset(source)
        require_finite(data.X_train, source)
        if data.X_test is not None:
            require_finite(data.X_test, f"The test part of {source}")
        return cls(data.X_train, data.X_test, data.row_shape, data.feature_names)


def is_fasta(path: Path) -> bool:
    return _FASTA_NAME.search(path.name) is not None


def image_shape(given: str | None, known: tuple[int, ...] | None, width: int) -> tuple[int, ...]:
    """From --shape, or else the data's own, or else a square."""
    if given is not None:
        parts = re.split(r"\s*[xX,]\s*", given.strip())
        shape = tuple(map(int, parts)) if all(part.isdecimal() for part in parts) else ()
        if not is_image(shape) or math.prod(shape) != width:
            raise ValueError(
                f"--shape must be HxW, or HxWx3, of {width} values in all, not {given!r}."
            )
        return shape
    if known is not None and is_image(known):
        return known
    if math.isqrt(width) ** 2 != width:
        raise ValueError(f"Rows of {width} values are not square images. Give --shape HxW.")
    return math.isqrt(width), math.isqrt(width)

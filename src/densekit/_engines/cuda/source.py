"""The form of the features on the device, for which a kernel may be compiled."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from densekit._plan.inputs import SOURCE_TYPES, Dataset, DeviceArray


class Source(NamedTuple):
    source: int
    sparse: bool
    #: Whether each row follows the one before, with no gaps.
    packed: bool
    #: Whether they are float32, and can be read four at a time.
    plain_floats: bool
    streamed: bool = False

    @classmethod
    def of(cls, data: Dataset) -> "Source":
        X, width = data.X, data.X.shape[1]
        start, (down, across) = (
            (X.pointer, X.strides) if isinstance(X, DeviceArray) else (0, (width, 1))
        )
        dense, dtype = not sparse.issparse(X), np.dtype(X.dtype)
        aligned = dense and across == 1 and not (width % 4 or down % 4 or start % 16)
        plain = aligned and dtype == np.float32
        return cls(
            SOURCE_TYPES.index(dtype),
            not dense,
            (down, across) == (width, 1),
            plain,
            data.is_window,
        )

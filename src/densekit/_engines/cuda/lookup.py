"""The table behind `sigmoid="texture"`. The texture unit interpolates in steps of 1/256."""

import numpy as np

from densekit._math.units import Bernoulli
from densekit._typing import Array

#: The table runs from -REACH to REACH, with DENSITY entries to 1. Beyond, it keeps its end values.
REACH, DENSITY = 17, 128


def sigmoid_table() -> Array:
    places = np.arange(-REACH * DENSITY, REACH * DENSITY + 1) / DENSITY
    return Bernoulli().mean(places).astype(np.float32)

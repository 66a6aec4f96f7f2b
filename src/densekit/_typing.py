"""Type aliases used throughout the package."""

from typing import Any, TypeAlias

from numpy.random import RandomState
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Seed: TypeAlias = int | RandomState | None

"""Lays images out on one sheet."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

from densekit._io.files import replacing
from densekit._typing import Array

MOST_IMAGES = 4096
_LEAST_SIDE, _GAP, _GAP_GREY = 48, 2, 96


def is_image(shape: tuple[int, ...]) -> bool:
    """Height and width, and perhaps one colour or three."""
    return len(shape) in (2, 3) and shape[2:] in ((), (1,), (3,))


def write_sheet(path: Path, images: Array) -> None:
    """A PNG of (count, height, width[, colours]) from 0 to 1, with small images enlarged."""
    count, height, width = images.shape[:3]
    pixels = np.rint(255 * images.clip(0, 1)).astype(np.uint8).reshape(count, height, width, -1)
    zoom = -(-_LEAST_SIDE // max(height, width))
    across = math.ceil(math.sqrt(count))
    down, tall, wide = -(-count // across), zoom * height + _GAP, zoom * width + _GAP
    sheet = np.full((down * tall + _GAP, across * wide + _GAP, 3), _GAP_GREY, np.uint8)
    for i, image in enumerate(pixels):
        top, left = i // across * tall + _GAP, i % across * wide + _GAP
        enlarged = image.repeat(zoom, axis=0).repeat(zoom, axis=1)
        sheet[top : top + tall - _GAP, left : left + wide - _GAP] = enlarged
    with replacing(path) as temporary:
        Image.fromarray(sheet).save(temporary, "PNG")

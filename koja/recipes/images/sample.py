"""The embedded sample: coloured discs, rings and squares on white, drawn here."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image

from koja.data.cache import cached_folder
from koja.seeding import numpy_generator

_VERSION = 1
_SIZE = 64
_PICTURES_PER_SHAPE = 128
_SIGNED_DISTANCES = {
    "disc": lambda x, y, radius: np.hypot(x, y) - radius,
    "ring": lambda x, y, radius: abs(np.hypot(x, y) - 0.75 * radius) - 0.25 * radius,
    "square": lambda x, y, radius: np.maximum(abs(x), abs(y)) - 0.85 * radius,
}


def sample_folder() -> Path:
    return cached_folder("images-sample", _VERSION, _draw)


def _draw(folder: Path) -> None:
    down, across = np.mgrid[:_SIZE, :_SIZE] - (_SIZE - 1) / 2
    for shape, distance in _SIGNED_DISTANCES.items():
        (folder / shape).mkdir()
        draws = numpy_generator("shapes", shape).random((_PICTURES_PER_SHAPE, 4))
        for number, (hue, size, x, y) in enumerate(draws):
            edge = distance(across + 12 * (x - 0.5), down + 12 * (y - 0.5), 15 + 10 * size)
            cover = (0.5 - edge).clip(0, 1)[..., None]
            pixels = 1 - cover + cover * colorsys.hsv_to_rgb(hue, 0.8, 0.9)
            Image.fromarray((255 * pixels).round().astype(np.uint8)).save(folder / shape / f"{number:03}.png")

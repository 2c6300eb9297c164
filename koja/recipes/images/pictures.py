"""Tensors as picture files."""

import math
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from koja.system.files import atomic_file, writing

_GAP = 2
_GAP_COLOUR = (128, 128, 128)


def as_picture(pixels: Tensor) -> Image.Image:
    """From uint8 [3, height, width]."""
    return Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())


def grid(images: Tensor, columns: int | None = None, tile: int | None = None) -> Image.Image:
    """uint8 pictures row by row, each `tile` pixels wide. Enlarging keeps their pixels square."""
    columns, tile = columns or math.ceil(math.sqrt(len(images))), tile or images.shape[-1]
    pitch, rows = tile + _GAP, math.ceil(len(images) / columns)
    sheet = Image.new("RGB", (columns * pitch + _GAP, rows * pitch + _GAP), _GAP_COLOUR)
    resampling = Image.Resampling.NEAREST if tile >= images.shape[-1] else Image.Resampling.BOX
    for place, pixels in enumerate(images):
        corner = (_GAP + place % columns * pitch, _GAP + place // columns * pitch)
        sheet.paste(as_picture(pixels).resize((tile, tile), resampling), corner)
    return sheet


def viewing_size(resolution: int) -> int:
    return min(max(resolution, 64), 128)


def save(picture: Image.Image, path: Path, **options: Any) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        picture.save(file, path.suffix[1:].upper(), **options)

"""Small folders of pictures for the images tests."""

import io

import numpy as np
from PIL import Image

from koja.recipes.images.data import Images


def noise(seed, size=(20, 20)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else encoded(content))
    return folder


def images(path=None, **options):
    return Images(path=path and str(path), **{"images_per_stage": 10, "batch_size": 1, "max_resolution": 16} | options)

"""Differentiable augmentation (Zhao and others, 2020): the critic sees real and fake pictures alike through it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from koja.errors import InputError, suggest


def colour(images: Tensor) -> Tensor:
    brightness, saturation, contrast = torch.rand(3, len(images), 1, 1, 1, device=images.device)
    images = images + (brightness - 0.5)
    images = images.mean(1, keepdim=True).lerp(images, 2 * saturation)
    return images.mean((1, 2, 3), keepdim=True).lerp(images, contrast + 0.5)


def translation(images: Tensor) -> Tensor:
    """By up to an eighth each way. Products with shifted identity matrices have a deterministic gradient."""
    size, reach = images.shape[-1], images.shape[-1] // 8
    places = torch.arange(size, device=images.device)
    shifts = torch.randint(-reach, reach + 1, (2, len(images), 1, 1, 1), device=images.device)
    rows, columns = (places[:, None] + shifts == places).to(images.dtype)
    return rows @ images @ columns


def cutout(images: Tensor) -> Tensor:
    size = images.shape[-1]
    corners = torch.randint(-size // 4, size - size // 4 + 1, (2, len(images), 1, 1), device=images.device)
    offsets = torch.arange(size, device=images.device) - corners
    rows, columns = (offsets >= 0) & (offsets < size // 2)
    return images.masked_fill(rows[..., None] & columns[..., None, :], 0)


_CHANGES = {"colour": colour, "translation": translation, "cutout": cutout}


def augmentations(names: str | Sequence[str] | None) -> list[Callable[[Tensor], Tensor]]:
    chosen = [] if names is None else names if isinstance(names, list | tuple) else [names]
    for name in map(str, chosen):
        if name not in _CHANGES:
            raise InputError(f"model.augment: there is no {name!r}.{suggest(name, _CHANGES)}")
    return [change for name, change in _CHANGES.items() if name in chosen]

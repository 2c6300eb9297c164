"""The sliced Wasserstein distance between two sets of pictures (Karras and others, 2018, section 5)."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from koja.seeding import torch_generator

Patches = dict[int, Tensor]
"""For each level of the pyramid, [patches, 3, 7, 7]."""
_PATCHES_PER_PICTURE = 128
_PATCH = 7
_DIRECTIONS = 512
_DIRECTIONS_AT_ONCE = 64
_COARSEST = 16


def patches_of(images: Tensor, *key: Any) -> Patches:
    """Random ones, at places that `key` decides."""
    generator, patches = torch_generator("patches", *key), {}
    owners = torch.arange(len(images)).repeat_interleave(_PATCHES_PER_PICTURE)
    for level in laplacian_pyramid(images.float().cpu()):
        rows, columns = torch.randint(level.shape[-1] - _PATCH + 1, (2, len(owners)), generator=generator)
        patches[level.shape[-1]] = level.unfold(2, _PATCH, 1).unfold(3, _PATCH, 1)[owners, :, rows, columns]
    return patches


def distances(first: Sequence[Patches], second: Sequence[Patches]) -> dict[int, float]:
    """×1000, for each level. Both sets must have as many pictures."""
    result = {}
    for size in first[0]:
        sets = [_standardised(torch.cat([patches[size] for patches in own])) for own in (first, second)]
        directions = torch.randn(_DIRECTIONS, sets[0].shape[1], generator=torch_generator("directions", size))
        gaps = []
        for some in functional.normalize(directions).split(_DIRECTIONS_AT_ONCE):
            ours, theirs = (np.sort((some @ own.T).float().numpy()) for own in sets)  # NumPy sorts many times faster
            gaps.append(np.abs(ours - theirs).mean())
        result[size] = 1000 * float(np.mean(gaps))
    return result


def mean_distance(first: Sequence[Patches], second: Sequence[Patches]) -> float:
    return float(np.mean([*distances(first, second).values()]))


def laplacian_pyramid(images: Tensor) -> Iterator[Tensor]:
    """Finest first. The last level is the picture itself, at 16 px or its own smaller size."""
    while images.shape[-1] > _COARSEST:
        smaller = _blurred(images)[..., ::2, ::2]
        spaced = torch.zeros_like(images)
        spaced[..., ::2, ::2] = 4 * smaller
        yield images - _blurred(spaced)
        images = smaller
    yield images


def _blurred(images: Tensor) -> Tensor:
    taps = torch.tensor([1.0, 4, 6, 4, 1]) / 16
    kernel = torch.outer(taps, taps).expand(3, 1, -1, -1)
    return functional.conv2d(functional.pad(images, (2, 2, 2, 2), "reflect"), kernel, groups=3).float()


def _standardised(patches: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(patches, (0, 2, 3), correction=0, keepdim=True)
    return ((patches - mean) / deviation.clamp(min=1e-6)).flatten(1)

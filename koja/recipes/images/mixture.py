"""Where a generator's codes come from: a Gaussian mixture, fitted to the codes of the real pictures.

A picture's code is the first principal components of its thumbnail. So the generator can learn by reconstructing real
pictures, which is far quicker than learning from a critic alone (Ghosh and others, 2020, sample an autoencoder so).
"""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from scipy.cluster.vq import kmeans2, vq
from scipy.linalg import orthogonal_procrustes
from torch import Tensor, nn
from torch.nn import functional

from koja.seeding import numpy_generator

Chooser = Callable[[int | None, int], Tensor]
"""Given a class, or None for any, and a count, it returns the thumbnails of up to that many real pictures."""
_THUMBNAIL_SIZE = 16
_SAMPLE = 8192  # pictures
_PICTURES_IN_A_COMPONENT = 16
_FEWEST_PICTURES = 4  # A component of fewer would draw little but copies of them.
_FEWEST_COMPONENTS_OF_A_CLASS = 8
_DIRECTIONS = 16
_LEAST_VARIANCE = 1e-3
_ITERATIONS = 15


def thumbnails(images: Tensor) -> Tensor:
    """[pictures, values]"""
    return functional.adaptive_avg_pool2d(images.float(), _THUMBNAIL_SIZE).flatten(1)


class Mixture(nn.Module):
    """Each class has its own components, and each of those spreads along a few directions of its own."""

    def __init__(self, components: int, code_size: int, classes: int) -> None:
        super().__init__()
        count = max(components // classes, min(components, _FEWEST_COMPONENTS_OF_A_CLASS))
        self.mean_thumbnail = nn.Buffer(torch.zeros(3 * _THUMBNAIL_SIZE**2))
        self.axes = nn.Buffer(torch.zeros(len(self.mean_thumbnail), code_size))
        self.means = nn.Buffer(torch.zeros(classes, count, code_size))
        self.directions = nn.Buffer(torch.zeros(classes, count, min(_DIRECTIONS, code_size - 1), code_size))
        # A standard normal number falls below a component's bound, and above the one before, as often as its share.
        self.bounds = nn.Buffer(torch.full((classes, count), torch.finfo(torch.float32).max))
        self.data_digest = nn.Buffer(torch.zeros(16, dtype=torch.uint8))

    def forward(self, latents: Tensor, classes: Tensor | None) -> Tensor:
        """Turn standard normal latents into codes. The first number chooses a component, and the next ones a place."""
        rows = torch.zeros_like(latents[:, 0], dtype=torch.int64) if classes is None else classes
        chosen = (latents[:, :1] > self.bounds[rows]).sum(1)
        steps = latents[:, 1 : 1 + self.directions.shape[2], None]
        return self.means[rows, chosen] + (steps * self.directions[rows, chosen]).sum(1)

    def encode(self, thumbnails: Tensor) -> Tensor:
        return ((thumbnails - self.mean_thumbnail) @ self.axes).float()

    def fit(self, choose: Chooser) -> list[float]:
        """Return, for each class, the share of its pictures in groups that have too few different ones to vary."""
        classes, count = self.bounds.shape
        pictures = max(count * _PICTURES_IN_A_COMPONENT, _SAMPLE // classes)
        self._find_axes(choose(None, _SAMPLE).double())
        shares = [0.0] * classes
        for row in range(classes):
            if len(own := choose(row if classes > 1 else None, pictures)):
                self._set_components(row, groups := _clusters(self.encode(own).double(), count))
                shares[row] = sum(len(group) for group in groups if _is_monotonous(group)) / len(own)
        return shares

    def _find_axes(self, thumbnails: Tensor) -> None:
        """These are scaled halfway to whitening, so that fine differences count too, though less than coarse ones."""
        variances, found = torch.linalg.eigh(thumbnails.T.cov(correction=0))
        size, axes = min(self.axes.shape), torch.zeros_like(self.axes, dtype=torch.float64)
        variances, found = variances.flip(0)[:size].clamp(_LEAST_VARIANCE), found.flip(1)[:, :size]
        axes[:, :size] = found / (variances.sqrt() * variances.sqrt().mean()).sqrt()
        if self.axes.any():  # Rotate them so that a trained generator still understands the codes, as far as it can.
            centred = thumbnails - thumbnails.mean(0)
            rotation, _ = orthogonal_procrustes((centred @ axes).numpy(), (centred @ self.axes.double()).numpy())
            axes = axes @ torch.from_numpy(rotation)
        self.mean_thumbnail.copy_(thumbnails.mean(0))
        self.axes.copy_(axes)

    def _set_components(self, row: int, groups: list[Tensor]) -> None:
        total = sum(map(len, groups))
        shares = torch.tensor([len(group) / total for group in groups], dtype=torch.float64)
        self.bounds[row] = torch.finfo(torch.float32).max
        self.bounds[row, : len(groups) - 1] = torch.special.ndtri(shares.cumsum(0)[:-1])
        self.means[row], self.directions[row] = 0, 0
        for place, group in enumerate(groups):
            _, lengths, directions = torch.linalg.svd(group - group.mean(0), full_matrices=False)
            spreads = (lengths[:, None] * directions / len(group) ** 0.5)[: self.directions.shape[2]]
            self.means[row, place], self.directions[row, place, : len(spreads)] = group.mean(0), spreads


def _is_monotonous(group: Tensor) -> bool:
    return len(group.round(decimals=3).unique(dim=0)) < _FEWEST_PICTURES


def _clusters(codes: Tensor, most: int) -> list[Tensor]:
    """Group codes by k-means, and then dissolve the groups that are too small."""
    count = min(max(1, len(codes) // _PICTURES_IN_A_COMPONENT), most)
    starts = codes[numpy_generator("clusters").permutation(len(codes))[:count]]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # It warns of each empty group.
        centres, labels = kmeans2(codes.numpy(), starts.numpy(), _ITERATIONS, minit="matrix")
    sizes = np.bincount(labels, minlength=count)
    labels, _ = vq(codes.numpy(), centres[sizes >= min(_FEWEST_PICTURES, len(codes))])
    return [codes[labels == label] for label in np.unique(labels)]

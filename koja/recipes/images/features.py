"""Compares sets of pictures by DINOv2's features, which see shapes and objects (Stein and others, 2023)."""

import logging
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import poly_mmd

from koja.data.row_cache import progress
from koja.errors import InputError
from koja.models.backbones import Backbone
from koja.recipes.images.layers import for_imagenet
from koja.system.devices import without_tf32

log = logging.getLogger(__name__)
_NEIGHBOURS = 3
_PICTURES_AT_ONCE = 8
LEAST_PICTURES = _NEIGHBOURS + 1


class FeatureReader:
    """Gives DINOv2's class token for pictures that run from -1 to 1."""

    def __init__(self, source: Backbone, resolution: int, device: torch.device) -> None:
        self.source, self.resolution, self.device = source, resolution, device

    @cached_property
    def _model(self) -> Any:
        if not (kind := self.source.config().model_type).startswith("dinov2"):
            raise InputError(f"data.feature_model must be a DINOv2 model, and {self.source.name} is a {kind}.")
        return self.source.model(whole=True).eval().to(self.device)

    @torch.no_grad()
    def __call__(self, batches: Iterable[Tensor], count: int, label: str) -> Tensor:
        found: list[Tensor] = []
        with progress(label, count) as advance_to, without_tf32():
            for pictures in (some for batch in batches for some in batch.split(_PICTURES_AT_ONCE)):
                resized = nn.functional.interpolate(pictures.cpu(), self.resolution, mode="bicubic", antialias=True)
                found.append(self._model(for_imagenet(resized.clamp(-1, 1).to(self.device))).pooler_output.cpu())
                advance_to(sum(map(len, found)))
        return torch.cat(found)


def compare(real: Tensor, other: Tensor) -> dict[str, float]:
    """Both are [pictures, features], of one shape. Precision and recall are Kynkäänniemi and others' (2019)."""
    real, other = real.double(), other.double()
    frechet = FrechetInceptionDistance(_Given(real.shape[1]))
    frechet.update(real, real=True)
    frechet.update(other, real=False)
    gaps = torch.cdist(real, other)
    return {
        "KID": float(poly_mmd(real, other)),
        "Fréchet distance": float(frechet.compute()),
        "precision": float((gaps <= _radii(real)[:, None]).any(0).double().mean()),
        "recall": float((gaps <= _radii(other)).any(1).double().mean()),
    }


def _radii(features: Tensor) -> Tensor:
    return torch.cdist(features, features).kthvalue(_NEIGHBOURS + 1).values  # The nearest to each is itself.


class _Given(nn.Identity):
    """Stands in for torchmetrics' Inception network, since the features are computed already."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.num_features = width

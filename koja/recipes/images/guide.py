"""A second critic, which judges pictures by a frozen ImageNet network's features (Kumari and others, 2022).

That network knows edges, parts and objects already, which a small critic would take days of a CPU to learn.
"""

from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.nn.utils.parametrizations import spectral_norm

from koja.errors import InputError, check_counts, check_number
from koja.models.backbones import find_backbone
from koja.recipes.images.augment import cutout, translation
from koja.recipes.images.layers import for_imagenet

_CHANNELS = (64, 128, 256, 512)
_LARGEST_VIEW = 256
_SETTING = "model.guide.backbone"


class Guide(nn.Module):
    """Small heads score each patch of the features after each of a ResNet-18's four stages.

    Args:
        backbone: A ResNet-18 in timm's format, on the Hub or in a folder. `random` has random weights, for tests.
        weight: Of its loss for the generator, beside the first critic's 1.
        resolution: Smaller pictures are enlarged to this.
        every: It takes part in one of so many steps, with as many times its weight.
    """

    def __init__(self, *, backbone: str, weight: float, lr: float, resolution: int, width: int, every: int = 1) -> None:
        super().__init__()
        check_number("model.guide.weight", weight, at_least=0)
        check_number("model.guide.lr", lr, at_least=0)
        check_number("model.guide.resolution", resolution, whole=True, at_least=32, at_most=_LARGEST_VIEW)
        check_counts("model.guide", width=width, every=every)
        self.weight, self.lr, self.resolution, self.every = weight, lr, resolution, every
        self.stages = _frozen_stages(backbone)
        self.heads: Any = nn.ModuleList(_Head(channels, width, stage) for stage, channels in enumerate(_CHANNELS))
        self.to(memory_format=torch.channels_last)

    @torch.no_grad()
    def calibrate(self, real: Tensor) -> None:
        """Standardise each head's inputs by some real pictures."""
        for head, features in zip(self.heads, self._features(real), strict=True):
            head.mean.copy_(features.mean((0, 2, 3)))
            head.deviation.copy_(features.std((0, 2, 3), correction=0) + 0.1 * features.std() + 1e-6)

    def see(self, real: Tensor, fake: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Each pair is shifted and covered alike. Without that, the heads would soon know the real ones by heart."""
        real, fake = cutout(translation(torch.cat([real, fake], 1))).chunk(2, 1)
        return self._features(real.detach()), self._features(fake)

    def gaps(self, real: list[Tensor], fake: list[Tensor]) -> list[Tensor]:
        """For each stage, return the mean absolute difference of each pair's standardised features."""
        return [
            ((other - own).abs().mean((2, 3)) / head.deviation).mean(1)
            for head, own, other in zip(self.heads, real, fake, strict=True)
        ]

    def critic_loss(self, real: list[Tensor], fake: list[Tensor]) -> Tensor:
        scores = [head(torch.cat(pair)).chunk(2) for head, *pair in zip(self.heads, real, fake, strict=True)]
        return torch.stack([(1 - own).relu().mean() + (1 + other).relu().mean() for own, other in scores]).sum()

    def generator_loss(self, fake: list[Tensor]) -> Tensor:
        scores = torch.stack([head(own).mean() for head, own in zip(self.heads, fake, strict=True)])
        return -self.weight * self.every * scores.sum()

    def _features(self, images: Tensor) -> list[Tensor]:
        while images.shape[-1] > _LARGEST_VIEW:
            images = functional.avg_pool2d(images, 2)
        if (size := images.shape[-1]) < self.resolution:  # As a product, whose gradient is deterministic on a GPU.
            stretch = functional.interpolate(
                torch.eye(size, device=images.device)[None], self.resolution, mode="linear"
            )
            images = stretch[0].T @ images @ stretch[0]
        features = [for_imagenet(images).contiguous(memory_format=torch.channels_last)]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]


class _Head(nn.Module):
    """The earlier stages have more patches, so their heads shrink them more."""

    def __init__(self, channels: int, width: int, stage: int) -> None:
        super().__init__()
        self.mean, self.deviation = nn.Buffer(torch.zeros(channels)), nn.Buffer(torch.ones(channels))
        cell = 2 if stage == 0 else 1
        self.layers = nn.Sequential(
            spectral_norm(nn.Conv2d(channels, width, cell, cell)),
            nn.LeakyReLU(0.2),
            spectral_norm(nn.Conv2d(width, width, 3, 2 if stage < 2 else 1, 1)),
            nn.LeakyReLU(0.2),
            spectral_norm(nn.Conv2d(width, 1, 1)),
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.layers((features - self.mean[:, None, None]) / self.deviation[:, None, None]).float()


def _frozen_stages(name: str) -> nn.ModuleList:
    from torchvision.models import resnet18

    network = resnet18().eval()
    if name != "random":
        try:
            network.load_state_dict(load_file(_weights_file(name)))
        except (RuntimeError, OSError, SafetensorError) as error:
            raise InputError(f"{_SETTING}: {name} has no model.safetensors of a ResNet-18.") from error
    for layer in [*network.modules()]:  # A frozen BatchNorm is only a scale and a shift of the layer before it.
        for (first, before), (second, after) in pairwise([*layer.named_children()]):
            if isinstance(after, nn.BatchNorm2d):
                setattr(layer, first, fuse_conv_bn_eval(before, after))
                setattr(layer, second, nn.Identity())
    opening = nn.Sequential(network.conv1, network.relu, network.maxpool, network.layer1)
    stages = nn.ModuleList([opening, network.layer2, network.layer3, network.layer4]).requires_grad_(False)
    stages.is_pretrained = True  # type: ignore[assignment]
    return stages


def _weights_file(name: str) -> Path:
    try:
        return find_backbone(name, setting=_SETTING).file("model.safetensors", _SETTING)
    except InputError as error:
        raise InputError(f"{error} Or train without it, by model.guide=null.") from error

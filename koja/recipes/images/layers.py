"""The layers of Karras and others (2018), section 4. Tensors keep their channels last, which is faster everywhere."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from koja.system.devices import send

_IMAGENET = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]
_SLOPE = 0.2
_GROUP = 4
_MIN_CHANNELS = 8


def channel_table(max_resolution: int, channel_base: int, max_channels: int) -> dict[int, int]:
    """From 4 px up. The channels halve as the resolution doubles."""
    sizes = [2**power for power in range(2, max_resolution.bit_length())]
    return {size: min(max(channel_base // size, _MIN_CHANNELS), max_channels) for size in sizes}


class _Equalised(nn.Module):
    """Weights start at unit variance and get He's scale at run time, so that Adam moves all layers at one rate."""

    def __init__(self, outputs: int, *inputs: int, gain: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, *inputs))
        self.bias = nn.Parameter(torch.empty(outputs))
        self.scale = gain / math.sqrt(math.prod(inputs))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)
        nn.init.zeros_(self.bias)


class Dense(_Equalised):
    def __init__(self, inputs: int, outputs: int, gain: float = math.sqrt(2)) -> None:
        super().__init__(outputs, inputs, gain=gain)

    def forward(self, values: Tensor) -> Tensor:
        return torch.addmm(self.bias, values, self.weight.T, alpha=self.scale)


class Convolution(_Equalised):
    def __init__(self, inputs: int, outputs: int, kernel: int = 3, gain: float = math.sqrt(2)) -> None:
        super().__init__(outputs, inputs, kernel, kernel, gain=gain)
        self.weight.data = self.weight.data.contiguous(memory_format=torch.channels_last)

    def forward(self, maps: Tensor) -> Tensor:
        if self.weight.shape[-1] == 1:  # as a matrix product, which is faster with three channels on one side
            weight = self.weight.flatten(1) * self.scale
            return functional.linear(maps.permute(0, 2, 3, 1), weight, self.bias).permute(0, 3, 1, 2)
        return functional.conv2d(maps, self.weight * self.scale, self.bias, padding=1)

    def _spread(self, scale: float) -> Tensor:
        """The 3×3 kernel, summed over the four pixels of a 2×2 cell: 4×4."""
        rows = functional.pad(self.weight * (self.scale * scale), (1, 1, 1, 1))
        rows = rows[:, :, 1:] + rows[:, :, :-1]
        return rows[..., 1:] + rows[..., :-1]


class UpConvolution(Convolution):
    """Doubling by nearest neighbour and then convolving, in four ninths of the multiplications."""

    def forward(self, maps: Tensor) -> Tensor:
        kernel = self._spread(1).flip(2, 3).transpose(0, 1)
        return functional.conv_transpose2d(maps, kernel, self.bias, stride=2, padding=1)


class DownConvolution(Convolution):
    """Convolving and then halving by averages, likewise."""

    def forward(self, maps: Tensor) -> Tensor:
        return functional.conv2d(maps, self._spread(1 / 4), self.bias, stride=2, padding=1)


def activate(values: Tensor) -> Tensor:
    return functional.leaky_relu_(values, _SLOPE)


def pixel_norm(values: Tensor) -> Tensor:
    return values * (torch.linalg.vector_norm(values, dim=1, keepdim=True).square() / values.shape[1] + 1e-8).rsqrt()


def with_group_deviation(maps: Tensor) -> Tensor:
    """Adds a channel: how much a picture and its group of four differ. Groups never reach beyond a micro-batch."""
    whole = len(maps) // _GROUP * _GROUP
    deviations = []
    for part, size in ((maps[:whole], _GROUP), (maps[whole:], len(maps) - whole)):
        if len(part):
            groups = part.float().unflatten(0, (-1, size))
            variance = (groups - groups.mean(1, keepdim=True)).square().mean(1)
            deviations.append((variance + 1e-8).sqrt().mean((1, 2, 3)).repeat_interleave(size))
    channel = torch.cat(deviations).to(maps.dtype)[:, None, None, None].expand(-1, 1, *maps.shape[2:])
    return torch.cat([maps, channel], 1).contiguous(memory_format=torch.channels_last)


def clipped(images: Tensor) -> Tensor:
    """Clip to -1 and 1, which gives a pure white or black. A tenth of the gradient still reaches what was clipped."""
    within = images.clamp(-1, 1)
    return within + 0.1 * ((images - within) - (images - within).detach())


def doubled(images: Tensor) -> Tensor:
    return functional.interpolate(images, scale_factor=2)


def halved(images: Tensor) -> Tensor:
    return functional.avg_pool2d(images, 2)


def faded(images: Tensor, fade: float) -> Tensor:
    """Real pictures, with only as much of their finest detail as the generator may show yet."""
    return images if fade == 1 else doubled(halved(images)).lerp(images, fade)


def for_imagenet(images: Tensor) -> Tensor:
    """Standardise pictures that run from -1 to 1 as networks that were trained on ImageNet expect."""
    mean, deviation = send(_IMAGENET, images.device, images.dtype)[..., None, None]
    return ((images + 1) / 2 - mean) / deviation

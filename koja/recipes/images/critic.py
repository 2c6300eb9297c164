"""The critic: the generator's mirror image."""

import torch
from torch import Tensor, nn

from koja.recipes.images.layers import Convolution, Dense, DownConvolution, activate, halved, with_group_deviation


class CriticBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.refine, self.shrink = Convolution(inputs, inputs), DownConvolution(inputs, outputs)

    def forward(self, maps: Tensor) -> Tensor:
        return activate(self.shrink(activate(self.refine(maps))))


class Critic(nn.Module):
    """With classes, it adds a score of the picture's own class to a shared one (Miyato and Koyama, 2018)."""

    def __init__(self, channels: dict[int, int], classes: int) -> None:
        super().__init__()
        self.from_rgb = nn.ModuleDict({str(size): Convolution(3, own, 1) for size, own in channels.items()})
        self.blocks = nn.ModuleDict(
            {str(size): CriticBlock(channels[size], channels[size // 2]) for size in reversed(channels) if size > 4}
        )
        self.last = Convolution(channels[4] + 1, channels[4])
        self.summarise = Dense(16 * channels[4], channels[4])
        self.score = Dense(channels[4], 1 + classes, gain=1)

    def forward(self, images: Tensor, classes: Tensor, fade: float) -> Tensor:
        """One score for each picture. Their size says how far the critic has grown."""
        images, resolution = images.contiguous(memory_format=torch.channels_last), images.shape[-1]
        maps = self.blocks[str(resolution)](activate(self.from_rgb[str(resolution)](images)))
        if fade < 1:
            maps = activate(self.from_rgb[str(resolution // 2)](halved(images))).to(maps.dtype).lerp(maps, fade)
        for size, block in self.blocks.items():
            if int(size) < resolution:
                maps = block(maps)
        maps = activate(self.last(with_group_deviation(maps)))
        scores = self.score(activate(self.summarise(maps.permute(0, 2, 3, 1).flatten(1)))).float()
        return scores[:, 0] if scores.shape[1] == 1 else scores[:, 0] + scores.gather(1, 1 + classes[:, None])[:, 0]

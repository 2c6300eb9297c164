"""The generator's loss for redrawing real pictures from their codes, which it adds to its critics' losses."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from koja.errors import check_number

_FAINTEST_EDGE = 0.02


class Reconstruction(nn.Module):
    """The weights are beside the first critic's 1.

    Args:
        pixel_weight: Of the mean absolute difference between a picture and its reconstruction.
        feature_weight: Of that between their features, in the steps that the guide takes part in.
        roughness_weight: Of the difference in how rough the real pictures and the fakes are.
        noise: The standard deviation of what is added to the codes, whose own is about 1.
        new_share: The share of the fakes that are drawn anew, as a user's samples are, and so reconstruct nothing.
    """

    def __init__(
        self, *, pixel_weight: float, feature_weight: float, roughness_weight: float, noise: float, new_share: float
    ) -> None:
        super().__init__()
        self.pixel_weight, self.feature_weight, self.roughness_weight = pixel_weight, feature_weight, roughness_weight
        self.noise, self.new_share = noise, new_share
        for name in ("pixel_weight", "feature_weight", "roughness_weight", "noise"):
            check_number(f"model.reconstruction.{name}", getattr(self, name), at_least=0)
        check_number("model.reconstruction.new_share", new_share, at_least=0, at_most=1)

    def codes(self, of_real: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
        """Return the fakes' codes, and whether each is a reconstruction."""
        is_redrawn = torch.rand(len(new), device=new.device) >= self.new_share
        return of_real.where(is_redrawn[:, None], new) + self.noise * torch.randn_like(new), is_redrawn

    def loss(
        self, real: Tensor, fake: Tensor, is_redrawn: Tensor, feature_gaps: Sequence[Tensor], fade: float
    ) -> Tensor:
        """`feature_gaps` has one number for each picture, from each of the guide's stages."""
        gaps = self.pixel_weight * (fake - real).abs().mean((1, 2, 3)) + self.feature_weight * sum(feature_gaps)
        loss = (gaps * is_redrawn).mean()
        if fade < 1:  # The real pictures are still blocky, on purpose.
            return loss
        return loss + self.roughness_weight * (_roughness(fake) - _roughness(real)).abs().mean()


def _roughness(images: Tensor) -> Tensor:
    """Return the differences between neighbouring pixels in order of size, on a scale on which faint ones count.

    A critic overlooks faint noise, which spoils a flat colour. Sorted, two sets give their Wasserstein distance.
    """
    differences = torch.cat([images.diff(dim=axis).abs().mean(1).flatten() for axis in (2, 3)])
    return (differences + _FAINTEST_EDGE).log().sort(stable=True).values

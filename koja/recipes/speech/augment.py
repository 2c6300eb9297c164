"""Speed perturbation (Ko and others, 2015) and SpecAugment (Park and others, 2019), drawn from the keyed generators."""

import torch
from torch import Tensor, nn

from koja.data.rows import length_mask
from koja.errors import check_number
from koja.recipes.speech.features import FRAMES_PER_SECOND
from koja.system.devices import is_free_to_read


class Augment(nn.Module):
    """Masks grow with a clip's length, so that one word is never masked whole.

    Args:
        speed: A micro-batch is played faster or slower by up to this share. Its clips share a speed, since speeds
            of their own would bring back the padding that bucketing saved.
        warp: Each clip's mel bands move up or down by up to this share, as its frequencies would at another speed.
        colour: The deviation of a smooth random gain over the bands, as from another microphone.
        band_mask_share: The widest of `band_masks` masks, as a share of the bands.
        time_mask_frames: The widest of `time_masks_per_second` masks.
        ramp: The share of the budget over which it all grows from nothing. CTC finds its alignments sooner so.
    """

    def __init__(
        self,
        *,
        speed: float,
        warp: float,
        colour: float,
        band_masks: int,
        band_mask_share: float,
        time_masks_per_second: float,
        time_mask_frames: int,
        ramp: float = 0,
    ) -> None:
        super().__init__()
        check_number("model.augment.ramp", ramp, at_least=0, at_most=1)
        for name, share in (("speed", speed), ("warp", warp), ("band_mask_share", band_mask_share)):
            check_number(f"model.augment.{name}", share, at_least=0, at_most=0.5)
        amounts = {"colour": colour, "band_masks": band_masks, "time_masks_per_second": time_masks_per_second}
        for name, amount in (amounts | {"time_mask_frames": time_mask_frames}).items():
            check_number(f"model.augment.{name}", amount, at_least=0, at_most=100)
        self.speed, self.warp, self.colour = speed, warp, colour
        self.band_masks, self.band_mask_share = band_masks, band_mask_share
        self.time_masks_per_second, self.time_mask_frames = time_masks_per_second, time_mask_frames
        self.ramp, self.strength = ramp, 1.0

    def follow(self, progress: float) -> None:
        self.strength = min(1.0, progress / self.ramp) if self.ramp else 1.0

    def perturb(self, features: Tensor, frames: Tensor, least_frames: Tensor, kind: str) -> tuple[Tensor, Tensor]:
        """Never so fast that a clip has under `least_frames`, which its transcript needs."""
        features = features[:, : int(frames.max())]
        stretch = 1 + self.strength * self.speed * (2 * float(torch.rand(())) - 1)
        stretch = max(stretch, float((least_frames / frames).max()))
        count, longest = len(features), round(stretch * features.shape[1])
        if kind == "waveform":
            wave = nn.functional.interpolate(features.flatten(1)[:, None], longest * features.shape[2], mode="linear")
            features = wave.view(count, longest, -1)
        else:
            features = nn.functional.interpolate(features.mT, longest, mode="linear").mT
        if kind == "log_mel":
            features = self._revoice(features)
        return features, (frames * stretch).round().long().clamp(max=longest)

    def mask(self, states: Tensor, lengths: Tensor, frames_per_step: int = 1) -> Tensor:
        """For normalised states, whose mean is the zero that a mask leaves."""
        count, steps, width = states.shape
        widths = torch.full_like(lengths, width)
        widest = widths * self.band_mask_share * self.strength
        bands = _spans(widths, widest, torch.full_like(lengths, self.band_masks), self.band_masks, width)
        expected = lengths * frames_per_step / FRAMES_PER_SECOND * self.time_masks_per_second
        masks = (expected + torch.rand(count, device=states.device)).long()
        bound = 1 + int(steps * frames_per_step / FRAMES_PER_SECOND * self.time_masks_per_second)
        longest = (lengths / 5).clamp(max=self.time_mask_frames / frames_per_step) * self.strength
        times = _spans(lengths, longest, masks, int(masks.max()) if is_free_to_read(masks) else bound, steps)
        return states.masked_fill(times[:, :, None] | bands[:, None, :], 0)

    def _revoice(self, features: Tensor) -> Tensor:
        count, _, width = features.shape
        bands = torch.arange(width, device=features.device)
        warp, colour = self.strength * self.warp, self.strength * self.colour
        sources = (bands * (1 + warp * (2 * torch.rand(count, 1, device=bands.device) - 1))).clamp(max=width - 1)
        moves = (1 - (bands[:, None] - sources[:, None, :]).abs()).clamp(min=0)
        ripples = torch.cos(torch.arange(4, device=bands.device)[:, None] * (bands + 0.5) * torch.pi / width)
        return features @ moves + colour * torch.randn(count, 1, 4, device=bands.device) @ ripples


def _spans(lengths: Tensor, widest: Tensor, counts: Tensor, most: int, size: int) -> Tensor:
    """[clips, size]: true within `counts` random spans of each clip. No count is above `most`."""
    widths, shares = torch.rand(2, len(lengths), most, device=lengths.device)
    widths = widths * widest[:, None] * length_mask(counts, most)
    offsets = torch.arange(size, device=lengths.device) - (shares * (lengths[:, None] - widths))[..., None]
    return ((offsets >= 0) & (offsets < widths[..., None])).any(1)

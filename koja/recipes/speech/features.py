"""Samples to frames, a hundred a second."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from koja.errors import InputError, check_number, suggest

FRAMES_PER_SECOND = 100
MFCC_COEFFICIENTS = 20
KINDS = ("log_mel", "mfcc", "waveform")
_WINDOW_SECONDS = 0.025
_LOWEST_HERTZ = 20
_FLOOR = 1e-6
"""Of a clip's mean energy, so that digital silence looks like a very quiet room."""


@dataclass(frozen=True)
class Features:
    """A clip's features do not depend on how loud it is. A `waveform` frame is simply its 10 ms of samples."""

    kind: str
    sample_rate: int
    mel_bands: int = 40

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"There is no data.features={self.kind}.{suggest(str(self.kind), KINDS)}")
        check_number("data.mel_bands", self.mel_bands, whole=True, at_least=MFCC_COEFFICIENTS, at_most=128)
        check_number("data.sample_rate", self.sample_rate, whole=True, at_least=4000, at_most=96_000)
        if self.sample_rate % FRAMES_PER_SECOND:
            raise InputError(f"data.sample_rate must be a multiple of {FRAMES_PER_SECOND}; got {self.sample_rate}.")

    @property
    def hop(self) -> int:
        return self.sample_rate // FRAMES_PER_SECOND

    @property
    def width(self) -> int:
        return {"log_mel": self.mel_bands, "mfcc": MFCC_COEFFICIENTS, "waveform": self.hop}[self.kind]

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """[frames, width] in half precision, as the cache keeps them."""
        return self.of_samples(torch.tensor(samples, dtype=torch.float64)).half().numpy()

    def of_samples(self, samples: Tensor) -> Tensor:
        wave = samples.double()
        wave = ((wave - wave.mean()) / (wave.std(correction=0) + 1e-12)).float()
        wave = torch.nn.functional.pad(wave, (0, self.hop - 1 - (wave.shape[0] - 1) % self.hop))
        if self.kind == "waveform":
            return wave.view(-1, self.hop)
        window = self._window
        spectrum = torch.stft(
            wave, self._points, self.hop, len(window), window, pad_mode="constant", return_complex=True
        )
        squares = torch.view_as_real(spectrum).square()
        energy = (squares[..., 0] + squares[..., 1]).contiguous().T[:-1] @ self._mel_filters
        bands = (energy / (energy.mean() + 1e-20) + _FLOOR).log()
        return bands if self.kind == "log_mel" else bands @ self._cosines

    @property
    def _points(self) -> int:
        return max(512, 1 << round(_WINDOW_SECONDS * self.sample_rate).bit_length())

    @cached_property
    def _window(self) -> Tensor:
        return torch.hann_window(round(_WINDOW_SECONDS * self.sample_rate))

    @cached_property
    def _mel_filters(self) -> Tensor:
        """[frequencies, bands]: triangles, evenly spaced on the HTK mel scale."""
        mels = np.log1p(np.fft.rfftfreq(self._points, 1 / self.sample_rate) / 700)
        centres, spacing = np.linspace(np.log1p(_LOWEST_HERTZ / 700), mels[-1], self.mel_bands + 2, retstep=True)
        return torch.tensor(1 - np.abs(mels[:, None] - centres[1:-1]) / spacing).clamp(min=0).float()

    @cached_property
    def _cosines(self) -> Tensor:
        """The orthonormal DCT-II."""
        angles = np.outer(np.arange(self.mel_bands) + 0.5, np.arange(MFCC_COEFFICIENTS)) * np.pi / self.mel_bands
        return torch.tensor(np.cos(angles) / np.linalg.norm(np.cos(angles), axis=0)).float()

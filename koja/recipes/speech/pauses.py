"""Cut a long recording into pieces like the clips that a model was trained on."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from koja.recipes.speech.audio import SILENT_BELOW

# Lengths are in frames of 10 ms, and levels in decibels.
_PAUSE, _MARGIN = 50, 20
"""The shortest pause, and how much of it is kept on each side of the speech."""
_NEARBY, _STEADY, _SMOOTHING, _REACH = 150, 25, 5, 20
_ABOVE_FLOOR, _BELOW_PEAK, _WAVER = 6, 35, 2
_SILENCE = 20 * np.log10(SILENT_BELOW / 4)


class Piece(NamedTuple):
    samples: np.ndarray
    first_frame: int
    ends_in_speech: bool
    """Whether no pause came in time, so that its last word may be cut off."""


class Tape:
    """Reads a recording only as far as the next piece needs."""

    def __init__(self, blocks: Iterable[np.ndarray], hop: int, max_frames: int) -> None:
        self._blocks, self._hop, self._max_frames = iter(blocks), hop, max_frames
        self._rest, self._frame = np.zeros(0, np.float32), 0
        self.samples_read = 0

    def next_piece(self) -> Piece | None:
        """Return the speech up to the next pause, with a margin. A recording that is short enough is one piece."""
        window = self._ahead(self._max_frames + _NEARBY)
        if not self._frame and len(window) <= self._max_frames * self._hop:
            return Piece(window, 0, False) if len(window) else None
        while len(window) >= self._hop:
            levels = _levels(window, self._hop)
            sounds = np.flatnonzero(~_is_quiet(levels))
            first = sounds[0] if len(sounds) else len(levels)
            if (start := first - _margin(levels[:first][::-1])) or not len(sounds):
                self.advance(start or len(levels))
                window = self._ahead(self._max_frames + _NEARBY)
                continue
            last = sounds[np.argmax(np.diff(sounds, append=len(levels) + _PAUSE + 1) > _PAUSE)]
            end = last + 1 + _margin(levels[last + 1 :])
            return Piece(window[: min(end, self._max_frames) * self._hop], self._frame, last >= self._max_frames)
        return None

    def advance(self, frames: int) -> None:
        self._rest, self._frame = self._rest[frames * self._hop :], self._frame + int(frames)

    def _ahead(self, frames: int) -> np.ndarray:
        while len(self._rest) < frames * self._hop and (block := next(self._blocks, None)) is not None:
            self._rest = np.concatenate([self._rest, block])
            self.samples_read += len(block)
        return self._rest[: frames * self._hop]


def cut_between_words(piece: np.ndarray, hop: int, words: Sequence[range]) -> int:
    """Choose the frame at which to end a piece that has no pause: the quietest between two of the words heard in it."""
    levels = _levels(piece, hop)
    allowed = np.zeros(len(levels), bool)
    for before, after in pairwise([range(0), *words, range(len(levels), len(levels))]):
        allowed[before.stop : after.start + 1] = True
    frames = np.arange(len(levels) // 3, len(levels) * 7 // 8)
    return int(frames[np.lexsort((levels[frames], ~allowed[frames]))[0]])


def widened(piece: np.ndarray, hop: int, words: Sequence[range]) -> list[range]:
    """CTC marks a letter at one moment, so each word's frames grow over the sound beside it, up to half of any gap."""
    levels = _levels(piece, hop)
    stops = np.array([-1, *np.flatnonzero(_is_quiet(levels)), len(levels)])
    edges = [0, *((before.stop + after.start) // 2 for before, after in pairwise(words)), len(levels)]
    found = []
    for word, (earliest, latest) in zip(words, pairwise(edges), strict=False):
        start = max(earliest, word.start - _REACH, stops[stops < word.start][-1] + 1)
        end = min(latest, word.stop + _REACH, stops[stops >= min(word.stop, len(levels))][0])
        found.append(range(start, max(end, word.stop)))
    return found


def _levels(samples: np.ndarray, hop: int) -> np.ndarray:
    powers = samples[: len(samples) // hop * hop].reshape(-1, hop).var(1, dtype=np.float64)
    return 10 * np.log10(ndimage.convolve1d(powers, np.full(_SMOOTHING, 1 / _SMOOTHING)) + 1e-20)


def _is_quiet(levels: np.ndarray) -> np.ndarray:
    """A frame is quiet if it is about as soft as any nearby, far softer than the loudest, or part of a steady noise."""
    floor, peak = _extremes(levels, 2 * _NEARBY + 1)
    lowest, highest = _extremes(levels, _STEADY)
    is_steady = (highest - lowest < _WAVER) & (highest < peak - _ABOVE_FLOOR)
    is_soft = levels < np.maximum(np.maximum(floor + _ABOVE_FLOOR, peak - _BELOW_PEAK), _SILENCE)
    return is_soft | ndimage.maximum_filter1d(is_steady, _STEADY + 2 * _SMOOTHING)


def _extremes(levels: np.ndarray, frames: int) -> tuple[np.ndarray, np.ndarray]:
    return ndimage.minimum_filter1d(levels, frames), ndimage.maximum_filter1d(levels, frames)


def _margin(levels: np.ndarray) -> int:
    """Count the quiet frames to keep beside speech. Digital silence is none, since no microphone gives it."""
    return int(np.argmax(np.append(levels[:_MARGIN] < _SILENCE, True)))

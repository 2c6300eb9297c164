"""Cut a long recording into pieces like the clips that a model was trained on."""

from collections.abc import Iterable, Iterator

import numpy as np

_PAUSE_FRAMES = 30


def cut_at_pauses(blocks: Iterable[np.ndarray], max_frames: int, hop: int) -> Iterator[np.ndarray]:
    """Pieces of at most `max_frames` of `hop` samples. Each cut is at the quietest stretch past the first fifth."""
    rest = np.zeros(0, np.float32)
    window = np.hanning(_PAUSE_FRAMES)
    for block in blocks:
        rest = np.concatenate([rest, block])
        while len(rest) > max_frames * hop:
            loudness = np.convolve(rest[: max_frames * hop].reshape(-1, hop).std(1), window, "same")
            earliest = max_frames // 5
            end = (earliest + int(loudness[earliest : -_PAUSE_FRAMES // 2].argmin())) * hop
            yield rest[:end]
            rest = rest[end:]
    yield rest

"""Audio files as one channel at a chosen rate, a block at a time."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

SUFFIXES = (".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".sph", ".caf", ".w64")
SILENT_BELOW = 1e-4
"""From peak to peak: three steps of 16-bit audio."""
CUT = "cut audio"
UNDERSTATED = "an MP3 that holds more than its header says: convert it to WAV or FLAC"
MIN_RATE, MAX_RATE = 1000, 768_000
_BLOCK_SECONDS = 30
_BLOCK_SAMPLES = 2**25
"""Over all channels, of which a header may claim a thousand."""
_TAG_BYTES = 4096
_SLACK_SECONDS = 0.1
"""Manifests round their times, and lossy codecs pad their ends."""
_UNKNOWN_SIZE = 0x7FFF0000
"""At least this stands in the header of a WAV that was written to a pipe."""


class AudioError(ValueError):
    """Its text is the cause."""


@contextmanager
def open_audio(path: Path) -> Iterator[Any]:
    if not os.path.isfile(path):  # noqa: PTH113 (no error for any name; and a named pipe would block)
        raise AudioError("missing audio")
    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
            if not MIN_RATE <= file.samplerate <= MAX_RATE:
                raise AudioError("an impossible sample rate")
            yield file
    except (soundfile.SoundFileError, OSError) as error:
        raise AudioError("unreadable audio") from error


def span_of(file: Any, offset_seconds: float = 0.0, duration_seconds: float | None = None) -> tuple[int, int]:
    """The first sample and the one after the last. A span that ends about where the file does goes to its end."""
    start = round(offset_seconds * file.samplerate)
    end = file.frames if duration_seconds is None else start + round(duration_seconds * file.samplerate)
    if (start and start >= file.frames) or end > file.frames + 5 * _SLACK_SECONDS * file.samplerate:
        raise AudioError(CUT if is_cut(file) else "a segment beyond the end of its audio")
    return start, file.frames if end > file.frames - _SLACK_SECONDS / 10 * file.samplerate else end


def read_blocks(file: Any, rate: int, span: tuple[int, int] | None = None) -> Iterator[np.ndarray]:
    """Float32 samples. A cut file gives what it has, and then raises."""
    start, end = span or (0, file.frames)
    resampler = None if file.samplerate == rate else soxr.ResampleStream(file.samplerate, rate, 1)
    place, is_whole = start, True
    block_frames = min(_BLOCK_SECONDS * file.samplerate, _BLOCK_SAMPLES // file.channels)
    try:
        if start:
            file.seek(start)
    except soundfile.SoundFileError:
        raise AudioError(CUT) from None
    while is_whole:
        block, is_whole = _read(file, min(block_frames, end - place))
        if not len(block):
            break
        place += len(block)
        yield mono(block) if resampler is None else resampler.resample_chunk(mono(block))
    if resampler is not None:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
    if has_no_length(file) and end == file.frames and place > start:  # its end shows only as a failure
        return
    if end == file.frames and _has_unread_audio(file):
        raise AudioError(UNDERSTATED)
    is_short = end - place > _SLACK_SECONDS * file.samplerate and not _length_is_a_guess(file)
    if not is_whole or is_short or (end == file.frames and is_cut(file)):
        raise AudioError(CUT)


def _read(file: Any, count: int) -> tuple[np.ndarray, bool]:
    """And whether all went well. If not, what was decoded before the failure."""
    block = np.full((count, file.channels), np.nan, np.float32)
    try:
        return file.read(out=block), True
    except soundfile.SoundFileError:
        return block[np.isfinite(block[:, 0])], False


def has_no_length(file: Any) -> bool:
    """As a FLAC that was written to a pipe."""
    return file.frames > 2**62


def _has_unread_audio(file: Any) -> bool:
    """Decoding stops at the stated or guessed length, which is short of two MP3s joined, or of a variable bit rate."""
    size = os.fstat(file.name).st_size
    return file.format == "MP3" and size - os.lseek(file.name, 0, os.SEEK_CUR) > max(0.05 * size, _TAG_BYTES)


def mono(samples: np.ndarray) -> np.ndarray:
    """From [samples, channels]. Channels wired in opposite phase would cancel, so then the loudest is taken."""
    if not np.isfinite(samples).all():
        raise AudioError("audio that is not finite")
    if samples.shape[1] == 1 or not len(samples):
        return np.ascontiguousarray(samples[:, 0])
    mixed, loudness = samples.mean(1), samples.std(0)
    return mixed if mixed.std() >= 0.25 * loudness.mean() else np.ascontiguousarray(samples[:, loudness.argmax()])


def is_silent(samples: np.ndarray) -> bool:
    return not len(samples) or np.ptp(samples) < SILENT_BELOW


def is_cut(file: Any) -> bool:
    """libsndfile reads a cut WAV, AIFF or Ogg as a shorter one, and says so only in its log."""
    sizes = re.findall(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
    if any(int(present) + 2 < int(claimed) < _UNKNOWN_SIZE for claimed, present in sizes):
        return True
    return (
        file.format == "OGG"
        and re.search("lacks an end-of-stream|Junk after the last page", file.extra_info) is not None
    )


def _length_is_a_guess(file: Any) -> bool:
    """An MP3 states its length only in a Xing or Info frame, which follows any ID3 tag."""
    if file.format != "MP3":
        return False
    opening = os.pread(file.name, 10, 0)
    tag = 10 + sum(byte << 7 * (3 - place) for place, byte in enumerate(opening[6:])) if opening[:3] == b"ID3" else 0
    return not re.search(b"Xing|Info", os.pread(file.name, 256, tag))

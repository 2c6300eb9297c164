"""Recordings, tf.Example records, pictures and archives."""

import bz2
import gzip
import io
import lzma
import struct
import tarfile
import unicodedata
import warnings
import zipfile
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import soundfile
from hypothesis import strategies as st
from PIL import Image
from tfrecord import TFRecordWriter  # type: ignore[import-untyped]

from koja.data.rejects import Rejects
from koja.recipes.images.decoding import decode
from koja.recipes.images.sources import open_entries
from koja.recipes.speech.audio import AudioError, is_silent, open_audio, read_blocks, span_of
from koja.recipes.speech.features import Features
from koja.recipes.speech.tf_examples import Example, RecordError, find_records, masked_checksum, read_example
from scripts.fuzz.files import CELLS, Draw, damaged, may_refuse, one_of, written

_RATE = 16_000
_SAMPLES = np.random.default_rng(0).integers(-100, 100, 1600) / 128  # which even eight bits hold exactly
_LOSSLESS_AUDIO = (
    *(("WAV", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
    *((kind, "PCM_16") for kind in ("WAVEX", "RF64", "W64", "FLAC", "AIFF", "AU", "CAF", "NIST")),
)
_LOSSY_AUDIO = ("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", "MPEG_LAYER_III"), ("WAV", "ULAW"), ("WAV", "IMA_ADPCM")
_PIXELS = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
_LOSSLESS_PICTURES = "PNG", "BMP", "TIFF", "PPM", "WEBP", "GIF"
_NAMES = "a.png", "고양이/b.JPG", "dog/a b.png", "long/" * 25 + "が.webp"


def saved_audio(draw: Draw, folder: Path) -> None:
    path = written(folder / "a.wav", _audio(*one_of(draw, *_LOSSLESS_AUDIO), one_of(draw, 1, 2, 6)))
    start = draw(st.integers(0, 1000))
    assert np.array_equal(_samples(path, start / _RATE), _SAMPLES[start:])


def damaged_audio(draw: Draw, folder: Path) -> None:
    content = _audio(*one_of(draw, *_LOSSLESS_AUDIO, *_LOSSY_AUDIO), one_of(draw, 1, 2))
    header = one_of(draw, 64, len(content))
    path = written(folder / "a.wav", damaged(draw, content[:header]) + content[header:])
    with suppress(AudioError):
        if not is_silent(samples := _samples(path, one_of(draw, 0, 0.05))):
            assert np.isfinite(Features("log_mel", _RATE)(samples)).all()


def saved_records(draw: Draw, folder: Path) -> None:
    texts, labels = draw(st.lists(CELLS, min_size=1, max_size=3)), draw(st.lists(st.integers(-9, 2**30), min_size=1))
    content = _framed([_payload(text, labels) for text in texts], draw(st.booleans()))
    found = _examples(written(folder / "a", gzip.compress(content, mtime=0) if draw(st.booleans()) else content))
    assert [(own.text, own.labels.tolist(), own.features.ravel().tolist()) for own in found] == [
        (text, labels, [*range(40)]) for text in texts
    ]


def damaged_records(draw: Draw, folder: Path) -> None:
    payload, has_checksums = _payload("하나", [1, 300]), draw(st.booleans())
    if is_within := draw(st.booleans()):
        content = _framed([payload, damaged(draw, payload)], has_checksums)
    else:
        content = damaged(draw, one_of(draw, bytes, _packed)(_framed([payload] * 2, has_checksums)))
    with may_refuse(folder / "a"):
        for example in _examples(written(folder / "a", content)):
            assert np.isfinite(example.features).all()
            assert example.text == "하나" or is_within or not has_checksums


def damaged_pictures(draw: Draw, folder: Path) -> None:
    kind = one_of(draw, *_LOSSLESS_PICTURES, "JPEG", "AVIF")
    with warnings.catch_warnings(action="ignore"):
        found = decode(damaged(draw, _picture(kind, one_of(draw, "RGB", "L"))), [4], (0, 0, 0), 10**6)
    assert isinstance(found, str) or (found[0].shape, found[0].dtype) == ((3, 4, 4), np.uint8)


def saved_archives(draw: Draw, folder: Path) -> None:
    files = draw(st.dictionaries(st.sampled_from(_NAMES), st.binary(max_size=9), min_size=1))
    prefix, separator, form = one_of(draw, "", "./"), one_of(draw, "/", "\\"), one_of(draw, "NFC", "NFD")
    stored = {unicodedata.normalize(form, prefix + name).replace("/", separator): own for name, own in files.items()}
    litter = dict.fromkeys(("__MACOSX/._a.png", "Thumbs.db"), b"litter")
    assert _members(written(folder / "a", _archive(draw, litter | stored))) == files


def damaged_archives(draw: Draw, folder: Path) -> None:
    content = damaged(draw, _archive(draw, dict.fromkeys(_NAMES[1:], b"picture")))
    with may_refuse(folder / "a"):
        found = _members(written(folder / "a", content))
        if content.startswith(b"PK"):  # a zip has a checksum for each file
            assert all(own == b"picture" for own in found.values() if isinstance(own, bytes))


@cache
def _audio(kind: str, subtype: str, channels: int) -> bytes:
    soundfile.write(file := io.BytesIO(), np.tile(_SAMPLES[:, None], channels), _RATE, subtype, format=kind)
    return file.getvalue()


def _samples(path: Path, offset_seconds: float) -> np.ndarray:
    with open_audio(path) as file:
        return np.concatenate([np.zeros(0, np.float32), *read_blocks(file, _RATE, span_of(file, offset_seconds))])


def _payload(text: str, labels: list[int]) -> bytes:
    lists = {"wav": ([*range(40)], "float"), "words": (labels, "int"), "txt": (text.encode(), "byte")}
    return TFRecordWriter.serialize_tf_example(lists)


def _framed(payloads: list[bytes], has_checksums: bool) -> bytes:
    parts = (part for payload in payloads for part in (struct.pack("<Q", len(payload)), payload))
    return b"".join(part + masked_checksum(part) * has_checksums for part in parts)


def _packed(content: bytes) -> bytes:
    return gzip.compress(content, mtime=0)


def _examples(path: Path) -> list[Example]:
    found = []
    for record in find_records(path, Rejects("")):
        with suppress(RecordError):
            found.append(read_example(record, {}))
    return found


@cache
def _picture(kind: str, mode: str) -> bytes:
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(_PIXELS).convert(mode).save(file := io.BytesIO(), kind, exif=exif)
    return file.getvalue()


def _archive(draw: Draw, files: dict[str, bytes]) -> bytes:
    content = io.BytesIO()
    if draw(st.booleans()):
        method = one_of(draw, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
        with zipfile.ZipFile(content, "w") as archive:
            for name, own in files.items():
                archive.writestr(zipfile.ZipInfo(name), own, method)
        return content.getvalue()
    with tarfile.open(fileobj=content, mode="w", format=one_of(draw, tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)) as tar:
        for name, own in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(own)
            tar.addfile(member, io.BytesIO(own))
        end = tar.offset + 2 * tarfile.BLOCKSIZE  # damage to the padding beyond would show nothing
    return one_of(draw, bytes, _packed, bz2.compress, partial(lzma.compress, preset=0))(content.getvalue()[:end])


def _members(path: Path) -> dict[str, bytes | str]:
    with open_entries(path, None) as entries:
        return {entry.name: entry.read() for entry in entries if entry.read}


TARGETS = [
    *(saved_audio, saved_records, saved_archives),
    *(damaged_audio, damaged_records, damaged_pictures, damaged_archives),
]

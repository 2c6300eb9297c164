"""Small corpora for the speech tests."""

import csv

import numpy as np
import soundfile

from koja.recipes.speech.data import Speech
from koja.recipes.speech.sample import sample_manifest


def speech(path=None, **options):
    return Speech(path=path and str(path), **{"batch_size": 4, "held_out_share": 0, **options})


def sample_clips():
    """Of the embedded sample: each clip's file, text and speaker."""
    rows = list(csv.reader(sample_manifest().read_text().splitlines()))[1:]
    return [(sample_manifest().parent / name, text, speaker) for name, text, speaker in rows]


def noise(seconds=0.5, rate=16000, seed=0):
    return np.random.default_rng(seed).integers(-8000, 8000, round(seconds * rate)).astype(np.int16)


def write_audio(path, samples, rate=16000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


def write_lines(path, lines, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding)
    return path


def texts(data, split=0):
    return [utterance.text for utterance in data.splits[split].utterances]

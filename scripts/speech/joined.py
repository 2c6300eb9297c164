"""A manifest's clips joined into one recording: how much worse it is recognised, and whether the words' times hold."""

import csv
import html
import json
from itertools import accumulate
from pathlib import Path

import numpy as np
import soundfile
import srt
import webvtt
from rapidfuzz.distance import Levenshtein

from koja.recipes.speech.scores import Heard, error_rates
from scripts.running import koja

_PAUSES = {
    "silent pauses": (0.3, 1.5, 0.0),
    "pauses of faint noise": (0.3, 1.5, 3e-4),
    "pauses of louder noise": (0.3, 1.5, 3e-3),
    "no pauses": (0.0, 0.0, 0.0),
}
"""The shortest and the longest pause in seconds, and the deviation of its samples."""


def joined_clips(run: Path, manifest: Path, work: Path) -> None:
    with manifest.open(newline="") as file:
        files, texts = zip(*((manifest.parent / row["path"], row["text"]) for row in csv.DictReader(file)), strict=True)
    alone = [line.partition("\t")[2] for line in koja("transcribe", run, *files).splitlines()]
    print(f"Clip by clip: WER {error_rates([*map(Heard, texts, alone)])['WER']:.1f}%")
    rate, draws, recording = soundfile.info(files[0]).samplerate, np.random.default_rng(0), work / "joined.wav"
    said = [(word, clip) for clip, text in enumerate(texts) for word in text.split()]
    for name, (shortest, longest, noise) in _PAUSES.items():
        pauses = (noise * draws.standard_normal(round(draws.uniform(shortest, longest) * rate)) for _ in files)
        parts = [part for file, pause in zip(files, pauses, strict=True) for part in (soundfile.read(file)[0], pause)]
        soundfile.write(recording, np.concatenate(parts), rate)
        edges = [*accumulate((len(part) / rate for part in parts), initial=0.0)]
        heard = json.loads(koja("transcribe", run, recording, "--format", "json"))
        matches = Levenshtein.opcodes([word for word, _ in said], [own["word"] for own in heard["words"]])
        is_within = [
            edges[2 * clip] <= word["start"] <= word["end"] <= edges[2 * clip + 1]
            for own in matches.as_matching_blocks()
            for (_, clip), word in zip(said[own.a : own.a + own.size], heard["words"][own.b :], strict=False)
        ]
        rates = error_rates([Heard(" ".join(texts), heard["text"])])
        print(f"With {name}: WER {rates['WER']:.1f}%, and {np.mean(is_within):.1%} of right words in their own clip")
    subrip = [own.content for own in srt.parse(koja("transcribe", run, recording, "--format", "srt"))]
    web = [html.unescape(own.text) for own in webvtt.from_string(koja("transcribe", run, recording, "--format", "vtt"))]
    is_whole = subrip == web and " ".join(subrip).split() == heard["text"].split()
    print(f"srt and webvtt-py read {len(subrip)} cues, with {'all' if is_whole else 'OTHER'} words.")

"""Transcription's speed and memory, on a manifest's clips and on an hour made of them."""

import csv
import resource
import time
from pathlib import Path

import soundfile

from koja import load
from koja.recipes.speech.scores import Heard, error_rates


def real_time_factor(run: Path, manifest: Path, minutes: float, work: Path) -> None:
    with manifest.open(newline="") as file:
        files, texts = zip(*((manifest.parent / row["path"], row["text"]) for row in csv.DictReader(file)), strict=True)
    recogniser, seconds = load(run), sum(soundfile.info(file).duration for file in files)
    started = time.perf_counter()
    heard = recogniser.transcribe(list(files))
    _report("Clip by clip", started, seconds, [*map(Heard, texts, heard)])
    if repeats := round(60 * minutes / seconds):
        with soundfile.SoundFile(work / "long.wav", "w", soundfile.info(files[0]).samplerate, 1) as long:
            for audio in files * repeats:
                long.write(soundfile.read(audio)[0])
        started = time.perf_counter()
        pair = Heard(" ".join(texts * repeats), recogniser.transcribe(work / "long.wav"))
        _report(f"As one recording of {repeats * seconds / 60:.0f} minutes", started, repeats * seconds, [pair])


def _report(title: str, started: float, seconds: float, pairs: list[Heard]) -> None:
    factor, peak = (time.perf_counter() - started) / seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{title}: real-time factor {factor:.4f}, WER {error_rates(pairs)['WER']:.1f}%, peak memory so far {peak} MB")

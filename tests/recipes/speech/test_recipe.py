"""From recordings to transcripts."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from itertools import groupby

import numpy as np
import onnxruntime
import pytest
import soundfile
import soxr
import srt
import torch
from support import ROOT, koja, metrics
from support.recordings import sample_clips, write_audio, write_lines

import koja as library
from koja.data.rows import Padded
from koja.errors import InputError
from koja.recipes.speech.scores import Heard, error_rates


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("speech") / "run"
    koja(
        "train",
        "experiment=speech_tiny",
        "max_ticks=2500",
        "data.micro_batch_size=9",
        "validation.every_ticks=1300",
        f"run_dir={run}",
    )
    return run


def test_it_learns_to_hear_a_new_speaker(trained):
    assert metrics(trained)[-1]["val/CER"] < 20
    assert "heard as" in (trained / "train.log").read_text()


def test_evaluate_scores_what_transcribe_prints_and_shows_the_worst(trained, tmp_path):
    files, said, _ = map(list, zip(*sample_clips()[:12], strict=True))
    said[3] = "never seen"
    manifest = write_lines(tmp_path / "other.csv", map("{},{}".format, files, said))
    measures = json.loads(koja("evaluate", trained, "--data", manifest, "--json").stdout)
    for flags, rates in (([], measures), (["--greedy"], measures["without the language model"])):
        paths, heard = zip(
            *(line.split("\t") for line in koja("transcribe", trained, *files, *flags).stdout.splitlines()), strict=True
        )
        assert list(paths) == list(map(str, files))
        assert error_rates([*map(Heard, said, heard)]).items() <= rates.items()
    assert next(iter(measures["worst"].items())) == ("other.csv, line 4", {"said": "never seen", "heard": heard[3]})


def test_a_folder_is_searched_and_one_bad_file_spoils_no_other(trained, tmp_path):
    samples, _ = soundfile.read(sample_clips()[0][0])
    write_audio(
        tmp_path / "안 쪽" / "b.FLAC", soxr.resample(samples, 8000, 44100)[:, None] * [1, 1], 44100, format="FLAC"
    )
    write_audio(tmp_path / "silent.wav", np.zeros(800)), write_audio(tmp_path / "click.wav", samples[2000:2010])
    write_lines(tmp_path / "bad.wav", ["text"]), write_lines(tmp_path / "._litter.wav", ["x"])
    result = koja("transcribe", trained, ".", "gone.wav", cwd=tmp_path, code=2)
    heard = dict(line.split("\t") for line in result.stdout.splitlines())
    assert list(heard) == ["./click.wav", "./silent.wav", "./안 쪽/b.FLAC"]
    assert (heard["./silent.wav"], heard["./안 쪽/b.FLAC"]) == (
        "",
        library.load(trained).transcribe(sample_clips()[0][0]),
    )
    assert all(words in result.stderr for words in ("bad.wav: unreadable audio", "gone.wav: missing audio", "2 of 5"))


def test_python_takes_paths_and_arrays(trained):
    recogniser, (file, text, _) = library.load(trained), sample_clips()[1]
    samples, rate = soundfile.read(file, dtype="int16")
    assert recogniser.transcribe([str(file), samples, np.stack([samples] * 2)], rate) == [text] * 3
    with pytest.raises(InputError, match="sample_rate"):
        recogniser.transcribe(samples)


def test_a_long_recording_is_heard_through_in_bounded_memory(trained, tmp_path):
    files, said, _ = zip(*sample_clips()[:24], strict=True)
    once = np.concatenate([np.pad(soundfile.read(file)[0], (0, 1600)) for file in files])
    recogniser, peaks = library.load(trained), []
    for repeats in (4, 24):
        write_audio(tmp_path / "long.wav", np.tile(once, repeats), 8000)
        tracemalloc.start()
        heard = recogniser.transcribe(tmp_path / "long.wav", language_model=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert error_rates([Heard("".join(said * repeats).replace(" ", ""), heard.replace(" ", ""))])["CER"] < 25
    assert peaks[1] < 1.3 * peaks[0]


def test_the_model_folder_transcribes_alone_without_lightning(trained, tmp_path):
    model, (file, text, _) = shutil.copytree(trained / "model", tmp_path / "model"), sample_clips()[1]
    script = "import sys, koja.cli; sys.exit(koja.cli.main() or 'pytorch_lightning' in sys.modules)"
    printed = subprocess.check_output(
        [sys.executable, "-c", script, "transcribe", model, file], env={"PYTHONIOENCODING": "ascii"}
    )
    assert printed.decode() == f"{file}\t{text}\n"


def test_a_long_recordings_words_are_those_of_its_clips_and_lie_within_them(trained, tmp_path):
    recogniser, files = library.load(trained), [file for file, _, _ in sample_clips()[:24]]
    parts = [part for file in files for part in (soundfile.read(file)[0], np.zeros(7000))]
    write_audio(tmp_path / "long.wav", np.concatenate(parts), 8000)
    edges = np.cumsum([0, *map(len, parts)]) / 8000
    heard = json.loads(koja("transcribe", trained, "long.wav", "--format", "json", cwd=tmp_path).stdout)
    assert (heard["path"], heard["text"]) == ("long.wav", " ".join(own["word"] for own in heard["words"]))
    assert all(0 < own["confidence"] <= 1 and own["start"] < own["end"] for own in heard["words"])
    by_clip = [
        " ".join(own["word"] for own in heard["words"] if start <= own["start"] and own["end"] <= end)
        for start, end in zip(edges[::2], edges[1::2], strict=False)
    ]
    assert error_rates([*map(Heard, recogniser.transcribe(files), by_clip)])["CER"] < 10


def test_subtitles_go_to_the_output_or_to_a_file_for_each_recording(trained, tmp_path):
    file, text, _ = sample_clips()[1]
    for name in ("a/clip.wav", "a/b/clip.wav"):
        write_audio(tmp_path / name, soundfile.read(file)[0], 8000)
    printed = koja("transcribe", trained, file, "--format", "srt").stdout
    assert [cue.content for cue in srt.parse(printed)] == [text]
    command = "transcribe", trained, tmp_path / "a", "--format", "srt"
    assert "Add --out DIR" in koja(*command, code=2).stderr
    for name in ("clip.srt", "a/clip.wav"):
        assert "takes a folder" in koja(*command, "--out", tmp_path / name, code=2).stderr
    koja(*command, "--out", tmp_path / "out")
    assert [(tmp_path / "out" / name).read_text() for name in ("clip.srt", "b/clip.srt")] == [printed] * 2
    assert "exists already" in koja(*command, "--out", tmp_path / "out", code=2).stderr


def test_onnxruntime_hears_what_koja_does_at_any_size(trained, tmp_path):
    koja("export", trained, "--format", "onnx", "--out", tmp_path / "out")
    features, model = (onnxruntime.InferenceSession(tmp_path / "out" / f"{own}.onnx") for own in ("features", "model"))
    labels, recogniser = json.loads(model.get_modelmeta().custom_metadata_map["labels"]), library.load(trained)
    files = [file for file, _, _ in sample_clips()[:4]]
    clips = [features.run(None, {"samples": soundfile.read(file, dtype="float32")[0]})[0] for file in files]
    batch = Padded.stack([{"features": own} for own in clips])
    logits, steps = model.run(
        None, {"features": batch["features"].numpy(), "frames": batch.lengths["features"].numpy()}
    )
    assert abs(logits - recogniser(batch["features"], batch.lengths["features"]).detach().numpy()).max() < 1e-4
    heard = [
        "".join(labels[at] for at, _ in groupby(own[:count].argmax(1)))
        for own, count in zip(logits, steps, strict=True)
    ]
    assert [own.strip() for own in heard] == recogniser.transcribe(files, language_model=False)
    long = np.resize(clips[0], (1, 20_000, clips[0].shape[1]))
    ours = recogniser(torch.tensor(long), torch.tensor([20_000])).detach().numpy()
    assert abs(model.run(None, {"features": long, "frames": np.array([20_000])})[0] - ours).max() < 1e-4
    silence = np.zeros(8000, np.float32)
    np.testing.assert_allclose(features.run(None, {"samples": silence})[0], recogniser.features(silence), rtol=1e-3)
    assert str(ROOT).encode() not in (tmp_path / "out" / "model.onnx").read_bytes()

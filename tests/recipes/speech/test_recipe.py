"""From recordings to transcripts."""

import json
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr
from support import koja, metrics
from support.recordings import sample_clips, write_audio, write_lines

import koja as library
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

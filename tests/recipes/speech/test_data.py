import json
import os
import shutil
import unicodedata

import numpy as np
import pytest
import soundfile
import soxr
import torch
from support import koja
from support.recordings import noise, sample_clips, speech, texts, write_audio, write_lines
from transformers.audio_utils import mel_filter_bank

from koja.errors import InputError
from koja.recipes.speech.features import Features

TEXTS = ['say "hi', "NA", "007", "안녕 が", "yes, no"]


@pytest.fixture
def clips(tmp_path):
    """Each clip's name, text and speaker. Their files are in clips/."""
    for index in range(len(TEXTS)):
        write_audio(tmp_path / "clips" / f"{index % 2}-0-{index}.flac", noise(0.5 + index / 10, seed=index))
    return [(f"{index % 2}-0-{index}", text, str(index % 2)) for index, text in enumerate(TEXTS)]


def as_csv(folder, clips):
    quoted = (f'clips/{name}.flac,"{text.replace(chr(34), 2 * chr(34))}",{who}' for name, text, who in clips)
    return write_lines(folder / "list.csv", ["path,text,speaker", *quoted])


def as_windows_tsv(folder, clips):
    rows = (f"{unicodedata.normalize('NFD', text)} \tclips\\{name}.flac\r" for name, text, _ in clips)
    return write_lines(folder / "list.txt", ["My corpus", "", "Transcript\tFile_Name", *rows], "utf-16")


def without_header(folder, clips):
    return write_lines(folder / "list", [f"{folder}/clips/{name}.flac\t{text}" for name, text, _ in clips])


def as_common_voice(folder, clips):
    header, rows = (
        "client_id\tpath\tsentence\tup_votes",
        [f"{who}\t{name}.flac\t{text}\t2" for name, text, who in clips],
    )
    for name, own in (("train", rows), ("test", rows[:1]), ("validated", rows * 2), ("invalidated", rows)):
        write_lines(folder / f"{name}.tsv", [header, *own])
    write_lines(folder / "clip_durations.tsv", ["clip\tduration[ms]"])
    return folder


def joined(folder, clips):
    """One recording of all the clips, and each one's start and end in it."""
    waves = [soundfile.read(folder / "clips" / f"{name}.flac", dtype="int16")[0] for name, *_ in clips]
    write_audio(folder / "whole.wav", np.concatenate(waves))
    ends = np.cumsum([len(wave) / 16000 for wave in waves]).round(3).tolist()
    return list(zip([0, *ends], ends, strict=False))


def as_nemo(folder, clips):
    rows = (
        {"audio_filepath": "whole.wav", "duration": end - start, "text": text} | ({"offset": start} if start else {})
        for (_, text, _), (start, end) in zip(clips, joined(folder, clips), strict=True)
    )
    return write_lines(folder / "manifest.json", map(json.dumps, rows))


def as_kaldi(folder, clips):
    spans, data = joined(folder, clips), folder / "data" / "train"
    write_lines(data / "wav.scp", ["rec whole.wav"])
    write_lines(data / "segments", [f"{own[0]} rec {a} {b}" for own, (a, b) in zip(clips, spans, strict=True)])
    write_lines(data / "text", [f"{name} {text}" for name, text, _ in clips])
    write_lines(data / "utt2spk", [f"{name} {who}" for name, _, who in clips])
    return data.parent


def as_librispeech(folder, clips):
    chapter = shutil.copytree(folder / "clips", folder / "LibriSpeech" / "train-clean-5" / "0" / "0")
    write_lines(chapter / "0-0.trans.txt", [f"{name} {text}" for name, text, _ in clips])
    write_lines(folder / "LibriSpeech" / "README.TXT", ["A corpus."])
    return folder / "LibriSpeech"


@pytest.mark.parametrize("write", [as_windows_tsv, without_header, as_common_voice, as_nemo, as_kaldi, as_librispeech])
def test_every_layout_gives_the_same_corpus(tmp_path, clips, write):
    data = speech(write(tmp_path, clips))
    assert texts(data) == TEXTS
    assert data.fingerprint() == speech(as_csv(tmp_path, clips)).fingerprint()
    if write in (as_common_voice, as_kaldi, as_librispeech):
        assert [own.speaker for own in data.splits[0].utterances] == [who for *_, who in clips]


def test_a_command_in_wav_scp_is_refused_and_never_run(tmp_path):
    write_lines(tmp_path / "wav.scp", [f"a touch {tmp_path}/ran |"])
    write_lines(tmp_path / "text", ["a hello"])
    with pytest.raises(InputError, match=r"a command in wav\.scp, which is never run"):
        speech(tmp_path).fingerprint()
    assert not (tmp_path / "ran").exists()


def test_what_is_no_corpus_is_called_that(tmp_path):
    with pytest.raises(InputError, match="holds no corpus"):
        speech(tmp_path).fingerprint()
    with pytest.raises(InputError, match=r"begins 'clip,words'.*data\.path_column"):
        speech(write_lines(tmp_path / "a.csv", ["clip,words", "a.wav,a"])).fingerprint()
    write_audio(tmp_path / "a.wav", noise())
    assert texts(speech(tmp_path, path_column="clip", text_column="words")) == ["a"]


@pytest.mark.parametrize(
    ("name", "rate", "channels", "options"),
    [
        ("a.wav", 44100, [1, 1], {"subtype": "PCM_24"}),
        ("a.wav", 48000, [1, -1], {"subtype": "FLOAT"}),
        ("a.wav", 11025, [1], {"subtype": "PCM_U8"}),
        ("a.wav", 8000, [1], {"subtype": "ULAW"}),
        ("a.flac", 22050, [0, 0, 0.1, 0, 0, 0], {}),
        ("a.ogg", 32000, [1, 1], {}),
        ("a.MP3", 44100, [1], {"format": "MP3"}),
    ],
)
def test_any_audio_format_gives_nearly_the_same_features(tmp_path, name, rate, channels, options):
    original = sample_clips()[0][0]
    samples = soxr.resample(soundfile.read(original)[0], 8000, rate)
    write_audio(tmp_path / name, samples[:, None] * channels, rate, **options)
    data = speech(write_lines(tmp_path / "a.csv", [f"{original},a", f"{name},a"]), sample_rate=8000)
    batch = data.load(np.arange(2))
    clean, other = batch["features"][:, : batch["frames"].min()]
    assert abs(batch["frames"][0] - batch["frames"][1]) <= 1
    assert (clean - other)[clean > -2].abs().mean() < 0.25


def test_log_mel_equals_an_independent_filter_bank_and_mfcc_is_its_cosine_transform():
    samples = noise().astype(np.float32)
    power = torch.stft(
        torch.tensor(samples - samples.mean()),
        512,
        160,
        400,
        torch.hann_window(400),
        pad_mode="constant",
        return_complex=True,
    )
    filters = mel_filter_bank(257, 40, 20, 8000, 16000, mel_scale="htk", triangularize_in_mel_space=True)
    energy = power.abs().square().numpy().T[:50] @ filters
    bands = Features("log_mel", 16000)(samples).astype(float)
    np.testing.assert_allclose(bands, np.log(energy / energy.mean() + 1e-6), atol=0.01)
    np.testing.assert_allclose(Features("log_mel", 16000)(samples / 100), bands, atol=0.01)
    mfcc = Features("mfcc", 16000)(samples)
    assert mfcc.shape == (50, 20)
    np.testing.assert_allclose(mfcc[:, 0], bands.sum(1) / 40**0.5, atol=0.02)
    np.testing.assert_allclose(mfcc[:, 3], bands @ np.cos((np.arange(40) + 0.5) * 3 * np.pi / 40) / 20**0.5, atol=0.02)


def test_unusable_clips_are_named_and_counted(tmp_path):
    for suffix in ("wav", "flac", "ogg", "mp3"):
        whole = write_audio(tmp_path / f"whole.{suffix}", noise(3)).read_bytes()
        (tmp_path / f"cut.{suffix}").write_bytes(whole[: len(whole) * 2 // 3])
    piped = bytearray((tmp_path / "whole.wav").read_bytes())
    piped[4:8] = piped[40:44] = b"\xff" * 4  # what a program writes that cannot know the length
    (tmp_path / "piped.wav").write_bytes(piped)
    write_audio(tmp_path / "silent.wav", np.full(8000, 0.25)), write_audio(tmp_path / "none.wav", np.zeros(0))
    (
        write_audio(tmp_path / "nan.wav", np.full(800, np.nan), subtype="FLOAT"),
        write_audio(tmp_path / "short.wav", noise(0.09)),
    )
    (
        write_audio(tmp_path / "long.wav", noise(5)),
        write_lines(tmp_path / "text.wav", ["text"]),
        os.mkfifo(tmp_path / "pipe.wav"),
    )
    rows = {
        "missing audio": ["gone.wav,a", "pipe.wav,a", ",a"],
        "cut audio": [f"cut.{suffix},a" for suffix in ("wav", "flac", "ogg", "mp3")],
        "silent audio": ["silent.wav,a", "none.wav,a"],
        "audio that is not finite": ["nan.wav,a"],
        "unreadable audio": ["text.wav,a"],
        "an empty transcript": ["whole.wav, "],
        "over data.max_seconds": ["long.wav,a"],
        "a segment beyond the end of its audio": ["whole.wav,a,2,2"],
        "a start or length that is no time": ["whole.wav,a,-1,1", "whole.wav,a,0,nan"],
        "a transcript too long for its frames, at 3 frames to a CTC step": ["short.wav,abcd", "short.wav,aab"],
    }
    good = ["short.wav,abc", "piped.wav,a", "whole.flac,a", "whole.ogg,a", "whole.mp3,a"]
    file = write_lines(
        tmp_path / "a.csv", ["path,text,offset,duration", *(row for own in rows.values() for row in own), *good]
    )
    data = speech(file, max_unusable_share=1, max_seconds=4)
    (rejects,) = data.report().left_out
    assert rejects.counts == {cause: len(own) for cause, own in rows.items()}
    assert rejects.examples["missing audio"][0].startswith("a.csv, line 2: ")
    assert texts(data) == ["abc", *"aaaa"]
    with pytest.raises(InputError, match=r"(?s)cut audio.*data\.max_unusable_share"):
        speech(file).fingerprint()


def test_the_cache_follows_the_audio_and_the_fingerprint_only_its_content(tmp_path, clips):
    first = speech(as_csv(tmp_path, clips))
    before = first.fingerprint()
    assert (
        speech(as_csv(tmp_path, [(name, "new", who) for name, _, who in clips])).splits[0].rows.folder
        == first.splits[0].rows.folder
    )
    moved = shutil.copytree(tmp_path / "clips", tmp_path / "moved" / "clips").parent
    assert speech(as_csv(moved, clips)).fingerprint() == before
    file = tmp_path / "clips" / "0-0-0.flac"
    status = file.stat()
    write_audio(file, -noise(0.5))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert speech(as_csv(tmp_path, clips)).fingerprint() != before


def test_validation_is_held_out_by_speaker_or_else_by_clip(tmp_path):
    train, dev = ({own.speaker for own in corpus.utterances} for corpus in speech(held_out_share=0.2).splits)
    assert (len(train), len(dev), train & dev) == (6, 2, set())
    rows = [f"{file},{text},only" for file, text, _ in sample_clips()]
    data = speech(write_lines(tmp_path / "a.csv", ["path,text,speaker", *rows * 2]), held_out_share=0.1)
    train, dev = ({own.content for own in corpus.utterances} for corpus in data.splits)
    assert (len(train), len(dev), train & dev) == (86, 10, set())


def test_the_test_split_is_never_opened(tmp_path, clips):
    as_csv(tmp_path, clips).rename(tmp_path / "train.csv")
    as_csv(tmp_path, clips[:2]).rename(tmp_path / "valid.csv")
    write_lines(tmp_path / "test.csv", ["path,text", "gone.wav,unheard"])
    data = speech(tmp_path)
    assert (texts(data), texts(data, 1), data.report().facts["test split"]) == (TEXTS, TEXTS[:2], "test.csv")


def test_characters_come_from_the_data(tmp_path, clips):
    assert {"안", "が", '"', "N"} <= set(speech(as_csv(tmp_path, clips)).spec()["letters"])
    assert texts(speech(tmp_path, normalise=True)) == ["say hi", "na", "007", "안녕 が", "yes no"]


def test_inspect_shows_hours_lengths_and_padding():
    printed = koja("inspect", "experiment=speech_tiny").stdout
    assert all(fact in printed for fact in ("hours", "median", "log_mel at 8000 Hz", "random batches would have"))

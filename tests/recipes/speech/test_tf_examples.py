"""The reader, against records that the `tfrecord` package writes."""

import gzip
import struct

import numpy as np
import pytest
import torch
from support import koja
from support.recordings import speech, texts
from tfrecord import TFRecordWriter

from koja.data.loader import TrainingLoader, TrainingSteps
from koja.errors import InputError


def datum(frames, labels, text, **others):
    features = np.random.default_rng(frames).normal(size=frames * 20).astype(np.float32)
    text = text.encode() if isinstance(text, str) else text
    return {"wav": (features, "float"), "words": (labels, "int"), "txt": (text, "byte"), **others}


def write(path, data):
    writer = TFRecordWriter(str(path))
    for own in data:
        writer.write(own)
    writer.close()
    return path


def write_bare(path, data):
    payloads = map(TFRecordWriter.serialize_tf_example, data)
    path.write_bytes(b"".join(struct.pack("<Q", len(payload)) + payload for payload in payloads))
    return path


def write_gzip(path, data):
    path.write_bytes(gzip.compress(write(path, data).read_bytes()))
    return path


DATA = [datum(9, [0, 300, -1], "가나"), datum(1, [7], "a"), datum(12, [0, 0], "b c")]
MANY = [datum(6 + index, [index], f"{index}") for index in range(24)]


@pytest.mark.parametrize("writer", [write, write_bare, write_gzip])
def test_a_batch_is_padded_and_has_true_lengths(tmp_path, writer):
    batch = speech(writer(tmp_path / "any name", DATA)).load(np.arange(3))
    assert (batch["features"].shape, batch["features"].dtype, batch["labels"].dtype) == (
        (3, 12, 20),
        torch.float32,
        torch.int32,
    )
    assert (batch["frames"].tolist(), batch["label_counts"].tolist()) == ([9, 1, 12], [3, 1, 2])
    assert batch["labels"].tolist() == [[0, 300, -1], [7, 0, 0], [0, 0, 0]]  # one label is not spread over its row
    assert batch["texts"] == ["가나", "a", "b c"]
    for row, own in zip(batch["features"].flatten(1), DATA, strict=True):
        assert row.tolist() == [*own["wav"][0], *[0] * (240 - len(own["wav"][0]))]


def test_fixed_shapes_pad_what_is_shorter_and_name_what_is_longer(tmp_path):
    data = speech(write(tmp_path / "a", DATA), wav_length=10, words_length=5, max_unusable_share=0.5)
    batch = data.load(np.arange(2))
    assert (batch["features"].shape, batch["labels"].shape, batch["frames"].tolist()) == ((2, 10, 20), (2, 5), [9, 1])
    assert data.report().left_out[0].examples == {
        "longer than data.wav_length or data.words_length": ["a, record 2: 'b c'"]
    }


def test_keys_are_chosen_where_types_do_not_tell(tmp_path):
    file = write(tmp_path / "a", [datum(15, [1], "said", speaker=(b"who", "byte"))])
    with pytest.raises(InputError, match=r"\['speaker', 'txt'\], where data\.keys\.text is null"):
        speech(file).fingerprint()
    assert texts(speech(file, keys={"text": "txt"})) == ["said"]


def test_bad_records_are_named_by_file_and_index(tmp_path):
    without_text = {name: value for name, value in DATA[0].items() if name != "txt"}
    ragged = DATA[0] | {"wav": ([1.0] * 30, "float")}
    file = write(tmp_path / "a.tfrecord", [DATA[0], without_text, ragged, datum(9, [1], b"\xff"), DATA[1], DATA[2]])
    content = bytearray(file.read_bytes())
    content[100] ^= 1
    file.write_bytes(content[:-5])
    data = speech(file, max_unusable_share=1)
    assert texts(data) == ["a"]
    assert {cause: named.split(":")[0] for cause, (named,) in data.report().left_out[0].examples.items()} == {
        "a wrong checksum": "a.tfrecord, record 0",
        "a record with no bytes_list, where data.keys.text is null": "a.tfrecord, record 1",
        "features that are not whole frames of 20": "a.tfrecord, record 2",
        "a transcript that is not UTF-8": "a.tfrecord, record 3",
        "a cut record": "a.tfrecord, record 5",
    }


def test_a_damaged_length_or_a_missing_file_stops_at_once(tmp_path):
    content = bytearray(write(tmp_path / "a", DATA).read_bytes())
    content[9] ^= 1
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(InputError, match="record 0: its length is damaged"):
        speech(tmp_path / "a").fingerprint()
    with pytest.raises(InputError, match="there is no file or folder"):
        speech(tmp_path / "*.tfrecord").fingerprint()


@pytest.mark.parametrize("workers", [0, 2])
def test_shards_stream_each_record_once_an_epoch_from_any_position(tmp_path, workers):
    (folder := tmp_path / "set [1]").mkdir()
    write(folder / "part-0", MANY[:10]), write_bare(folder / "part-1", MANY[10:]), write(folder / "part-2", [])
    data = speech(folder / "part-*")

    def stream(start, count):
        loader = TrainingLoader(TrainingSteps(data, data.schedule(0), 0, 10**9), start, workers)
        return [step.share[0].batch["texts"] for _, step in zip(range(count), loader, strict=False)]

    steps = stream(0, 12)
    assert sorted(int(text) for batch in steps[6:] for text in batch) == list(range(24))
    assert stream(7, 5) == steps[7:]


def test_a_model_trains_on_records_of_fixed_shape_and_is_evaluated_on_others(tmp_path, run):
    shapes = "data.wav_length=40", "data.words_length=4"
    koja(
        "train",
        "experiment=speech_tiny",
        f"data.path={write(tmp_path / 'a', MANY)}",
        *shapes,
        "max_ticks=30",
        f"run_dir={run}",
    )
    assert "WER" in koja("evaluate", run, "--data", write_bare(tmp_path / "b", DATA)).stdout


def test_a_shard_with_a_damaged_start_is_not_passed_over(tmp_path):
    write_bare(tmp_path / "train-0", MANY)
    (tmp_path / "train-1").write_bytes(
        struct.pack("<Q", 3) + b"bad" + write_bare(tmp_path / "train-1", DATA).read_bytes()
    )
    data = speech(tmp_path, frames_per_output=1)
    assert (len(texts(data)), "train-1, record 0" in str(data.splits[0].rejects)) == (27, True)
    with pytest.raises(InputError, match=r"data\.keys takes"):
        speech(tmp_path, keys="wav")

import pickle

import numpy as np
import pytest

from koja.data.row_cache import cached_rows
from koja.data.rows import Padded


def row(number):
    return {"frames": np.full((number, 3), number, np.float16), "ids": np.arange(number % 4, dtype=np.int32)}


def build(key, made, fail_at=None):
    def make(numbers):
        if fail_at in numbers:
            raise KeyboardInterrupt
        made.extend(numbers)
        return map(row, numbers)

    return cached_rows("test", str(key), range(50), make, records_at_once=4, label="Making")


def assert_whole(rows):
    assert rows.lengths("frames").tolist() == list(range(50))
    for number in range(50):
        np.testing.assert_equal(rows[number], row(number))


def test_rows_are_made_once_and_survive_pickling(tmp_path):
    assert_whole(build(tmp_path, made := []))
    assert_whole(pickle.loads(pickle.dumps(build(tmp_path, made))))
    assert sorted(made) == list(range(50))


def test_an_interrupted_build_goes_on_past_a_torn_write(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, [], fail_at=30)
    folder = build(tmp_path, made := []).folder
    assert sorted(made) == list(range(28, 50))
    (folder / "rows.bin").write_bytes(b"cut")
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, [], fail_at=9)
    with (folder / "rows.bin").open("ab") as file:
        file.write(b"torn")
    assert_whole(build(tmp_path, []))


def test_padding_keeps_true_lengths_and_broadcasts_nothing():
    batch = Padded.stack([row(1), row(3)])
    assert batch["frames"][:, :, 0].tolist() == [[1, 0, 0], [3, 3, 3]]
    assert (batch["ids"].tolist(), batch.lengths["ids"].tolist()) == ([[0, 0, 0], [0, 1, 2]], [1, 3])

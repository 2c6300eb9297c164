import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from support.cache_builder import build_slowly

from koja.data.cache import Arrays, cached_arrays
from koja.errors import WriteError
from koja.testing import Process


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KOJA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def numbers(count):
    return lambda: Arrays({"numbers": np.arange(count)}, {"count": count})


def test_it_is_built_once_for_each_key():
    assert cached_arrays("kind", "a", numbers(3)).facts == {"count": 3}
    assert cached_arrays("kind", "a", numbers(4)).arrays["numbers"].tolist() == [0, 1, 2]
    assert cached_arrays("kind", "b", numbers(4)).facts == {"count": 4}


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 10)])
def test_a_cache_that_lost_a_file_is_built_again(cache, harm):
    cached_arrays("kind", "a", numbers(3))
    harm(next(cache.rglob("numbers.npy")))
    assert cached_arrays("kind", "a", numbers(3)).arrays["numbers"].tolist() == [0, 1, 2]


def test_of_two_processes_one_builds(tmp_path):
    log = tmp_path / "builders"
    with Process([log, 1], main=build_slowly) as first, Process([log, 1], main=build_slowly) as second:
        assert [first.wait().stdout, second.wait().stdout] == ["whole\n"] * 2
    assert log.read_text() == "built\n"


def test_a_kill_while_building_leaves_neither_rubbish_nor_a_lock(tmp_path):
    log = tmp_path / "builders"
    with Process([log, 600], main=build_slowly) as process:
        assert process.wait_until(log.exists)
        time.sleep(0.1)
        process.send(signal.SIGKILL)
    with Process([log, 0], main=build_slowly) as process:
        assert process.wait(60).stdout == "whole\n"


def test_an_unwritable_cache_is_named(cache):
    cache.write_text("a file is in the way")
    with pytest.raises(WriteError, match=str(cache)):
        cached_arrays("kind", "a", numbers(3))

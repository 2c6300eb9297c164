"""What a run shows of its progress, and of its waits for data."""

import os
import pty
import re
from functools import partial

import pytest
from support import TOY, summary, toy
from support.terminal import on_a_terminal

from koja.testing import Process


def test_progress_is_plain_lines_off_a_terminal(run):
    result = toy(run)
    assert re.search(r"training: tick 300/300  [\d,.]+/s  data wait \d+\.\d%  0:00:00 left  loss \d", result.stderr)
    assert "\x1b" not in result.stderr
    assert "tick 300/300" in (run / "train.log").read_text()
    assert result.stdout == ""


def test_progress_is_a_bar_on_a_terminal(run):
    reader, terminal = pty.openpty()
    main = partial(on_a_terminal, os.ttyname(terminal))
    with Process(["train", *TOY, f"run_dir={run}"], main=main, env={"TERM": "xterm", "COLUMNS": "120"}) as process:
        assert process.wait_until(run.exists)
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # how a terminal says that the other side has gone
            while chunk := os.read(reader, 4096):
                shown += chunk
    assert re.search(r"━.*tick 300/300 .*/s .* left", shown.decode())
    assert summary(run)["status"] == "finished"


def test_every_run_says_how_long_it_waited_for_data(run):
    slow = toy(run, "max_ticks=100", fault="sleep0.02:load:*").stderr
    assert summary(run)["data_wait_share"] > 0.5
    assert summary(run)["data_wait_seconds"] >= 9 * 5 * 0.02  # of ten steps, the first is not counted
    assert "More data.num_workers" in slow
    toy(other := run.with_name("other"), "max_ticks=100", fault="sleep0.02:step:*")
    assert summary(other)["data_wait_share"] < 0.5
    assert "waiting for data." in (other / "train.log").read_text()

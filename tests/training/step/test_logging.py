"""`self.log` gives the same values through kills and on any number of ranks, and hooks can read their batch."""

import signal

import pytest
import torch
from safetensors.torch import load
from support import metrics, toy, weights

LOGS = "model._target_=stateful.LogsByEpoch", "max_ticks=175", "logger.every_ticks=10"
STOPPED = 128 + signal.SIGTERM


def column(run, name):
    return {row["tick"]: row[name] for row in metrics(run) if name in row}


def test_an_epochs_values_cover_each_record_once(unbroken):
    run = unbroken(*LOGS, "bitwise=true")
    whole_epochs = {
        name: [column(run, name)[tick] for tick in (50, 100, 150)]
        for name in metrics(run)[4]
        if name[:4] != "val/" and name != "started"
    }
    assert whole_epochs["id_epoch"] == whole_epochs["seen_by_the_hook"] == [24.5] * 3
    assert whole_epochs["counted_epoch"] == whole_epochs["distinct"] == [50] * 3
    assert (whole_epochs["least"], whole_epochs["epoch_started"]) == ([0] * 3, [0, 1, 2])
    assert [*column(run, "id_epoch")] == [50, 100, 150, 180]


def test_a_steps_values_cover_only_that_step(unbroken):
    run = unbroken(*LOGS, "bitwise=true")
    assert set(column(run, "counted_step").values()) == {10}
    assert sum([*column(run, "id_step").values()][:5]) == pytest.approx(5 * 24.5)
    assert [*column(run, "direct").values()][:7] == [0, 1, 2, 3, 4, 0, 1]


def test_the_start_and_end_hooks_and_an_unfinished_last_epoch_are_logged(unbroken):
    run = unbroken(*LOGS, "bitwise=true")
    assert (column(run, "started"), column(run, "ended")) == ({50: 1}, {180: 1})
    assert column(run, "counted_epoch")[180] == column(run, "distinct")[180] == 30


def test_stops_inside_epochs_and_other_rank_counts_change_no_value(run, unbroken):
    toy(run, *LOGS, "bitwise=true", "trainer.devices=3", fault="SIGTERM:step:1:0", code=STOPPED)
    toy(run, *LOGS, "bitwise=true", fault="SIGTERM:step:6", code=STOPPED)
    toy(run, *LOGS, "bitwise=true", "trainer.devices=2")
    assert metrics(run) == metrics(unbroken(*LOGS, "bitwise=true"))


def test_finishing_again_logs_the_end_hooks_once(run, unbroken):
    toy(run, *LOGS, "bitwise=true")
    (run / "model" / "model.json").unlink()
    toy(run, *LOGS, "bitwise=true")
    assert metrics(run) == metrics(unbroken(*LOGS, "bitwise=true"))


def test_the_rate_and_the_unclipped_gradient_norm_are_logged_and_drawn(run, tmp_path):
    """One step of plain SGD moves the weights by the rate times the gradient, so two rates reveal the gradient."""
    for folder, rate in ((run, 0.01), (other := tmp_path / "other", 0.02)):
        toy(folder, "model=toy_plain", "max_ticks=10", f"model.lr={rate}")
    first, second = load(weights(run)), load(weights(other))
    moved = torch.cat([(first[name] - second[name]).flatten().float() for name in first if name != "net.3.weight"])
    assert metrics(run)[0]["lr"] == 0.01
    assert metrics(run)[0]["grad_norm"] == pytest.approx(moved.norm().item() / 0.01, rel=1e-3)
    toy(clipped := tmp_path / "clipped", "model=toy_plain", "max_ticks=10", "trainer.gradient_clip_val=0.001")
    assert metrics(clipped)[0]["grad_norm"] == metrics(run)[0]["grad_norm"]
    assert "grad_norm" in (run / "report.html").read_text()


def test_a_step_of_one_micro_batch_stands_for_its_batch_in_hooks(run, tmp_path):
    reads = "model._target_=stateful.ReadsItsBatch", "max_ticks=20"
    toy(run, *reads, "data.micro_batch_size=5", "trainer.devices=2")
    assert "this one has 5. Set data.micro_batch_size" in toy(tmp_path / "several", *reads, code=2).stderr


def test_what_the_micro_batches_return_is_joined_for_the_end_of_batch_hook(run):
    toy(run, "model._target_=stateful.ReturnsExtras", "max_ticks=10")
    assert metrics(run)[0]["returned"] == 10

"""lightning-hydra-template's MNIST example trains unchanged to stock Lightning's weights, and resumes exactly."""

import itertools
import signal

import pytest
from support import TOY_CONF, assert_same_run, koja, metrics, summary
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from koja.testing import check_against_stock

DIGITS = ["data=digits", "model=digits", "trainer.num_sanity_val_steps=2"]
STEPS_PER_EPOCH = 6


def column(run, name):
    return [row[name] for row in metrics(run) if name in row]


def test_it_has_stocks_weights_and_metrics(tmp_path):
    check_against_stock(DIGITS, tmp_path, config_dir=TOY_CONF)
    (run,), (events,) = tmp_path.glob("*/koja"), tmp_path.glob("*/lightning_logs/version_0")
    stock = EventAccumulator(str(events)).Reload()
    for name in ("train/loss", "train/acc", "val/loss", "val/acc", "val/acc_best"):
        assert column(run, name) == pytest.approx([event.value for event in stock.Scalars(name)], abs=1e-5), name
    assert column(run, "lr")[-1] < column(run, "lr")[0] / 5, "Plateau should have lowered the rate"


def test_two_kills_change_no_byte(run, finished_run):
    command = (
        "--config-dir",
        TOY_CONF,
        *DIGITS,
        "checkpoint.every_ticks=1",
        "+callbacks.kill._target_=stock_habits.Kills",
    )
    whole = finished_run(*command)
    # The first kill falls inside an epoch. The second falls between two, after the best accuracy was reached.
    for step in (2 * STEPS_PER_EPOCH + 3, 6 * STEPS_PER_EPOCH):
        koja("train", *command, f"run_dir={run}", env={"KILL_AT": str(step)}, code=-signal.SIGKILL)
    koja("train", *command, f"run_dir={run}")
    assert summary(run)["resumed_at"] == [2 * 88 + 3 * 16, 6 * 88]
    assert_same_run(run, whole)
    accuracies = column(run, "val/acc")
    assert column(run, "val/acc_best") == pytest.approx([*itertools.accumulate(accuracies, max)])
    assert accuracies[6] < max(accuracies[:6])

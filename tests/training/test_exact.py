"""On the same devices, a run that is killed and resumed ends with the same bytes and the same metrics."""

import signal

import pytest
import torch
from support import assert_same_run, metrics, resume_toy, saved_ticks, summary, toy, weights

KILLED = -signal.SIGKILL
SAVES = "checkpoint.every_ticks=40"
AVERAGING = "+callbacks.average._target_=pytorch_lightning.callbacks.EMAWeightAveraging"
USUAL = [(), ("data.num_workers=2",), ("model=toy_gan",), ("trainer.devices=3",)]
RARER = [
    ("trainer.precision=bf16-mixed",),
    ("trainer.precision=bf16-true", "model.extra=plain"),
    ("trainer.gradient_clip_val=0.1", "model.extra=epochs"),
    ("model.extra=spectral", "threads=2"),
    (AVERAGING,),
    ("trainer.devices=2", "data.num_workers=1"),
    ("trainer.devices=4", "model.extra=undeclared"),
    ("trainer.devices=3", "model=toy_gan"),
]


@pytest.mark.parametrize(
    "overrides", [*USUAL, *(pytest.param(case, marks=pytest.mark.slow) for case in RARER)], ids=" ".join
)
def test_two_kills_change_nothing(run, unbroken, overrides):
    toy(run, *overrides, SAVES, fault="groupSIGKILL:step:10", code=KILLED)
    toy(run, *overrides, SAVES, fault="groupSIGKILL:step:21", code=KILLED)
    toy(run, *overrides, SAVES)
    first, second = summary(run)["resumed_at"]
    assert 80 <= first <= 100 and 200 <= second <= 210  # a best validation is saved too
    assert_same_run(run, unbroken(*overrides))


@pytest.mark.parametrize(
    "fault", ["SIGKILL:validation:12", "SIGKILL:save:12", "SIGKILL:validation:30", "SIGKILL:save:30"]
)
def test_a_kill_during_validation_or_a_save_loses_nothing(run, unbroken, fault):
    toy(run, SAVES, fault=fault, code=KILLED)
    for path in (run / "checkpoints").glob("*.ckpt"):
        torch.load(path, weights_only=True)
    resume_toy(run)
    assert_same_run(run, unbroken())
    assert not list(run.rglob("*.partial"))


def test_a_kill_between_the_last_checkpoint_and_the_export_needs_no_step(run, unbroken, tmp_path):
    toy(run, AVERAGING)
    (run / "model").rename(tmp_path / "lost")
    toy(run, AVERAGING, fault="raise:step:*")
    assert_same_run(run, unbroken(AVERAGING))


def test_a_kill_before_the_first_checkpoint_starts_at_tick_0_and_says_so(run, unbroken):
    toy(run, fault="SIGKILL:step:2", code=KILLED)
    assert saved_ticks(run) == []
    assert "starting at tick 0" in resume_toy(run).stderr
    assert_same_run(run, unbroken())


def test_workers_and_intervals_do_not_change_the_weights(run, unbroken):
    intervals = "checkpoint.every_ticks=1", "validation.every_ticks=1", "logger.every_ticks=170"
    toy(run, "data.num_workers=3", "trainer.num_sanity_val_steps=2", *intervals)
    assert weights(run) == weights(unbroken())


def test_not_validating_does_not_change_the_weights(run, unbroken):
    toy(run, "trainer.limit_val_batches=0")
    assert weights(run) == weights(unbroken())
    assert not any("val/loss" in row for row in metrics(run))


def test_the_seed_does_change_them(unbroken):
    assert weights(unbroken("seed=1")) != weights(unbroken())


def test_things_happen_at_the_first_boundary_at_or_past_each_multiple(run):
    intervals = "checkpoint.every_ticks=45", "validation.every_ticks=1000", "logger.every_ticks=65"
    toy(run, *intervals, "max_ticks=195", "checkpoint.keep=99")
    assert saved_ticks(run) == [50, 90, 140, 180, 200]
    assert [(row["tick"], "val/loss" in row) for row in metrics(run)] == [(70, False), (130, False), (200, True)]
    assert summary(run)["ticks"] == 200


def test_a_budget_in_epochs_counts_short_last_batches(run):
    toy(run, "data.records=26", "max_epochs=2", "logger.every_ticks=1")
    assert [row["tick"] for row in metrics(run)] == [10, 20, 26, 36, 46, 52]


def test_an_epoch_scheduler_steps_once_an_epoch(unbroken):
    run = unbroken("trainer.gradient_clip_val=0.1", "model.extra=epochs")
    state = torch.load(run / "checkpoints" / "tick-000000000300.ckpt", weights_only=True)
    assert state["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.01 * 0.95**6)


def test_saves_also_come_by_the_clock(run):
    toy(run, "checkpoint.every_seconds=0.001", "checkpoint.keep=99", "max_ticks=50", "trainer.limit_val_batches=0")
    assert saved_ticks(run) == [10, 20, 30, 40, 50]


def test_early_stopping_finishes_the_run_and_survives_a_kill(run, unbroken):
    stopper = "+callbacks.stop={_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val/mean_id,patience:4}"
    toy(run, stopper, SAVES, fault="SIGKILL:step:10", code=KILLED)
    toy(run, stopper, SAVES)
    assert (summary(run)["status"], summary(run)["ticks"]) == ("finished", 150)
    assert_same_run(run, unbroken(stopper))

"""A module that counts epochs, schedules its rate or steps its own optimisers ends with stock Lightning's weights."""

import signal

import pytest
import torch
from support import TOY_CONF, assert_same_run, koja, metrics, summary
from support.stock import (
    TRUST,
    assert_stock_weights,
    command,
    compare,
    in_one_process,
    interrupted,
    refusals,
    target,
    train_stock,
)
from toy import trainer_habits as habits


@pytest.mark.parametrize(
    "model",
    [
        habits.CountsEpochs,
        habits.WarmCosine,
        habits.ClosureOptimiser,
        habits.TwoOptimisers,
        habits.ManualClosure,
        habits.BuildsInConfigureModel,
    ],
)
def test_a_module_trains_as_under_stock_lightning(tmp_path, model):
    compare(tmp_path, model)


@pytest.mark.parametrize("model", [habits.PlateauByEpoch, habits.PlateauByStep])
def test_plateau_lowers_the_rate_when_it_does_under_stock_lightning(tmp_path, model):
    trainer = compare(tmp_path, model)
    assert trainer.optimizers[0].param_groups[0]["lr"] < metrics(tmp_path / "whole")[0]["lr"]


def test_the_hooks_of_automatic_optimisation_take_effect(tmp_path):
    compare(tmp_path, habits.OverridesTheOptimisation, gradient_clip_val=0.1, gradient_clip_algorithm="value")


def test_returning_minus_one_skips_the_rest_of_the_epoch(tmp_path):
    trainer = compare(tmp_path, habits.SkipsTheRestOfEpochs, stops=["1:1", "2:2"])
    assert trainer.global_step == 12


@pytest.mark.parametrize(
    ("model", "settings", "stops", "steps"),
    [
        (habits.AsksToStop, {}, ["0:1"], 3),
        (habits.AsksToStop, {"min_epochs": 3}, ["1:1"], 12),
        (habits.AsksToStop, {"min_steps": 10}, ["1:3"], 10),
        (habits.StopsAtAnEpochsStart, {}, ["2:3"], 12),
        (habits.StopsAtOnce, {}, [], 0),
    ],
)
def test_should_stop_ends_the_run_at_the_same_step(tmp_path, model, settings, stops, steps):
    assert compare(tmp_path, model, stops=stops, **settings).global_step == steps
    ended = summary(tmp_path / "broken")
    assert (ended["ticks"], ended["stopped_early"]) == (8 * steps, True)


@pytest.mark.parametrize("model", [habits.Cosine, habits.WarmCosine])
def test_a_schedule_over_the_budget_follows_a_raised_one(tmp_path, model):
    grown, whole = tmp_path / "grown", tmp_path / "whole"
    in_one_process(
        (command(grown, model, None, "max_epochs=2"), None, 0),
        *interrupted(command(grown, model), ["3:1"]),
        (command(whole, model), None, 0),
    )
    found, expected = ([row["lr"] for row in metrics(run)[8:]] for run in (grown, whole))
    assert found == pytest.approx(expected) and len(found) == 12


def test_gradients_that_wait_for_a_later_batch_survive_a_kill(tmp_path):
    compare(tmp_path, habits.AccumulatesWithBatchNorm, stops=["2:3"])
    words = command(tmp_path / "killed", habits.AccumulatesWithBatchNorm, None, "checkpoint.every_ticks=48")
    in_one_process((words, "2:1 SIGKILL", None), code=-signal.SIGKILL)
    in_one_process((words, None, 0))
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


@pytest.mark.parametrize("micro_batch_size", [4, 8], ids=["one micro-batch each", "an idle rank"])
def test_stock_manual_optimisation_on_two_ranks(run, micro_batch_size):
    words = command(run, habits.TwoOptimisers, None, "trainer.devices=2", f"data.micro_batch_size={micro_batch_size}")
    in_one_process((words, "1:1", 128 + signal.SIGTERM))
    in_one_process((words, None, 0))
    trainer = train_stock(run, habits.TwoOptimisers)
    assert_stock_weights(run, trainer)
    for name in ("train/loss_epoch", "optimiser steps"):
        assert metrics(run)[-1][name] == pytest.approx(float(trainer.callback_metrics[name]), abs=1e-5)


def test_stock_manual_optimisation_is_refused_with_more_micro_batches_than_ranks(run):
    [error] = refusals(command(run, habits.TwoOptimisers, None, "data.micro_batch_size=4"))
    assert "data.micro_batch_size=8" in error and "step: koja.Step" in error
    assert not run.exists()


def test_a_module_with_its_own_loaders_can_be_its_own_data_module(run):
    model = habits.HasItsOwnLoaders
    data = "data=ordinary", f"data.datamodule._target_={target(model)}", "data.batch_size=8", "data.micro_batch_size=8"
    koja(*(word for word in command(run, model, None, *data) if word != "data=points"))
    assert_stock_weights(run, train_stock(run, model))


def test_a_model_that_configure_model_builds_loads_again(run):
    words = command(run, habits.BuildsInConfigureModel, None, "max_epochs=1")
    assert "test/records" in in_one_process((words, None, 0), (["evaluate", str(run)], None, 0)).stdout


def test_a_checkpoint_that_a_hook_saves_is_lightnings_own(tmp_path):
    compare(tmp_path, habits.SavesItself, stops=["0:2"])
    found, expected = (folder / "own" / "early" / "third.ckpt" for folder in (tmp_path / "whole", tmp_path))
    loaded = [habits.SavesItself.load_from_checkpoint(path) for path in (found, expected)]
    torch.testing.assert_close(*(module.state_dict() for module in loaded))
    assert loaded[0].hparams == loaded[1].hparams != {}
    resume = "train", "--config-dir", TOY_CONF, f"resume={found}", f"run_dir={tmp_path / 'resumed'}"
    assert "third.ckpt was not written by koja" in koja(*resume, env=TRUST, code=2).stderr

"""State that nobody declared comes back after a kill, or is named before any work can be lost."""

import signal

import pytest
import torch
from support import assert_same_run, saved_ticks, summary, toy, weights

KILLED, STOPPED = -signal.SIGKILL, 128 + signal.SIGTERM
SAVES = "checkpoint.every_ticks=40"
TALLIES = "+callbacks.tallies._target_=stateful.Tallies"


def model(name):
    return f"model._target_=stateful.{name}"


@pytest.mark.parametrize(
    "overrides",
    [
        (model("KeepsEverything"), TALLIES),
        (model("KeepsEverything"), TALLIES, "trainer.devices=2"),
        (model("SetsTheCurriculum"), "data._target_=stateful.Curriculum", "data.num_workers=1"),
    ],
    ids=" ".join,
)
def test_kills_inside_an_epoch_and_at_its_end_change_nothing(run, unbroken, overrides):
    toy(run, *overrides, SAVES, "validation.every_ticks=1000", fault="groupSIGKILL:step:13", code=KILLED)
    toy(run, *overrides, SAVES, "validation.every_ticks=1000", fault="groupSIGKILL:step:21", code=KILLED)
    toy(run, *overrides, SAVES, "validation.every_ticks=1000")
    assert summary(run)["resumed_at"] == [120, 200]
    assert_same_run(run, unbroken(*overrides, "validation.every_ticks=1000"))
    for path in (run / "checkpoints").iterdir():
        assert torch.load(path, weights_only=True)["koja"]["training"] is not None


def test_workers_see_what_an_epoch_hook_sets_in_the_data(unbroken):
    curriculum = model("SetsTheCurriculum"), "validation.every_ticks=1000"
    with_workers = unbroken(curriculum[0], "data._target_=stateful.Curriculum", "data.num_workers=1", curriculum[1])
    assert weights(with_workers) == weights(unbroken(*curriculum, "data._target_=stateful.Curriculum"))
    assert weights(with_workers) != weights(unbroken(*curriculum))


def test_constants_stay_out_of_checkpoints(unbroken):
    last = max((unbroken(model("CountsMicroBatches")) / "checkpoints").iterdir())
    assert [*torch.load(last, weights_only=True)["koja"]["training"]["attributes"]] == ["model:calls"]


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ((model("IteratesOverRates"),), "model.rates changes during training, and holds a cycle"),
        ((model("SwapsAFunction"),), "transient_attributes = ['shape']"),
        ((model("SwapsAFunction"), "trainer.devices=2"), "model.shape"),
        ((model("HooksALayer"),), "A hook was put on model.net.0"),
        ((model("GrowsALayer"),), "late.bias was added or removed during training"),
        ((model("SwapsItsOptimizer"),), "A new SGD"),
        ((model("CountsMicroBatches"), "bitwise=true"), "model.calls changes from one micro-batch to the next"),
    ],
)
def test_what_cannot_be_kept_is_named_in_the_first_step(run, overrides, named):
    assert named in toy(run, *overrides, fault="raise:step:1", code=2).stderr
    assert saved_ticks(run) == []


def test_a_transient_attribute_is_left_alone(run):
    toy(run, model("NeedsNoSwappedFunction"), "max_ticks=20")
    assert summary(run)["status"] == "finished"


def test_under_bitwise_a_counter_follows_a_single_micro_batch_to_other_ranks(run, unbroken):
    overrides = model("CountsMicroBatches"), "bitwise=true", "data.micro_batch_size=10"
    toy(run, *overrides, fault="SIGTERM:step:7", code=STOPPED)
    toy(run, *overrides, "trainer.devices=2", fault="SIGTERM:step:17", code=STOPPED)
    assert "Each rank had its own model.calls" in toy(run, *overrides).stderr
    assert_same_run(run, unbroken(*overrides))


@pytest.mark.parametrize("overrides", [(model("ActsOnValidation"),), ("model.extra=plateau",)])
def test_the_validation_interval_cannot_change_once_training_acts_on_it(run, overrides):
    toy(run, *overrides, fault="SIGTERM:step:7", code=STOPPED)
    assert "acts on validation" in toy(run, *overrides, "validation.every_ticks=70", code=2).stderr


def test_a_strangers_checkpoint_cannot_make_an_object_of_any_class(run):
    toy(run, model("CountsMicroBatches"), fault="SIGTERM:step:2", code=STOPPED)
    path = max((run / "checkpoints").iterdir())
    content = torch.load(path, weights_only=True)
    content["koja"]["training"]["attributes"]["model:calls"]["by_rank"] = [("object", None, ("subprocess:Popen", {}))]
    torch.save(content, path)
    assert "Cannot restore model.calls" in toy(run, model("CountsMicroBatches"), code=2).stderr

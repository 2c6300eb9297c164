"""What ordinary LightningModules do either keeps the guarantees or is refused with its reason."""

import json
import signal

import pytest
from support import TOY_CONF, assert_same_run, koja, metrics, toy, weights


def model(name):
    return f"model._target_=habits.{name}"


@pytest.mark.parametrize(
    "habit", ["FreezesAtEpochStart", "GathersInTheStep", "ClipsAfterBackward", "OneCycle", "HasAMaskAndExtraState"]
)
def test_three_ranks_then_one_equal_one_throughout(run, unbroken, habit):
    toy(run, model(habit), "bitwise=true", "trainer.devices=3", fault="SIGTERM:step:8", code=128 + signal.SIGTERM)
    toy(run, model(habit), "bitwise=true")
    assert weights(run) == weights(unbroken(model(habit), "bitwise=true"))


def test_one_cycle_follows_a_raised_budget(run, unbroken):
    toy(run, model("OneCycle"), "bitwise=true", "max_ticks=100")
    toy(run, model("OneCycle"), "bitwise=true")
    grown, whole = ([row["lr"] for row in metrics(own)] for own in (run, unbroken(model("OneCycle"), "bitwise=true")))
    assert grown[11:] == whole[11:] != []


def test_a_step_that_returns_nothing_is_pointed_out_once(run):
    assert toy(run, model("ForgetsToReturn")).stderr.count("training_step returned None") == 1


def test_extra_state_is_exported_and_loaded(unbroken):
    run = unbroken(model("HasAMaskAndExtraState"), "bitwise=true")
    assert json.loads((run / "model" / "model.json").read_text())["extra_state"] == {"_extra_state": {"steps": 30}}
    trust = {"KOJA_TRUST": "habits,toy_recipe"}
    assert "val/loss" in koja("evaluate", run, "--config-dir", TOY_CONF, env=trust).stdout


def test_a_metric_that_keeps_lists_works_with_a_rank_that_has_no_batch(run):
    toy(run, model("Ranks"), "trainer.devices=3", "max_ticks=20")
    assert metrics(run)[-1]["val/auroc"] == pytest.approx(12 / 28)


def test_workers_change_no_sum_in_load_when_the_rank_has_two_threads(run, unbroken):
    overrides = "data._target_=habits.SumsALot", "threads=2", "max_ticks=30"
    toy(run, *overrides, "data.num_workers=1")
    assert_same_run(run, unbroken(*overrides))


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ((model("AveragesItsOwnShare"), "trainer.devices=2"), "koja.gather"),
        ((model("Renormalises"), "bitwise=true"), "table (Embedding) changes 'weight'"),
        ((model("KeepsAnUnsavedBuffer"), "trainer.devices=2"), "changes 'seen'"),
        ((model("GrowsInSetup"),), "late.bias was added"),
        ((model("CompilesInSetup"),), "net.compile()"),
        ((model("ShortCycle"),), "ends after 9 steps, and the budget has 30"),
        (
            (
                "+callbacks.average={_target_:pytorch_lightning.callbacks.StochasticWeightAveraging,swa_lrs:0.1}",
                "model=toy_gan",
            ),
            "Lightning refuses",
        ),
    ],
)
def test_refusals(run, overrides, reason):
    assert reason in toy(run, *overrides, code=2).stderr


def test_two_threads_do_not_race_to_add_a_gradient(run, unbroken):
    overrides = model("IndexesAWeight"), "threads=2", "max_ticks=30"
    toy(run, *overrides)
    assert_same_run(run, unbroken(*overrides))


def test_weights_whose_gradients_share_memory_learn_as_any_others(unbroken):
    shared, apart = (unbroken(model(habit), "max_ticks=30") for habit in ("AddsTwoWeights", "AddsTwoCopies"))
    assert weights(shared) == weights(apart)

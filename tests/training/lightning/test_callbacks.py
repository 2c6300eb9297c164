"""Each callback that Lightning ships gives stock's result, unless koja does its job and says with which key."""

import importlib
import json
import pkgutil

import pytest
import pytorch_lightning
import torch
from pytorch_lightning import Callback
from safetensors.torch import load_file
from support import assert_same_run, metrics, summary
from support.stock import STOPS, command, compare, in_one_process, interrupted, refusals, target, train_stock
from toy import trainer_habits as habits

import koja as library
from koja.runs import checkpoint_format

TESTED_HERE = {
    "BackboneFinetuning", "BaseFinetuning", "BasePredictionWriter", "DeviceStatsMonitor", "EMAWeightAveraging",
    "EarlyStopping", "LambdaCallback", "LearningRateMonitor", "ModelPruning", "ModelSummary", "RichModelSummary",
    "SpikeDetection", "StochasticWeightAveraging", "ThroughputMonitor", "WeightAveraging",
}  # fmt: skip
REFUSED = {
    "BatchSizeFinder": "data.micro_batch_size",
    "Checkpoint": "checkpoint.*",
    "GradientAccumulationScheduler": "data.micro_batch_size",
    "LearningRateFinder": "a sweep",
    "ModelCheckpoint": "checkpoint.*",
    "OnExceptionCheckpoint": "checkpoint.*",
    "ProgressBar": "trainer.enable_progress_bar",
    "RichProgressBar": "trainer.enable_progress_bar",
    "TQDMProgressBar": "trainer.enable_progress_bar",
    "Timer": "trainer.max_time",
}


def test_no_callback_of_the_installed_lightning_is_overlooked():
    package = pytorch_lightning.callbacks
    modules = [
        importlib.import_module(entry.name) for entry in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    shipped = {
        name
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Callback) and name[0] != "_"
    }
    assert shipped - {"Callback"} == TESTED_HERE | REFUSED.keys()


@pytest.mark.parametrize("source", ["config", "configure_callbacks"])
def test_a_callback_whose_job_koja_does_is_refused_with_the_key(tmp_path, source):
    def words(name):
        if source == "config":
            return command(tmp_path / name, habits.Plain, habits.shipped, f"+callbacks.case.name={name}")
        return command(tmp_path / name, habits.BringsACallback, None, f"+model.name={name}")

    for (name, key), error in zip(REFUSED.items(), refusals(*map(words, REFUSED), cwd=tmp_path), strict=True):
        assert name in error and key in error
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("model", "callback", "stops"),
    [
        (habits.Cosine, habits.swa_from_a_share, ["1:3", "2:0", "3:3"]),
        (habits.Normalised, pytorch_lightning.callbacks.WeightAveraging, STOPS),
        (habits.Normalised, habits.ema_by_epoch, STOPS),
        (habits.HeadOnly, habits.backbone_finetuning, ["0:3", "1:1", "2:3"]),
        (habits.Plain, habits.shrink_at_epoch_end, STOPS),
    ],
)
def test_a_callback_gives_the_weights_that_it_gives_under_stock_lightning(tmp_path, model, callback, stops):
    compare(tmp_path, model, callback, stops=stops)


def test_swa_renews_batch_norm_in_an_epoch_of_its_own_and_validates_the_average(tmp_path):
    trainer = compare(tmp_path, habits.Normalised, habits.swa, stops=["1:1", "2:1", "3:3", "5:1"])
    validated = summary(tmp_path / "broken")["metrics"]["val/loss"]
    assert validated == pytest.approx(float(trainer.callback_metrics["val/loss"]), abs=1e-5)


def test_swa_that_has_begun_goes_on_under_a_budget_that_would_begin_it_later(tmp_path):
    def starts(name, stops):
        case = tmp_path / name, habits.Cosine, habits.swa_from_a_share
        return (command(*case, "max_epochs=2"), None, 0), *interrupted(command(*case, "max_epochs=8"), stops)

    in_one_process(*starts("whole", []), *starts("broken", ["2:1"]))
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_an_average_over_epochs_is_refused_on_data_without_epochs(tmp_path):
    def words(callback):
        endless = f"data._target_={target(habits.EndlessPoints)}", "max_ticks=32"
        return command(tmp_path / callback.__name__, habits.Plain, callback, *endless)

    for error in refusals(words(habits.swa), words(habits.ema_by_epoch)):
        assert "no epochs" in error and "EMAWeightAveraging" in error


def newest_checkpoint(run):
    return checkpoint_format.read(max((run / "checkpoints").glob("*.ckpt")))


def test_a_moving_average_leaves_a_frozen_pretrained_layer_out_of_the_trained_weights(tmp_path):
    compare(tmp_path, habits.Pretrained, habits.ema_by_step)
    assert newest_checkpoint(tmp_path / "broken")["current_model_state"].keys() == {"head.weight", "head.bias"}


@pytest.mark.parametrize(
    ("model", "callback", "unchanged"),
    [
        (habits.Pretrained, habits.ThawsForAnEpoch, set()),
        (habits.MovesItsPretrainedLayer, None, {"backbone.0.bias"}),
    ],
)
def test_a_frozen_pretrained_weight_that_has_changed_is_saved(tmp_path, model, callback, unchanged):
    trainer = compare(tmp_path, model, callback, stops=["2:1", "3:1"])
    saved = newest_checkpoint(tmp_path / "broken")["state_dict"]
    assert trainer.lightning_module.state_dict().keys() - saved.keys() == unchanged


@pytest.mark.parametrize(
    "callback", [habits.lottery_ticket, habits.local_pruning_with_masks, habits.pruning_after_validation]
)
def test_pruning_gives_stocks_weights_in_a_model_that_loads(tmp_path, monkeypatch, callback):
    compare(tmp_path, habits.Plain, callback)
    monkeypatch.setenv("KOJA_TRUST", "toy")
    weight = library.load(tmp_path / "broken").head.weight
    assert torch.equal(weight, load_file(tmp_path / "whole" / "model" / "model.safetensors")["head.weight"])
    assert 0 < weight.count_nonzero() < weight.numel()


@pytest.mark.parametrize("callback", [habits.stop_on_validation, habits.stop_on_training])
def test_an_early_stop_comes_in_the_same_epoch_and_is_announced(tmp_path, callback):
    assert compare(tmp_path, habits.Plain, callback).global_step == 16
    ended = summary(tmp_path / "broken")
    assert (ended["status"], ended["stopped_early"], ended["ticks"]) == ("finished", True, 128)
    assert f"Stopped early at tick 128 of 160. Monitored metric {callback().monitor}" in ended["reason"]
    assert ended["reason"] in (tmp_path / "whole" / "train.log").read_text()


def test_the_callbacks_that_only_watch_log_and_print_what_they_see(tmp_path):
    compare(tmp_path, habits.Watched, same_log=False)  # Two of them log measurements of this machine.
    rows = metrics(tmp_path / "broken")
    assert [row["lr-Adam"] for row in rows[3::4]] == [row["lr"] for row in rows[3::4]]
    assert rows[-1]["lr-Adam-momentum"] == 0.9
    assert rows[-1]["train/device/samples_per_sec"] > 0 and rows[-1]["validate/samples"] > 0
    assert "DeviceStatsMonitor.on_train_batch_end/cpu_percent" in rows[-1]
    assert "backbone.0" in (tmp_path / "stderr").read_text()


def test_spike_detection_remembers_the_losses_from_before_an_interruption(run):
    with pytest.raises(RuntimeError, match="Training spike detected in batch 3"):
        train_stock(run.parent, habits.Spikes, habits.spike_detection)
    words = command(run, habits.Spikes, habits.spike_detection)
    with pytest.raises(AssertionError, match="Training spike detected in batch 3"):
        in_one_process(*interrupted(words, ["1:1"]))
    assert json.loads((run / "skip_batches.json").read_text()) == [2, 3]

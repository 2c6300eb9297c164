"""Each argument of Lightning's Trainer takes effect as a `trainer` key, or is refused with the key that replaces it."""

import inspect

import pytest
import torch
from pytorch_lightning import Trainer
from safetensors.torch import load_file
from support import metrics, summary
from support.stock import command, compare, in_one_process, refusals
from toy import trainer_habits as habits

TESTED_HERE = {
    "benchmark": "true",
    "check_val_every_n_epoch": 2,
    "detect_anomaly": "true",
    "deterministic": "true",
    "enable_autolog_hparams": "false",
    "enable_model_summary": "true",
    "enable_progress_bar": "false",
    "inference_mode": "false",
    "limit_predict_batches": 3,
    "limit_test_batches": 2,
    "limit_val_batches": 1,
    "num_sanity_val_steps": 1,
    "precision": "64-true",
    "profiler": "simple",
}
COUNT_STEPS = ("limit_train_batches", "log_every_n_steps", "max_epochs", "max_steps", "val_check_interval")
TESTED_ELSEWHERE = {
    "test_training.py": ("gradient_clip_algorithm", "gradient_clip_val", "min_epochs", "min_steps"),
    "the tests of devices, ranks and signals": ("accelerator", "devices", "max_time", "num_nodes", "strategy"),
}
REFUSED = {
    "accumulate_grad_batches": "data.micro_batch_size",
    "barebones": "trainer.enable_progress_bar",
    "callbacks": "the callbacks key",
    "default_root_dir": "run_dir",
    "enable_checkpointing": "checkpoint.*",
    "fast_dev_run": "max_ticks",
    "logger": "the logger group",
    "model_registry": "checkpoint.*",
    "overfit_batches": "a small data set",
    "reload_dataloaders_every_n_epochs": "the data module's schedule",
    "sync_batchnorm": "data.micro_batch_size",
    "use_distributed_sampler": "the data module's schedule",
}


def test_no_argument_of_the_installed_lightning_is_overlooked():
    elsewhere = {name for names in TESTED_ELSEWHERE.values() for name in names}
    assert inspect.signature(Trainer).parameters.keys() == {*TESTED_HERE, *COUNT_STEPS, "plugins", *elsewhere, *REFUSED}


def test_an_argument_that_koja_replaces_is_refused_with_its_key(run):
    errors = refusals(*(command(run, habits.Plain, None, f"+trainer.{name}=1") for name in REFUSED))
    for (name, key), error in zip(REFUSED.items(), errors, strict=True):
        assert error.startswith(f"trainer.{name} ") and key in error
    assert not run.exists()


def test_the_other_arguments_take_effect(run):
    keys = (f"++trainer.{name}={value}" for name, value in TESTED_HERE.items())
    train = command(run, habits.ReportsItsSettings, habits.LogsInATest, *keys)
    result = in_one_process((train, None, 0), (["evaluate", str(run)], None, 0))
    rows = metrics(run)
    assert [rows[0][name] for name in ("benchmark", "detect_anomaly", "deterministic")] == [1, 1, 1]
    assert (rows[0]["limit_predict_batches"], rows[0]["sanity batches"]) == (3, 1)
    assert [(row["tick"], row["val/records"]) for row in rows if "val/records" in row] == [(64, 8), (128, 8), (160, 8)]
    assert load_file(run / "model" / "model.safetensors")["head.bias"].dtype == torch.float64
    assert not (run / "hparams.yaml").exists()
    assert "Profiler Report" in result.stderr and "training:" not in result.stderr
    assert "Trainable params" in result.stdout
    scores = dict(line.split() for line in result.stdout.splitlines() if line.startswith("test/"))
    assert scores == {"test/records": "16", "test/inference_mode": "0"}


def test_without_those_arguments_lightnings_defaults_hold(run):
    train = command(run, habits.ReportsItsSettings, habits.LogsInATest, "max_epochs=1")
    result = in_one_process((train, None, 0), (["evaluate", str(run)], None, 0))
    assert [metrics(run)[0][name] for name in ("benchmark", "detect_anomaly", "deterministic")] == [0, 0, 0]
    assert (run / "hparams.yaml").exists() and "training:" in result.stderr
    scores = dict(line.split() for line in result.stdout.splitlines() if line.startswith("test/"))
    assert scores == {"test/records": "24", "test/inference_mode": "1"}


@pytest.mark.parametrize(
    ("settings", "steps", "validated_after"),
    [
        ({"max_epochs": 3, "val_check_interval": 3}, 12, [3, 7, 11, 12]),
        ({"max_steps": 14, "max_epochs": 4, "val_check_interval": 0.5}, 14, [2, 4, 6, 8, 10, 12, 14]),
        ({"limit_train_batches": 3}, 15, [3, 6, 9, 12, 15]),
        ({"limit_train_batches": 0.5, "check_val_every_n_epoch": 2, "val_check_interval": 1}, 10, [3, 4, 7, 8, 10]),
    ],
)
def test_the_arguments_that_count_steps_mean_what_they_do_in_lightning(tmp_path, settings, steps, validated_after):
    trainer = compare(tmp_path, habits.CountsEpochs, stops=["1:1"], **settings)
    assert trainer.global_step == summary(tmp_path / "whole")["ticks"] // 8 == steps
    assert [row["tick"] // 8 for row in metrics(tmp_path / "whole") if "val/loss" in row] == validated_after


def test_a_budget_in_steps_may_grow_and_rows_follow_log_every_n_steps(run):
    keys = "logger.every_ticks=null", "validation.every_ticks=1000", "+trainer.log_every_n_steps=3"
    in_one_process(*((command(run, habits.Plain, None, *keys, f"+trainer.max_steps={n}"), None, 0) for n in (3, 7)))
    assert [row["tick"] // 8 for row in metrics(run)] == [3, 4, 6, 7]  # The fourth step ends an epoch.


def test_a_precision_plugin_takes_effect(run):
    plugin = "+trainer.plugins._target_=pytorch_lightning.plugins.DoublePrecision", "trainer.precision=null"
    in_one_process((command(run, habits.Plain, None, "max_epochs=1", *plugin), None, 0))
    assert load_file(run / "model" / "model.safetensors")["head.bias"].dtype == torch.float64

"""Sharded training, on CPU ranks. The tiny preset's backbone has LFM2's architecture."""

import signal

import pytest
import torch
from safetensors.torch import load
from support import TOY_CONF, assert_same_run, koja, metrics, toy, weights

from koja.runs import checkpoint_format

UD = "train", "experiment=ud_tiny", "model=ud_embeds", "checkpoint.every_ticks=30", "checkpoint.keep=9"
FSDP = "trainer=fsdp", "trainer.accelerator=cpu", "trainer.precision=32-true"


def assert_close_run(found, expected):
    torch.testing.assert_close(load(weights(found)), load(weights(expected)), rtol=0, atol=2e-4)
    for row, other in zip(metrics(found), metrics(expected), strict=True):
        assert row == pytest.approx(other, rel=1e-3)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """Three micro-batches on two ranks, so one rank repeats one to keep in step."""
    run = tmp_path_factory.mktemp("fsdp") / "run"
    koja(*UD, *FSDP, "trainer.devices=2", f"run_dir={run}")
    return run


def second_checkpoint(run):
    return sorted((run / "checkpoints").glob("*.ckpt"))[1]


def test_it_trains_the_model_that_one_process_does_and_takes_its_checkpoints(sharded, tmp_path):
    koja(*UD, f"run_dir={tmp_path / 'plain'}")
    assert_close_run(sharded, tmp_path / "plain")
    ours, theirs = (checkpoint_format.read(second_checkpoint(own)) for own in (sharded, tmp_path / "plain"))
    torch.testing.assert_close(*(own["optimizer_states"][0]["state"] for own in (ours, theirs)), rtol=0, atol=1e-5)
    more_ranks_than_work = *FSDP, "trainer.devices=4"
    koja(
        "train", f"resume={second_checkpoint(tmp_path / 'plain')}", *more_ranks_than_work, f"run_dir={tmp_path / 'on'}"
    )
    assert_close_run(tmp_path / "on", sharded)


def test_it_resumes_exactly_on_as_many_ranks_and_closely_on_one(sharded, tmp_path):
    koja("train", f"resume={second_checkpoint(sharded)}", f"run_dir={tmp_path / 'two'}")
    assert_same_run(tmp_path / "two", sharded)
    koja("train", f"resume={second_checkpoint(sharded)}", "trainer=cpu", f"run_dir={tmp_path / 'one'}")
    assert_close_run(tmp_path / "one", sharded)


def test_repeats_count_in_no_gradient_buffer_or_logged_value(run, unbroken):
    toy(run, "model=toy_plain", *FSDP, "trainer.devices=2", fault="SIGTERM:step:8:1", code=128 + signal.SIGTERM)
    toy(run, "model=toy_plain", *FSDP, "trainer.devices=3")
    assert_close_run(run, unbroken("model=toy_plain"))
    assert {row["counted"] for row in metrics(run)} == {10}


@pytest.mark.parametrize(
    ("override", "advice"),
    [("model=toy_gan", "automatic optimisation"), ("bitwise=true", "trainer=ddp"), ("model=toy", "scalar parameters")],
)
def test_what_cannot_be_sharded_is_told_why(run, override, advice):
    assert advice in toy(run, override, *FSDP, "trainer.devices=2", code=2).stderr


def test_sharded_checkpoints_resume_on_any_ranks_and_serve_the_verbs(sharded, run, tmp_path):
    koja("train", f"resume={second_checkpoint(sharded)}", "checkpoint.sharded=true", f"run_dir={run}")
    assert_same_run(run, sharded)
    saved = sorted((run / "checkpoints").glob("*.ckpt"))[-2]
    assert len([*checkpoint_format.parts_of(saved).iterdir()]) == 2
    ours, theirs = (checkpoint_format.read(own) for own in (saved, sharded / "checkpoints" / saved.name))
    for part in (checkpoint_format.weights, lambda own: own["optimizer_states"][0]["state"]):
        torch.testing.assert_close(part(ours), part(theirs), rtol=0, atol=0)
    koja("train", f"resume={saved}", f"run_dir={tmp_path / 'two'}")
    assert_same_run(tmp_path / "two", sharded)
    koja("train", f"resume={saved}", "trainer.devices=3", f"run_dir={tmp_path / 'three'}")
    assert_close_run(tmp_path / "three", sharded)
    koja("export", run, "--checkpoint", "last", "--out", tmp_path / "out" / "model")
    assert weights(tmp_path / "out") == weights(sharded)


LARGE = "model=toy_plain", "model._target_=large.Large", "validation.every_ticks=50"


def test_blocks_that_are_cut_as_they_are_built_are_never_whole_and_give_the_same_model(run, tmp_path):
    plain = toy(tmp_path / "plain", *LARGE)
    assert "most held 3" in plain.stdout
    toy(run, *LARGE, *FSDP, "trainer.devices=2", fault="SIGTERM:step:4:1", code=128 + signal.SIGTERM)
    options = *LARGE, *FSDP, "checkpoint.sharded=true"
    toy(run, *options, "trainer.devices=2", fault="SIGTERM:step:8:1", code=128 + signal.SIGTERM)
    printed = toy(run, *options, "trainer.devices=3").stdout
    assert "most held 1" in printed
    assert "most held 3" not in printed
    assert printed.splitlines()[-1] == plain.stdout.splitlines()[-1]
    assert_close_run(run, tmp_path / "plain")
    assert "blocks.0.layers.0.weight" not in checkpoint_format.weights(checkpoint_format.read(second_checkpoint(run)))


def test_such_a_model_starts_from_another_run_and_is_amended(run, tmp_path):
    toy(tmp_path / "first", *LARGE, "seed=1", "max_ticks=50")
    for folder, trainer in ((tmp_path / "plain", ()), (run, (*FSDP, "trainer.devices=2", "checkpoint.sharded=true"))):
        toy(folder, *LARGE, *trainer, f"init_from={tmp_path / 'first'}", "max_ticks=50")
        arguments = (
            "train",
            "--config-dir",
            TOY_CONF,
            f"resume={folder}",
            "amend=true",
            "model.lr=0.03",
            "max_ticks=100",
        )
        koja(*arguments, env={"KOJA_TRUST": "toy_recipe,large"})
    assert_close_run(run, tmp_path / "plain")


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("initialised", "random values for it would repeat"),
        ("late", "random values for it would repeat"),
        ("rows", "would reach only a copy"),
        ("norm", "would cover only that slice"),
        ("one rank", "on some ranks only"),
        ("order", "in the same order"),
        ("extended", "blocks.2.layers.4.weight was set after"),
        ("tied", "cannot share a weight with a layer outside it"),
        ("meta", "last.weight is on the meta device"),
    ],
)
def test_a_block_that_would_train_as_another_is_refused(run, mistake, advice):
    assert advice in toy(run, *LARGE, f"+model.mistake={mistake}", *FSDP, "trainer.devices=2", code=2).stderr

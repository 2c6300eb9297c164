"""These need a CUDA device. With KOJA_REHEARSE_GPU=1 they run on CPU ranks instead, which tests only themselves."""

import os
import signal

import pytest
import torch
from safetensors.torch import load
from support import assert_same_run, koja, metrics, resume_toy, toy, weights
from support.gpu_routes import FORBID_WAITING

from koja.testing import Contract, tiny_presets

REHEARSES = os.environ.get("KOJA_REHEARSE_GPU") == "1"
GPUS = 2 if REHEARSES else torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")]
needs_two = pytest.mark.skipif(GPUS < 2, reason="needs two CUDA devices")
STOPPED = 128 + signal.SIGTERM
EMBEDS = "experiment=ud_tiny", "model=ud_embeds"


def on(trainer, devices=1):
    return f"trainer={trainer}", f"trainer.devices={devices}", *["trainer.accelerator=cpu"] * REHEARSES


@pytest.mark.parametrize("preset", [*((f"experiment={name}",) for name in tiny_presets()), EMBEDS], ids=" ".join)
def test_each_recipe_resumes_exactly_in_bfloat16(preset, tmp_path):
    contract = Contract([*preset, *on("gpu"), "trainer.deterministic=true"], tmp_path)
    contract.check_resume()
    contract.check_export()
    assert contract.unbroken.summary()["status"] == "finished"


def test_draws_are_keyed_so_workers_and_pinning_change_nothing(run, unbroken):
    exact = *on("gpu"), "trainer.deterministic=true"
    toy(run, *exact, "data.num_workers=2")
    assert_same_run(run, unbroken(*exact))
    assert weights(unbroken(*exact, "model.dropout=0")) != weights(run)


@pytest.mark.skipif(REHEARSES, reason="test_gpu_routes.py is its rehearsal")
@pytest.mark.parametrize("preset", ["names_tiny", "ud_tiny", "gan_tiny", "sae_tiny"])
def test_a_step_never_waits_for_the_gpu(preset, run):
    koja("train", f"experiment={preset}", *on("gpu"), FORBID_WAITING, f"run_dir={run}")
    assert len(metrics(run)) >= 20


def test_a_checkpoint_moves_from_cpu_to_gpu_and_back(run, unbroken):
    still = "model.dropout=0", "model.extra=plain"  # a GPU draws other numbers
    toy(run, *still, fault="SIGTERM:step:8", code=STOPPED)
    toy(
        run, *still, *on("gpu"), "trainer.precision=32-true", "trainer.tf32=null", fault="SIGTERM:step:19", code=STOPPED
    )
    resume_toy(run, "trainer=cpu")
    torch.testing.assert_close(load(weights(run)), load(weights(unbroken(*still))), rtol=0, atol=1e-5)


@needs_two
def test_bitwise_gives_the_same_bytes_on_two_gpus_as_on_one(run, unbroken):
    toy(run, *on("ddp", 2), "bitwise=true", fault="SIGTERM:step:8:1", code=STOPPED)
    toy(run, *on("gpu"), "bitwise=true")
    assert weights(run) == weights(unbroken(*on("gpu"), "bitwise=true"))


@needs_two
@pytest.mark.parametrize("recipe", [EMBEDS, ("experiment=ud_tiny", "model=ud_biaffine")], ids=["embeds", "lstm"])
def test_a_sharded_checkpoint_goes_on_on_one_gpu(recipe, tmp_path):
    exact = "trainer.precision=32-true", "trainer.tf32=false", "checkpoint.every_ticks=72"
    koja("train", *recipe, *on("fsdp", 2), *exact, f"run_dir={tmp_path / 'two'}")
    checkpoint = min((tmp_path / "two" / "checkpoints").glob("*.ckpt"))
    koja("train", f"resume={checkpoint}", *on("gpu"), f"run_dir={tmp_path / 'one'}")
    torch.testing.assert_close(load(weights(tmp_path / "one")), load(weights(tmp_path / "two")), rtol=0, atol=1e-3)

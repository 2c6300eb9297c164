"""The recipes on a device that is named "cuda" and computes on the CPU, and on a machine whose driver is too old."""

import shutil

import pytest
import torch
from filelock import FileLock
from support import TOY, assert_same_run, koja, simulated_gpu, summary
from support.recipes import RECIPES, use

from koja.distributed.ranks import Ranks
from koja.errors import InputError
from koja.training.trainer import choose_device

pytestmark = pytest.mark.slow
ONE_STEP = "trainer.max_time=0"
ONCE = ONE_STEP, "trainer.limit_val_batches=1", "validation.every_ticks=9999"
"""The first start takes one step, and the run validates one batch, at its end."""
FOUR_STEPS = {
    "names": ["stage1.max_ticks=240", "max_ticks=48"],
    "ud_biaffine": ["max_ticks=24"],
    "ud_fast": ["max_ticks=24"],
    "ud_embeds": ["max_ticks=24"],
    "ctc": ["max_ticks=36"],
    "wav2vec2": ["max_ticks=16"],
    "gan": ["max_ticks=48"],
    "sae": ["max_ticks=384"],
}


@pytest.fixture
def built(shared_folder):
    if shutil.which("g++") is None or not torch.backends.cuda.is_built() or torch.cuda.device_count():
        pytest.skip("needs g++, a torch that is built for CUDA, and no real GPU")
    (folder := shared_folder / "simulated-gpu").mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "old_driver.so").exists():
            simulated_gpu.build(folder)
    return {"SIMULATED_GPU": str(folder)}


@pytest.fixture
def gpu(built):
    return {"main": simulated_gpu.on_the_device, "env": built}


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_moves_to_the_cpu_and_back_and_runs_its_verb(name, gpu, run, tmp_path):
    koja("train", *RECIPES[name], *FOUR_STEPS[name], "trainer=gpu", *ONCE, f"run_dir={run}", **gpu, code=75)
    koja("train", f"resume={run}", "trainer=cpu", ONE_STEP, code=75)
    koja("train", f"resume={run}", "trainer=gpu", **gpu)
    assert (summary(run)["status"], len(summary(run)["resumed_at"])) == ("finished", 2)
    assert use(name, run, tmp_path, "--device", "cuda", **gpu)


@pytest.mark.parametrize("name", ["ud_biaffine", "sae"])
def test_a_cache_is_built_on_the_device_that_the_run_names(name, gpu, run):
    command = "train", *RECIPES[name], *FOUR_STEPS[name], ONE_STEP, f"run_dir={run}"
    assert "data.cache_device=cuda, but torch finds no" in koja(*command, "data.cache_device=cuda", code=2).stderr
    koja(*command, "data.cache_device=cuda", **gpu, code=75)  # It trains on the CPU, so only the cache uses the device.
    assert "data.cache_device: 'cuda' in the run" in koja(*command, code=2).stderr


def test_a_run_resumes_exactly_in_float16(gpu, run, tmp_path):
    command = "train", *TOY, "trainer=gpu", "trainer.deterministic=true", "trainer.precision=16-mixed", "max_ticks=40"
    koja(*command, f"run_dir={tmp_path / 'unbroken'}", **gpu)
    koja(*command, ONE_STEP, f"run_dir={run}", **gpu, code=75)
    koja(*command, f"run_dir={run}", **gpu)
    assert_same_run(run, tmp_path / "unbroken")


def test_an_old_driver_leaves_the_cpu_usable_and_is_named(built, run, unbroken):
    old = {"main": simulated_gpu.with_an_old_driver, "env": built}
    assert "driver that is too old" in koja("train", *TOY, "trainer=gpu", f"run_dir={run}", **old, code=2).stderr
    koja("train", *TOY, "trainer.max_time=0", f"run_dir={run}", **old, code=75)
    koja("train", *TOY, "trainer.accelerator=auto", f"run_dir={run}", **old)
    assert_same_run(run, unbroken())


def test_each_rank_takes_its_own_of_the_listed_devices(monkeypatch):
    for name, value in {"is_available": True, "device_count": 4, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, own=value: own)
    settings = {"accelerator": "gpu", "devices": [1, 3]}
    assert [choose_device(settings, Ranks(own, 2, own, 2)).index for own in range(2)] == [1, 3]
    with pytest.raises(InputError, match="has started 1 rank"):
        choose_device(settings, Ranks(0, 2, 0, 1))

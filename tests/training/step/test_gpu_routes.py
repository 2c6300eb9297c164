"""What a GPU would run, checked without one."""

import copy
import signal
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load
from support import amending, koja, metrics, resume_toy, saved_ticks, summary, toy, weights
from support.gpu_routes import FORBID_WAITING, as_on_a_gpu, no_waiting

from koja.config.compose import Request
from koja.config.overrides import parse
from koja.data.loader import TrainingSteps
from koja.seeding import reseed
from koja.system import devices
from koja.training.stage import open_stages

SMALL_TRANSFORMERS = [
    *(
        f"stage1.model.network.{language}.{part}_layers=1"
        for language in ("ko", "ja")
        for part in ("encoder", "decoder")
    ),
    *("model.network.bridge.layers=1", "stage1.data.batch_size=8", "data.batch_size=8"),
]
CONFIGS = {
    "names": ["experiment=names_tiny"],
    "names reference": ["experiment=names_reference", *SMALL_TRANSFORMERS],
    "biaffine": ["experiment=ud_tiny", "model=ud_biaffine"],
    "speech": ["experiment=speech_tiny"],
    "gan": ["experiment=gan_tiny", "model.augment=[colour,translation,cutout]", "gan_loss=wgan_gp"],
    "sae": ["experiment=sae_tiny"],
    "sae l1": ["experiment=sae_tiny", "model.network.kind=l1"],
}


def last_steps(name):
    """For each stage, its module as it is at its last step, its data, and a micro-batch of that step."""
    base = None
    for stage in open_stages(Request([*map(parse, CONFIGS[name])]).compose()):
        model = stage.build(base)
        module, base = model.module, copy.deepcopy(model.as_base())
        module.step = TrainingSteps(stage.data, stage.schedule, 0, stage.steps)[stage.steps - 1]
        module.log = module.log_dict = lambda *_, **__: None
        batch = module.step.share[0].batch
        if name == "gan":
            module.generator.resolution, module.generator.fade = batch["images"].shape[-1], 0.5
        if name.startswith("sae"):
            module.last_fired[::2] = module.step.tick  # the others are dead
        yield module, stage.data, batch


def loss_of(module, batch):
    if not module.automatic_optimization:
        module.generator.fade = 1
        pairs = module.pairs(batch["images"], batch["classes"], module.guide)
        guided = module.guide.critic_loss(pairs.real_features, pairs.fake_features) + pairs.reconstruction_loss
        module.generator.fade = 0.5
        return module.critic_loss(batch, 0) + module.generator_loss(batch) + guided
    output = module.training_step(batch)
    assert not isinstance(output, dict) or isinstance(output["weight"], int)
    return output["loss"] if isinstance(output, dict) else output


@pytest.mark.parametrize("name", CONFIGS)
def test_a_step_neither_reads_from_the_device_nor_waits_to_copy_to_it(name, monkeypatch):
    # It has no kernel for the meta device. On a GPU it does wait, to copy the lengths.
    monkeypatch.setattr(torch.nn.functional, "ctc_loss", lambda scores, *_, **__: scores.sum())
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which the meta device lacks
    for module, data, batch in last_steps(name):
        module.to("meta")
        with no_waiting():
            loss_of(module, data.transfer_batch_to_device(batch, torch.device("meta"), 0)).backward()
        assert any(weight.grad is not None for weight in module.parameters())


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x[[0]],
        lambda x: x.new_tensor([1]),
        lambda x: x + torch.ones(2),
        lambda x: torch.ones(2).to("meta"),
        lambda x: x.sum().item(),
    ],
)
def test_the_stand_in_device_catches_a_wait(mistake):
    with pytest.raises(AssertionError), no_waiting():
        mistake(torch.ones(2, device="meta"))


@pytest.mark.parametrize("name", ["names", "names reference", "sae", "sae l1"])
def test_the_route_that_never_looks_gives_the_same_gradient(name, monkeypatch):
    for module, _, batch in last_steps(name):
        gradients = []
        for read_freely in (("cpu",), ()):
            monkeypatch.setattr(devices, "_READ_FREELY", read_freely)
            reseed(0)
            loss_of(twin := copy.deepcopy(module).eval(), batch).backward()
            gradients.append({name: own.grad for name, own in twin.named_parameters() if own.grad is not None})
        assert gradients[0]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_the_core_reads_nothing_within_a_step(run):
    watching = "trainer.devices=2", "recovery=auto"
    koja("train", "experiment=sae_tiny", *watching, FORBID_WAITING, f"run_dir={run}", main=as_on_a_gpu)
    assert summary(run)["metrics"]["val/explained_variance"] > 0.3


def test_late_losses_and_unread_buffers_give_the_same_run(run, unbroken):
    overrides = "bitwise=true", "model.extra=counter"
    toy(run, *overrides, "trainer.devices=3", main=as_on_a_gpu)
    assert weights(run) == weights(unbroken(*overrides))
    assert [row["loss"] for row in metrics(run)] == pytest.approx(
        [row["loss"] for row in metrics(unbroken(*overrides))]
    )


@pytest.mark.parametrize("saving", ["checkpoint.every_ticks=10", "checkpoint.every_ticks=30"])
def test_a_loss_that_is_checked_late_is_still_named_and_never_saved(run, saving):
    rarely = "logger.every_ticks=1000", "validation.every_ticks=1000"
    error = toy(run, saving, *rarely, "trainer.devices=2", fault="nan:step:3:1", main=as_on_a_gpu, code=1).stderr
    assert "The loss is nan in the step from tick 30 to 40" in error
    assert saved_ticks(run)[-1] == 30


def test_trouble_that_is_seen_one_step_late_is_recovered_from_alike(run, tmp_path):
    rarely = "logger.every_ticks=1000", "validation.every_ticks=1000"
    overrides = "+data.poison={3:nan,14:1000,15:nan}", "recovery=auto", *rarely
    amending.start(run, *overrides, main=as_on_a_gpu)
    amending.start(at_once := tmp_path / "at once", *overrides)
    assert [own["recovery"]["tick"] for own in amending.segments(run)[1:]] == [30, 140, 150]
    assert weights(run) == weights(at_once)


def test_the_presets_ask_for_a_gpu_and_say_when_there_is_none(run):
    for name, strategy in (("gpu", "auto"), ("ddp", "ddp"), ("fsdp", "fsdp")):
        settings = Request([parse(f"trainer={name}"), parse("data=ud")]).compose()["trainer"]
        wanted = {"accelerator": "gpu", "precision": "bf16-mixed", "tf32": True, "gradient_clip_val": 1.0}
        assert settings.items() >= (wanted | {"strategy": strategy}).items()
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert "no such device" in koja("train", "trainer=gpu", "data=images", f"run_dir={run}", env=hidden, code=2).stderr
    assert not run.exists()


def test_a_run_keeps_its_precision_when_it_moves_to_another_kind_of_device(run, unbroken):
    begun = "trainer=gpu", "trainer.accelerator=cpu", "trainer.gradient_clip_val=0.1"
    toy(run, *begun, fault="SIGTERM:step:8", code=128 + signal.SIGTERM)
    resume_toy(run, "trainer=cpu")
    expected = unbroken("trainer.precision=bf16-mixed", "trainer.gradient_clip_val=0.1")
    torch.testing.assert_close(load(weights(run)), load(weights(expected)), rtol=0, atol=0)

"""On any number of devices a run sees the same batches and draws and, under bitwise, ends with the same bytes."""

import json
import signal
import sys

import pytest
import torch
from safetensors.torch import load, load_file
from support import TOY_CONF, assert_same_run, metrics, summary, toy, weights
from support.routes import through_shared_memory

from koja.seeding import reseed

sys.path.append(str(TOY_CONF.parent))
from toy_recipe import Regressor, ToyData

STOPPED = 128 + signal.SIGTERM


def on_3_then_2_then_1_ranks(run, *overrides, **options):
    toy(run, *overrides, "trainer.devices=3", fault="SIGTERM:step:8:1", code=STOPPED, **options)
    toy(run, *overrides, "trainer.devices=2", fault="SIGTERM:step:19:0", code=STOPPED, **options)
    toy(run, *overrides, "trainer.devices=1", **options)


def test_batches_and_draws_are_the_same_with_nothing_repeated_or_skipped(run, tmp_path):
    toy(tmp_path / "single", "model.extra=plain", seen=tmp_path / "single.txt")
    on_3_then_2_then_1_ranks(run, "model.extra=plain", seen=tmp_path / "mixed.txt")
    single, mixed = (
        sorted(map(json.loads, (tmp_path / name).read_text().splitlines())) for name in ("single.txt", "mixed.txt")
    )
    assert len(single) == 30 * 5
    assert len({draw for *_, draw in single}) == len(single)
    assert mixed == single
    torch.testing.assert_close(load(weights(run)), load(weights(tmp_path / "single")), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        ("model=toy_gan",),
        ("model.extra=counter", "trainer.gradient_clip_val=0.1", "data.records=54"),
        ("model.extra=spectral", "trainer.precision=bf16-mixed"),
        ("model.extra=cumulative", "data.micro_batch_size=5"),
    ],
    ids=" ".join,
)
def test_bitwise_gives_the_same_bytes_on_any_device_count(run, unbroken, overrides):
    on_3_then_2_then_1_ranks(run, "bitwise=true", *overrides)
    assert_same_run(run, unbroken("bitwise=true", *overrides))


@pytest.mark.parametrize("overrides", [("trainer.devices=3",), ("trainer.devices=3", "bitwise=true", "model=toy_gan")])
def test_messages_give_the_same_bytes_as_shared_memory(run, unbroken, overrides):
    toy(run, *overrides, main=through_shared_memory)
    assert_same_run(run, unbroken(*overrides))


def test_without_bitwise_the_order_of_additions_does_show(unbroken):
    assert weights(unbroken("trainer.devices=3")) != weights(unbroken())


@pytest.mark.parametrize(
    "overrides", [("trainer.devices=1",), ("trainer.devices=3",), ("trainer.devices=3", "bitwise=true")]
)
def test_a_step_is_the_gradient_of_the_token_weighted_global_batch(run, overrides):
    """Against plain PyTorch, with BatchNorm seeing the micro-batches one after another."""
    toy(run, "max_ticks=10", "model.dropout=0", *overrides)
    data = ToyData(batch_size=10, micro_batch_size=2)
    data.setup("fit")
    reseed(0, "weights")
    model = Regressor({"features": 4}, lr=0.01, dropout=0.0)
    total, tokens = 0, 0
    for slot, indices in enumerate(data.micro_batches(data.schedule(0)[0], 0)):
        reseed(0, "load", 0, slot)
        batch = data.load(indices)
        total, tokens = total + (model.losses(batch) * batch["tokens"]).sum(), tokens + batch["tokens"].sum()
    (total / tokens).backward()
    (optimizer,), _ = model.configure_optimizers()
    optimizer.step()
    trained = load_file(run / "model" / "model.safetensors")
    for name, expected in model.net.state_dict().items():
        torch.testing.assert_close(trained[f"net.{name}"], expected, rtol=0, atol=1e-6)
    assert metrics(run)[0]["loss"] == pytest.approx((total / tokens).item())
    assert metrics(run)[0]["mean_id"] == pytest.approx(data.schedule(0)[0].mean())


@pytest.mark.parametrize("overrides", [(), ("trainer.devices=3",)])
def test_validation_counts_each_record_once_even_if_a_rank_has_none(unbroken, overrides):
    for row in (row for row in metrics(unbroken(*overrides)) if "val/loss" in row):
        assert (row["val/records"], row["val/mean_id"], row["val/metric"]) == (11, 5.0, 5.0)


def test_a_declared_counter_counts_every_micro_batch(run):
    toy(run, "model.extra=counter", "trainer.devices=2")
    assert load(weights(run))["net.1.seen"] == 300


def test_bitwise_is_refused_for_a_buffer_that_cannot_be_merged(run):
    error = toy(run, "model.extra=undeclared", "bitwise=true", "trainer.devices=2", code=2).stderr
    assert error.count("net.1 (Counter) changes its buffer 'seen'") == 1
    assert summary(run)["ticks"] == 0


def test_the_thread_count_is_recorded_and_reused(run):
    toy(run, "threads=null", fault="SIGTERM:step:3", code=STOPPED)
    assert summary(run)["threads"] == 2
    assert "threads: 2 in the run, 1 now" in toy(run, "threads=1", code=2).stderr
    toy(run, "threads=null", "trainer.devices=2")
    assert (summary(run)["threads"], summary(run)["devices"]) == (2, 2)


def test_under_bitwise_the_default_thread_count_ignores_the_device_count(unbroken):
    runs = [unbroken("threads=null", "bitwise=true", f"trainer.devices={count}") for count in (1, 2)]
    assert [(summary(run)["threads"], metrics(run)[0]["threads"]) for run in runs] == [(1, 1), (1, 1)]
    assert weights(runs[0]) == weights(runs[1])


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        (("model=toy_gan", "model.mistake=no loop"), "for batch in step.micro_batches()"),
        (("model=toy_gan", "model.mistake=step inside"), "An optimiser stepped before"),
        (("model.extra=pickle",), "could not be loaded with weights_only"),
    ],
)
def test_a_module_that_could_not_keep_the_promise_is_told_why(run, overrides, advice):
    assert advice in toy(run, *overrides, code=2).stderr

import shutil
import signal

import pytest
from safetensors.torch import load_file
from support import TOY_CONF, assert_same_run, koja, summary, weights

from koja import InputError, load

KILLED = -signal.SIGKILL


def tensors(run):
    return load_file(run / "model" / "model.safetensors")


@pytest.fixture
def train(tmp_path):
    (tmp_path / "numbers").write_text(" ".join(map(str, range(12))))

    def train(name, *overrides, kill_at="", **options):
        data = "--config-dir", TOY_CONF, "data=rows", "model=outlet", f"data.path={tmp_path / 'numbers'}"
        return koja("train", *data, *overrides, f"run_dir={tmp_path / name}", env={"KILL_AT": str(kill_at)}, **options)

    train("source", "seed=1")
    return train


@pytest.mark.parametrize("part", ["", "model", "checkpoints/tick-000000000048.ckpt"])
def test_a_new_run_starts_from_the_weights(train, tmp_path, part):
    train("new", f"init_from={tmp_path / 'source' / part}", "+model.lr=1e-30")
    ours, theirs = tensors(tmp_path / "new"), tensors(tmp_path / "source")
    # A checkpoint leaves out the frozen weights, which the new run then makes for itself.
    expected = {"head.weight", "head.bias"} if part.endswith(".ckpt") else set(theirs)
    assert {name for name in ours if ours[name].equal(theirs[name])} == expected
    assert summary(tmp_path / "new")["resumed_at"] == []


def test_a_new_head_is_named_and_a_model_that_nothing_fits_is_refused(train, tmp_path):
    source = f"init_from={tmp_path / 'source'}"
    assert "head.weight is [2, 4] there and [3, 4] here" in train("new", source, "+model.classes=3").stderr
    assert tensors(tmp_path / "new")["body.weight"].equal(tensors(tmp_path / "source")["body.weight"])
    assert "no weight of" in train("other", source, "+model.classes=3", "+model.width=5", code=2).stderr
    assert "is not a run" in train("other", f"init_from={tmp_path / 'absent'}", code=2).stderr
    assert not (tmp_path / "other").exists()


def test_the_run_resumes_after_its_source_is_gone_even_before_its_first_checkpoint(train, tmp_path):
    settings = (
        f"init_from={tmp_path / 'source'}",
        "checkpoint.every_ticks=16",
        "bitwise=true",
        "data.micro_batch_size=2",
    )
    train("whole", *settings)
    train("new", *settings, kill_at=1, code=KILLED)
    shutil.rmtree(tmp_path / "source")
    train("new", *settings, "trainer.devices=2", kill_at=6, code=1)
    (tmp_path / "new" / "init.safetensors").unlink()  # A checkpoint has all that it needs, frozen weights too.
    train("new", *settings)
    assert_same_run(tmp_path / "new", tmp_path / "whole")
    assert summary(tmp_path / "new")["init_digest"] == summary(tmp_path / "whole")["init_digest"] is not None


def test_weights_that_a_module_drops_from_its_checkpoints_are_still_the_sources(train, tmp_path, monkeypatch, caplog):
    settings = f"init_from={tmp_path / 'source'}", "checkpoint.every_ticks=16", "model._target_=outlets.DropsItsBody"
    train("whole", *settings)
    train("new", *settings, kill_at=6, code=KILLED)
    monkeypatch.syspath_prepend(TOY_CONF.parent)
    monkeypatch.setenv("KOJA_TRUST", "outlets")
    assert load(tmp_path / "new").body.weight.equal(tensors(tmp_path / "source")["body.weight"])
    assert "state_dict is loaded, and not model.temperature" in caplog.text
    with pytest.raises(InputError, match=r"lacks body\.bias, body\.weight"):
        load(shutil.copy(max(tmp_path.glob("new/checkpoints/*.ckpt")), tmp_path))
    train("new", *settings)
    assert_same_run(tmp_path / "new", tmp_path / "whole")


def test_first_weights_that_were_changed_are_refused(train, tmp_path):
    train("new", source := f"init_from={tmp_path / 'source'}", kill_at=1, code=KILLED)
    (tmp_path / "new" / "init.safetensors").write_bytes(weights(tmp_path / "source") + b" ")
    assert "does not hold the weights that the run began with" in train("new", source, code=2).stderr


def test_a_gans_critic_and_trained_generator_come_along(finished_run, run):
    source = finished_run("experiment=gan_tiny")
    koja("train", "experiment=gan_tiny", f"init_from={source}", "seed=1", "max_ticks=8", f"run_dir={run}")
    parts = {name.split(".")[0] for name in load_file(run / "init.safetensors")}
    assert parts == {"network", "generator", "critic", "guide"}


def test_two_stages_need_the_first_one_too(names_run, run):
    command = "train", "experiment=names_tiny", f"init_from={names_run}", "max_ticks=24", f"run_dir={run}"
    assert f"Add stage1.run={names_run}" in koja(*command, code=2).stderr
    assert "init_from:" not in koja(*command, f"stage1.run={names_run}").stderr
    assert all(name.startswith("network.bridges.") for name in load_file(run / "init.safetensors"))

import re
import subprocess
import sys

import pytest
import yaml
from support import ROOT, koja

from koja.config.compose import Request
from koja.config.overrides import parse
from koja.config.schema import time_limit_seconds
from koja.errors import InputError
from koja.training.checks import check_stages


def compose(*arguments):
    return Request([parse(argument) for argument in arguments]).compose()


@pytest.mark.parametrize("group", ["data", "experiment", "trainer", "logger"])
def test_every_choice_composes_into_objects_that_take_its_keys(group):
    assert Request().options(group)
    for option in Request().options(group):
        config = compose(f"{group}={option}")
        assert config["choices"][group] == option
        check_stages(config)


@pytest.mark.parametrize("experiment", ["null", "names_tiny", "names_reference"])
def test_data_alone_picks_its_usual_model(experiment):
    config = compose(f"experiment={experiment}", "data=stage1")
    assert (config["choices"]["model"], config.get("stage1")) == ("autoencoder", None)
    assert config["model"]["lr"] == compose(f"experiment={experiment}")["stage1"]["model"]["lr"]
    check_stages(config)


@pytest.mark.parametrize("path", ["/데이터/이름 표", "/名前(2024)", "/a=b,c", "/2024", "/café [1]", "/it's", "/a\\b"])
def test_paths_need_no_inner_quotes(path):
    assert compose(f"data.path={path}")["data"]["path"] == path


def test_values_as_people_type_them(monkeypatch):
    monkeypatch.setenv("HOME", "/home/민준")
    config = compose("data.path=~/x", "data.ko.name_column=이름", "run_dir='/q r/${seed}'", "seed=7", "max_ticks=1e6")
    assert (config["data"]["path"], config["data"]["ko"]["name_column"]) == ("/home/민준/x", "이름")
    assert (config["run_dir"], config["max_ticks"]) == ("/q r/7", 1_000_000)
    assert compose("+trainer.precision=bf16-mixed", "hydra.run.dir=/x")["run_dir"] == "/x"


@pytest.mark.parametrize(
    ("in_file", "typed", "budget"),
    [
        ("max_epochs: 3", [], (None, 3, None)),
        ("max_epochs: 3", ["trainer.max_epochs=4"], (None, 4, None)),
        ("max_steps: 9", [], (None, None, 9)),
        ("max_steps: 9", ["max_ticks=50"], (50, None, None)),
        ("max_epochs: 3", ["+trainer.max_steps=7"], (None, None, 7)),
    ],
)
def test_lightnings_budget_replaces_the_presets(tmp_path, in_file, typed, budget):
    (tmp_path / "experiment").mkdir()
    lines = "# @package _global_", f"trainer: {{{in_file}}}", "cycle: ${trainer.max_epochs}"
    (tmp_path / "experiment" / "mine.yaml").write_text("\n".join(lines))
    config = Request([*map(parse, ["experiment=mine", *typed])], tmp_path).compose()
    assert (config["max_ticks"], config["max_epochs"], config["trainer"].get("max_steps")) == budget
    assert config["cycle"] == config["max_epochs"] and "max_epochs" not in config["trainer"]


def test_a_typed_budget_clears_the_presets_other_limit():
    config = compose("max_epochs=500", "stage1.max_ticks=10")
    assert (config["max_ticks"], config["stage1"]["max_epochs"]) == (None, None)


@pytest.mark.parametrize(
    ("text", "seconds"), [("01:02:00:05", 93605), ("02:00:05", 7205), (90, 90), ({"hours": 1}, 3600)]
)
def test_time_limits(text, seconds):
    assert time_limit_seconds(text) == seconds


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("data.batchsize=8", "Did you mean data.batch_size?"),
        ("lr=1", "Did you mean model.lr?"),
        ("trainer.device=2", "Did you mean trainer.devices?"),
        ("modle.lr=1", "Did you mean model.lr?"),
        ("data=stag2", "Did you mean stage2?"),
        ("experiment=name_tiny", "Did you mean names_tiny?"),
        ("trainer.accelerator=cpus", "Did you mean cpu?"),
        ("trainer.fast_dev_run=5", "Use a small max_ticks"),
        ("+trainer.accumulate_grad_batches=2", "Use data.micro_batch_size"),
        ("ckpt_path=x", "Use resume="),
        ("+ckpt_path=x", "Use resume="),
        ("++ckpt_path=x", "Use resume="),
        ("data=mine", "give --config-dir"),
        ("seed=null", "seed must be a whole number"),
        ("max_ticks=0", "max_ticks must be a whole number, at least 1"),
        ("model.lr=fast", "model.lr must be a number"),
        ("model.lr=-1", "model.lr must be a number, at least 0"),
        ("bitwise=yes", "true or false"),
        ("trainer.max_time=soon", "DD:HH:MM:SS"),
        ("seed=1,2", "Add -m"),
        ("seed", "key=value"),
        ("data.path=", "is empty"),
        ("seed=${nothing}", "Cannot resolve seed"),
    ],
)
def test_refusals_need_no_torch(argument, message):
    with pytest.raises(InputError, match=re.escape(message)):
        compose(argument)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data=stage1", "model=diffuser"], "Did you mean model=autoencoder?"),
        (["data=stage2", "model=autoencoder"], "Did you mean model=diffuser?"),
        (["+data.batchsize=8"], "Did you mean data.batch_size?"),
        (["+trainer.precison=16"], "Did you mean trainer.precision?"),
        (["trainer.precision=17"], "Precision"),
        (["data.batch_size=eight"], "data.batch_size must be a whole number"),
        (["data.batch_size=0"], "data.batch_size must be a whole number, at least 1"),
        (["model.network.bridge.sampling_steps=0"], "sampling_steps"),
        (["data.path=nowhere"], "does not exist"),
        (["stage1.run=nowhere"], "is not a run"),
    ],
)
def test_a_refused_command_creates_nothing(tmp_path, arguments, message):
    assert message in koja("train", *arguments, cwd=tmp_path, code=2).stderr
    assert not list(tmp_path.iterdir())


def test_the_command_line_and_its_refusals_do_not_import_torch():
    script = (
        "import sys; from koja.cli import main; [main(a) for a in (['runs'], ['train', 'sead=1'])]; print(*sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "Did you mean seed?" in result.stderr
    assert "torch" not in result.stdout.split()


@pytest.mark.parametrize("program", [[ROOT / "train.py"], ["-m", "koja", "train"]], ids=["train.py", "-m koja"])
def test_python_prints_the_config(program):
    result = subprocess.run([sys.executable, *program, "seed=3", "--cfg", "job"], capture_output=True, check=True)
    assert yaml.safe_load(result.stdout) == compose("seed=3")


def compose_experiment(folder, text):
    (folder / "experiment").mkdir()
    (folder / "experiment" / "mine.yaml").write_text(f"# @package _global_\n{text}")
    return Request([parse("experiment=mine")], folder).compose()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_epoch: 7", "Did you mean max_epochs?"),
        ("ckpt_path: a.ckpt", "Use resume="),
        ("checkpoint: {every_tick: 7}", "Did you mean every_ticks?"),
        ("logger: {wandb: {group: mine}}", "Choose it with logger=wandb"),
        ("defaults: [override /callbacks: default]", "delete that line"),
    ],
)
def test_a_key_in_a_file_that_would_do_nothing_or_too_much_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        compose_experiment(tmp_path, text)


def test_a_file_may_have_keys_of_its_own(tmp_path):
    config = compose_experiment(tmp_path, "tags: [a]\nseeds: [3, 4]\nseed: ${seeds.1}")
    assert (config["tags"], config["seed"]) == (["a"], 4)


@pytest.mark.parametrize("target", ["broken_package.model.Net", "broken_module.Net"])
def test_an_import_that_fails_within_a_users_file_is_named_by_its_line(tmp_path, monkeypatch, target):
    (tmp_path / "broken_package").mkdir()
    for name in ("broken_package/model.py", "broken_module.py"):
        (tmp_path / name).write_text("import os\nimport timmm\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"No module named 'timmm'\. See .*mod(el|ule)\.py, line 2\.$"):
        check_stages(compose(f"model._target_={target}"))

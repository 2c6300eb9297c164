"""What koja says when a logger's package is missing."""

import shlex
import sys
import tomllib

import pytest
from support import ROOT, TOY, koja, limits

from koja.errors import InputError
from koja.storage import bucket
from koja.trackers import REQUIREMENTS, check_installed

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def advice(settings):
    with pytest.raises(InputError) as refusal:
        check_installed(settings)
    return shlex.split(str(refusal.value).splitlines()[-1])


def test_the_advice_is_the_extras_own_requirements():
    loggers = {name: requirements for name, requirements in EXTRAS.items() if name not in ("serve", "buckets", "onnx")}
    assert EXTRAS["buckets"] == [bucket.REQUIREMENT]
    assert {service: [requirement] for service, requirement in REQUIREMENTS.items()} == loggers


def test_training_is_refused_with_a_command_for_this_environment(run):
    arguments = "train", *TOY, "logger=[tensorboard,wandb,mlflow]", f"run_dir={run}"
    done = koja(*arguments, main=limits.without_wandb_and_mlflow, code=InputError.exit_code)
    command = shlex.split(done.stderr.splitlines()[-1])
    assert command == [sys.executable, "-m", "pip", "install", *EXTRAS["wandb"], *EXTRAS["mlflow"]]
    assert not run.exists()


@pytest.mark.parametrize(
    ("has_uv", "installer"),
    [(True, "uv pip install --python {0}"), (False, "{0} -m ensurepip && {0} -m pip install")],
)
def test_without_pip(has_uv, installer, tmp_path, monkeypatch):
    (tmp_path / "uv").touch(0o755 if has_uv else 0o644)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "executable", "/my env/python")
    for module in ("pip", "wandb"):
        monkeypatch.setitem(sys.modules, module, None)
    assert advice({"wandb": True}) == [*shlex.split(installer.format("'/my env/python'")), *EXTRAS["wandb"]]


def test_a_folder_of_logs_is_not_taken_for_the_package(tmp_path, monkeypatch):
    (tmp_path / "wandb").mkdir()
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert advice({"wandb": True})[-1:] == EXTRAS["wandb"]

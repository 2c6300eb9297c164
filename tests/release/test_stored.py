"""Runs that earlier versions stored. These folders are never made again: a new format adds one."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load
from support import koja as command
from support import metrics, summary, weights

import koja
from koja.recipes.names.data import PairedNames
from koja.runs.folder import FORMAT

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    return shutil.copytree(STORED / f"format-{request.param}", tmp_path / "stored")


def test_its_model_translates_as_it_did(stored):
    expected = json.loads((stored / "translations.json").read_text())
    assert koja.load(stored / "run").translate(list(expected), 25) == list(expected.values())
    assert json.loads(command("runs", stored, "--json").stdout)[0]["status"] == "finished"


def test_it_resumes_from_stage_1_to_the_same_model(stored, run):
    first = min((stored / "run" / "checkpoints").iterdir())
    command("train", f"resume={first}", f"data.path={stored / 'tables'}", f"run_dir={run}")
    # Not the same bytes: this may be another processor, or another torch.
    torch.testing.assert_close(load(weights(run)), load(weights(stored / "run")), rtol=0, atol=1e-3)
    assert [row["tick"] for row in metrics(run)] == [row["tick"] for row in metrics(stored / "run")]


def test_it_goes_on_with_a_larger_budget(stored):
    before = summary(stored / "run")["ticks"]
    command("train", f"resume={stored / 'run'}", f"data.path={stored / 'tables'}", "max_ticks=72")
    assert summary(stored / "run")["resumed_at"] == [before]
    assert summary(stored / "run")["ticks"] > before


def test_the_embedded_sample_has_not_changed_under_the_runs_trained_on_it():
    assert PairedNames().fingerprint() == "f0e545890a4ad75052d14a25077c45fd"

"""Code that says `import lightning` trains as the same code on `pytorch_lightning` does."""

import sys
from types import SimpleNamespace

import pytest
import pytorch_lightning
from support import TOY_CONF, assert_same_run, koja, weights

from koja.errors import InputError
from koja.runs.targets import locate
from koja.training.unified_package import adopt, adopt_class


def train(run, package, **options):
    koja(
        "train", "--config-dir", TOY_CONF, "data=ordinary", "model=toy_plain", "max_epochs=3", f"run_dir={run}",
        "model._target_=unified.Outer", "data.datamodule._target_=unified.Points",
        "+callbacks.own._target_=unified.Shrinks",
        f"+callbacks.stop={{_target_:{package}.callbacks.EarlyStopping,monitor:val/loss,mode:max,patience:100}}",
        f"trainer.profiler={{_target_:{package}.profilers.SimpleProfiler,dirpath:'{run.parent}',filename:{run.name}}}",
        f"+trainer.plugins=[{{_target_:{package}.plugins.DoublePrecision}}]", "trainer.precision=null",
        **options,
    )  # fmt: skip


def test_both_spellings_give_one_run(tmp_path):
    train(tmp_path / "old", "pytorch_lightning", env={"SPELLING": "old"})
    train(tmp_path / "new", "lightning.pytorch")
    assert_same_run(tmp_path / "new", tmp_path / "old")
    assert b'"F64"' in weights(tmp_path / "new")
    assert "training_step" in (tmp_path / "fit-new.txt").read_text()
    scores = koja("evaluate", tmp_path / "new", "--config-dir", TOY_CONF, env={"KOJA_TRUST": "unified,lightning"})
    assert "val/loss" in scores.stdout
    assert "GPU available" not in scores.stderr


def test_another_version_is_refused_only_if_it_is_used(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning", SimpleNamespace(__version__="2.1.0"))
    theirs = type("Callback", (), {"__module__": "lightning.pytorch.callbacks.callback"})
    with pytest.raises(InputError, match=f"(?s)Mine .* 2.1.0.*install .*lightning=={pytorch_lightning.__version__}"):
        adopt([type("Mine", (theirs,), {})()])
    assert adopt_class(pytorch_lightning.Callback) is pytorch_lightning.Callback


def test_without_the_package_the_error_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "needs_lightning.py").write_text("import lightning\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "lightning", None)
    with pytest.raises(InputError, match=f"Install lightning=={pytorch_lightning.__version__}"):
        locate("needs_lightning.Module", "model")

"""Train the same code under stock Lightning and under koja. An epoch has four steps, and a run has five epochs."""

import copy
import functools
import json
import os
import signal
import warnings

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.loggers.logger import DummyLogger
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from toy.trainer_habits import points

from koja import cli
from koja.config.compose import Request
from koja.config.overrides import parse
from koja.data import adapters
from koja.reports import pages
from koja.training import identity
from support import TOY_CONF, assert_same_run, koja

GROUPS = ("data=points", "model=stock")
TRUST = {"KOJA_TRUST": "toy"}
STOPS = ("1:1", "2:3")
"""Where runs are interrupted by default, as epoch:batch_idx. One is inside an epoch, and one at an epoch's end."""


def target(thing):
    return f"{thing.__module__}.{thing.__name__}"


def command(run, model, callback=None, *overrides):
    callbacks = [] if callback is None else [f"+callbacks.case._target_={target(callback)}"]
    chosen = [*GROUPS, f"model._target_={target(model)}", *callbacks]
    return ["train", "--config-dir", str(TOY_CONF), *chosen, *overrides, f"run_dir={run}"]


def in_one_process(*starts, **options):
    """Run triples of a command, where to stop it and its exit code in turn, without the slow parts of a start."""
    return koja(json.dumps([starts, _composed()]), main=_run_in_turn, env=TRUST, **options)


@functools.cache
def _composed():
    return Request([*map(parse, GROUPS)], TOY_CONF).compose_groups()


def _run_in_turn(arguments):
    starts, composed = json.loads(arguments[0])
    # These four take more than half of a tiny run's time, and have tests of their own.
    Request.compose_groups = lambda request: copy.deepcopy(composed)
    adapters.check_repeats_thoroughly = pages.write_run_report = lambda *_: None
    identity._follow_imports = lambda config: ({}, set())
    for words, stop, code in starts:
        os.environ["STOP_AT"] = stop or ""
        assert (found := cli.main(words)) == code, f"{words} ended with {found}, not {code}"
    return 0


def interrupted(words, stops):
    return [*((words, stop, 128 + signal.SIGTERM) for stop in stops), (words, None, 0)]


def stock_trainer(folder, callback=None, **settings):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 5,
        "logger": DummyLogger(),
        "log_every_n_steps": 1,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**defaults | settings, default_root_dir=folder, callbacks=callback and callback())


def train_stock(folder, model, callback=None, **settings):
    trainer = stock_trainer(folder, callback, **settings)
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(model(), DataLoader(points(32, 0), 8), DataLoader(points(16, 1), 8))
    return trainer


def assert_stock_weights(run, trainer):
    expected = trainer.lightning_module.state_dict()
    for name in [name.removesuffix("_mask") for name in expected if name.endswith("_mask")]:
        expected[name] = expected.pop(f"{name}_orig") * expected.pop(f"{name}_mask")
    torch.testing.assert_close(load_file(run / "model" / "model.safetensors"), dict(expected), rtol=0, atol=1e-5)


def compare(folder, model, callback=None, *overrides, stops=STOPS, same_log=True, **settings):
    """Assert that koja gives stock's weights, and the same bytes if it is interrupted. Return stock's Trainer.

    The runs are left in `folder`, as "whole" and "broken", beside their "stderr". `settings` are Trainer arguments.
    """
    keys = [*overrides, *(f"++trainer.{key}={value}" for key, value in settings.items())]
    whole, broken = (command(folder / name, model, callback, *keys) for name in ("whole", "broken"))
    (folder / "stderr").write_text(in_one_process((whole, None, 0), *interrupted(broken, stops)).stderr)
    trainer = train_stock(folder, model, callback, **settings)
    assert_stock_weights(folder / "whole", trainer)
    if same_log:
        assert_same_run(folder / "broken", folder / "whole")
    else:
        assert_stock_weights(folder / "broken", trainer)
    return trainer


def refusals(*commands, **options):
    """Return the error with which koja refuses each command."""
    stderr = in_one_process(*((words, None, 2) for words in commands), **options).stderr
    errors = stderr.split("Error: ")[1:]
    assert len(errors) == len(commands), stderr
    return errors

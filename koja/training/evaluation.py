"""`koja evaluate`: a stored model's metrics on its own held-out records, or on other data."""

from collections.abc import Sequence
from inspect import signature
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities.model_helpers import is_overridden

from koja.config.overrides import SPLIT_KEYS, Override, apply
from koja.config.schema import check_settings
from koja.distributed.ranks import Ranks
from koja.errors import InputError
from koja.runs.folder import find_run
from koja.runs.model import load_with_blueprint
from koja.runs.targets import check_trust
from koja.system.display import expand
from koja.training.stages import Stage, check_stages, open_stage
from koja.training.step.metrics import Recorder
from koja.training.step.micro_batches import MicroBatchRunner
from koja.training.trainer import make_trainer, quieten_lightning


def evaluate(
    name: str, data_path: Path | None = None, overrides: Sequence[Override] = (), out: Path | None = None
) -> dict[str, Any]:
    """A module may define `evaluate(data, is_training_data[, folder])`; otherwise its test or validation loop runs."""
    quieten_lightning()
    run = find_run(name)
    summary, config = run.summary(), run.config()
    check_settings(config)
    check_trust(config, run.config_file)
    if data_path is not None:  # splits that were named one by one would win over it
        config["data"] |= {name: None for name in config["data"] if f"data.{name}" in SPLIT_KEYS}
    for override in overrides:
        if not override.key.startswith("data."):
            raise InputError(f"evaluate takes only data.* keys, not {override.key}.")
        apply(config, override)
    check_stages(config)
    network, blueprint = load_with_blueprint(run.path)
    if data_path is not None:
        config["data"]["path"] = str(expand(data_path).absolute())
    stage = open_stage("main", config, summary["pins"] if data_path is None else {})
    try:
        is_other_test = data_path is not None and stage.data.has_test_split()
        is_training_data = not is_other_test and stage.data.fingerprint() == summary["fingerprints"]["main"]
    except InputError:
        if data_path is None:
            raise
        is_training_data = False  # a fault in the split that is scored is raised when it is read
    if data_path is None and not overrides and not is_training_data:
        raise InputError(f"The data has changed since {run.path} was trained. Name the data to use with --data.")
    module = stage.wrap(network, blueprint).eval()
    if (own := getattr(module, "evaluate", None)) is None:
        return _validate(module, stage)
    folder = run.path / "evaluation" if out is None else expand(out).absolute()
    return own(stage.data, is_training_data, **{"folder": folder} if "folder" in signature(own).parameters else {})


class _Collect(Callback):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.values: dict[str, float] = {}

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.values = self.recorder.collect(validation=True)

    def on_test_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_validation_end(trainer, module)


def _validate(module: LightningModule, stage: Stage) -> dict[str, float]:
    can_test = is_overridden("test_step", module) and len(stage.data.test_batches())
    if not can_test and not (is_overridden("validation_step", module) and len(stage.data.validation_batches())):
        raise InputError("This recipe has nothing to evaluate: it needs validation_batches and a validation_step.")
    runner = MicroBatchRunner(Ranks(), seed=stage.config["seed"], bitwise=False, locate=stage.locate)
    runner.recorder.attach(module)
    collect = _Collect(runner.recorder)
    settings = {"accelerator": "cpu", "devices": 1, "enable_model_summary": False}
    config = {**stage.config, "trainer": settings, "callbacks": {}}
    trainer = make_trainer(config, stage, runner, [collect])
    (trainer.test if can_test else trainer.validate)(module, datamodule=stage.data, verbose=False)
    return collect.values

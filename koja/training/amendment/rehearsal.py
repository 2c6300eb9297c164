"""Takes a model through the start of training and of each epoch so far, to see which values a config gives it."""

import copy
import logging
import math
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Trainer
from pytorch_lightning.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from koja.config.stages import Config
from koja.distributed.blocks import local_shard
from koja.distributed.ranks import Ranks
from koja.errors import InputError
from koja.runs.checkpoint_format import Content, epochs_begun, scheduler_states
from koja.seeding import reseed
from koja.training.callbacks.intervals import SegmentEnded
from koja.training.callbacks.lr_schedulers import SchedulerCallback
from koja.training.hooks import call_hook, has_user_hook, user_callbacks
from koja.training.logger import RunLogger
from koja.training.loop.fit_loop import StageLoop
from koja.training.stage import Model, Stage
from koja.training.state.attributes import UndeclaredState, callback_labels
from koja.training.state.encoding import Node
from koja.training.state.keeper import users_packages
from koja.training.state.lightning_callbacks import CallbackPreparation
from koja.training.step.micro_batches import MicroBatchRunner
from koja.training.trainer import make_trainer

log = logging.getLogger(__name__)
Groups = list[dict[str, Any]]


@dataclass
class Rehearsed:
    """What a config gives a run at the checkpoint's place, as far as that follows without training."""

    optimizers: list[tuple[str, list[list[str]]]]
    """Each optimiser's class, and the names of the weights in its groups."""
    first_groups: list[Groups]
    groups: list[Groups]
    """The settings of each optimiser's groups, once the schedulers have been stepped."""
    schedulers: list[tuple[str, int | None, dict[str, Any]]]
    """Each scheduler's class, the number of its optimiser, and its state."""
    callback_states: dict[str, Any]
    callback_labels: dict[str, str]
    """For each callback's name, the label under which its attributes are saved."""
    first_attributes: dict[str, Node]
    attributes: dict[str, Node]
    """The attributes once the epochs' hooks have run. These have seen weights that were never trained."""
    buffers: dict[str, Any]


def rehearse(config: Config, stage: Stage, model: Model, ranks: Ranks, saved: Content, *, is_new: bool) -> Rehearsed:
    """All ranks must call this. Hooks get a temporary folder, so whatever they write is gone afterwards."""
    with TemporaryDirectory(prefix="koja-rehearsal-") as folder:
        quiet = {"num_sanity_val_steps": 0, "enable_model_summary": False, "profiler": None}
        config = config | {"run_dir": folder, "trainer": config["trainer"] | quiet}
        runner = MicroBatchRunner(config, stage, ranks, model.module)
        runner.metrics.attach(model.module)
        callbacks = [CallbackPreparation(), *[SchedulerCallback(stage)] * is_new]
        trainer = make_trainer(config, runner, callbacks, RunLogger(Path(folder), runner.metrics.log_from_logger))
        trainer.fit_loop = loop = _Rehearsal(trainer, runner, users_packages(config), saved)
        reseed(stage.seed, "fit")
        try:
            trainer.fit(model.module, datamodule=stage.data)
        except SegmentEnded:
            pass
        except MisconfigurationException as error:
            raise InputError(f"Lightning refuses this set-up: {error}") from error
        return loop.rehearsed


class _Rehearsal(StageLoop):
    def __init__(self, trainer: Trainer, runner: MicroBatchRunner, packages: Collection[str], saved: Content) -> None:
        super().__init__(trainer, runner)
        self._packages, self._saved = packages, saved

    def run(self) -> None:
        trainer, module = self.trainer, self.trainer.lightning_module
        self.setup_data()
        callbacks, weights = user_callbacks(trainer), {weight: name for name, weight in module.named_parameters()}
        attributes = UndeclaredState(trainer, callbacks, self._packages, self.runner.ranks)
        reseed(self.stage.seed, "start", device=module.device)
        call_hook(trainer, "on_train_start")
        attributes.mark_started()
        first_attributes, self._first_groups = attributes.nodes(), _settings(trainer)
        parameters = dict(module.named_parameters(remove_duplicate=False))
        buffers = {
            name: local_shard(value).to("cpu", copy=True) if isinstance(value, Tensor) else value
            for name, value in module.state_dict().items()
            if name not in parameters
        }
        with warnings.catch_warnings(action="ignore"):  # torch would warn that the optimiser has not stepped.
            self._go_to_the_checkpoint()
        configured = {id(callback): name for name, callback in trainer.configured_callbacks.items()}  # type: ignore[attr-defined]
        self.rehearsed = Rehearsed(
            optimizers=[
                (type(own).__name__, [[weights.get(weight, "") for weight in g["params"]] for g in own.param_groups])
                for own in trainer.optimizers
            ],
            first_groups=self._first_groups,
            groups=_settings(trainer),
            schedulers=[_describe(config.scheduler, trainer) for config in trainer.lr_scheduler_configs],
            callback_states={own.state_key: copy.deepcopy(own.state_dict()) for own in callbacks},
            callback_labels={
                configured.get(id(callback), callback.state_key): label
                for label, callback in callback_labels(callbacks).items()
            },
            first_attributes=first_attributes,
            attributes=attributes.nodes(),
            buffers=buffers,
        )
        raise SegmentEnded  # This leaves Lightning's fit without its end hooks.

    def _go_to_the_checkpoint(self) -> None:
        """Step the schedulers, and start each epoch, whose hooks may add parameter groups or replace a scheduler."""
        trainer, schedule, last_step = self.trainer, self.stage.schedule, self.stage.step
        has_hooks, step = has_user_hook(trainer, "on_train_epoch_start"), 0
        for epoch in range(epochs_begun(self._saved) if has_hooks else 0):
            first_step = min(max(step, schedule.first_step_of(epoch)), last_step)
            self._step_schedulers(range(step, step := first_step), range(max(0, epoch - 1), epoch))
            try:
                reseed(self.stage.seed, "epoch start", epoch, device=trainer.lightning_module.device)
                call_hook(trainer, "on_train_epoch_start")
            except Exception as error:  # The hook may read what only training provides.
                log.warning(
                    "on_train_epoch_start cannot run without training (%s: %s). What it has derived from an amended "
                    "key stays as it is, until it runs again.",
                    type(error).__name__,
                    error,
                )
                break
            for known, groups in zip(self._first_groups, _settings(trainer), strict=False):
                known += groups[len(known) :]
        self._step_schedulers(range(step, last_step), range(trainer.current_epoch, schedule.epoch_of(last_step)))
        if not trainer.lightning_module.automatic_optimization:  # Only the module knows when it steps them.
            for config, saved in zip(trainer.lr_scheduler_configs, scheduler_states(self._saved), strict=False):
                _step(config, saved.get("last_epoch", 0))

    def _step_schedulers(self, steps: range, epochs: range) -> None:
        self.epoch_progress.increment_by(len(epochs))
        if self.trainer.lightning_module.automatic_optimization:
            self.epoch_loop.automatic_optimization.optim_progress.optimizer.step.increment_by(len(steps))
            for config in self.trainer.lr_scheduler_configs:
                passed = steps if config.interval == "step" else epochs
                _step(config, len(passed) and passed.stop // config.frequency - passed.start // config.frequency)


def _step(config: LRSchedulerConfig, times: int) -> None:
    if not config.reduce_on_plateau and isinstance(scheduler := config.scheduler, LRScheduler):
        for _ in range(min(times, getattr(scheduler, "total_steps", math.inf) - scheduler.last_epoch)):  # type: ignore[arg-type]
            scheduler.step()


def _settings(trainer: Trainer) -> list[Groups]:
    return [
        [{name: copy.copy(value) for name, value in group.items() if name != "params"} for group in own.param_groups]
        for own in trainer.optimizers
    ]


def _describe(scheduler: Any, trainer: Trainer) -> tuple[str, int | None, dict[str, Any]]:
    owner = next((number for number, own in enumerate(trainer.optimizers) if own is scheduler.optimizer), None)
    return type(scheduler).__name__, owner, scheduler.state_dict()

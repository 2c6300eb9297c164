"""Makes Lightning's Trainer from the `trainer` keys, and leaves writing checkpoints and starting ranks to koja."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.trainer.states import TrainerFn
from pytorch_lightning.utilities.exceptions import _TunerExitException
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from koja.config.stages import Config
from koja.distributed.ranks import Ranks
from koja.errors import InputError
from koja.runs import checkpoint_format
from koja.runs.places import on_disk
from koja.runs.targets import build, check_arguments
from koja.system.devices import ask_the_driver, cuda_trouble
from koja.system.signals import Stopped
from koja.training.callbacks.intervals import SegmentEnded
from koja.training.loop.evaluation_loop import EvaluationLoop
from koja.training.recovery.watch import Troubled
from koja.training.stage import Stage
from koja.training.state.lightning_callbacks import refuse_replaced
from koja.training.step.micro_batches import MicroBatchRunner
from koja.training.step.strategy import DistributedStepping, SingleStepping
from koja.training.unified_package import adopt, adopt_model_callbacks

Revise = Callable[[checkpoint_format.Content], None]
_HANDLED_BY_KOJA = (
    "accelerator", "devices", "num_nodes", "strategy", "tf32", "max_time", "enable_progress_bar", "limit_val_batches",
    "check_val_every_n_epoch", "log_every_n_steps", "max_steps",
)  # fmt: skip


class _KojaTrainer(Trainer):
    """Answers with koja's budget and logged values."""

    runner: MicroBatchRunner
    configured_callbacks: dict[str, Callback]
    """The callbacks of the config, by their names in it."""
    _pause: BaseException | None = None
    _setting_up = ExitStack()
    """This guards the hooks that Lightning calls before the loops begin."""

    def fit(self, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as self._setting_up:
            self._setting_up.enter_context(self.strategy.guarding())  # type: ignore[attr-defined]
            super().fit(*args, **kwargs)
        if self._pause is not None:
            raise self._pause

    def _run_stage(self) -> Any:
        """Keep a stop after a save from counting as a failure. Lightning then calls teardown, not on_exception."""
        self._setting_up.close()
        try:
            return super()._run_stage()
        except (Stopped, SegmentEnded, Troubled) as pause:
            self._pause = pause
            raise _TunerExitException from None

    def _run_sanity_check(self) -> None:
        super()._run_sanity_check()
        self.runner.metrics.visible.clear()

    @property
    def estimated_stepping_batches(self) -> int:
        if self.state.fn == TrainerFn.FITTING:
            self.fit_loop.setup_data()  # Lightning's does too, and modules go on to use `train_dataloader`.
        return self.runner.stage.steps

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        return self.runner.metrics.visible.refreshed()

    logged_metrics = callback_metrics

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        return {
            name: float(value) for name, value in self.callback_metrics.items() if name in self.runner.metrics.on_bar
        }


def quieten_lightning() -> None:
    ask_the_driver()
    for name in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("callbacks", "profilers"):  # These speak only if the user has asked for it.
        logging.getLogger(f"pytorch_lightning.{name}").setLevel(logging.INFO)
    # These warn of what koja does on purpose: frozen parts, ranks without validation batches, stateless loaders.
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*was called before the ``update`` method")
    warnings.filterwarnings("ignore", module=r"pytorch_lightning\.utilities\._pytree")


def accelerator_of(settings: Config) -> str:
    chosen = settings["accelerator"]
    if chosen == "cpu":
        return "cpu"
    trouble = cuda_trouble()
    present = "cuda" if trouble is None else "mps" if torch.backends.mps.is_available() else "cpu"
    if chosen != "auto" and (present == "cpu" or chosen not in ("gpu", present)):
        cause = trouble if chosen != "mps" and torch.cuda.device_count() else "torch finds no such device here"
        raise InputError(f"trainer.accelerator={chosen}, but {cause}.")
    return present


def device_indices(settings: Config) -> list[int]:
    """Return the index of a device for each rank of this node."""
    devices, accelerator = settings["devices"], accelerator_of(settings)
    present = torch.cuda.device_count() if accelerator == "cuda" else 1
    indices = devices if isinstance(devices, list) else list(range(present if devices in ("auto", -1) else devices))
    if accelerator != "cpu" and max(indices) >= present:
        raise InputError(f"trainer.devices={devices}, but this machine has {present} such device(s).")
    return indices


def choose_device(settings: Config, ranks: Ranks) -> torch.device:
    accelerator = accelerator_of(settings)
    if accelerator != "cuda":
        return torch.device(accelerator)
    indices = device_indices(settings)
    # A launcher may show each rank all of its node's GPUs, or only its own.
    sees_all = len(indices) == ranks.local_size
    if isinstance(settings["devices"], list) and not sees_all and torch.cuda.device_count() > 1:
        raise InputError(f"trainer.devices={indices}, but the launcher has started {ranks.local_size} rank(s) here.")
    index = indices[ranks.local_rank] if sees_all else ranks.local_rank % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def build_callbacks(config: Config) -> list[Callback]:
    return [*_build_named_callbacks(config).values()]


def _build_named_callbacks(config: Config) -> dict[str, Callback]:
    return {name: callback for name, callback in adopt(build(config["callbacks"], "callbacks")).items() if callback}


def make_trainer(
    config: Config,
    runner: MicroBatchRunner,
    callbacks: Sequence[Callback] = (),
    logger: Logger | bool = False,
    revise: Revise | None = None,
) -> Trainer:
    """`revise` may change the content of a checkpoint before the trainer restores it."""
    settings, stage, ranks = config["trainer"], runner.stage, runner.ranks
    passed: dict[str, Any] = {key: value for key, value in settings.items() if key not in _HANDLED_BY_KOJA}
    check_arguments({"_target_": "pytorch_lightning.Trainer", **passed}, "trainer")
    device = choose_device(settings, ranks)
    passed["deterministic"] = _choose_kernels(config, device)
    validates = has_validation(settings, stage)
    if not validates:  # Every data module of koja's has the method, whether or not it has records for it.
        warnings.filterwarnings("ignore", message="You passed in a `val_dataloader`")
    if stage.data.run_context.max_steps is not None and not runner.module.automatic_optimization:
        raise InputError("Under manual optimisation, trainer.max_steps would count each optimiser. Use max_ticks.")
    strategy = _make_strategy(runner, device, _CheckpointReader(revise, runner))
    strategy.runner = runner
    if runner.is_sharded:
        from koja.training.fsdp.strategy import UnshardCallback

        callbacks = [UnshardCallback(), *callbacks]
    refuse_replaced((given := _build_named_callbacks(config)).values())
    try:
        trainer = _KojaTrainer(
            **adopt(build(passed, "trainer")),
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            strategy=strategy,
            callbacks=[*callbacks, *given.values()],
            limit_val_batches=1.0 if validates else 0,  # The data module applies any other limit, over all ranks.
            **budget_arguments(stage),
            log_every_n_steps=1,  # koja's logger takes every value, and the run's interval picks the rows.
            use_distributed_sampler=False,
            logger=logger,
            enable_checkpointing=False,
            enable_progress_bar=False,
            default_root_dir=config["run_dir"] and on_disk(config["run_dir"]),
        )
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"Lightning refuses the trainer settings: {error}") from error
    trainer.configured_callbacks = given
    adopt_model_callbacks(trainer)
    if validates and settings.get("limit_val_batches") is not None:
        trainer.limit_val_batches = settings["limit_val_batches"]  # This is only for hooks to read.
    if ranks.size > 1:
        strategy.parallel_devices = [device] * ranks.local_size
    # Lightning's SIGTERM handler runs a collective from inside the signal, which can hang every rank.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.runner, epoch_loop = runner, trainer.fit_loop.epoch_loop
    trainer.fit_loop.max_batches = stage.schedule.steps_per_epoch or math.inf
    epoch_loop.val_loop = EvaluationLoop(epoch_loop.val_loop, runner)
    trainer.validate_loop = EvaluationLoop(trainer.validate_loop, runner)
    trainer.test_loop = EvaluationLoop(trainer.test_loop, runner)
    return trainer


def has_validation(settings: Config, stage: Stage) -> bool:
    return len(stage.data.validation_batches()) > 0 and settings.get("limit_val_batches") != 0


def budget_arguments(stage: Stage) -> dict[str, Any]:
    """Give the budget as Lightning's `max_epochs` and `max_steps`. The latter is -1 if it was typed in whole epochs."""
    if (schedule := stage.schedule).steps_per_epoch is None:
        return {"max_epochs": -1, "max_steps": stage.steps}
    epochs, typed = schedule.epoch_of(stage.steps - 1) + 1, stage.data.run_context.max_epochs
    is_whole = typed == epochs and schedule.first_step_of(epochs) == stage.steps
    return {"max_epochs": epochs, "max_steps": -1 if is_whole else stage.steps}


def _choose_kernels(config: Config, device: torch.device) -> Any:
    """Set torch's choice of kernels, and return the value for Lightning's `deterministic`."""
    settings = config["trainer"]
    if device.type == "cuda" and settings.get("tf32") is not None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = settings["tf32"]
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    ask_the_driver()
    if settings.get("deterministic") is not None:
        return settings["deterministic"]
    if device.type == "cuda":
        return config["bitwise"] or None
    # Otherwise threads add the gradient of `x[indices]` in whatever order they arrive.
    return "warn" if device.type == "cpu" and (config["threads"] or 1) > 1 else None


def _make_strategy(runner: MicroBatchRunner, device: torch.device, checkpoint_io: TorchCheckpointIO) -> Any:
    if runner.ranks.size == 1:
        alone: Any = SingleStepping(device, checkpoint_io=checkpoint_io)
        alone.cluster_environment = _StartedRanks(runner.ranks)  # Lightning would refuse some of Slurm's settings.
        return alone
    kind = DistributedStepping
    if runner.is_sharded:
        from koja.training.fsdp.strategy import ShardedStepping

        kind = ShardedStepping
    return kind(cluster_environment=_StartedRanks(runner.ranks), checkpoint_io=checkpoint_io)


class _CheckpointReader(TorchCheckpointIO):
    def __init__(self, revise: Revise | None, runner: MicroBatchRunner) -> None:
        super().__init__()
        self._revise, self._runner = revise, runner

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        # Under FSDP, the strategy reads this rank's slices of the optimiser's state once it has cut the weights.
        is_sharded = self._runner.is_sharded
        parts: checkpoint_format.Wanted = "weights" if is_sharded else "all"
        content = checkpoint_format.read(Path(path), mmap=is_sharded, parts=parts, into=self._runner.module.state_dict)
        if self._revise is not None and checkpoint_format.is_kojas(content):
            self._revise(content)
        return content


class _StartedRanks(LightningEnvironment):
    """Tells Lightning that the ranks exist, so that it neither starts processes nor requeues jobs."""

    creates_processes_externally = True

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    def world_size(self) -> int:
        return self.ranks.size

    def global_rank(self) -> int:
        return self.ranks.rank

    def local_rank(self) -> int:
        return self.ranks.local_rank

    def node_rank(self) -> int:
        return self.ranks.rank // self.ranks.local_size

    def teardown(self) -> None:
        pass

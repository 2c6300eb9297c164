"""Gathers the state that Lightning's checkpoint lacks, and puts it back once the start hooks have run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.utils import prune

from koja.config.stages import Config
from koja.distributed.blocks import local_shard
from koja.errors import InputError
from koja.runs.checkpoint_format import TrainingState, fold_masks
from koja.runs.trust import foreign_packages
from koja.training.checks import EXPORT_ADVICE
from koja.training.hooks import has_user_hook, user_callbacks
from koja.training.state import lightning_callbacks
from koja.training.state.attributes import UndeclaredState, describe
from koja.training.state.data_changes import DataChanges
from koja.training.state.optimizers import OptimizerState
from koja.training.state.streams import capture_place, stored_block, stream_of
from koja.training.step.micro_batches import MicroBatchRunner


def users_packages(config: Config) -> set[str]:
    return foreign_packages(config) - {"torch", "pytorch_lightning", "lightning", "transformers"}


class StateKeeper(Callback):
    """Start hooks run on every start, so that they can open files and register hooks. On resume, this undoes the rest.

    Args:
        saved: The state that the checkpoint holds. It is None in a new run, and in one stored by koja 0.1.
        left_out: This names the frozen pretrained weights that the checkpoint does not hold.
    """

    def __init__(
        self,
        config: Config,
        runner: MicroBatchRunner,
        saved: TrainingState | None,
        left_out: Callable[[], set[str]],
        *,
        has_new_budget: bool,
    ) -> None:
        self.config, self.runner, self.saved, self.has_new_budget = config, runner, saved, has_new_budget
        self._left_out = left_out
        self.depends_on_validation = saved is not None and saved["depends_on_validation"]
        self.validates_every_epoch = saved is not None and saved["validates_every_epoch"]
        self._weights: dict[str, Tensor] = {}

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.trainer, self.module = trainer, module
        self._pruned_from_the_start = lightning_callbacks.pruned_tensors(module).keys()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        callbacks = user_callbacks(trainer)
        self._packages = users_packages(self.config)
        self.attributes = UndeclaredState(trainer, callbacks, self._packages, self.runner.ranks)
        self.optimizers = OptimizerState(trainer)
        self._names = self._tensor_names()
        self.runner.watch_first_pass = self._refusing_carried_state
        if self.saved is not None and has_user_hook(trainer, "on_fit_start", "on_train_start"):
            self._weights = {name: tensor.to("cpu", copy=True) for name, tensor in self._tensors().items()}

    def regroup_optimizers(self) -> None:
        if self.saved is not None:
            self.optimizers.regroup(self.saved["replaced"], self.saved["groups"])

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Wrap on_train_start in this."""
        with self.optimizers.starting(is_resumed=self.saved is not None):
            yield
        self.attributes.mark_started()
        self.data = DataChanges(self.runner.stage.data, self.module, self._packages)
        self.runner.follow_module()
        if (saved := self.saved) is not None:
            for name, tensor in self._tensors().items():
                if name in self._weights:
                    tensor.copy_(self._weights.pop(name))
            lightning_callbacks.prune_again(self.module, saved["pruned"])
            self.attributes.restore(saved["attributes"], has_new_budget=self.has_new_budget)
            self.data.restore(saved["data_changes"])
            if "stream" in saved and (stream := stream_of(self.runner.stage.data)) is not None:
                stream.trained = [stored_block(saved["stream"])]
            self.runner.metrics.load_state(saved["metrics"])
            for place, gradient in saved["gradients"].items():
                self.runner.parameters[place].grad = gradient.to(self.module.device, copy=True)
            self.trainer.should_stop = saved["should_stop"]
            self.saved = None  # It may be large.
        lightning_callbacks.restart_weight_averaging(self.trainer)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """Wrap a validation in this, to learn whether its hooks act on the training."""
        if self.depends_on_validation:
            yield
            return
        rates, has_gradients = self.optimizers.rates(), self.runner.keeps_gradients and bool(self._gradients())
        with self.attributes.watching() as changed:
            yield
        self.depends_on_validation |= (
            bool(changed) or has_gradients or rates != self.optimizers.rates() or self.trainer.should_stop
        )

    def capture(self) -> TrainingState:
        """Return the state for a checkpoint, and refuse what cannot be saved. All ranks must call this."""
        self._refuse_new_layers()
        self.optimizers.refuse_new_ones()
        pruned = self._pruned_in_training()
        state = TrainingState(
            attributes=self.attributes.capture(),
            data_changes=self.data.capture(),
            replaced=self.optimizers.replaced_weights(),
            metrics=self.runner.metrics.state(),
            groups=self.optimizers.groups(),
            gradients=self._gradients() if self.runner.keeps_gradients else {},
            pruned={
                path: (getattr(layer, f"{name}_orig").detach(), getattr(layer, f"{name}_mask"))
                for path, (layer, name) in pruned.items()
            },
            should_stop=self.trainer.should_stop and not self.trainer.fit_loop._can_stop_early,
            validates_every_epoch=self.validates_every_epoch,
            depends_on_validation=self.depends_on_validation or self.runner.metrics.visible.has_shown_validation,
        )
        if (stream := stream_of(self.runner.stage.data)) is not None:
            state["stream"] = capture_place(stream)
        return state

    def fold_masks(self, checkpoint: dict[str, Any]) -> None:
        """Store pruned tensors under their plain names, which are the ones that a newly built module has."""
        fold_masks(checkpoint, self._pruned_in_training())

    def make_pruning_permanent(self) -> None:
        for layer, name in self._pruned_in_training().values():
            prune.remove(layer, name)

    @contextmanager
    def _refusing_carried_state(self) -> Iterator[None]:
        stage = self.runner.stage
        if not self.runner.bitwise or stage.count_micro_batches(stage.step) == 1:
            yield
            return
        with self.attributes.watching() as changed:
            yield
        if changed:
            raise InputError(
                f"bitwise=true is refused: {describe(min(changed))} changes from one micro-batch to the next, so it "
                "would depend on how the ranks share them. Change it in on_train_batch_start, draw from the global "
                "generators, or use a buffer with a merged_buffers rule. If training never reads it, list it in the "
                "class's transient_attributes."
            )

    def _refuse_new_layers(self) -> None:
        if changed := self._names ^ self._tensor_names():
            raise InputError(f"{min(changed)} was added or removed during training. {EXPORT_ADVICE}")

    def _tensor_names(self) -> set[str]:
        pruned = self._pruned_in_training()
        masked = {f"{name}_{part}" for name in pruned for part in ("orig", "mask")}
        return self.module.state_dict().keys() - masked | pruned.keys()

    def _pruned_in_training(self) -> dict[str, Any]:
        pruned = lightning_callbacks.pruned_tensors(self.module)
        return {path: place for path, place in pruned.items() if path not in self._pruned_from_the_start}

    def _tensors(self) -> dict[str, Tensor]:
        frozen, state = self._left_out(), self.module.state_dict()
        return {
            name: local_shard(value)
            for name, value in state.items()
            if isinstance(value, Tensor) and name not in frozen
        }

    def _gradients(self) -> dict[int, Tensor]:
        return {place: weight.grad for place, weight in enumerate(self.runner.parameters) if weight.grad is not None}

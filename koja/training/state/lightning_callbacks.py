"""What Lightning's own callbacks need from koja: a refusal if koja does their job, or help to resume exactly."""

from collections.abc import Iterable
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer, callbacks
from pytorch_lightning.callbacks.spike import SpikeDetection
from torch import Tensor, nn
from torch.nn.utils import prune

from koja.errors import InputError

_REPLACED = {
    callbacks.Checkpoint: "the checkpoint.* keys, and the module's main_metric",
    callbacks.Timer: "trainer.max_time",
    callbacks.ProgressBar: "trainer.enable_progress_bar",
    callbacks.GradientAccumulationScheduler: "data.batch_size, which data.micro_batch_size cuts into micro-batches",
    callbacks.BatchSizeFinder: "data.micro_batch_size",
    callbacks.LearningRateFinder: "a sweep over the rate, such as -m 'model.lr=tag(log,interval(1e-5,1e-1))'",
}
_SAVED_BY_THE_CALLBACK = {
    callbacks.StochasticWeightAveraging: (
        "_average_model", "_swa_scheduler", "_scheduler_state", "_initialized", "_swa_lrs", "_swa_epoch_start",
        "_max_epochs", "n_averaged", "_init_n_averaged", "momenta",
    ),
    callbacks.WeightAveraging: ("_average_model",),
    callbacks.BaseFinetuning: ("_internal_optimizer_metadata", "_restarting"),
    callbacks.LearningRateMonitor: ("lrs",),
    callbacks.ThroughputMonitor: ("_throughputs", "_t0s", "_lengths", "_samples", "_batches"),
    SpikeDetection: ("exclude_batches_path",),
}  # fmt: skip


class CallbackPreparation(Callback):
    """Looks over all callbacks, with those from `configure_callbacks`, before koja follows their attributes."""

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        given = trainer.callbacks  # type: ignore[attr-defined]
        # If it stayed, OnExceptionCheckpoint would write a file on being refused.
        trainer.callbacks = [callback for callback in given if not is_replaced(callback)]  # type: ignore[attr-defined]
        refuse_replaced(given)
        for callback in given:
            if isinstance(callback, SpikeDetection):  # It fails to load its own state. Its attributes are saved anyway.
                vars(callback)["state_dict"] = dict

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if trainer.max_epochs == -1 and _averages_only_epochs(callback):
                raise InputError(
                    f"This {type(callback).__name__} averages the weights of epochs, but this data has no epochs. "
                    "Use EMAWeightAveraging with update_every_n_steps."
                )
            # ModelPruning files these under each layer's `id`, which is another one in the next process.
            if isinstance(callback, callbacks.ModelPruning) and callback._original_layers:
                callback._original_layers = dict(enumerate(callback._original_layers.values()))


def _averages_only_epochs(callback: Callback) -> bool:
    if isinstance(callback, callbacks.EMAWeightAveraging):
        return callback.update_every_n_steps <= 0
    return isinstance(callback, callbacks.StochasticWeightAveraging)


def is_replaced(callback: Callback) -> bool:
    return isinstance(callback, tuple(_REPLACED))


def refuse_replaced(given: Iterable[Callback]) -> None:
    for callback in given:
        for kind, instead in _REPLACED.items():
            if isinstance(callback, kind):
                raise InputError(
                    f"koja does the job of {type(callback).__name__} itself. Remove it, and use {instead}."
                )


def attributes_saved_elsewhere(owner: Any) -> list[str]:
    """Name the attributes of a callback or a layer that are restored by other means, or need not be."""
    if isinstance(owner, nn.Module):  # A pruned tensor is computed anew in each forward pass.
        return [
            hook._tensor_name for hook in owner._forward_pre_hooks.values() if isinstance(hook, prune.BasePruningMethod)
        ]
    return [name for kind, names in _SAVED_BY_THE_CALLBACK.items() if isinstance(owner, kind) for name in names]


def restart_weight_averaging(trainer: Trainer) -> None:
    """Put back the scheduler of StochasticWeightAveraging, which on its own it does only when an epoch starts."""
    progress = trainer.fit_loop.epoch_progress.current
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, callbacks.StochasticWeightAveraging) and callback._scheduler_state is not None:
            groups = [dict(group) for group in trainer.optimizers[0].param_groups]
            if callback.swa_start > callback._latest_update_epoch:  # Its start is a share of a budget that has grown.
                callback._swa_epoch_start = callback._latest_update_epoch + 1
            # In an epoch that it has averaged already, the hook only sets itself up.
            epoch, progress.completed = progress.completed, callback._latest_update_epoch
            callbacks.StochasticWeightAveraging.on_train_epoch_start(callback, trainer, trainer.lightning_module)
            progress.completed = epoch
            for group, restored in zip(trainer.optimizers[0].param_groups, groups, strict=True):
                group.update(restored)


def restart_lottery_ticket(trainer: Trainer) -> None:
    """Have pruned weights share memory with ModelPruning's copy again, as they do on a CPU once it has reset them."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, callbacks.ModelPruning):
            for original in (callback._original_layers or {}).values():
                for place, name in original["names"]:
                    weight = getattr(callback._parameters_to_prune[place][0], f"{name}_orig", None)
                    copy = getattr(original["data"], name)
                    if weight is not None and weight.device == copy.device and torch.equal(weight, copy):
                        weight.data = copy.data


def pruned_tensors(module: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Find the layer and the name of each tensor that `torch.nn.utils.prune` masks, as ModelPruning does."""
    return {
        f"{prefix}.{hook._tensor_name}".lstrip("."): (layer, hook._tensor_name)
        for prefix, layer in module.named_modules()
        for hook in layer._forward_pre_hooks.values()
        if isinstance(hook, prune.BasePruningMethod)
    }


def prune_again(module: nn.Module, pruned: dict[str, tuple[Tensor, Tensor]]) -> None:
    """Put back each pruned tensor's unmasked values and its mask."""
    for path, (unmasked, mask) in pruned.items():
        prefix, _, name = path.rpartition(".")
        layer = module.get_submodule(prefix)
        if hasattr(layer, f"{name}_orig"):  # A start hook has pruned it, by the restored weights.
            prune.remove(layer, name)
        getattr(layer, name).data.copy_(unmasked)
        prune.custom_from_mask(layer, name, mask.to(getattr(layer, name).device))

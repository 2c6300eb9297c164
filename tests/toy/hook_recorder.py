"""A module and a callback that override every hook, and note each call with all that the Trainer shows in it."""

import enum
import inspect
import json
from collections.abc import Mapping, Sized
from pathlib import Path

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.core.hooks import CheckpointHooks, DataHooks, ModelHooks
from toy.trainer_habits import Cosine


def public(owner, kind):
    return {name for name, value in vars(owner).items() if name[0] != "_" and kind(value)}


def _is_property(value):
    return isinstance(value, property)


MODULE_METHODS = {
    name
    for base in (LightningModule, ModelHooks, DataHooks, CheckpointHooks)
    for name in public(base, inspect.isfunction)
}
NOT_HOOKS = {
    "all_gather", "clip_gradients", "forward", "freeze", "log", "log_dict", "lr_schedulers", "manual_backward",
    "optimizers", "print", "to_onnx", "to_tensorrt", "to_torchscript", "toggle_optimizer", "toggled_optimizer",
    "unfreeze", "untoggle_optimizer",
}  # fmt: skip
"""Methods that the user's code calls, rather than the Trainer."""
MODULE_HOOKS = MODULE_METHODS - NOT_HOOKS - {"configure_sharded_model"}  # Lightning has deprecated that one.
CALLBACK_HOOKS = public(Callback, inspect.isfunction)


def simple(value):
    """Reduce a value to what can be compared between two processes."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, float) or (isinstance(value, torch.Tensor) and value.ndim == 0):
        return round(torch.as_tensor(value).item(), 4)
    if isinstance(value, bool | int | str | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): simple(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(simple, value)]
    if isinstance(value, torch.Tensor):
        return simple(value.sum())
    if type(value).__name__ == "Step":
        return simple(value.batch)
    return f"{len(value)} items" if isinstance(value, Sized) else type(value).__name__


def _read(owner, name):
    try:
        return simple(getattr(owner, name))
    except (AttributeError, AssertionError, RuntimeError):
        return "unavailable"


def view(module):
    trainer = module.trainer
    names = public(Trainer, _is_property) | public(trainer, lambda value: not callable(value))
    if trainer.state.fn != "fit":
        names.remove("estimated_stepping_batches")  # Reading it would load the training data.
    return (
        {f"trainer.{name}": _read(trainer, name) for name in sorted(names)}
        | {f"trainer.state.{name}": simple(value) for name, value in vars(trainer.state).items()}
        | {f"module.{name}": _read(module, name) for name in (*public(LightningModule, _is_property), "training")}
        | {"grad_mode": [torch.is_grad_enabled(), torch.is_inference_mode_enabled()]}
    )


def _note(module, hook, arguments):
    if module._trainer is not None:
        if hook.endswith(("_checkpoint", "state_dict")):
            arguments = ()
        call = {"hook": hook, "arguments": simple(arguments), "view": view(module)}
        with Path(module.file).open("a") as file:
            print(json.dumps(call), file=file)


def _module_hook(name):
    def hook(self, *arguments, **keywords):
        _note(self, f"module.{name}", [*arguments, *keywords.values()])
        return getattr(_Base, name)(self, *arguments, **keywords)

    hook.__signature__ = inspect.signature(getattr(_Base, name))
    return hook


def _callback_hook(name):
    def hook(self, *arguments, **keywords):
        _note(self.modules[0], f"callback.{name}", [*arguments[2:], *keywords.values()])
        return {"is_saved": True} if name == "state_dict" else None

    return hook


class _Base(Cosine):
    def __init__(self, file):
        super().__init__()
        self.file = file

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val/loss", loss := self.loss(batch), prog_bar=True)
        return loss

    def configure_callbacks(self):
        callback = RecordingCallback()
        callback.modules = [self]
        return callback


RecordingModule = type("RecordingModule", (_Base,), {name: _module_hook(name) for name in MODULE_HOOKS})
RecordingCallback = type("RecordingCallback", (Callback,), {name: _callback_hook(name) for name in CALLBACK_HOOKS})

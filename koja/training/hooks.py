"""Calls Lightning's hooks in Lightning's order, and tells which of them the user's code defines."""

from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.trainer import call


def call_hook(trainer: Trainer, name: str, *args: Any) -> Any:
    """Call a hook on the callbacks and then on the module, and return what the module's returns."""
    call._call_callback_hooks(trainer, name, *args)
    return call._call_lightning_module_hook(trainer, name, *args)


def user_callbacks(trainer: Trainer) -> list[Callback]:
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    return [callback for callback in callbacks if not type(callback).__module__.startswith("koja.training.")]


def has_user_hook(trainer: Trainer, *names: str) -> bool:
    """Say whether the module or one of the user's callbacks overrides any of these hooks."""
    owners = [
        (trainer.lightning_module, LightningModule),
        *((callback, Callback) for callback in user_callbacks(trainer)),
    ]
    return any(
        getattr(getattr(owner, name), "__func__", None) is not getattr(base, name)
        for owner, base in owners
        for name in names
        if hasattr(base, name)
    )

"""Calls Lightning's hooks in Lightning's order, and tells which of them the user's code defines."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.trainer import call


class Bundle(Callback):
    """Stands for several callbacks, since Lightning spends time on each at every hook, even on one that it lacks."""

    def __init__(self, *parts: Callback) -> None:
        for name in vars(Callback):
            is_hook = name.startswith("on_") or name in ("setup", "teardown")
            if is_hook and (hooks := [getattr(part, name) for part in parts if _overrides(part, name)]):
                setattr(self, name, partial(_call_each, hooks))


def _call_each(hooks: list[Callable[..., None]], *args: Any, **kwargs: Any) -> None:
    for hook in hooks:
        hook(*args, **kwargs)


def call_hook(trainer: Trainer, name: str, *args: Any) -> Any:
    """Call a hook on the callbacks and then on the module, and return what the module's returns."""
    if any(_overrides(callback, name) for callback in trainer.callbacks):  # type: ignore[attr-defined]
        with trainer.strategy.guarding():  # type: ignore[attr-defined]
            call._call_callback_hooks(trainer, name, *args)
    if _overrides(trainer.lightning_module, name):  # In a short step, calling an empty hook takes a hundredth.
        with trainer.strategy.guarding():  # type: ignore[attr-defined]
            return call._call_lightning_module_hook(trainer, name, *args)
    return None


def user_callbacks(trainer: Trainer) -> list[Callback]:
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    return [callback for callback in callbacks if not type(callback).__module__.startswith("koja.training.")]


def has_user_hook(trainer: Trainer, *names: str) -> bool:
    """Say whether the module or one of the user's callbacks overrides any of these hooks."""
    owners: list[LightningModule | Callback] = [trainer.lightning_module, *user_callbacks(trainer)]
    return any(_overrides(owner, name) for owner in owners for name in names)


def _overrides(owner: LightningModule | Callback, name: str) -> bool:
    base = Callback if isinstance(owner, Callback) else LightningModule
    return hasattr(base, name) and getattr(getattr(owner, name), "__func__", None) is not getattr(base, name)

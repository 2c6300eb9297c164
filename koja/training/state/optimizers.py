"""Restores what an optimiser's `state_dict` leaves out: which weights it holds, and the lists that others refer to."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pytorch_lightning import Trainer
from torch import nn
from torch.optim import Optimizer

from koja.errors import InputError


class OptimizerState:
    """Make this once the optimisers are built, and before they are restored."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self._built_groups = [len(optimizer.param_groups) for optimizer in trainer.optimizers]
        self._replaced: set[str] = set()
        # An optimiser such as SAM or Lookahead wraps another.
        wrapped = [item for outer in trainer.optimizers for item in vars(outer).values() if isinstance(item, Optimizer)]
        self._containers = [
            (optimizer, optimizer.param_groups, optimizer.state)
            for optimizer in (*trainer.optimizers, *wrapped)
            if vars(optimizer).keys() >= {"param_groups", "state"}
        ]

    def regroup(self, replaced: list[str], groups: list[list[list[str]]]) -> None:
        """Give the optimisers the weights and groups that they had when they were saved, so that their state loads."""
        self._replaced, weights = set(replaced), self._weights()
        new = {weights[name]: copy.deepcopy(weights[name]) for name in replaced}
        for layer in self.module.modules():
            layer._parameters.update({name: new[old] for name, old in layer._parameters.items() if old in new})
        weights = self._weights()
        for optimizer, saved in zip(self.trainer.optimizers, groups, strict=False):
            for names in saved[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [weights[name] for name in names]})

    @contextmanager
    def starting(self, *, is_resumed: bool) -> Iterator[None]:
        """Wrap on_train_start in this. On resume, it undoes what that does to the rates and the schedulers."""
        self._reuse_containers()
        optimizers, schedulers = self.trainer.optimizers, self._schedulers()
        groups = [[dict(group) for group in optimizer.param_groups] for optimizer in optimizers]
        scheduler_states = [copy.copy(scheduler.state_dict()) for scheduler in schedulers]
        yield
        if is_resumed:
            for optimizer, restored in zip(optimizers, groups, strict=True):
                for group, values in zip(optimizer.param_groups, restored, strict=False):
                    group.update(values)
            for scheduler, state in zip(schedulers, scheduler_states, strict=True):
                scheduler.load_state_dict(state)
        self._known = [*self.trainer.optimizers, *self._schedulers()]
        self._weights_at_start = self._weights()

    def _reuse_containers(self) -> None:
        """Move the loaded groups and state into the first ones, which a hand-written scheduler may have kept."""
        for optimizer, groups, state in self._containers:
            for group, loaded in zip(groups, optimizer.param_groups, strict=False):
                group.update(loaded)
            state.update(optimizer.state)
            groups += optimizer.param_groups[len(groups) :]
            optimizer.param_groups, optimizer.state = groups, state

    def replaced_weights(self) -> list[str]:
        for name, weight in self._weights().items():
            if (first := self._weights_at_start.get(name, weight)).shape != weight.shape:
                raise InputError(f"{name} changed its shape during training, so the model could not be loaded again.")
            if first is not weight:
                self._replaced.add(name)
        return sorted(self._replaced)

    def groups(self) -> list[list[list[str]]]:
        names = {weight: name for name, weight in self._weights().items()}
        found = [
            [[names.get(weight, "") for weight in group["params"]] for group in optimizer.param_groups]
            for optimizer in self.trainer.optimizers
        ]
        if any(
            "" in group for groups, built in zip(found, self._built_groups, strict=False) for group in groups[built:]
        ):
            raise InputError(
                "A parameter group that was added during training has a tensor that the module does not hold, so a "
                "resumed run could not find it. Make it a parameter, and reset a layer rather than replace it again."
            )
        return found

    def refuse_new_ones(self) -> None:
        for item in (*self.trainer.optimizers, *self._schedulers()):
            if item not in self._known and type(item).__name__ != "SWALR":
                raise InputError(
                    f"A new {type(item).__name__} was given to the trainer during training, and a resumed run would "
                    "not have it. Make every optimiser and scheduler in configure_optimizers."
                )

    def rates(self) -> list[float]:
        groups = (group for optimizer in self.trainer.optimizers for group in optimizer.param_groups)
        return [float(group["lr"]) for group in groups if "lr" in group]

    def _weights(self) -> dict[str, nn.Parameter]:
        return {name.removesuffix("_orig"): weight for name, weight in self.module.named_parameters()}

    def _schedulers(self) -> list[Any]:
        return [config.scheduler for config in self.trainer.lr_scheduler_configs]

"""Works out what an amendment changes, refuses what cannot be carried out, and revises the checkpoint as it loads.

Loading a checkpoint would bring back the old learning rate, and any other setting that is saved with the state. So the
model is rehearsed under both configs, and whatever differs between the two is merged into what is loaded.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from koja.config.amending import USE_INIT_FROM, amended_keys
from koja.config.stages import Config, stage_named
from koja.distributed.ranks import Ranks
from koja.errors import InputError
from koja.runs import checkpoint_format
from koja.runs.checkpoint_format import Attribute, Checkpoint, Content, TrainingState
from koja.runs.model import BaseNetwork
from koja.runs.pretrained import digest_of, frozen_weights
from koja.system.display import printed, some_of
from koja.training.amendment.merging import is_same, merged
from koja.training.amendment.rehearsal import Groups, rehearse
from koja.training.building import build_model
from koja.training.stage import Model, Stage

log = logging.getLogger(__name__)
_RATES_SHOWN = 8
_KERNEL_CHOICES = ("fused", "foreach", "capturable")
_CURVES = ("LambdaLR", "OneCycleLR", "CyclicLR", "CosineAnnealingWarmRestarts")
"""The schedulers whose rate follows from their position alone, whatever the rate was before."""
_NEED_STATE = {"amsgrad": None, "centered": None, "momentum": "RMSprop"}
"""The settings whose state an optimiser makes only in its first step, each with the one class for which that is so."""


def needs_rehearsal(before: Config, after: Config) -> bool:
    """Skipping steps and cutting them into other micro-batches change nothing that a checkpoint holds."""
    return any(key != "skip_ticks" and "data.micro_batch_size" not in key for key in amended_keys(before, after))


class Amendment:
    """All ranks must make this. `stage` has the new config, and is used up."""

    def __init__(
        self,
        before: Config,
        after: Config,
        stage: Stage,
        base: Callable[[], BaseNetwork | None],
        checkpoint: Checkpoint,
        ranks: Ranks,
        *,
        has_new_budget: bool,
    ) -> None:
        keys = [*amended_keys(before, after)]
        self._keys, self._rate_keys = some_of(keys), [key for key in keys if _names_a_rate(key.rpartition(".")[2])]
        self._has_new_length = has_new_budget or any("data." in key or "batches" in key for key in keys)
        self.changes_clipping = before["trainer"].get("gradient_clip_val") != after["trainer"].get("gradient_clip_val")
        saved = checkpoint_format.read_again(checkpoint.path, "none")
        # Under another precision every tensor would differ, so both are rehearsed with the new trainer.
        before = after | {key: before[key] for key in ("model", "callbacks", "stage1") if key in before}
        weights, rehearsed = [], []
        for config in (before, after):
            with ranks.hide_process_group():
                network = base()
            model = build_model(replace(stage, config=stage_named(config, stage.name)), network, ranks)
            weights.append(_describe_weights(model))
            if config is after:
                self._refuse_other_weights(weights[0], weights[1], model, checkpoint)
            rehearsed.append(rehearse(config, stage, model, ranks, saved, is_new=config is after))
            del model
        self.old, self.new = rehearsed
        self._refuse_other_optimizers()

    def _refuse(self, why: str) -> InputError:
        return InputError(f"{self._keys} cannot be amended: {why}. {USE_INIT_FROM}")

    def _refuse_other_weights(self, old: dict[str, Any], new: dict[str, Any], model: Model, saved: Checkpoint) -> None:
        for name in old | new:
            if name not in old or name not in new:
                raise self._refuse(f"the model would {'gain' if name in new else 'lose'} {name}")
            if old[name][0] != new[name][0]:
                raise self._refuse(f"{name} has the shape {old[name][0]}, and would have {new[name][0]}")
        if started := [name for name in old if old[name] != new[name]]:
            raise self._refuse(
                f"that would change only the value that {started[0]} starts from, and the checkpoint has that weight"
            )
        if digest_of(frozen_weights(model.module)) != saved.state.pretrained:
            raise self._refuse("other pretrained weights would be frozen")

    def _refuse_other_optimizers(self) -> None:
        old_kinds, new_kinds = ([kind for kind, _ in own.optimizers] for own in (self.old, self.new))
        if old_kinds != new_kinds:
            raise self._refuse(f"the state of {some_of(old_kinds)} cannot be carried over to {some_of(new_kinds)}")
        if self.old.optimizers != self.new.optimizers:
            raise self._refuse("the optimiser would hold other weights, or hold them in other groups")
        for kind, old_groups, new_groups in zip(new_kinds, self.old.groups, self.new.groups, strict=True):
            for old, new in zip(old_groups, new_groups, strict=True):
                for name, only in _NEED_STATE.items():
                    if only in (None, kind) and new.get(name) and not old.get(name):
                        raise self._refuse(f"{name} needs state that {kind} has not kept")

    def revise(self, content: Content) -> None:
        """Merge the amendment into the part of a checkpoint that Lightning restores."""
        optimizers = checkpoint_format.optimizer_states(content)
        before = _rates(optimizers)
        for number, state in enumerate(optimizers):
            state["param_groups"] = self._groups(number, state["param_groups"])
        self._announce_rates(before, _rates(optimizers))
        schedulers = checkpoint_format.scheduler_states(content)
        schedulers[:] = [self._scheduler(number, schedulers, optimizers) for number in range(len(self.new.schedulers))]
        states = checkpoint_format.callback_states(content)
        for key, old in self.old.callback_states.items():
            if key in states and key in self.new.callback_states:
                states[key] = merged(old, self.new.callback_states[key], states[key])
            elif key in states and checkpoint_format.is_averaging_state(states.pop(key)):
                checkpoint_format.drop_averaged_weights(content)
        self._revise_buffers(content)

    def _announce_rates(self, before: dict[str, float], after: dict[str, float]) -> None:
        changed = [name for name in after if not math.isclose(before[name], after[name])]
        for name in changed[:_RATES_SHOWN]:
            whose = f" of {name}" * (len(after) > 1)
            log.info("The learning rate%s goes from %s to %s.", whose, printed(before[name]), printed(after[name]))
        if self._rate_keys and not changed:
            log.warning("%s changes no optimiser's rate at this tick.", some_of(self._rate_keys))

    def _groups(self, number: int, saved: Groups) -> Groups:
        old_own, new_own = (
            {kind: state for kind, owner, state in own.schedulers if owner == number} for own in (self.old, self.new)
        )
        # Where each rate is a multiple of the one before, a new factor holds from now on rather than from the start.
        is_stepwise = [*old_own] == [*new_own] and any("gamma" in state for state in new_own.values())
        # The saved rate lies on a curve that no longer holds, if the scheduler or its length is another.
        is_new_curve = [*old_own] != [*new_own] or (self._has_new_length and bool(new_own.keys() & _CURVES))
        old, new = ((own.first_groups if is_stepwise else own.groups)[number] for own in (self.old, self.new))
        if len(saved) > len(new):
            log.warning(
                "Training has added a parameter group outside on_train_epoch_start, and it keeps the settings that it "
                "has. To change those, go back to a checkpoint from before it was added."
            )
        taken = (*_KERNEL_CHOICES, *["lr"] * is_new_curve)
        revised = [
            merged(was, now, group) | {name: now[name] for name in taken if name in now}
            for was, now, group in zip(old, new, saved, strict=False)
        ]
        return revised + saved[len(revised) :]

    def _scheduler(self, number: int, saved: list[Any], optimizers: list[dict[str, Any]]) -> dict[str, Any]:
        kind, owner, state = self.new.schedulers[number]
        if number < min(len(saved), len(self.old.schedulers)) and self.old.schedulers[number][0] == kind:
            state = merged(self.old.schedulers[number][2], state, saved[number])
        if owner is not None and "_last_lr" in state:
            state = state | {"_last_lr": [group["lr"] for group in optimizers[owner]["param_groups"]]}
        return state

    def _revise_buffers(self, content: Content) -> None:
        """Give a buffer that only holds a setting, such as a loss's class weights, its new value."""
        for name, old in self.old.buffers.items():
            if not is_same(old, new := self.new.buffers.get(name, old)):
                for weights in checkpoint_format.all_weights(content):
                    if name in weights:
                        weights[name] = merged(old, new, weights[name])

    def revised_state(self, saved: TrainingState) -> TrainingState:
        """Merge the amendment into the attributes that koja has saved."""
        labels = {label: self.new.callback_labels.get(name) for name, label in self.old.callback_labels.items()}
        attributes: dict[str, Attribute] = {}
        for key in saved["attributes"] | self.old.attributes:
            owner, _, name = key.rpartition(":")
            label = labels.get(owner, owner)
            if label is None or label.rpartition(".")[2] != owner.rpartition(".")[2]:
                continue  # That callback is gone, or has another class.
            renamed, attribute = f"{label}:{name}", saved["attributes"].get(key)
            old, first_old = self.old.attributes.get(key), self.old.first_attributes.get(key)
            new, first_new = self.new.attributes.get(renamed, old), self.new.first_attributes.get(renamed, first_old)
            if attribute is not None:
                # Where the rehearsal has arrived at the very value that training did, its new one is right too.
                by_rank = [
                    new if is_same(old, node) else self._attribute(name, first_old, first_new, node)
                    for node in attribute["by_rank"]
                ]
                attributes[renamed] = Attribute(by_rank=by_rank, is_from_start=attribute["is_from_start"])
            elif _is_number(old) and _is_number(new) and old != new and old == first_old:
                # The user's on_load_checkpoint may put the old number back, and the epoch's hook does not run again.
                attributes[renamed] = Attribute(by_rank=[new], is_from_start=False)
        return saved | {"attributes": attributes}

    def _attribute(self, name: str, old: Any, new: Any, saved: Any) -> Any:
        if is_same(old, new) and not is_same(old, saved) and _names_a_rate(name):
            return self._with_new_rates(saved)
        return merged(old, new, saved)

    def _with_new_rates(self, node: Any) -> Any:
        """Follow the rates that a hook noted in its first step, so as to derive all later ones from them."""
        if isinstance(node, list | tuple):
            return type(node)(map(self._with_new_rates, node))
        old, new = ([g.get("lr") for groups in own.first_groups for g in groups] for own in (self.old, self.new))
        return new[old.index(node)] if isinstance(node, float) and node in old else node


def _names_a_rate(name: str) -> bool:
    return bool({"lr", "lrs"} & {*name.lower().replace("learning_rate", "lr").split("_")})


def _rates(optimizers: list[dict[str, Any]]) -> dict[str, float]:
    return {
        f"optimiser {number}, " * (len(optimizers) > 1) + f"group {place}": float(group["lr"])
        for number, state in enumerate(optimizers)
        for place, group in enumerate(state["param_groups"])
        if group.get("lr") is not None
    }


def _is_number(node: Any) -> bool:
    return isinstance(node, int | float)


def _describe_weights(model: Model) -> dict[str, tuple[list[int] | None, str | None]]:
    """Return the shape of everything in the module's state, and a digest of each parameter's first value."""
    parameters = dict(model.module.named_parameters())
    return {
        name: (
            [*value.shape] if isinstance(value, Tensor) else None,
            digest_of({name: value}) if name in parameters else None,
        )
        for name, value in model.module.state_dict().items()
    }

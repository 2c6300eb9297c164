"""Refuses, before the first step, the mistakes that show only once a config's classes are imported or built."""

import inspect
import logging
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import nn

from koja.config.compose import Request
from koja.config.overrides import Override
from koja.config.stages import Config, stages_to_train
from koja.contract import ModuleOffer
from koja.data.module import ScheduledDataModule
from koja.errors import InputError
from koja.runs.model import split_state
from koja.runs.targets import check_arguments, locate
from koja.training.unified_package import adopt_class, adopt_imported

log = logging.getLogger(__name__)
_OWN_LOADER = (
    "{}.train_dataloader is not used, because batches come from the data config. To train on its dataset, name that "
    "in koja.FromDatasets, or name the module's class as the datamodule of koja.FromDataModule."
)
_ADVICE_BY_BASE = {
    "pytorch_lightning.LightningDataModule": " Wrap it in koja.FromDataModule.",
    "torch.Dataset": " Wrap it in koja.FromDatasets.",
}
EXPORT_ADVICE = "A model is rebuilt from its constructor alone, so make every layer there, with sizes from `spec`."


def check_stages(config: Config) -> None:
    # The main stage is checked first, because an earlier one inherits its data keys and their mistakes.
    for stage in reversed(stages_to_train(config)):
        data = _locate_class(stage.values["data"], stage.key("data"), ScheduledDataModule)
        module = _locate_class(stage.values["model"], stage.key("model"), LightningModule)
        if (expects := ModuleOffer.of(module).expects) not in (None, data.provides):
            raise InputError(_describe_mismatch(config["choices"], data.provides, expects))
        if "dataloader_iter" in inspect.signature(module.training_step).parameters:
            raise InputError(
                "training_step(dataloader_iter) takes batches as it likes, so a resumed run could not find its place. "
                "Take one batch, or a koja.Step."
            )
        if module.train_dataloader is not LightningModule.train_dataloader:
            if data.provides is not None and expects is None:
                raise InputError(_OWN_LOADER.format(module.__name__))
            log.warning("%s", _OWN_LOADER.format(module.__name__))
        check_arguments(stage.values["data"], stage.key("data"))
        check_arguments(stage.values["model"], stage.key("model"))
    check_arguments(config["callbacks"], "callbacks")
    adopt_imported()


def _locate_class(node: Config, key: str, base: type) -> Any:
    target = locate(node["_target_"], key)
    if not (isinstance(target, type) and issubclass(target := adopt_class(target), base)):
        bases = {f"{kind.__module__.split('.')[0]}.{kind.__name__}" for kind in getattr(target, "__mro__", ())}
        advice = "".join(words for name, words in _ADVICE_BY_BASE.items() if name in bases)
        raise InputError(
            f"{key}._target_ must be a subclass of {base.__name__}, and {node['_target_']} is not.{advice}"
        )
    return target


def _describe_mismatch(choices: Config, provides: str | None, expects: str | None) -> str:
    message = (
        f"data={choices.get('data')} gives {provides or 'batches of its own kind'}, "
        f"but model={choices.get('model')} trains on {expects}."
    )
    if choices.get("data") not in Request().options("data"):
        return f"{message} Choose your own model with model=."
    return f"{message} Did you mean model={Request([Override('data', choices['data'])]).compose()['choices']['model']}?"


class ExportCheck(Callback):
    """Refuses a network that could be trained to the end, but not exported or loaded again."""

    def __init__(self, network: nn.Module) -> None:
        for name, parameter in network.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise InputError(f"{name} is a lazy parameter. {EXPORT_ADVICE}")
            if parameter.is_meta:
                raise InputError(
                    f"{name} is on the meta device, so it has no values. To build a model that is too large for one "
                    "device, make each block as usual and pass it to koja.shard_block, with trainer=fsdp."
                )
        self.network = network
        self.built = set(split_state(network)[0])

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if changed := self.built ^ set(split_state(self.network)[0]):
            is_compiled = any(hasattr(layer, "_orig_mod") for layer in self.network.modules())
            advice = "torch.compile(net) renames weights: call net.compile() instead." if is_compiled else EXPORT_ADVICE
            raise InputError(f"{min(changed)} was added or removed after the model was built. {advice}")

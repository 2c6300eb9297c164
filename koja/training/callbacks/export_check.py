"""Refuses, before the first step, a network that could be trained to the end but not exported or loaded again."""

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import nn

from koja.errors import InputError
from koja.runs.model import split_state

_ADVICE = "A model is rebuilt from its constructor alone, so make every layer there, with sizes from `spec`."


class ExportCheck(Callback):
    def __init__(self, network: nn.Module) -> None:
        for name, parameter in network.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise InputError(f"{name} is a lazy parameter. {_ADVICE}")
        self.network = network
        self.built = set(split_state(network)[0])

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        if changed := self.built ^ set(split_state(self.network)[0]):
            is_compiled = any(hasattr(layer, "_orig_mod") for layer in self.network.modules())
            advice = "torch.compile(net) renames weights: call net.compile() instead." if is_compiled else _ADVICE
            raise InputError(f"{min(changed)} was added or removed after the model was built. {advice}")

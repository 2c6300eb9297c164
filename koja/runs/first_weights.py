"""A run's own copy of the weights that it took from `init_from`."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load
from torch import nn

from koja.distributed.blocks import whole
from koja.errors import InputError
from koja.runs import checkpoint_format
from koja.runs.checkpoint_format import Checkpoint
from koja.runs.pretrained import frozen_weights
from koja.storage.twins import bring
from koja.system.display import some_of
from koja.system.files import reading


class FirstWeights(NamedTuple):
    content: bytes
    """A safetensors file, in which the tensors have the names that they have in the new run's module."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()[:32]

    @classmethod
    def read(cls, path: Path, digest: str | None) -> "FirstWeights":
        with reading(path):
            weights = cls(bring(path).read_bytes())
        if weights.digest != digest:
            raise InputError(f"{path} does not hold the weights that the run began with. Choose another run_dir.")
        return weights

    def put_into(self, module: nn.Module) -> set[str]:
        """Load the weights, and return the names of the frozen pretrained ones that they changed."""
        tensors = load(self.content)
        frozen = {name: own for name, own in frozen_weights(module).items() if name in tensors}
        changed = {name for name, own in frozen.items() if not torch.equal(whole(own.detach()).cpu(), tensors[name])}
        module.load_state_dict(tensors, strict=False)
        return changed


def supply_dropped_weights(module: nn.Module, checkpoint: Checkpoint) -> None:
    """A module that drops weights from its checkpoints counts on having them as they began, so put those back."""
    if (digest := checkpoint.state.init_digest) is None:
        return
    saved = checkpoint_format.weights(checkpoint_format.read_again(checkpoint.path, "none"))
    if dropped := sorted(module.state_dict().keys() - saved.keys() - frozen_weights(module).keys()):
        if not (path := checkpoint.first_weights).exists():
            raise InputError(
                f"{checkpoint.path} lacks {some_of(dropped)}, which its run took from init_from. "
                f"Use the checkpoint within its run's folder, which has them in {path.name}."
            )
        FirstWeights.read(path, digest).put_into(module)

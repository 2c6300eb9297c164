"""Read and change what any `nn.Module` computes inside. This needs neither Hydra, Lightning nor a run."""

from typing import TYPE_CHECKING, Any

from koja.hooks.detectors import LayerActivationDetector, ModelInputDetector, ModelOutputDetector
from koja.hooks.hook import Controller, Detector, FunctionController, Hook
from koja.hooks.registry import Hooks, SilentHookError, find_layer, layer_names
from koja.hooks.store import CaptureStore

if TYPE_CHECKING:
    from koja.hooks.statistics import ActivationStatistics

__all__ = [
    "ActivationStatistics",
    "CaptureStore",
    "Controller",
    "Detector",
    "FunctionController",
    "Hook",
    "Hooks",
    "LayerActivationDetector",
    "ModelInputDetector",
    "ModelOutputDetector",
    "SilentHookError",
    "find_layer",
    "layer_names",
]


def __getattr__(name: str) -> Any:
    if name != "ActivationStatistics":
        raise AttributeError(f"module 'koja.hooks' has no attribute {name!r}")
    from koja.hooks.statistics import ActivationStatistics  # imported late, because it imports Lightning

    return ActivationStatistics

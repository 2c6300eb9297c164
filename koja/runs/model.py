"""`model/`: weights in safetensors and, in JSON, a blueprint from which to build the network around them."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from koja.errors import InputError, WriteError
from koja.files import atomic_folder
from koja.runs.folder import FORMAT, Run, check_resolved, find_run, read_versioned_json
from koja.runs.targets import build, check_trust

WEIGHTS = "model.safetensors"
BLUEPRINT = "model.json"


class Blueprint(TypedDict):
    network: dict[str, Any]
    """The `_target_` node: `model.network` if the config has one, and otherwise all of `model`."""
    spec: dict[str, Any]
    """From the data module."""
    stage1: NotRequired["Blueprint"]
    """The network that this one is built on."""


def load(run: str | os.PathLike[str]) -> Any:
    """A run's trained network, on the CPU and in evaluation mode. `run` is a run folder, its `model/`, or "last"."""
    return load_with_blueprint(run)[0]


def load_with_blueprint(run: str | os.PathLike[str], trusted: Collection[str] = ()) -> tuple[nn.Module, Blueprint]:
    folder = _model_folder(run)
    blueprint = check_blueprint(read_versioned_json(folder / BLUEPRINT), folder / BLUEPRINT, trusted)
    network = build_network(blueprint)
    try:
        network.load_state_dict(load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"Cannot load {folder / WEIGHTS}: {error}") from error
    return network.eval(), blueprint


def check_blueprint(stored: Any, source: Path, trusted: Collection[str] = ()) -> Blueprint:
    if not isinstance(stored, dict) or not isinstance(stored.get("spec"), dict):
        raise InputError(f"{source} does not describe a model.")
    blueprint = Blueprint(network=check_resolved(stored.get("network"), source), spec=stored["spec"])
    if "_target_" not in blueprint["network"]:
        raise InputError(f"{source} does not describe a model.")
    check_trust(blueprint["network"], source, trusted)
    if "stage1" in stored:
        blueprint["stage1"] = check_blueprint(stored["stage1"], source, trusted)
    return blueprint


def build_network(blueprint: Blueprint, stage1: nn.Module | None = None, key: str = "model") -> nn.Module:
    """With fresh weights, but for those of a `stage1` that is given."""
    offered: dict[str, Any] = {"spec": blueprint["spec"]}
    if "stage1" in blueprint:
        offered["stage1"] = build_network(blueprint["stage1"]) if stage1 is None else stage1
    return build(blueprint["network"], key, **offered)


def export(network: nn.Module, blueprint: Blueprint, folder: Path) -> None:
    # Cloned because safetensors refuses tied weights.
    weights = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in network.state_dict().items()}
    with atomic_folder(folder) as partial:
        text = json.dumps({"format": FORMAT, **blueprint}, indent=1, ensure_ascii=False)
        (partial / BLUEPRINT).write_text(text + "\n", encoding="utf-8")
        try:
            save_file(weights, partial / WEIGHTS)
        except SafetensorError as error:
            raise WriteError(f"Cannot write {folder / WEIGHTS}: {error}.") from error
        (partial / WEIGHTS).chmod((partial / BLUEPRINT).stat().st_mode)  # safetensors ignores the umask


def _model_folder(name: str | os.PathLike[str]) -> Path:
    if name != "last" and (Path(name).expanduser() / BLUEPRINT).is_file():
        return Path(name).expanduser()
    run: Run = find_run(name)
    if not (run.model / BLUEPRINT).is_file():
        raise InputError(
            f"{run.path} has no model/ yet: one is written when the run finishes. Go on with resume={run.path}."
        )
    return run.model

"""A run's `model/` folder: the weights as safetensors, and a JSON blueprint from which the network is built again."""

import json
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from koja.contract import ConstructorArguments, NetworkOffer
from koja.errors import InputError, WriteError
from koja.runs.damage import CHECKSUM
from koja.runs.folder import BLUEPRINT, FORMAT, OWN_WEIGHTS, WEIGHTS, check_resolved, read_versioned_json, weights_file
from koja.runs.targets import build
from koja.runs.trust import check_trust
from koja.storage.twins import bring
from koja.system.files import atomic_folder, checksum_of


class Blueprint(TypedDict):
    network: dict[str, Any]
    """The `_target_` node: `model.network` if the config has one, and otherwise all of `model`."""
    spec: dict[str, Any]
    """The data module's `spec()`."""
    stage1: NotRequired["Blueprint"]
    """The blueprint of the earlier stage's network, which this one is built on."""


class BaseNetwork(NamedTuple):
    """An earlier stage's network, on which a later stage builds."""

    network: nn.Module | None
    """This is None if a checkpoint of the later stage will supply the weights."""
    blueprint: Blueprint


def make_blueprint(network: dict[str, Any], spec: dict[str, Any], base: BaseNetwork | None) -> Blueprint:
    blueprint = Blueprint(network=network, spec=spec)
    if base is not None:
        blueprint["stage1"] = base.blueprint
    return blueprint


def base_of(blueprint: Blueprint, source: Path, trusted: Collection[str]) -> BaseNetwork:
    """Return the base that a stored blueprint names, without its weights."""
    return BaseNetwork(None, check_blueprint(blueprint.get("stage1"), source, trusted))


def load_folder(folder: Path, trusted: Collection[str] = ()) -> tuple[nn.Module, Blueprint]:
    stored = read_versioned_json(folder / BLUEPRINT)
    blueprint = check_blueprint(stored, folder / BLUEPRINT, trusted)
    network = build_network(blueprint, saved_files=bring(folder))
    try:
        network.load_state_dict(read_weights(folder) | stored.get("extra_state", {}))
    except (RuntimeError, TypeError) as error:
        raise InputError(f"Cannot load {weights_file(folder)}: {error}") from error
    return network.eval(), blueprint


def read_weights(folder: Path, *, checks: bool = True) -> dict[str, Tensor]:
    try:
        expected, file = read_versioned_json(folder / BLUEPRINT).get(CHECKSUM), bring(weights_file(folder))
        if checks and expected is not None and expected != checksum_of(file):
            raise InputError(
                f"{file} is damaged: it fails its checksum. Delete it, and resume its run, which writes it again "
                f"from the last checkpoint. If you changed it on purpose, remove {CHECKSUM} from {BLUEPRINT}."
            )
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot load {weights_file(folder)}: {error}") from error


def has_network(model: dict[str, Any]) -> bool:
    """Say whether a config's `model` has a network apart from the module that trains it."""
    network = model.get("network")
    return isinstance(network, dict) and "_target_" in network and not network.get("_partial_")


def check_blueprint(stored: Any, source: Path, trusted: Collection[str] = ()) -> Blueprint:
    has_spec = isinstance(stored, dict) and isinstance(stored.get("spec"), dict)
    if not has_spec or "_target_" not in check_resolved(stored.get("network"), source):
        raise InputError(f"{source} does not describe a model.")
    blueprint = Blueprint(network=stored["network"], spec=stored["spec"])
    check_trust(blueprint["network"], source, trusted)
    if "stage1" in stored:
        blueprint["stage1"] = check_blueprint(stored["stage1"], source, trusted)
    return blueprint


def build_network(
    blueprint: Blueprint, base: nn.Module | None = None, key: str = "model", saved_files: Path | None = None
) -> nn.Module:
    """Build a network with fresh weights, around the earlier stage's trained network if `base` gives one."""
    offered = ConstructorArguments(spec=blueprint["spec"], saved_files=saved_files)
    if "stage1" in blueprint:
        offered["stage1"] = build_network(blueprint["stage1"], saved_files=saved_files) if base is None else base
    network = build(blueprint["network"], key, **offered)
    # A LightningModule may leave making its layers to this hook, which Lightning requires to be safe to repeat.
    if hasattr(network, "configure_model") and next(network.parameters(), None) is None:
        network.configure_model()
    return network


def split_state(network: nn.Module) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Split a network's state dict into its tensors and what `get_extra_state` added."""
    state = network.state_dict()
    extra = {name: value for name, value in state.items() if not isinstance(value, Tensor)}
    try:
        json.dumps(extra)
    except TypeError as error:
        raise InputError(f"Extra state must be a tensor or plain JSON values ({', '.join(extra)}): {error}.") from error
    return {name: value for name, value in state.items() if name not in extra}, extra


def export(network: nn.Module, blueprint: Blueprint, folder: Path) -> None:
    tensors, extra = split_state(network)
    weights = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in weights.values())
    for name, tensor in weights.items():
        if users[(storage := tensor.untyped_storage()).data_ptr()] > 1 or storage.nbytes() != tensor.nbytes:
            weights[name] = tensor.clone()  # safetensors refuses tied weights, and views of larger tensors.
    with atomic_folder(folder) as partial:
        if (save_files := NetworkOffer.of(network).save_files) is not None:
            save_files(partial)
        if (partial / BLUEPRINT).exists() or (partial / OWN_WEIGHTS).exists():
            raise InputError(
                f"save_files may not write {BLUEPRINT} or {OWN_WEIGHTS}, which are koja's. Use a subfolder."
            )
        # from_pretrained prefers model.safetensors even to shards, and would make random weights of koja's.
        name = OWN_WEIGHTS if any(partial.glob(f"{WEIGHTS}*")) else WEIGHTS
        try:
            save_file(weights, partial / name)
        except SafetensorError as error:
            raise WriteError(f"Cannot write {folder / name}: {error}.") from error
        stored = {"format": FORMAT, CHECKSUM: checksum_of(partial / name), **blueprint, "extra_state": extra}
        (partial / BLUEPRINT).write_text(json.dumps(stored, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        (partial / name).chmod((partial / BLUEPRINT).stat().st_mode)  # safetensors ignores the umask.

"""Store captured tensors as `runs/<run>/batch_<n>/<layer>/<key>.safetensors`, with JSON for each batch and run."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from koja.errors import InputError, check_number
from koja.hooks.hook import Detector
from koja.hooks.registry import Hooks
from koja.system.display import expand
from koja.system.files import atomic_folder, reading, write_text, writing

Captures = dict[str, dict[str, Tensor]]  # tensors by layer, and then by key
MODEL_ITSELF = "_model"
_NAMES = "_tensor_metadata_names"


class CaptureStore:
    """Saves and loads captures. A batch appears whole or not at all, and saving its number again replaces it."""

    def __init__(self, root: str | os.PathLike[str], run: str) -> None:
        self.folder = expand(root) / "runs" / _file_name(run)

    def save_meta(self, meta: Mapping[str, Any]) -> None:
        text = _as_json(meta)
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        write_text(self.folder / "meta.json", text)

    def meta(self) -> dict[str, Any]:
        return _read_json(self.folder / "meta.json")

    def save(self, batch: int, captures: Hooks | Captures, metadata: Mapping[str, Any] | None = None) -> None:
        """Save one batch: either what the enabled detectors of `captures` hold, or tensors given by layer and key."""
        layers = _held_by(captures) if isinstance(captures, Hooks) else captures
        names = {_file_name(layer): [*map(_file_name, tensors)] for layer, tensors in layers.items()}
        text = _as_json({**(metadata or {}), _NAMES: names})
        with atomic_folder(self._batch(batch)) as folder:
            for layer, tensors in layers.items():
                (folder / layer).mkdir()
                for key, tensor in tensors.items():
                    content = save({"tensor": tensor.detach().cpu().contiguous()})
                    (folder / layer / f"{key}.safetensors").write_bytes(content)
            (folder / "metadata.json").write_text(text, encoding="utf-8")
        if not (self.folder / "meta.json").exists():
            self.save_meta({})

    def batches(self) -> list[int]:
        matches = (re.fullmatch("batch_([0-9]+)", path.name) for path in self.folder.glob("batch_*"))
        return sorted(int(match[1]) for match in matches if match)

    def metadata(self, batch: int) -> dict[str, Any]:
        return _read_json(self._batch(batch) / "metadata.json")

    def load(self, batch: int) -> Captures:
        names = self.metadata(batch).get(_NAMES, {})
        return {layer: {key: self.tensor(batch, layer, key) for key in keys} for layer, keys in names.items()}

    def tensor(self, batch: int, layer: str, key: str = "activations") -> Tensor:
        path = self._batch(batch) / _file_name(layer) / f"{_file_name(key)}.safetensors"
        try:
            return load_file(path)["tensor"]
        except (OSError, SafetensorError, KeyError) as error:
            raise InputError(f"Cannot read {path}: {error}") from error

    def _batch(self, batch: int) -> Path:
        check_number("A batch's number", batch, whole=True, at_least=0)
        return self.folder / f"batch_{batch}"


def _held_by(hooks: Hooks) -> Captures:
    if not any(isinstance(hook, Detector) for hook in hooks):
        raise InputError("These hooks have no detector. Save inside the `with` block, whose end removes them.")
    layers: Captures = {}
    for hook in hooks:
        if isinstance(hook, Detector) and hook.enabled and hook.tensors and not hooks.was_skipped(hook.id):
            held = layers.setdefault(layer := hooks.layer_of(hook.id) or MODEL_ITSELF, {})
            if shared := held.keys() & hook.tensors.keys():
                advice = "Save their tensors under keys of your own."
                raise InputError(f"Two detectors on {layer} hold {min(shared)!r}. {advice}")
            held |= hook.tensors
    return layers


def _file_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[^./\\\0][^/\\\0]*", name) or name == "metadata.json":
        raise InputError(f"{name!r} cannot be a run, layer or key: it must be the name of one file.")
    return name


def _as_json(content: Mapping[str, Any]) -> str:
    try:
        return json.dumps(dict(content), indent=1, ensure_ascii=False) + "\n"
    except TypeError as error:
        raise InputError(f"Metadata must be plain JSON values: {error}.") from error


def _read_json(path: Path) -> dict[str, Any]:
    with reading(path, (OSError, ValueError)):
        return json.loads(path.read_bytes())

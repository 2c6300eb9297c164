"""What a checkpoint holds. No other module looks inside a checkpoint's dictionary.

A checkpoint is an ordinary Lightning checkpoint with a `RunState` under the key "koja". To store something new, add a
field to `RunState`, with a default for the checkpoints that lack it, and fill it in `training/callbacks/checkpoint.py`.
"""

import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, NotRequired, Self, TypedDict

import torch

from koja.distributed.blocks import is_slice
from koja.errors import InputError
from koja.runs.damage import Seal
from koja.runs.folder import FORMAT, Run, check_format, check_resolved
from koja.runs.model import Blueprint
from koja.storage.twins import bring
from koja.system.files import atomic_file, checksum_of, writing

Content = dict[str, Any]
"""The dictionary that Lightning saves and loads."""
Wanted = Literal["none", "weights", "all"]
"""What is to be read of a sharded checkpoint's parts."""
PARTS = "koja_parts"
"""A sharded checkpoint has the checksums of its parts under this key."""


class Best(TypedDict):
    """The validation at which the main metric was best."""

    tick: int
    value: float
    checkpoint: str


class Attribute(TypedDict):
    """An attribute of a layer or a callback, as `training/state/encoding.py` encodes it."""

    by_rank: list[Any]
    is_from_start: bool
    """Whether only a start hook has set it."""


class RecentSteps(TypedDict):
    """What `recovery=auto` compares a step with."""

    values: dict[str, list[float]]
    """The recent values of each loss and of each gradient's norm."""
    largest: dict[str, float]
    ticks: list[int]
    """The ticks at which the latest trained steps began."""


class StreamPlace(TypedDict):
    """Where a run stands in an IterableDataset."""

    beginning: dict[str, Any]
    """A fingerprint of the stream's first records."""
    block: dict[str, Any]
    """The fields of the `Block` that holds the last record trained on, with the stream's states encoded."""


class TrainingState(TypedDict):
    """The state of training that Lightning's own part of a checkpoint leaves out."""

    attributes: dict[str, Attribute]
    data_changes: list[tuple[str, str, Any]]
    """The owner's path, the name and the encoded value of each attribute that training changed in the data."""
    replaced: list[str]
    """The names of the weights that a hook replaced by new ones, which the optimisers' first groups do not hold."""
    metrics: dict[str, Any]
    """The sums of what has been logged in this epoch, and the values that callbacks can see."""
    groups: list[list[list[str]]]
    """The names of the weights in each parameter group of each optimiser."""
    gradients: dict[int, torch.Tensor]
    """The gradients, if the module may carry them from one step to the next."""
    pruned: dict[str, tuple[torch.Tensor, torch.Tensor]]
    """The unmasked values and the mask of each pruned tensor."""
    should_stop: bool
    """Whether a stop is waiting for `min_epochs` or `min_steps`."""
    validates_every_epoch: bool
    depends_on_validation: bool
    recent_steps: NotRequired[RecentSteps]
    earlier_bests: NotRequired[list[int]]
    """The ticks of the checkpoints that have been the best, which going back would make the best again."""
    stream: NotRequired[StreamPlace]


@dataclass(frozen=True, kw_only=True)
class Identity:
    """What a resumed run must match, apart from its config. The run's summary holds these fields too."""

    max_ticks: int
    """The tick at which the whole run is to end."""
    fingerprint: str
    """A digest of the data of all stages. `fingerprints` has each stage's own."""
    fingerprints: dict[str, str]
    pins: dict[str, dict[str, Any]]
    """What each stage's data module returned from `pins()`."""
    versions: dict[str, str]
    """The version of Python and of each package that the run is known to use."""
    fingerprint_version: int = 1
    """How a user's Dataset was fingerprinted. A run keeps the version that it began with."""
    outlines: dict[str, Any] = field(default_factory=dict)
    """For each stage that trains on a user's Dataset, a form of the fingerprint that overlooks rounding."""
    sources: dict[str, str] = field(default_factory=dict)
    """A digest of each of the user's Python files that the config's targets import."""
    init_digest: str | None = None
    """A digest of the weights that the run took from `init_from`."""
    has_other_data: bool = False
    """Whether the data was amended, so that it must be read with the model's spec."""

    @classmethod
    def read(cls, stored: Mapping[str, Any], source: Path) -> Self:
        try:
            return cls(**{entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored})
        except TypeError as error:
            raise InputError(f"{source} lacks some of what koja stores: {error}.") from error


@dataclass(frozen=True, kw_only=True)
class RunState(Identity):
    """Where a run stood when a checkpoint was saved. Every field is plain data, so that it loads weights-only."""

    config: dict[str, Any]
    segments: list[dict[str, Any]] = field(default_factory=list)
    blueprint: Blueprint
    stage: str
    step: int
    """The number of finished steps in this stage, which is all that is needed to find the place in the data."""
    tick: int
    stopped_early: bool = False
    """Whether a callback, such as early stopping, ended the stage here."""
    best: Best | None
    metrics: dict[str, float | None]
    """The latest value of each metric."""
    pretrained: str | None = None
    """A digest of the frozen pretrained weights, which the checkpoint leaves out."""
    training: TrainingState | None = None
    metrics_seal: Seal | None = None
    """A checksum of metrics.jsonl as far as it had been written."""

    @property
    def is_in_main_stage(self) -> bool:
        return self.stage == "main"


class Checkpoint(NamedTuple):
    path: Path
    state: RunState

    @property
    def first_weights(self) -> Path:
        """The file in which the run that it lies in keeps the weights from `init_from`."""
        return bring(Run(self.path.parent.parent).first_weights)


class DamagedCheckpointError(InputError):
    pass


def add_state(content: Content, state: RunState) -> None:
    content["koja"] = {"format": FORMAT, **vars(state)}


def is_kojas(content: Content) -> bool:
    """Tell a run's checkpoint from one that the user's code saves with `trainer.save_checkpoint`."""
    return "koja" in content


def fold_masks(content: Content, names: Iterable[str]) -> None:
    """Replace each named tensor's `_orig` and `_mask`, which pruning stores in its place, by their product."""
    for state in all_weights(content):
        for name in names:
            if f"{name}_orig" in state:
                state[name] = state.pop(f"{name}_orig") * state.pop(f"{name}_mask")


def weights(content: Content) -> dict[str, Any]:
    return content["state_dict"]


def all_weights(content: Content) -> list[dict[str, Any]]:
    """Return the module's state. Under WeightAveraging that is the average, and the trained weights follow it."""
    return [*filter(None, (content["state_dict"], content.get("current_model_state")))]


def is_averaging_state(callback_state: Mapping[str, Any]) -> bool:
    return "latest_update_step" in callback_state


def drop_averaged_weights(content: Content) -> None:
    content["state_dict"] = content.pop("current_model_state", content["state_dict"])


def leave_out_weights(content: Content, names: Iterable[str]) -> None:
    for name in names:
        del content["state_dict"][name]


def optimizer_states(content: Mapping[str, Any]) -> list[dict[str, Any]]:
    return content["optimizer_states"]


def scheduler_states(content: Content) -> list[dict[str, Any]]:
    return content["lr_schedulers"]


def callback_states(content: Content) -> dict[str, Any]:
    return content["callbacks"]


def epochs_begun(content: Content) -> int:
    return content["loops"]["fit_loop"]["epoch_progress"]["current"]["started"]


def keep_plain_hyperparameters(content: Content) -> None:
    """`save_hyperparameters` keeps whatever a module was built with. The run's config has all of it anyway."""
    for prefix in ("", "datamodule_"):
        if (key := f"{prefix}hyper_parameters") in content:
            content[key] = {name: value for name, value in content[key].items() if _is_plain(value)}
            content.pop(f"{prefix}hparams_type", None)


def write(content: Content, path: Path) -> None:
    """Write a checkpoint whole or not at all, and refuse one that could not be loaded weights-only."""
    with writing(path.parent):
        path.parent.mkdir(exist_ok=True)
    with atomic_file(path) as file:
        torch.save(content, file)
        file.flush()
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
            raise InputError(
                f"The checkpoint holds {', '.join(sorted(unsafe))}, so it could not be loaded with weights_only=True. "
                "Keep only tensors and plain containers in state dicts and in on_save_checkpoint."
            )


def parts_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.parts")


def large_tensors(content: Content) -> dict[str, tuple[dict[Any, Any], Any]]:
    """Map the key of each tensor that the parts may hold to the table that it lies in, and its name there."""
    tables = dict(zip(("weights", "weights/unaveraged"), all_weights(content), strict=False))
    for number, optimizer in enumerate(content.get("optimizer_states", ())):
        states = optimizer["state"] if isinstance(optimizer.get("state"), dict) else {}
        # These tables are the optimiser's own, so they are copied before anything is put into them.
        states |= {place: dict(state) for place, state in states.items() if isinstance(state, dict)}
        tables |= {f"optimizers/{number}/{at}": state for at, state in states.items() if isinstance(state, dict)}
    return {
        f"{prefix}/{name}": (table, name)
        for prefix, table in tables.items()
        for name, value in table.items()
        if isinstance(value, torch.Tensor)
    }


def read(
    path: Path, *, mmap: bool = False, parts: Wanted = "all", into: Callable[[], Mapping[str, Any]] = dict
) -> Content:
    """Read a checkpoint. Weights that lie in its parts are read straight into those of `into` that fit them."""
    content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    if parts == "none" or PARTS not in content:
        return content
    is_averaged, unread = len(all_weights(content)) > 1, []
    present = {} if is_averaged else {f"weights/{name}": weight for name, weight in into().items()}
    for key, (table, name) in large_tensors(content).items():
        if (stored := table[name]).is_meta and (parts == "all" or key.startswith("weights/")):
            own: Any = present.get(key)
            is_dense = type(own) is torch.Tensor or is_slice(own)
            fits = is_dense and (own.shape, own.dtype) == (stored.shape, stored.dtype)
            table[name] = own if fits else torch.empty_like(stored, device="cpu")
            unread.append(key)
    read_parts_of(content, path, unread)
    return content


def read_parts_of(content: Content, path: Path, keys: Collection[str]) -> None:
    if keys:
        from koja.runs.parts import read_parts  # torch.distributed.checkpoint takes a second to import.

        places = large_tensors(content)
        read_parts({key: places[key][0][places[key][1]] for key in keys}, parts_of(path))


def read_again(path: Path, parts: Wanted = "all") -> Content:
    """Map a checkpoint that has been examined. Its tensors stay readable if the file is deleted after this."""
    try:
        return read(path, mmap=True, parts=parts)
    except FileNotFoundError:
        raise InputError(f"The run has meanwhile replaced {path} with a later checkpoint. Try again.") from None


def examine(path: Path) -> Checkpoint:
    """Check that a checkpoint file is whole, and read koja's state from it."""
    bring(path)
    bring(parts_of(path))
    try:
        # torch.load does not verify checksums, so a flipped bit would load as a wrong weight.
        with zipfile.ZipFile(path) as archive:
            if (entry := archive.testzip()) is not None:
                raise ValueError(f"{entry} fails its checksum")
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            raise ValueError(f"it names {', '.join(sorted(unsafe))}, which weights-only loading refuses")
        stored: Any = (content := read(path, mmap=True, parts="none")).get("koja")
        if PARTS in content:
            _check_parts(parts_of(path), content[PARTS])
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise DamagedCheckpointError(f"The checkpoint {path} is damaged: {first_line}.") from error
    check_format(stored, path)
    check_resolved(stored.get("config"), path)
    return Checkpoint(path, RunState.read(stored, path))


def _check_parts(folder: Path, checksums: Mapping[str, str]) -> None:
    present = {file.name: checksum_of(file) for file in folder.glob("*.safetensors")}
    if wrong := sorted(name for name in {*present, *checksums} if present.get(name) != checksums.get(name)):
        raise ValueError(f"{folder.name}/{wrong[0]} {'fails its checksum' if wrong[0] in present else 'is missing'}")


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, [*value, *value.values()]))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str)

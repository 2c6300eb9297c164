"""What a module, a network, a layer and a data module may offer koja, and what koja hands to them.

Every offer is optional, so an ordinary LightningModule needs no base class. The core looks these names up only here.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import Any, ClassVar, Self, TypedDict

from koja.views import Section


@dataclass(frozen=True)
class _Offer:
    @classmethod
    def of(cls, owner: object) -> Self:
        """Read what `owner`, an object or its class, defines. Whatever it lacks gets its default."""
        return cls(**{entry.name: getattr(owner, entry.name) for entry in fields(cls) if hasattr(owner, entry.name)})


@dataclass(frozen=True)
class ModuleOffer(_Offer):
    """What a LightningModule may define."""

    main_metric: str = "val/loss"
    """The logged value by which checkpoints and runs are ranked."""
    higher_is_better: bool = False
    expects: str | None = None
    """If this is set, a data module is refused unless its `provides` is the same."""
    view: Callable[[Any], list[Section]] | None = None
    """`view(data)` returns sections for the run's report."""
    showcase: Callable[[Any, str], str] | None = None
    """`showcase(data, run)` returns the text to print when the run finishes."""
    evaluate: Callable[..., dict[str, Any]] | None = None
    """`evaluate(data, is_training_data)` returns what `koja evaluate` prints. It may also take a `folder` for files."""
    complete_network: Callable[[Callable[[], Any]], None] | None = None
    """`complete_network(open_data)` gives a network from a checkpoint what an end hook would have given it.
    `open_data()` returns the run's data module. Call it late, so that the network is of use without the data."""


@dataclass(frozen=True)
class Field:
    """One input of a `Service`: a key of the request's JSON object, and a control on the page."""

    name: str
    type: type | UnionType = str
    """`str`, `int`, `float`, `bool`, `str | float` for text or a number, or `Path` for a file that is uploaded."""
    hint: str = ""
    """A sentence that says what to give."""
    _: KW_ONLY
    default: Any = ...
    """What stands for the field if it is left out or null. A field without a default is required."""
    example: Any = None
    """A value for the example request, and for the message that the field is missing."""
    at_least: float | None = None
    at_most: float | None = None
    """The greatest number, or the most characters of a text. Use it to limit the work that one request asks for."""
    choices: Sequence[str] = ()
    multiline: bool = False
    hidden: bool = False
    """Set this to leave the field off the page. The API still takes it, so the model can say why it has no use."""

    @property
    def is_required(self) -> bool:
        return self.default is ...


@dataclass(frozen=True)
class Service:
    """What `koja serve` makes of a network: the route `POST /api/VERB`, and a page that tries it."""

    verb: str
    title: str
    fields: Sequence[Field]
    answer: Callable[..., dict[str, Any]]
    """This gets each field as a keyword argument, and returns JSON values. It raises `InputError` for bad input.
    A name that Python reserves gains an underscore, as in `class_`."""
    show: Callable[[dict[str, Any]], list[Section]] | None = None
    """`show(answer)` returns the sections in which the generated page shows an answer. Without it, JSON is shown."""
    page: Path | None = None
    """A folder whose `index.html`, a Jinja template, replaces the generated page. It is served under `/static/`."""


@dataclass(frozen=True)
class OnnxGraph:
    """One file of `koja export --format onnx`."""

    module: Any
    """The `nn.Module` whose `forward` is exported. It takes tensors, and returns one or a tuple of them."""
    inputs: Mapping[str, Sequence[str]]
    """The name of each input, with a name for each of its leading axes that may have any size."""
    outputs: Sequence[str]
    examples: Sequence[Sequence[Any]]
    """Inputs of several sizes. The first is traced, and needs sizes above 1. onnxruntime must agree on all."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What a user of the file needs to know, such as labels. Each value is stored in its metadata, as JSON."""


@dataclass(frozen=True)
class NetworkOffer(_Offer):
    """What the exported network may define. That is `model.network` if the config has one, and else the module."""

    save_files: Callable[[Path], None] | None = None
    """`save_files(folder)` writes files beside the weights, such as a tokenizer."""
    service: Callable[[], Service] | None = None
    """`service()` returns the page and the route that `koja serve` gives the network."""
    move_other_parts: Callable[[Any], None] | None = None
    """`move_other_parts(device)` moves what `to` does not reach, when the network is loaded onto a GPU."""
    onnx_graphs: Callable[[], Mapping[str, OnnxGraph]] | None = None
    """`onnx_graphs()` returns what `koja export --format onnx` writes, by the files' names without their suffix."""
    save_for_transformers: Callable[[Path], str] | None = None
    """`save_for_transformers(folder)` writes the network for Transformers itself, and names the call that loads it."""
    save_for_saelens: Callable[[Path, Path], None] | None = None
    """`save_for_saelens(folder, final_folder)` writes for SAELens, into a folder that will get the second name."""


@dataclass(frozen=True)
class LayerOffer(_Offer):
    """What any `nn.Module` within the model may define. A callback may define `transient_attributes` too."""

    is_pretrained: bool = False
    """Set this if the constructor loads the layer's frozen weights, so that checkpoints can leave them out."""
    merged_buffers: Mapping[str, str] = field(default_factory=dict)
    """For each buffer that a forward pass changes, the rule that merges the changes of several micro-batches."""
    blocks_to_shard: Callable[[], Sequence[Any]] = list
    """`blocks_to_shard()` returns the submodules whose weights FSDP gathers only while they run."""
    transient_attributes: Sequence[str] = ()
    """The attributes that koja should not save, although training changes them, since a resumed run can do without."""


class DataOffer:
    """What a data module may declare. `ScheduledDataModule` inherits this, and has the methods that it may define."""

    provides: ClassVar[str | None] = None
    """What a batch holds, in words, for a module's `expects` to be compared with."""
    loads_without_sums: ClassVar[bool] = False
    """Set this if `load` gives the same bytes with any number of threads. Otherwise koja runs `load` on one thread,
    which costs time, because changing the thread count clears torch's caches."""
    path_keys: ClassVar[Sequence[str]] = ("path", "train_path", "dev_path", "test_path")
    """Glob patterns of the arguments that are paths. koja stores them as absolute paths, and lets them change when a
    run resumes."""
    keys_that_may_change: ClassVar[Sequence[str]] = ("encoding*", "*_column", "*.file", "*.table", "*.version")
    """Glob patterns of other arguments that may change on resume, because the fingerprint covers all their effect on
    training. What a subclass declares, here and in `path_keys`, counts in addition to these usual names."""
    batch_keys: ClassVar[Sequence[str]] = ("*batch*",)
    """Glob patterns of the arguments that only cut the records into batches. When one is amended, the place in the
    data carries over. Any other starts a new epoch. What a subclass declares counts in addition here too."""
    fixed_keys: ClassVar[Sequence[str]] = ()
    """Glob patterns of the arguments that the model is built for, which cannot be amended."""


@dataclass(frozen=True)
class RunContext:
    """All that a run tells a data module. The defaults suit one that is used outside a run."""

    seed: int = 0
    pins: Mapping[str, Any] = field(default_factory=dict)
    """What the data module's `pins()` returned when the run began. It is empty in a new run."""
    max_ticks: int | None = None
    max_epochs: float | None = None
    first_step: int = 0
    """The step at which training starts or resumes."""
    limit_val_batches: int | float | None = None
    """A number or a share of the validation batches, counted over all ranks."""
    evens_out_ranks: bool = False
    """Whether every rank must run as many micro-batches as the busiest one, as FSDP requires."""
    max_steps: int | None = None
    limit_train_batches: int | float | None = None
    """The number or the share of an epoch's steps that are trained on."""
    is_under_way: bool = False
    """Whether the run has accepted this data already. It should then go on, even where a new run would be refused."""
    spec: Mapping[str, Any] | None = None
    """What `spec()` returned when the run began, if an amendment has given the run other data since. A data module
    that makes a vocabulary from its records must use this one instead, and return it from `spec()`."""
    earlier_pins: Mapping[str, Any] = field(default_factory=dict)
    """What `pins()` returned before, if an amendment is now reading the data anew. `pins` is then empty."""
    amended_keys: Sequence[str] = ()
    """The data module's arguments that such an amendment types or changes, as dotted names."""


class ConstructorArguments(TypedDict, total=False):
    """What koja passes to a constructor that has a parameter of the same name."""

    spec: dict[str, Any]
    """A module or network gets the data module's `spec()`."""
    network: Any
    """A module gets the network that was built from `model.network`."""
    stage1: Any
    """A second stage's network gets the first stage's."""
    saved_files: Path | None
    """A network gets the folder that `save_files` wrote when it is loaded, and None when it is trained."""


def call_evaluate(evaluate: Callable[..., Any], data: Any, is_training_data: bool, folder: Path) -> dict[str, Any]:
    """Call a module's `evaluate` in whichever of its two forms it has."""
    if "folder" in inspect.signature(evaluate).parameters:
        return evaluate(data, is_training_data, folder=folder)
    return evaluate(data, is_training_data)

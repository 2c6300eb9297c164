"""Load a Transformers model to build on, from the Hugging Face Hub or a folder, or make a small one for tests."""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import nn

from koja.data.cache import cached_folder, digest, file_digest
from koja.errors import InputError, KojaError
from koja.system.display import expand

END_OF_TEXT = "<|endoftext|>"
_MODEL_FILES = (".json", ".safetensors", ".bin", ".model", ".txt")
_VOCAB_SIZE = 1024
_LEAST_VOCAB_SIZE = 257  # every byte, and the end of a text
_SET_WHEN_MADE = (
    "vocab_size", "bos_token_id", "eos_token_id", "architectures", "dtype", "transformers_version", "_name_or_path",
)  # fmt: skip
_COUNTS_POSITIONS_FROM_TWO = "roberta|^(camembert|mpnet|longformer|luke|ibert|data2vec-text|xmod)$"
_KEYS_NAMING_CODE = re.compile("^_|implementation|kernel.*(repo|hub)|^auto_map$|^quantization_config$")


class Backbone(NamedTuple):
    name: str  # a name on the Hub, or a folder's absolute path
    revision: str  # the Hub's commit, or a digest of the folder's files

    def config(self) -> Any:
        with _transformers(self.name) as transformers:
            found = transformers.AutoConfig.from_pretrained(self.name, **self._options())
            found._attn_implementation = found._experts_implementation = None  # either could name code to download
            return found

    def model(self, config: Any = None, kind: str = "AutoModel", *, whole: bool = False) -> Any:
        """Load the model in float32. `config` may ask for fewer layers. Missing weights are random, unless `whole`."""
        with _transformers(self.name) as transformers:
            options = {"config": config or self.config(), "dtype": torch.float32, **self._options()}
            options["use_kernels"] = False  # On a GPU, Transformers would download kernels and swap them in.
            model, report = getattr(transformers, kind).from_pretrained(self.name, output_loading_info=True, **options)
        if whole and (missing := report["missing_keys"]):
            raise InputError(f"{self.name} lacks weights that {type(model).__name__} needs: {min(missing)}.")
        return model

    def tokenizer(self) -> Any:
        with _transformers(self.name) as transformers:
            return transformers.AutoTokenizer.from_pretrained(self.name, **self._options())

    def plain_tokenizer(self) -> Tokenizer:
        """Return the tokenizer without Transformers' wrapper, which a stored model does not need."""
        if (backend := getattr(self.tokenizer(), "backend_tokenizer", None)) is None:
            raise InputError(f"{self.name} has no tokenizer.json, which gives the offsets of its tokens.")
        return _for_raw_text(Tokenizer.from_str(backend.to_str()))

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def file(self, name: str, setting: str) -> Path:
        """Return one of its files, downloaded if need be. An error names `setting`."""
        return Path(self.name, name) if self.is_local else _download(self.name, self.revision, name, setting)

    def copy_to(self, folder: Path) -> None:
        """Copy the files of a local backbone into a new folder."""
        folder.mkdir()
        for file in _model_files(Path(self.name)):
            shutil.copyfile(file, folder / file.name)

    def _options(self) -> dict[str, Any]:
        return {"trust_remote_code": False, "revision": None if self.is_local else self.revision}


class BackboneChoice:
    """The backbone that a config names. It is looked up on first use, and a resumed run keeps the same revision."""

    def __init__(self, name: Any, setting: str) -> None:
        self.name = name
        self.setting = setting
        self._pinned: list[str] | None = None

    @cached_property
    def found(self) -> Backbone:
        if not isinstance(self.name, str):
            raise InputError(f"{self.setting} must be a model's name or folder; got {self.name!r}.")
        return find_backbone(self.name, self._pinned, setting=self.setting)

    def pins(self) -> dict[str, Any]:
        return {"backbone": list(self.found)} if isinstance(self.name, str) else {}

    def repin(self, pins: dict[str, Any]) -> None:
        self._pinned = pins.get("backbone")


def find_backbone(name: str, pinned: Iterable[str] | None = None, *, setting: str = "model.backbone") -> Backbone:
    """Look up a folder, or NAME or NAME@REVISION on the Hub. `pinned` is what an earlier start of the run found."""
    earlier = None if pinned is None else Backbone(*pinned)
    folder = expand(name)
    if earlier is not None and earlier.is_local and not folder.is_dir():
        folder = Path(earlier.name)  # the name was relative to another working folder
    if folder.is_dir() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?", name):
        if not (folder / "config.json").is_file():
            raise InputError(f"{setting}: {folder} is not a folder with a config.json.")
        found = Backbone(str(folder.absolute()), digest([file_digest(path) for path in _model_files(folder)]))
        if earlier is not None and earlier.revision != found.revision:
            raise InputError(f"The files in {folder} have changed since this run began. Restore them, or start anew.")
        return found
    if earlier is not None:
        return earlier
    repository, _, revision = name.partition("@")
    return Backbone(repository, _download(repository, revision, "config.json", setting).parent.name)


def _download(repository: str, revision: str, file: str, setting: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, revision=revision or None))
    except Exception as error:  # the Hub's client lets its HTTP library's errors through
        raise InputError(
            f"{setting}: {repository} is no folder, and its {file} cannot be fetched from the Hugging Face Hub "
            f"({type(error).__name__}: {_first_line(error)}). Check the name. Without a network, run "
            f"`hf download {repository} --local-dir FOLDER` elsewhere, and give {setting}=FOLDER."
        ) from error


def make_backbone(
    settings: dict[str, Any], texts: Callable[[], Iterable[str]], texts_key: str, kind: str = "AutoModel"
) -> Backbone:
    """Make a backbone with random weights from a Transformers config, and a byte-level tokenizer from `texts`."""
    if "model_type" not in settings:
        raise InputError("A backbone given by its config needs a model_type, such as bert or gpt2.")

    def build(folder: Path) -> None:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=settings.get("vocab_size", _VOCAB_SIZE),
            special_tokens=[END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(texts(), trainer)
        ids = {"vocab_size": tokenizer.get_vocab_size(), "bos_token_id": 0, "eos_token_id": 0}
        with _transformers(json.dumps(settings)) as transformers, torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            config = transformers.AutoConfig.for_model(**_without_code(settings) | ids)
            getattr(transformers, kind).from_config(config).save_pretrained(folder)
            wrapped = transformers.PreTrainedTokenizerFast(
                tokenizer_object=tokenizer, bos_token=END_OF_TEXT, eos_token=END_OF_TEXT
            )
            wrapped.save_pretrained(folder)

    folder = cached_folder("backbones", [settings, texts_key, kind], build)
    return Backbone(str(folder), folder.name)


def keep_made_backbone(
    spec: Mapping[str, Any] | None, settings: dict[str, Any], make: Callable[[], Backbone]
) -> Backbone:
    """Return the backbone that a run made from its first data, which `spec` names. Without a spec, `make` one."""
    if spec is None:
        return make()
    kept = Backbone(*spec["backbone"])
    is_there = (Path(kept.name) / "config.json").is_file()
    if is_there and Path(kept.name).name == kept.revision and _was_made_with(kept, settings):
        return kept
    made = make()  # With other settings this changes the spec, which koja refuses.
    if kept.is_local and not is_there and made.revision != kept.revision:
        raise InputError(
            f"The run made its backbone and tokenizer from its first data, and {kept.name} no longer holds them. "
            "`koja inspect` with the run's first settings makes them again."
        )
    return made


def _was_made_with(backbone: Backbone, settings: dict[str, Any]) -> bool:
    """A tokenizer has fewer tokens than `vocab_size` if its texts were short."""
    found = backbone.config().to_dict()
    with _transformers(json.dumps(settings)) as transformers:
        asked = transformers.AutoConfig.for_model(**_without_code(settings)).to_dict()
    differs = any(found.get(key) != value for key, value in asked.items() if key not in _SET_WHEN_MADE)
    return not differs and found["vocab_size"] <= max(settings.get("vocab_size", _VOCAB_SIZE), _LEAST_VOCAB_SIZE)


def save_skeleton(folder: Path, config: Any, tokenizer: Tokenizer | None = None) -> None:
    """Save a backbone's config and tokenizer. Its weights are saved with the rest of the run's model."""
    (folder / "config.json").write_text(config.to_json_string(use_diff=False), encoding="utf-8")
    if tokenizer is not None:
        save_tokenizer(folder, tokenizer)


def save_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")


def load_skeleton(folder: Path, kind: str = "AutoModel") -> Any:
    """Build the model that `save_skeleton` described, with uninitialised weights."""
    with _transformers(folder) as transformers:
        from transformers.initialization import no_init_weights

        stored = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        config = transformers.AutoConfig.for_model(**_without_code(stored))
        with no_init_weights():
            return getattr(transformers, kind).from_config(config, dtype=torch.float32, trust_remote_code=False)


def load_tokenizer(folder: Path) -> Tokenizer:
    try:
        return _for_raw_text(Tokenizer.from_file(str(folder / "tokenizer.json")))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"Cannot load {folder / 'tokenizer.json'}: {error}.") from error


def fuse_gelu(model: nn.Module) -> None:
    """Replace GPT-2's GELU, which takes eight kernels, with torch's, which takes one."""
    from transformers.activations import NewGELUActivation

    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(parent, name, nn.GELU("tanh"))


def position_limit(config: Any) -> int | None:
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if not limit or limit < 0:
        return None
    return limit - 2 if re.search(_COUNTS_POSITIONS_FROM_TWO, config.model_type) else limit


def _model_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.suffix in _MODEL_FILES and path.is_file())


def _for_raw_text(tokenizer: Tokenizer) -> Tokenizer:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # `<s>` in a user's text is text
    return tokenizer


def _without_code(settings: Any) -> Any:
    """Remove the keys by which a stranger's config could name code or kernels to download."""
    if not isinstance(settings, dict):
        return settings
    return {key: _without_code(value) for key, value in settings.items() if not _KEYS_NAMING_CODE.search(key)}


@contextmanager
def _transformers(source: object) -> Iterator[Any]:
    """Yield Transformers with its warnings about unused weights silenced, and turn its errors into InputErrors."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except KojaError:
        raise
    except Exception as error:
        raise InputError(f"Cannot load the backbone {source}: {_first_line(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [""])[0][:300]

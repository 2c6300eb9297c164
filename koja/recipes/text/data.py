"""The text data module, whose batches are activations. `conf/data/text.yaml` explains its options."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor

from koja.data.cache import Arrays, cached_arrays, digest
from koja.data.loader import TrainingLoader, one_thread
from koja.data.module import DataReport, ScheduledDataModule
from koja.data.rejects import shown
from koja.data.row_cache import JoinedRows
from koja.data.schedule import Indices, Schedule, ShuffledSchedule, cut
from koja.errors import InputError, check_counts, check_number
from koja.models.backbones import BackboneChoice, keep_made_backbone, position_limit
from koja.readers.text_files import check_encoding
from koja.recipes.text import activations, review
from koja.recipes.text.corpus import COLUMN, HELD_OUT_SHARE, UNIT, Corpus
from koja.recipes.text.language_model import LanguageModel
from koja.recipes.text.schedule import BlockSchedule
from koja.recipes.text.small_model import make_small_model
from koja.recipes.text.windows import Windows
from koja.system import devices

_PROBED_TOKENS = 2048
_TOKENS_AT_ONCE = 4096
_FIRST_RECORDS = 5
_NO_TEMPLATE = "as lines of `role: content`, because the tokenizer has no chat template"


class Text(ScheduledDataModule):
    """A tick is one token. A batch is float32 [tokens, width], shuffled across texts."""

    provides = "a language model's activations"
    fixed_keys = ("backbone*", "layer")
    loads_without_sums = True

    def __init__(
        self,
        *,
        path: str | None = None,
        train_path: str | None = None,
        dev_path: str | None = None,
        test_path: str | None = None,
        hub: dict[str, Any] | None = None,
        encoding: str | None = None,
        text_column: str | None = COLUMN,
        field: str | None = None,
        unit: str = UNIT,
        filters: dict[str, Any] | None = None,
        limit: int | None = None,
        stratify_by: str | None = None,
        max_unusable_share: float = 0.1,
        held_out_share: float = HELD_OUT_SHARE,
        max_validation_tokens: int = 30_000,
        backbone: str | dict[str, Any] = "distilbert/distilgpt2",
        layer: int | str | None = None,
        context: int = 128,
        max_cache_gb: float = 20,
        always_cache: bool = True,
        block_tokens: int = 250_000,
        cache_device: str | None = None,
        **batching: Any,
    ) -> None:
        super().__init__(**batching)
        check_encoding("data.encoding", encoding)
        check_counts("data", max_validation_tokens=max_validation_tokens, block_tokens=block_tokens)
        check_number("data.context", context, whole=True, at_least=2)
        check_number("data.max_cache_gb", max_cache_gb, at_least=0)
        check_number("data.max_unusable_share", max_unusable_share, at_least=0, at_most=1)
        check_number("data.held_out_share", held_out_share, at_least=0, below=1)
        self.backbone = BackboneChoice(backbone, "data.backbone")
        self.corpus = Corpus(
            path,
            {"train": train_path, "dev": dev_path, "test": test_path},
            hub or {},
            {"encoding": encoding, "unit": unit, "field": field},
            text_column,
            {"filters": filters, "limit": limit, "stratify_by": stratify_by},
            self.backbone,
            max_unusable_share,
            held_out_share,
            max_validation_tokens,
        )
        self.layer, self.context, self.max_cache_gb, self.block_tokens = layer, context, max_cache_gb, block_tokens
        self.always_cache, self._cache_device = always_cache, cache_device
        self._blocks: dict[tuple[int, int], np.ndarray] = {}

    @cached_property
    def language_model(self) -> LanguageModel:
        texts, settings = self.corpus.training, self.backbone.name  # a fault in the text need not wait for a download
        if isinstance(settings, dict):
            source = keep_made_backbone(self.run_context.spec, settings, partial(make_small_model, settings, texts))
        else:
            source = self.backbone.found
        if self.context > (limit := position_limit(source.config()) or self.context):
            raise InputError(f"data.context={self.context}, but the language model has only {limit} positions.")
        (model := LanguageModel(source, self.layer)).move_to(devices.cache_device(self._cache_device))
        return model

    @cached_property
    def splits(self) -> tuple[Windows, Windows]:
        return self.corpus.windows(self.language_model.tokenizer, self.context - 1)

    @cached_property
    def statistics(self) -> dict[str, Any]:
        """Of a few training windows: the mean, and the root mean square around it. Amended data keeps the run's."""
        if (kept := self.run_context.spec) is not None:
            return {"mean": kept["mean"], "scale": kept["scale"]}
        model, windows = self.language_model, self.splits[0]

        def probe() -> Arrays:
            with model.stopping_at_layer(), one_thread(), devices.without_tf32():
                states = torch.cat(model.states([windows[index] for index in windows.spread(_PROBED_TOKENS)])).double()
                scale = float((states - states.mean(0)).square().mean().sqrt())
                return Arrays({}, {"mean": states.mean(0).float().tolist(), "scale": scale or 1.0})

        key = [windows.key, model.source.revision, model.layer, *devices.device_key(model.device)]
        return cached_arrays("activation-probes", key, probe).facts

    @property
    def width(self) -> int:
        return len(self.statistics["mean"])

    @cached_property
    def is_stored(self) -> bool:
        """Decided by the config and the data alone, since it changes the order of the tokens."""
        fits = activations.size_in_bytes(self.splits[0].tokens, self.width) <= self.max_cache_gb * 1e9
        return fits and (self.always_cache or not self._is_one_pass)

    @cached_property
    def _is_one_pass(self) -> bool:
        """Whether the run began with a budget that reads no token twice, so that a cache could not pay."""
        context = self.run_context
        if (pinned := {**context.earlier_pins, **context.pins}.get("is_one_pass")) is not None:
            return pinned
        tokens = self.splits[0].tokens
        limits = (context.max_ticks, 1), (context.max_epochs, tokens), (context.max_steps, self.batch_size)
        return any(limit is not None and limit * unit <= tokens for limit, unit in limits)

    def spec(self) -> dict[str, Any]:
        model = self.language_model
        return {"backbone": list(model.source), "layer": model.layer, "context": self.context, **self.statistics}

    def schedule(self, seed: int) -> Schedule:
        if self.is_stored:
            return ShuffledSchedule(self.splits[0].tokens, self.batch_size, seed=seed)
        return BlockSchedule(self.splits[0].lengths, self.batch_size, block_tokens=self.block_tokens, seed=seed)

    def train_dataloader(self) -> TrainingLoader:
        if self.is_stored:
            self._stored  # noqa: B018 (written once, before any worker starts)
        elif self.num_workers and self.language_model.device.type != "cpu":
            raise InputError("A loader worker cannot recompute activations on a GPU. Set data.num_workers=0.")
        return super().train_dataloader()

    def load(self, indices: Indices) -> Tensor:
        if self.is_stored:
            return activations.unpacked(self._stored[indices], self.width)
        runs = np.split(indices, 1 + np.flatnonzero(np.diff(indices[:, 1])))
        return activations.unpacked(np.concatenate([self._block(*own[0, :2])[own[:, 2]] for own in runs]), self.width)

    @cached_property
    def _stored(self) -> JoinedRows:
        return activations.on_disk(self.language_model, self.splits[0], self.width)

    def _block(self, epoch: int, block: int) -> np.ndarray:
        if (epoch, block) not in self._blocks:
            self._blocks.clear()
            windows = self._block_schedule.windows_of(int(epoch), int(block))
            self._blocks[epoch, block] = activations.computed(self.language_model, self.splits[0], windows)
        return self._blocks[epoch, block]

    @cached_property
    def _block_schedule(self) -> Any:
        return self.schedule(self.seed)

    def validation_batches(self) -> Sequence[Indices]:
        return cut(np.arange(self.splits[1].tokens), _TOKENS_AT_ONCE)

    def load_validation(self, indices: Indices) -> Tensor:
        return activations.unpacked(self._held_out[indices], self.width)

    @cached_property
    def _held_out(self) -> JoinedRows:
        return activations.on_disk(self.language_model, self.splits[1], self.width)

    def examples(self, max_tokens: int) -> Iterator[tuple[list[np.ndarray], Tensor]]:
        """Training windows, a few at a time, with their activations end to end."""
        windows = self.splits[0]
        starts = windows.lengths.cumsum() - windows.lengths
        for some in cut(windows.spread(max_tokens), -(-_TOKENS_AT_ONCE * len(windows) // windows.tokens)):
            if self.is_stored:
                packed = self._stored[np.concatenate([starts[own] + np.arange(len(windows[own])) for own in some])]
            else:
                packed = activations.computed(self.language_model, windows, some)
            yield [windows[index] for index in some], activations.unpacked(packed, self.width)

    def name_records(self, indices: Indices) -> list[str]:
        return [f"(token {own})" for own in indices[:_FIRST_RECORDS].tolist()] + ["…"] * (len(indices) > _FIRST_RECORDS)

    def fingerprint(self) -> str:
        return digest([texts.fingerprint for texts in self.corpus.seen])

    def has_test_split(self) -> bool:
        return "test" in self.corpus.files

    def pins(self) -> dict[str, Any]:
        return self.backbone.pins() | ({} if self.always_cache else {"is_one_pass": self._is_one_pass})

    def repin(self, pins: dict[str, Any]) -> None:
        self.backbone.repin(pins)

    def report(self) -> DataReport:
        objections = [*review.objections(self.corpus)]
        if objections and not self.run_context.is_under_way:  # A run that is under way goes on as it began.
            raise InputError("\n".join(objections))
        (train, dev), model, seen = self.splits, self.language_model, self.corpus.seen
        size, block = (decimal(activations.size_in_bytes(own, self.width)) for own in (train.tokens, self.block_tokens))
        facts = {
            "texts": sum(len(texts.dataset) for texts in seen),
            "training": {"windows": len(train), "tokens": train.tokens},
            "validation" + ", held out of training" * (len(seen) == 1): {"windows": len(dev), "tokens": dev.tokens},
            "test split": ", ".join(file.name for file in self.corpus.files.get("test", [])[:3]) or "none",
            "language model": f"{model.source.name} at {model.source.revision[:12]}",
            "layer": f"{model.layer}, {self.width} wide",
            "activations": f"{size}, "
            + ("written to the cache" if self.is_stored else f"recomputed in blocks of {block}"),
        }
        if chats := sum(texts.notes.kinds.get("chat", 0) for texts in seen):
            how = "through the tokenizer's chat template" if any(texts.has_markers for texts in seen) else _NO_TEMPLATE
            facts["chats"] = f"{chats:,}, written {how}"
        first = [shown(text) for text in seen[0].dataset.head(_FIRST_RECORDS)]
        unused = [*review.unused(self.corpus), *objections]
        return DataReport(facts, [texts.dataset.left_out for texts in seen], first, unused)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the caches again, rather than receive them."""
        return {name: own for name, own in super().__getstate__().items() if name not in ("_stored", "_held_out")}

"""The treebank as both models see it: its splits, what is left out of them, and their order."""

import logging
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from koja.data.buckets import BucketedSchedule, interleave
from koja.data.cache import Arrays, cached_arrays, digest
from koja.data.module import DataReport, ScheduledDataModule
from koja.data.rejects import Rejects, new_to_the_run
from koja.data.schedule import Indices, cut
from koja.errors import InputError, check_counts, check_number
from koja.models.backbones import Backbone, BackboneChoice, keep_made_backbone, make_backbone
from koja.readers.splits import check_training_split, find_split_files, seen_splits, split_of
from koja.readers.text_files import check_encoding
from koja.readers.unused import unused_columns, unused_files
from koja.recipes.ud import splitter
from koja.recipes.ud.download import OFFICIAL, fetch_treebank
from koja.recipes.ud.files import find_splits, misnamed_parts
from koja.recipes.ud.sentences import Sentence
from koja.recipes.ud.sources import SAMPLE, UnusedColumns, has_swapped_tags
from koja.recipes.ud.stored import StoredSentences, open_sentences
from koja.system.display import expand

log = logging.getLogger(__name__)
_VALIDATION_BATCH = 16
_FIRST_RECORDS = 3
_SENTENCES_JUDGED = 100
_RELEASE = "r2.18"
_HELD_OUT_SHARE = 0.05


class Splits(NamedTuple):
    train: StoredSentences
    dev: StoredSentences
    rejects: list[Rejects]


class Treebank(ScheduledDataModule):
    """Batches are lists of `Sentence`; each model's subclass makes arrays of them. See `conf/data/ud.yaml`."""

    provides = "treebank sentences"
    loads_without_sums = True
    keys_that_may_change = ("repository",)
    batch_keys = ("mixing",)
    fixed_keys: ClassVar[Sequence[str]] = ("backbone*",)

    def __init__(
        self,
        *,
        path: str | None = None,
        train_path: str | None = None,
        dev_path: str | None = None,
        test_path: str | None = None,
        treebank: str | None = None,
        release: str = _RELEASE,
        repository: str = OFFICIAL,
        encoding: str | None = None,
        backbone: str | dict[str, Any] | None = None,
        max_length: int = 1000,
        mixing: int = 32,
        max_unusable_share: float = 0.1,
        held_out_share: float = _HELD_OUT_SHARE,
        max_validation_sentences: int = 500,
        **batching: Any,
    ) -> None:
        super().__init__(**batching)
        check_encoding("data.encoding", encoding)
        check_counts("data", max_length=max_length, mixing=mixing, max_validation_sentences=max_validation_sentences)
        check_number("data.max_unusable_share", max_unusable_share, at_least=0, at_most=1)
        check_number("data.held_out_share", held_out_share, at_least=0, below=1)
        self.path = path
        self.named_paths = {"train": train_path, "dev": dev_path, "test": test_path}
        self.treebank, self.release, self.repository = treebank, release, repository
        self.encoding = encoding
        self.backbone_choice = BackboneChoice(backbone, "model.backbone")
        self.max_length = max_length
        self.mixing = mixing
        self.max_unusable_share = max_unusable_share
        self.held_out_share = held_out_share
        self.max_validation_sentences = max_validation_sentences
        self._unused_columns: UnusedColumns = {}

    @cached_property
    def files(self) -> dict[str, list[Path]]:
        path: str | Path | None = self.path
        if path is None and self.treebank is not None:
            path = fetch_treebank(self.treebank, self.release, self.repository)
        return find_split_files(path, self.named_paths, find_splits) or {"train": [SAMPLE]}

    @cached_property
    def splits(self) -> Splits:
        read = [self.read(split) for split in seen_splits(self.files)]
        train, dev = [*(sentences for sentences, _ in read), *[StoredSentences.none()] * 2][:2]
        if not dev:
            hashes = np.unique(train.table["text_hash"])
            count = min(round(self.held_out_share * len(hashes)), self.max_validation_sentences, len(hashes) - 1)
            is_held_out = np.isin(train.table["text_hash"], hashes[:count])
            train, dev = train[~is_held_out], train[is_held_out]
        return Splits(train, dev, [rejects for _, rejects in read])

    def read(self, split: str) -> tuple[StoredSentences, Rejects]:
        sentences, rejects, unused = open_sentences(self.files[split], self.encoding)
        self._unused_columns |= unused
        rejects.check(self.max_unusable_share, "data.max_unusable_share")
        return sentences, rejects

    @cached_property
    def training(self) -> StoredSentences:
        """Those over the length limit too, since labels are taken from them all. The schedule leaves them out."""
        check_training_split(self.files)
        if self.files.get("train") == [SAMPLE]:
            log.info("No data.path: using the embedded sample, a few model-labelled Japanese and Korean sentences.")
        elif any(split_of(file) == "test" for file in self.files.get("train", ())):
            log.warning("A file to train on is named as a test split. Scores on that split will mean nothing.")
        return self.splits.train

    @cached_property
    def validation(self) -> StoredSentences:
        dev = self.splits.dev
        chosen = dev[dev.table["text_hash"].argsort(kind="stable")[: self.max_validation_sentences]]
        return chosen[chosen.table["characters"].argsort(kind="stable")]

    @cached_property
    def backbone(self) -> Backbone:
        if isinstance(settings := self.backbone_choice.name, dict):
            make = partial(make_backbone, settings, lambda: (own.text for own in self.training), self.fingerprint())
            return keep_made_backbone(self.run_context.spec, settings, make)
        return self.backbone_choice.found

    def spec(self) -> dict[str, Any]:
        if (kept := self.run_context.spec) is not None:  # A run of koja 0.1 has no splitter to keep.
            return {"backbone": list(self.backbone)} | {key: kept[key] for key in kept.keys() & {"splitter"}}

        def learn() -> Arrays:
            return Arrays({}, splitter.learn(list(self.training[: splitter.MAX_SENTENCES])))

        learnt = cached_arrays("ud-splitter", [splitter.VERSION, self.fingerprint()], learn)
        return {"backbone": list(self.backbone), "splitter": learnt.facts}

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of each training sentence, in the unit of `max_length`."""
        return self.training.table["characters"]

    def length_limit(self) -> tuple[int, str]:
        """The limit, and how a report should word it."""
        return self.max_length, f"over data.max_length={self.max_length} characters"

    @property
    def fits(self) -> np.ndarray:
        """Whether each training sentence is short enough to train on."""
        return self.lengths <= self.length_limit()[0]

    @cached_property
    def kept(self) -> Indices:
        """What the schedule's indices stand for."""
        if not len(kept := np.flatnonzero(self.fits)):
            raise InputError(f"Every training sentence is {self.length_limit()[1]}.")
        if self.run_context.spec is None:
            return kept
        if not len(kept := np.setdiff1d(kept, np.array([*self._new_symbols], np.int64))):
            raise InputError(f"{self._training_rejects()}\nNo training sentence is left.")
        self._training_rejects().check(self.max_unusable_share, "data.max_unusable_share")
        return kept

    def new_symbol(self, sentence: Sentence) -> tuple[str, str] | None:
        """For amended data, find something in a sentence that the run's network cannot learn: its kind, and itself."""
        return None

    @cached_property
    def _new_symbols(self) -> dict[int, tuple[str, str]]:
        """These are by the training sentence's index. One that is over the length limit is left out for that."""
        if self.run_context.spec is None:
            return {}
        indices = np.flatnonzero(self.fits).tolist()
        return {index: found for index in indices if (found := self.new_symbol(self.training[index]))}

    def _training_rejects(self) -> Rejects:
        rejects = deepcopy(self.splits.rejects[0])
        for index, (kind, symbol) in self._new_symbols.items():
            rejects.add(new_to_the_run(kind), self.training.place(index), symbol)
        return rejects

    def schedule(self, seed: int) -> BucketedSchedule:
        return BucketedSchedule(self.lengths[self.kept], self.batch_size, seed=seed, mixing=self.mixing)

    def micro_batches(self, indices: Indices, step: int) -> list[Indices]:
        return interleave(indices, -(-len(indices) // self.micro_batch_size))

    def load(self, indices: Indices) -> Any:
        return [self.training[index] for index in self.kept[indices]]

    def validation_batches(self) -> Sequence[Indices]:
        return cut(np.arange(len(self.validation)), _VALIDATION_BATCH)

    def load_validation(self, indices: Indices) -> Any:
        return [self.validation[index] for index in indices]

    def name_records(self, indices: Indices) -> list[str]:
        return [f"({self.training.place(index)})" for index in self.kept[indices]]

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        return digest(*(map(_content, split) for split in (self.splits.train, self.splits.dev)))

    def pins(self) -> dict[str, Any]:
        return self.backbone_choice.pins()

    def repin(self, pins: dict[str, Any]) -> None:
        self.backbone_choice.repin(pins)

    def report(self) -> DataReport:
        left_out = [self._training_rejects(), *self.splits.rejects[1:]]
        objections = [*self._idle_keys(), *self._misreadings()]
        if objections and not self.run_context.is_under_way:  # A run that is under way goes on as it began.
            raise InputError("\n".join(objections))
        _, cause = self.length_limit()
        for index in np.flatnonzero(~self.fits):
            left_out[0].add(cause, self.training.place(index), self.training[index].text)
        kept = self.training[self.kept]
        is_held_out = len(left_out) == 1
        facts = {
            "training": kept.counts(),
            "validation, held out of training" if is_held_out else "validation": self.validation.counts(),
            "test split": ", ".join(file.name for file in self.files.get("test", [])) or "none",
            "padding": f"{self.schedule(self.seed).padding_share():.1%}",
        }
        if not is_held_out and self.held_out_share != _HELD_OUT_SHARE:
            facts["data.held_out_share"] = "has no effect, because there is a dev split"
        unused = [line for folder in self._given_folders for line in unused_files(folder, self._files_read)]
        unused += [*unused_columns(self._unused_columns, ()), *self._overruled_sources(), *objections]
        return DataReport(facts, left_out, [sentence.bracketed() for sentence in kept[:_FIRST_RECORDS]], unused)

    @property
    def _files_read(self) -> list[Path]:
        return [file for files in self.files.values() for file in files]

    @property
    def _given_folders(self) -> list[Path]:
        """The folders that the user named, without those that lie in another of them."""
        paths = [expand(path).absolute() for path in (self.path, *self.named_paths.values()) if path]
        return [path for path in dict.fromkeys(paths) if path.is_dir() and not set(path.parents) & set(paths)]

    def _idle_keys(self) -> Iterator[str]:
        if self.treebank is None and (self.release, self.repository) != (_RELEASE, OFFICIAL):
            yield "data.release and data.repository concern a download. Set data.treebank, or leave them out."
        if self.encoding is not None and self._files_read == [SAMPLE]:
            yield "data.encoding describes files of yours, but data.path is not set."

    def _overruled_sources(self) -> Iterator[str]:
        if self.path is not None and self.treebank is not None:
            yield f"data.treebank={self.treebank}: data.path is read in its place"
        if self.path and expand(self.path).is_file() and not any(map(expand(self.path).samefile, self._files_read)):
            yield f"{self.path}: data.train_path is read in its place"

    def _misreadings(self) -> Iterator[str]:
        for folder in self._given_folders:
            for file in misnamed_parts(folder, self._files_read, self.encoding):
                if not any(map(file.samefile, self._files_read)):
                    yield (
                        f"{file} seems to be a part of the treebank, but its suffix is not .conllu. Save it as a "
                        ".conllu file, or move it out of the folder."
                    )
        if has_swapped_tags(self.splits.train[:_SENTENCES_JUDGED]):
            yield (
                f"{self.splits.rejects[0].source}: the universal tags are in the fifth column, and not in the fourth. "
                "Begin each file with the line: # global.columns = ID FORM LEMMA XPOS UPOS FEATS HEAD DEPREL DEPS MISC"
            )


def _content(sentence: Sentence) -> list[Any]:
    return [sentence.text, [(token.form, [word[:-1] for word in token.words]) for token in sentence.tokens]]

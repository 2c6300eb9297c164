"""What training either model shares: validation and evaluation by parsing, never by label accuracy."""

import logging
from itertools import islice
from typing import Any

import numpy as np

from koja import views
from koja.data.row_cache import progress
from koja.data.schedule import cut
from koja.data.step import gather
from koja.errors import InputError
from koja.models.optim import ScheduledAdamW
from koja.readers.splits import scored_split
from koja.recipes.ud.data import Treebank
from koja.recipes.ud.parser import Document, Parser
from koja.recipes.ud.scores import f1_scores, sentence_f1
from koja.recipes.ud.sentences import Sentence
from koja.recipes.ud.splitter import may_run_on
from koja.system.display import command

log = logging.getLogger(__name__)
_LOGGED_TREES = 3
_DRAWN_TREES, _DRAWN_WORDS = 4, range(7, 15)
_EVALUATION_BATCH = 256


class ParserModule(ScheduledAdamW):
    """`backbone` reaches the network through the data module's spec, since the data depends on its tokenizer."""

    expects = "treebank sentences"
    main_metric = "val/LAS"
    higher_is_better = True

    def __init__(self, network: Parser, *, backbone: str | dict[str, Any], **optimiser: Any) -> None:
        super().__init__(**optimiser)
        self.network: Any = network
        self.backbone = backbone
        self._pairs: list[tuple[Sentence, Sentence]] = []

    def setup(self, stage: str) -> None:
        if self.trainer.datamodule.backbone_choice.name != self.backbone:  # type: ignore[attr-defined]
            raise InputError("Set model.backbone, which data.backbone then follows.")

    def validation_step(self, batch: Any) -> None:
        self._pairs += self.reparse(batch)

    def reparse(self, batch: Any) -> list[tuple[Sentence, Sentence]]:
        """Each gold sentence of a validation batch, with the parse of its raw text."""
        return list(zip(batch, self.network.answer([sentence.text for sentence in batch]), strict=True))

    def on_validation_epoch_end(self) -> None:
        pairs, self._pairs = gather(self._pairs), []
        for name, value in f1_scores(*zip(*pairs, strict=True)).items():
            self.log(f"val/{name}", value, prog_bar=name in ("UAS", "LAS"))
        for place in sorted({len(pairs) * rank // (2 * _LOGGED_TREES) for rank in range(1, _LOGGED_TREES + 1)}):
            log.info("  %s", pairs[place][1].bracketed())

    def evaluate(self, data: Treebank, is_training_data: bool) -> dict[str, Any]:
        split, gold = _sentences_to_score(data, is_training_data)
        from_text: list[Sentence] = []
        from_words: list[Sentence] = []
        with progress("Parsing", len(gold)) as advance_to:
            for indices in cut(np.arange(len(gold)), _EVALUATION_BATCH):
                batch = [gold[index] for index in indices]
                from_text += self.network.answer([sentence.text for sentence in batch])
                from_words += self.network.parse_words(batch)
                advance_to(len(from_text))
        return {
            "split": split,
            "sentences": len(gold),
            "from raw text": f1_scores(gold, from_text),
            "from gold words": f1_scores(gold, from_words),
            **({"from running text": self._score_splitting(gold)} if self.network.splits_sentences else {}),
        }

    def _score_splitting(self, gold: list[Sentence]) -> dict[str, float]:
        found = self.network.cut(own.text + ("" if may_run_on(own) else " ") for own in gold)
        return {"Sentences": sentence_f1([own.text for own in gold], [*found])}

    def view(self, data: Treebank) -> list[views.Section]:
        sentences = data.validation or data.training
        gold = [*islice((own for own in sentences if len(own.words) in _DRAWN_WORDS), _DRAWN_TREES)] or [sentences[0]]
        drawn = (
            [
                views.Node(own.form, own.upos, own.head, own.deprel, (own.head, own.deprel) != (true.head, true.deprel))
                for own, true in zip(parsed.words, sentence.words, strict=True)
            ]
            for parsed, sentence in zip(self.network.parse_words(gold), gold, strict=True)
        )
        source = "validation" if data.validation else "training"
        note = f"The first short {source} sentences, parsed from their words. Red arcs differ from the treebank's."
        return [views.trees("Trees", drawn, note)]

    def showcase(self, data: Treebank, run: str) -> str:
        sentences = data.validation or data.training
        parsed: Document = self.network.parse(sentences[len(sentences) // 4].text)
        return f"{parsed}For more, from a file with one sentence a line:\n  {command('parse', run, 'text.txt')}"


def _sentences_to_score(data: Treebank, is_training_data: bool) -> tuple[str, list[Sentence]]:
    if is_training_data and "test" not in data.files:
        if not data.splits.dev:
            raise InputError("The run has no test split and held nothing out. Name a treebank with --data.")
        return "validation, since there is no test split", list(data.splits.dev)
    split = scored_split(data.files)
    sentences, rejects = data.read(split)
    if rejects.count:
        log.warning("%s", rejects)
    return ", ".join(file.name for file in data.files[split]), list(sentences)

"""From label scores to words and trees."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from koja.recipes.ud.embeds.layout import NO_ARC
from koja.recipes.ud.sentences import BLANK, ROOT, Sentence, Word
from koja.recipes.ud.trees import best_tree

_IMPOSSIBLE = -1e4


class Decoder:
    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = labels
        self._first_ids = np.flatnonzero(["|" not in label for label in labels])
        first = [labels[index] for index in self._first_ids.tolist()]
        self._opens = np.array([label.startswith("B-") for label in first])
        self._continues = np.array([label.startswith("I-") for label in first])
        self._transitions = np.array(
            [[0 if _may_follow(before, after) else -np.inf for after in first] for before in first]
        )
        kinds = np.array([_kind(label) for label in labels])
        self._no_arc_ids = np.flatnonzero(kinds == NO_ARC)
        self._arc_ids = [np.flatnonzero(kinds == kind) for kind in (ROOT, "l-", "r-")]

    def best_path(self, logits: np.ndarray, continues: Sequence[bool | None]) -> list[str]:
        """Viterbi over the fine tokens. `continues` says of each whether it must go on a word, must not, or may."""
        scores = np.nan_to_num(logits[:, self._first_ids].astype(np.float64))
        for own, rule in zip(scores, [False, *continues[1:]], strict=True):
            if rule is not None:
                own[self._continues != rule] = -np.inf
        scores[-1, self._opens] = -np.inf
        best, pointers = scores[0], []
        for own in scores[1:]:
            paths = best[:, None] + self._transitions
            pointers.append(paths.argmax(0))
            best = paths.max(0) + own
        path = [int(best.argmax())]
        for pointer in reversed(pointers):
            path.append(int(pointer[path[-1]]))
        return [self.labels[self._first_ids[index]] for index in reversed(path)]

    def tree(self, sentence: Sentence, tags: Sequence[str], rows: Mapping[int, np.ndarray]) -> Sentence:
        """`rows` has the logits of each row that was run, without its separator; `tags` each word's first-part tag."""
        count = len(sentence.words)
        scores = np.full((count, count + 1), _IMPOSSIBLE)
        labels = np.full((count, count + 1), -1)
        for i, logits in rows.items():
            no_arc = np.logaddexp.reduce(logits[:, self._no_arc_ids], 1)
            later = np.arange(i + 1, count)
            cells: Any = (([i], [0]), slice(1)), ((i, later + 1), slice(1, None)), ((later, i + 1), slice(1, None))
            for ids, (cell, positions) in zip(self._arc_ids, cells, strict=True):
                if len(ids):
                    own = logits[positions][:, ids]
                    scores[cell], labels[cell] = own.max(1) - no_arc[positions], ids[own.argmax(1)]
        heads = best_tree(scores)
        return sentence.with_words(
            self._word(word, head, own[head], tag)
            for word, head, own, tag in zip(sentence.words, heads, labels, tags, strict=True)
        )

    def _word(self, word: Word, head: int, label: int, tag: str) -> Word:
        if label < 0:  # no row that was run covers this arc
            upos = tag.removeprefix("B-").removeprefix("I-").removesuffix(".")
            return word._replace(upos=upos, head=head, deprel="dep" if head else ROOT)
        upos, *features, relation = self.labels[label].split("|")
        return word._replace(
            upos=upos, feats="|".join(features) or BLANK, head=head, deprel=relation[2:] if head else ROOT
        )


def _kind(label: str) -> str:
    _, bar, relation = label.rpartition("|")
    if not bar:
        return "first part"
    return relation[:2] if relation == NO_ARC or relation[:2] in ("l-", "r-") else ROOT


def _may_follow(before: str, after: str) -> bool:
    if after.startswith("I-"):
        return before[:2] in ("B-", "I-") and before[2:] == after[2:]
    return not before.startswith("B-")

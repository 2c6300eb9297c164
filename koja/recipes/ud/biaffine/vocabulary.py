"""What the parser knows of a treebank before any training: its labels, its common strings and two lexicons."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from koja.recipes.ud.biaffine.edits import KEEP, apply_edits, find_edits
from koja.recipes.ud.sentences import BLANK, ROOT, Sentence, Token

IGNORED = -100
UNKNOWN = 0
TAGS = ("upos", "xpos", "feats")
INPUTS = ("characters", "bigrams", "forms")
_MIN_COUNT = 2
"""Rarer strings train the embedding of the unknown."""
_MAX_ENTRIES = 50_000
_MAX_EDITS = 2_000
CountedPairs = Iterable[tuple[tuple[str, str], int]]


def describe_treebank(sentences: Iterable[Sentence]) -> dict[str, Any]:
    """Plain JSON values for `Vocabulary`, from one pass that keeps only counts."""
    counts: dict[str, Counter[Any]] = defaultdict(Counter)
    for sentence in sentences:
        counts["characters"].update(sentence.text)
        counts["bigrams"].update(bigrams(sentence.text))
        counts["forms"].update(word.form.lower() for word in sentence.words)
        for tag in TAGS:
            counts[tag].update(getattr(word, tag) for word in sentence.words)
        counts["deprel"].update(word.deprel for word in sentence.words if word.head)
        counts["lemmas"].update((word.form, word.upos, word.lemma) for word in sentence.words if word.lemma != BLANK)
        counts["splits"].update((token.form, joined_words(token)) for token in sentence.tokens if len(token.words) > 1)
        counts["spaced"].update(token.form for token in sentence.tokens if len(token.form.split()) > 1)
    lemmas, splits = counts["lemmas"].items(), counts["splits"].items()
    return {
        **{name: _common(counts[name]) for name in INPUTS},
        **{tag: sorted(counts[tag]) for tag in TAGS},
        "deprel": sorted(counts["deprel"].keys() - {ROOT}) or ["dep"],
        "lemma_edits": _common_edits(((form, lemma), count) for (form, _, lemma), count in lemmas),
        "split_edits": _common_edits(splits),
        "lemmas": _lexicon(((f"{form}\t{upos}", lemma), count) for (form, upos, lemma), count in lemmas),
        "splits": _lexicon(splits),
        "spaces_in_words": bool(counts["spaced"]),
    }


class Vocabulary:
    def __init__(self, described: dict[str, Any]) -> None:
        self.entries = {name: value for name, value in described.items() if isinstance(value, list)}
        self.lemmas: dict[str, str] = described["lemmas"]
        self.splits: dict[str, str] = described["splits"]
        self.spaces_in_words: bool = described["spaces_in_words"]
        self._ids = {
            name: {entry: index for index, entry in enumerate(entries, name in INPUTS)}
            for name, entries in self.entries.items()
        }

    def size(self, name: str) -> int:
        return len(self.entries[name]) + (name in INPUTS)

    def ids(self, name: str, entries: Iterable[str]) -> list[int]:
        """An unknown input has an id of its own. An unknown label adds nothing to a loss."""
        ids, missing = self._ids[name], UNKNOWN if name in INPUTS else IGNORED
        return [ids.get(entry, missing) for entry in entries]

    def lemma(self, form: str, upos: str, edit_ids: Iterable[int]) -> str:
        if not self.lemmas:
            return BLANK
        known = self.lemmas.get(f"{form}\t{upos}")
        return known or " ".join(self._edited("lemma_edits", form, edit_ids).split()) or form

    def split(self, form: str, edit_ids: Iterable[int]) -> list[str]:
        """The words of a token that the network takes for several."""
        joined = self.splits.get(form) or self._edited("split_edits", form, edit_ids)
        words = [" ".join(part.split()) for part in joined.split("\t") if part.strip()]
        return words if len(words) > 1 and " " not in form else [form]

    def _edited(self, name: str, form: str, edit_ids: Iterable[int]) -> str:
        return apply_edits(form, (self.entries[name][edit] for edit in edit_ids))


def bigrams(text: str) -> Iterator[str]:
    """Each character with the next."""
    return (text[place : place + 2] for place in range(len(text)))


def joined_words(token: Token) -> str:
    return "\t".join(word.form for word in token.words)


def _common(counts: Counter[str], limit: int = _MAX_ENTRIES) -> list[str]:
    return sorted(entry for entry, count in counts.most_common(limit) if count >= _MIN_COUNT)


def _common_edits(pairs: CountedPairs) -> list[str]:
    counts: Counter[str] = Counter()
    for pair, count in pairs:
        for edit in find_edits(*pair):
            counts[edit] += count
    return sorted({KEEP, *_common(counts, _MAX_EDITS)})


def _lexicon(pairs: CountedPairs) -> dict[str, str]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for (key, value), count in pairs:
        counts[key][value] += count
    return {key: values.most_common(1)[0][0] for key, values in counts.items()}

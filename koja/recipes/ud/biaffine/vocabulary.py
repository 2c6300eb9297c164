"""What the parser knows of a treebank before any training: its labels, its common strings and two lexicons."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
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


def describe_treebank(sentences: Sequence[Sentence]) -> dict[str, Any]:
    """Plain JSON values for `Vocabulary`."""
    words = [word for sentence in sentences for word in sentence.words]
    tokens = [token for sentence in sentences for token in sentence.tokens]
    multiword = [token for token in tokens if len(token.words) > 1]
    lemmatised = [word for word in words if word.lemma != BLANK]
    return {
        "characters": _common(letter for sentence in sentences for letter in sentence.text),
        "bigrams": _common(pair for sentence in sentences for pair in bigrams(sentence.text)),
        "forms": _common(word.form.lower() for word in words),
        **{tag: sorted({getattr(word, tag) for word in words}) for tag in TAGS},
        "deprel": sorted({word.deprel for word in words if word.head} - {ROOT}) or ["dep"],
        "lemma_edits": _common_edits((word.form, word.lemma) for word in lemmatised),
        "split_edits": _common_edits((token.form, joined_words(token)) for token in multiword),
        "lemmas": _lexicon((f"{word.form}\t{word.upos}", word.lemma) for word in lemmatised),
        "splits": _lexicon((token.form, joined_words(token)) for token in multiword),
        "spaces_in_words": any(len(token.form.split()) > 1 for token in tokens),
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


def _common(entries: Iterable[str], limit: int = _MAX_ENTRIES) -> list[str]:
    return sorted(entry for entry, count in Counter(entries).most_common(limit) if count >= _MIN_COUNT)


def _common_edits(pairs: Iterable[tuple[str, str]]) -> list[str]:
    return sorted({KEEP, *_common((edit for pair in pairs for edit in find_edits(*pair)), _MAX_EDITS)})


def _lexicon(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for key, value in pairs:
        counts[key][value] += 1
    return {key: values.most_common(1)[0][0] for key, values in counts.items()}

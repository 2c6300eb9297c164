"""The two tokenizers. The coarse one is the backbone's; the fine one cuts wherever a word might end."""

import json
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, pre_tokenizers

from koja.errors import InputError
from koja.models.backbones import END_OF_TEXT
from koja.recipes.ud.sentences import Sentence


class Specials(NamedTuple):
    bos: int
    eos: int
    unknown: int

    @classmethod
    def of(cls, tokenizer: Any) -> "Specials":
        """From a Transformers tokenizer. An encoder's own marks stand in for BOS and EOS."""

        def first(*ids: int | None) -> int:
            if (found := next((token for token in ids if token is not None), None)) is None:
                raise InputError("The backbone's tokenizer has neither an end-of-text nor a separator token.")
            return found

        eos = first(tokenizer.eos_token_id, tokenizer.sep_token_id)
        unknown = first(tokenizer.backend_tokenizer.token_to_id(END_OF_TEXT), tokenizer.unk_token_id, eos)
        return cls(first(tokenizer.bos_token_id, tokenizer.cls_token_id, eos), eos, unknown)


class Tokens:
    """The fine tokenizer is never stored: training and inference both derive it here."""

    def __init__(self, coarse: Tokenizer, specials: Specials) -> None:
        self.coarse = coarse
        self.specials = specials
        settings = json.loads(coarse.to_str())
        settings |= {part: _without_space_marks(settings[part]) for part in ("normalizer", "pre_tokenizer")}
        self.fine = Tokenizer.from_str(json.dumps(settings))
        self.fine.encode_special_tokens = coarse.encode_special_tokens
        rules = [
            pre_tokenizers.Split(Regex("[ぁ-ん]"), "isolated"),
            pre_tokenizers.Whitespace(),
            pre_tokenizers.Punctuation(),
        ]
        own = [] if self.fine.pre_tokenizer is None else [self.fine.pre_tokenizer]
        self.fine.pre_tokenizer = pre_tokenizers.Sequence(rules + own)

    def fine_ids(self, sentence: Sentence) -> list[list[int]]:
        return self._encode(self.fine, sentence)

    def coarse_ids(self, sentence: Sentence) -> list[list[int]]:
        return self._encode(self.coarse, sentence)

    def _encode(self, tokenizer: Tokenizer, sentence: Sentence) -> list[list[int]]:
        unknown = [self.specials.unknown]
        return [tokenizer.encode(form, add_special_tokens=False).ids or unknown for form in spaced_forms(sentence)]


def _without_space_marks(rule: Any) -> Any:
    """Training encodes words one by one, so a mark before each input would show it boundaries that parsing lacks."""
    if rule is None or rule["type"] == "Prepend" or (rule["type"] == "Replace" and rule["content"] == "▁"):
        return None
    if rule["type"] == "Sequence":
        key = "normalizers" if "normalizers" in rule else "pretokenizers"
        return rule | {key: list(filter(None, map(_without_space_marks, rule[key])))}
    marks = {"prepend_scheme": "never", "add_prefix_space": False}
    return rule | {key: value for key, value in marks.items() if key in rule}


def spaced_forms(sentence: Sentence) -> list[str]:
    """The method reads only word lines, so each word of a multiword token counts as followed by a space."""
    forms, space = [], ""
    for token in sentence.tokens:
        for word in token.words:
            forms.append(space + word.form)
            space = " " if token.after or len(token.words) > 1 else ""
    return forms

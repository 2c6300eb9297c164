"""Read and write CoNLL-U.

The `conllu` package is not used: it reads a form `_` as missing and two spaces as a column break, checks no tree,
and cannot say on which line a fault lies.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from koja.recipes.ud.sentences import BLANK, Sentence, Token, Word

MAX_SENTENCE_LINES = 100_000
COLUMNS = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")
_COLUMNS_COMMENT = re.compile(r"#\s*global\.columns\s*=(.*)")
_ID = re.compile(r"([0-9]{1,9})(?:([-.])([0-9]{1,9}))?")
_ESCAPES = {" ": r"\s", "\t": r"\t", "\r": r"\r", "\n": r"\n"}
_SPACE_KEYS = ("SpaceAfter=", "SpacesAfter=", "SpacesBefore=")
_LINE_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_SPACE_RUNS = re.compile(rf"\s\s+|{_LINE_BREAKS.pattern}")
_TEXT_COMMENT = re.compile(r"#\s*text\s*=")
_ID_COMMENT = re.compile(r"#\s*sent_id\s*=")
_OPENING_COMMENT = re.compile(f"{_ID_COMMENT.pattern}|# newdoc|{_COLUMNS_COMMENT.pattern}")
_OLDER_NAMES = {"UPOSTAG": "UPOS", "CPOSTAG": "UPOS", "XPOSTAG": "XPOS", "POSTAG": "XPOS"}


class Block(NamedTuple):
    """The lines of one sentence."""

    first_line: int
    lines: list[str]
    columns: tuple[str, ...] = COLUMNS
    """The columns that the file declares, as CoNLL-U Plus does."""


class BrokenSentenceError(ValueError):
    def __init__(self, cause: str, line: int, text: str) -> None:
        super().__init__(f"line {line}: {cause}")
        self.cause, self.line, self.text = cause, line, text


def blocks(lines: Iterable[str]) -> Iterator[Block]:
    """Any number of blank lines ends a sentence, and so does the end. Comments alone are no sentence.

    Of a sentence that is too long, only enough is kept to show that it is.
    """
    block: list[str] = []
    has_words = False
    first_line = 0
    columns: tuple[str, ...] = COLUMNS
    for number, line in enumerate(lines, 1):
        line = line.lstrip("\ufeff").strip()
        is_comment = line.startswith("#")
        # Files joined by `cat` may lack the blank line between them.
        if block and (not line or (has_words and is_comment and _OPENING_COMMENT.match(line))):
            if has_words:
                yield Block(first_line, block, columns)
            block, has_words = [], False
        if is_comment and (declared := _COLUMNS_COMMENT.match(line)):
            columns = tuple(_OLDER_NAMES.get(name, name) for name in declared[1].upper().split())
        if line:
            first_line = first_line if block else number
            if len(block) <= MAX_SENTENCE_LINES:
                block.append(unicodedata.normalize("NFC", line))
            has_words |= not is_comment
    if has_words:
        yield Block(first_line, block, columns)


def read_sentence(block: Block, *, annotated: bool = True) -> Sentence:
    """Empty nodes and the enhanced graph are dropped. Unless `annotated`, only the forms and MISC are read."""
    if len(block.lines) > MAX_SENTENCE_LINES:
        raise BrokenSentenceError(f"over {MAX_SENTENCE_LINES:,} lines", block.first_line, block.lines[0])
    tokens: list[Token] = []
    words: list[Word] = []
    places: list[tuple[int, str]] = []
    before, range_end, range_place = "", 0, (0, "")
    for place in enumerate(block.lines, block.first_line):
        if place[1].startswith("#"):
            continue
        first, last, columns = _read_line(*place, block.columns)
        if first is None:
            continue
        if first != len(places) + 1 or (last is not None and (last <= first or first <= range_end)):
            raise BrokenSentenceError("an id out of order", *place)
        form = _SPACE_RUNS.sub(" ", columns[1])
        misc, after, leading = _read_misc(columns[9])
        before = before if tokens else leading
        if first > range_end:
            ends_in_space = "SpacesAfter=" in columns[9]
        if last is not None:
            tokens.append(Token(form, (), after, misc))
            range_end, range_place = last, place
            continue
        words.append(_read_word(form, columns, misc, place) if annotated else Word(form, misc=misc))
        places.append(place)
        if first > range_end:
            tokens.append(Token(form, (words.pop(),), after))
        elif first == range_end:
            tokens[-1], words = tokens[-1]._replace(words=tuple(words)), []
    if len(places) < range_end:
        raise BrokenSentenceError("a multiword token lacks some of its words", *range_place)
    if not places:
        raise BrokenSentenceError("no words", block.first_line, block.lines[0])
    if not annotated and not tokens[-1].after:  # it says that the next sentence follows without a space
        tokens[-1] = _with_note(tokens[-1], "SpaceAfter=No")
    if not ends_in_space:  # the usual space stands for the end of the line
        tokens[-1] = tokens[-1]._replace(after="")
    comments = [line for line in block.lines if line.startswith("#")]
    if block.columns != COLUMNS:  # koja writes the usual ten, of which the declaration would be untrue.
        comments = [line for line in comments if not _COLUMNS_COMMENT.match(line)]
    sentence = Sentence(tuple(tokens), tuple(comments), before)
    if annotated:
        _check_tree(sentence.words, places)
    return sentence


def _with_note(token: Token, note: str) -> Token:
    if len(token.words) > 1:
        return token._replace(misc=_join_misc(token.misc, [note]))
    return token._replace(words=(token.words[0]._replace(misc=_join_misc(token.words[0].misc, [note])),))


def _read_line(number: int, line: str, names: tuple[str, ...]) -> tuple[int | None, int | None, list[str]]:
    """The id, which is None for an empty node; the end of a range; the columns."""
    columns = [column.strip() for column in line.split("\t")]
    if len(columns) == len(COLUMNS) != len(names):  # The declaration has outlived the columns that it added.
        names = COLUMNS
    if len(columns) != len(names):
        hint = ", since a space stands for a tab" if len(columns) < len(line.split()) == len(names) else ""
        raise BrokenSentenceError(f"not {len(names)} tab-separated columns{hint}", number, line)
    if names != COLUMNS:
        named = dict(zip(names, columns, strict=True))
        columns = [named.get(name, BLANK) for name in COLUMNS]
    if not (match := _ID.fullmatch(columns[0])):
        raise BrokenSentenceError("an id that is no number", number, line)
    if not columns[1]:
        raise BrokenSentenceError("an empty form", number, line)
    first, mark, last = match.groups()
    return None if mark == "." else int(first), int(last) if last else None, [column or BLANK for column in columns]


def _read_word(form: str, columns: list[str], misc: str, place: tuple[int, str]) -> Word:
    lemma, upos, xpos, feats, head, deprel = columns[2:8]
    if not re.fullmatch("[0-9]{1,9}", head):
        raise BrokenSentenceError("a head that is no number", *place)
    if deprel == BLANK:
        raise BrokenSentenceError("a word without a relation", *place)
    return Word(form, lemma, upos, xpos, feats, int(head), deprel, misc)


def _read_misc(misc: str) -> tuple[str, str, str]:
    """MISC without its notes on white space; the space after; the space before."""
    if "Space" not in misc:
        return misc, " ", ""
    items = misc.split("|")
    notes = dict(item.split("=", 1) for item in items if item.startswith(_SPACE_KEYS))
    after = "" if notes.get("SpaceAfter") == "No" else _unescape(notes.get("SpacesAfter", "")) or " "
    others = "|".join(item for item in items if not item.startswith(_SPACE_KEYS))
    return others or BLANK, after, _unescape(notes.get("SpacesBefore", ""))


def _check_tree(words: list[Word], places: list[tuple[int, str]]) -> None:
    for word, place in zip(words, places, strict=True):
        if word.head > len(words):
            raise BrokenSentenceError("a head out of range", *place)
    reaches_root = {0}
    for start in range(1, len(words) + 1):
        path: set[int] = set()
        node = start
        while node not in reaches_root:
            if node in path:
                raise BrokenSentenceError("a cycle", *places[node - 1])
            path.add(node)
            node = words[node - 1].head
        reaches_root |= path
    if len(roots := [place for word, place in zip(words, places, strict=True) if word.head == 0]) > 1:
        raise BrokenSentenceError("more than one root", *roots[1])


def looks_like_conllu(text: str) -> bool:
    return any(line.count("\t") == 9 and line.startswith("1\t") for line in text.split("\n"))


def write_sentence(sentence: Sentence, number: int, *, among_named: bool = False) -> str:
    """Ends with the blank line. `number` gives the id of a sentence that has none, unlike the ids of others."""
    lines = [comment for comment in sentence.comments if not _TEXT_COMMENT.match(comment)]
    if not any(map(_ID_COMMENT.match, lines)):
        lines.append(f"# sent_id = {'unnamed-' * among_named}{number}")
    lines.append("# text = " + _LINE_BREAKS.sub(" ", sentence.original.strip()))
    place = 1
    for index, token in enumerate(sentence.tokens):
        spaces = _space_notes(sentence, index)
        if len(token.words) > 1:
            ids = f"{place}-{place + len(token.words) - 1}"
            lines.append("\t".join([ids, token.form, *[BLANK] * 7, _join_misc(token.misc, spaces)]))
            spaces = []
        for word in token.words:
            lines.append("\t".join(map(str, [place, *word[:-1], BLANK, _join_misc(word.misc, spaces)])))
            place += 1
    return "\n".join(lines) + "\n\n"


def _space_notes(sentence: Sentence, index: int) -> list[str]:
    after, is_last = sentence.tokens[index].after, index == len(sentence.tokens) - 1
    notes = []
    if after != ("" if is_last and not sentence.is_in_running_text else " "):
        notes.append(f"SpacesAfter={_escape(after)}" if after else "SpaceAfter=No")
    if index == 0 and sentence.before:
        notes.append(f"SpacesBefore={_escape(sentence.before)}")
    return notes


def _join_misc(misc: str, notes: list[str]) -> str:
    return "|".join([misc, *notes] if misc != BLANK else notes) or BLANK


def _escape(spaces: str) -> str:
    return "".join(_ESCAPES.get(space, f"\\u{ord(space):04X}") for space in spaces)


def _unescape(text: str) -> str:
    for space, escape in _ESCAPES.items():
        text = text.replace(escape, space)
    text = re.sub(r"\\u([0-9A-Fa-f]{4})", lambda match: chr(int(match[1], 16)), text)
    return "".join(filter(str.isspace, text))

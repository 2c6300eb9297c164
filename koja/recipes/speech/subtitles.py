"""Timed words as SubRip or WebVTT subtitles."""

import html
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rich.cells import cell_len

from koja.recipes.speech.words import Word

Join = Callable[[Sequence[Word]], str]
_LINE_CELLS = 42
_PAUSE_SECONDS, _MAX_SECONDS, _LINGER_SECONDS = 0.6, 7.0, 0.4
_SENTENCE_ENDS = tuple(".?!。？！")


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def cues_of(words: Sequence[Word], join: Join, seconds: float) -> list[Cue]:
    """A cue has at most two lines, and stays a moment after its last word, within the recording's `seconds`."""
    groups = [*_groups(words, join)]
    limits = [*(group[0].start for group in groups[1:]), seconds]
    return [
        Cue(group[0].start, max(group[-1].end, min(group[-1].end + _LINGER_SECONDS, limit)), _lines(group, join))
        for group, limit in zip(groups, limits, strict=False)
    ]


def as_srt(cues: Sequence[Cue]) -> str:
    """SubRip has no escapes, so an invisible word joiner keeps players from taking text for a tag or a time."""
    texts = (re.sub(r"[<{]|--(?=>)", "\\g<0>\u2060", "\n".join(cue.lines)) for cue in cues)
    numbered = enumerate(zip(cues, texts, strict=True), 1)
    return "".join(f"{number}\n{_times(cue, ',')}\n{text}\n\n" for number, (cue, text) in numbered)


def as_vtt(cues: Sequence[Cue]) -> str:
    texts = (html.escape("\n".join(cue.lines), quote=False) for cue in cues)
    return "WEBVTT\n\n" + "".join(f"{_times(cue, '.')}\n{text}\n\n" for cue, text in zip(cues, texts, strict=True))


def _groups(words: Sequence[Word], join: Join) -> Iterator[list[Word]]:
    group: list[Word] = []
    for word in words:
        if group and (word.start - group[-1].end >= _PAUSE_SECONDS or group[-1].word.endswith(_SENTENCE_ENDS)):
            yield group
            group = []
        group.append(word)
        while len(group) > 1 and not _fits(group, join):
            gaps = [after.start - before.end for before, after in pairwise(group)]
            end = 1 + max(range(len(gaps) // 2, len(gaps)), key=lambda place: (gaps[place], place))
            yield group[:end]
            group = group[end:]
    if group:
        yield group


def _fits(group: list[Word], join: Join) -> bool:
    is_brief = group[-1].end + _LINGER_SECONDS - group[0].start <= _MAX_SECONDS
    return is_brief and max(map(cell_len, _lines(group, join))) <= _LINE_CELLS


def _lines(group: list[Word], join: Join) -> list[str]:
    if len(group) == 1 or cell_len(join(group)) <= _LINE_CELLS:
        return [join(group)]
    ways = ([join(group[:place]), join(group[place:])] for place in range(1, len(group)))
    return min(ways, key=lambda lines: max(map(cell_len, lines)))


def _times(cue: Cue, mark: str) -> str:
    clocks = (divmod(round(1000 * own), 1000) for own in (cue.start, cue.end))
    return " --> ".join(f"{at // 3600:02}:{at // 60 % 60:02}:{at % 60:02}{mark}{rest:03}" for at, rest in clocks)

"""What a recogniser heard in one recording."""

from dataclasses import dataclass
from functools import partial

from koja.recipes.speech.subtitles import Cue, as_srt, as_vtt, cues_of
from koja.recipes.speech.words import Word, join


@dataclass(frozen=True)
class Transcript:
    words: list[Word]
    seconds: float
    """The length of the recording."""
    is_spaced: bool = True
    """Whether the model's transcripts had spaces."""

    @property
    def text(self) -> str:
        return join(self.words, is_spaced=self.is_spaced)

    def cues(self) -> list[Cue]:
        return cues_of(self.words, partial(join, is_spaced=self.is_spaced), self.seconds)

    def srt(self) -> str:
        return as_srt(self.cues())

    def vtt(self) -> str:
        return as_vtt(self.cues())

"""What a manifest says of one recording."""

import unicodedata
from pathlib import Path
from typing import NamedTuple


class Clip(NamedTuple):
    place: str
    """The manifest and line."""
    audio: Path
    text: str
    speaker: str | None = None
    offset_seconds: float = 0.0
    duration_seconds: float | None = None


def clean_text(text: str | None, *, normalise: bool = False) -> str:
    """Composed, with single spaces. `normalise` also drops case and punctuation, but for apostrophes."""
    text = unicodedata.normalize("NFC", text or "").replace("\ufeff", "")
    if normalise:
        letters = text.lower().replace("’", "'")
        text = "".join(" " if unicodedata.category(own)[0] == "P" and own != "'" else own for own in letters)
    return " ".join(text.split())

"""The embedded sample: the topics of Python's own `help()`, by the Python Software Foundation."""

from pathlib import Path
from pydoc_data.topics import topics

from koja.data.cache import cached_folder


def sample_folder() -> Path:
    """Its text comes with the interpreter, and so differs between versions of Python."""

    def write(folder: Path) -> None:
        for name, text in topics.items():
            (folder / f"topic-{name}.txt").write_text(" ".join(text.split()), encoding="utf-8")

    return cached_folder("text-sample", topics, write)

import shlex
from contextlib import suppress

_CURSOR = "\0"


def split_line(line: str) -> list[str]:
    """The words up to the cursor, unquoted and never expanded. The last may be empty, or have its quote still open."""
    for closing in ("", "'", '"'):
        with suppress(ValueError):
            return [word.removesuffix(_CURSOR) for word in shlex.split(line + _CURSOR + closing)]
    raise AssertionError

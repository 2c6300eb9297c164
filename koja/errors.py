"""Errors that are shown to the user as a message and an exit code, without a traceback."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


class KojaError(Exception):
    exit_code = 1


class InputError(KojaError, ValueError):
    """A bad config, argument or file."""

    exit_code = 2


class WriteError(KojaError):
    """A full disk or a denied write."""


class NonFiniteError(KojaError):
    """Training produced an infinity or a NaN."""


class LostRankError(Exception):
    """Another rank died, or stopped answering."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest of `known`, or all of them if none is near; it begins with a space."""
    known = sorted(known)
    if nearest := difflib.get_close_matches(word, known, n=1, cutoff=0.6):
        return f" Did you mean {nearest[0]}?"
    return f" Choose from: {', '.join(known)}." if 0 < len(known) <= 30 else ""


def check_number(
    key: str,
    value: Any,
    *,
    whole: bool = False,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> None:
    """Refuse `value` unless it is a finite number within the given bounds."""
    kind: type[Any] = Integral if whole else Real  # NumPy's numbers too
    if (
        isinstance(value, kind)
        and not isinstance(value, bool)
        and math.isfinite(value)
        and (at_least is None or value >= at_least)
        and (above is None or value > above)
        and (at_most is None or value <= at_most)
        and (below is None or value < below)
    ):
        return
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    wanted = " and ".join(f"{words} {bound}" for words, bound in bounds.items() if bound is not None)
    raise InputError(f"{key} must be a {'whole ' * whole}number{', ' * bool(wanted)}{wanted}; got {value!r}.")


def check_counts(prefix: str, **values: Any) -> None:
    """Refuse any of `values` that is not a positive whole number."""
    for name, value in values.items():
        check_number(f"{prefix}.{name}", value, whole=True, at_least=1)

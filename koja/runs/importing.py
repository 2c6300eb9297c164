"""Imports what a `_target_` names, or says which line kept it from being imported."""

import pkgutil
import traceback
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from koja.errors import InputError
from koja.system.display import short


def locate(name: Any, key: str) -> Callable[..., Any]:
    try:
        target = _resolve(name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"{key}._target_: cannot import {name!r}: {error}.{_advice(str(name), error)}") from error
    if not callable(target):
        raise InputError(f"{key}._target_: {name!r} is neither a class nor a function.")
    return target


def _resolve(name: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except AttributeError as error:
        # pkgutil takes a submodule that fails to import for a missing attribute, and hides why.
        if hasattr(error.obj, "__path__"):
            module = f"{getattr(error.obj, '__name__', '')}.{error.name}"
            if name.startswith(f"{module}.") and find_spec(module) is not None:
                import_module(module)
        raise


def _advice(name: str, error: Exception) -> str:
    missing = error.name if isinstance(error, ModuleNotFoundError) else None
    if missing is not None and name.startswith(f"{missing}."):
        return " Give --config-dir, or put its folder on PYTHONPATH."
    lines = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" See {short(Path(lines[-1].filename))}, line {lines[-1].lineno}." if lines else ""
    return f"{place} Import from pytorch_lightning instead." if missing == "lightning" else place

"""Turn `_target_` nodes into objects, and decide which targets a stored run may name.

Nodes are plain containers. Hydra's `instantiate` is not used, because it evaluates `${...}` in every string that it
is given, and a stored run's strings may come from a stranger.
"""

import functools
import importlib
import inspect
import os
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from koja.errors import InputError, suggest
from koja.runs.importing import locate

_RESERVED = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")
_HARMLESS_BASES = (
    "torch.nn.modules.module.Module",
    "koja.data.module.ScheduledDataModule",
    "koja.hooks.statistics.ActivationStatistics",
)
_SCALARS: dict[Any, tuple[str, tuple[type, ...]]] = {
    int: ("a whole number", (int,)),
    float: ("a number", (int, float)),
    bool: ("true or false", (bool,)),
    str: ("text", (str,)),
    type(None): ("null", (type(None),)),
}


def build(node: Any, key: str, **offered: Any) -> Any:
    """Make what `node` describes, nested targets first. Of `offered`, its target gets those that it has a name for.

    A null that the target has no name for is dropped: that is how a preset clears the keys of a target it replaces.
    """
    if isinstance(node, list):
        return [build(item, key) for item in node]
    if not isinstance(node, dict):
        return node
    arguments = {name: value for name, value in node.items() if name not in _RESERVED and name not in offered}
    if node.get("_recursive_", True):
        arguments = {name: build(value, f"{key}.{name}") for name, value in arguments.items()}
    if "_target_" not in node:
        return arguments
    target = locate(node["_target_"], key)
    known = _parameters(target)
    if known and not _takes_any(target):
        arguments = {name: value for name, value in arguments.items() if name in known or value is not None}
    arguments |= {name: value for name, value in offered.items() if name in known}
    make = functools.partial(target, *build(node.get("_args_", []), key), **arguments)
    if node.get("_partial_"):
        return make
    with suppress(ValueError):  # no signature
        try:
            inspect.signature(target).bind(*make.args, **make.keywords)
        except TypeError as error:
            advice = " If it should get data.path, give it `_partial_: true`." * (
                key.startswith("data.") and "missing" in str(error)
            )
            raise InputError(f"{key} ({node['_target_']}): {error}.{advice}") from None
    return make()


def check_arguments(config: Any, key: str) -> None:
    """Refuse keys that a target does not take, and values that its annotations rule out, without making anything."""
    for place, node in _nodes(config, key):
        target = locate(node["_target_"], place)
        parameters = _parameters(target)
        takes_any = not parameters or _takes_any(target)
        for name, value in node.items():
            if name in parameters:
                _check_type(f"{place}.{name}", value, parameters[name].annotation)
            elif name not in _RESERVED and value is not None and not takes_any:
                known = [f"{place}.{other}" for other in parameters]
                inner = [
                    f"{place}.{own}.{name}" for own, child in node.items() if isinstance(child, dict) and name in child
                ]
                advice = f" Did you mean {inner[0]}?" if inner else suggest(f"{place}.{name}", known)
                raise InputError(f"{node['_target_']} takes no {place}.{name}.{advice}")


def foreign_packages(config: Any) -> set[str]:
    """The packages that `config` names and that a stored run may use only on the user's word."""
    names = (str(node["_target_"]) for _, node in _nodes(config, ""))
    return {name.split(".")[0] for name in names if not _within(name, ("koja", "torch.optim"))}


def trust_prefix(config: Any) -> str:
    """What a printed command needs before it, to be allowed to load this config."""
    trusted = ",".join(sorted(foreign_packages(config)))
    return f"KOJA_TRUST={trusted} " * bool(trusted)


def check_trust(config: Any, source: Path, also: Collection[str] = ()) -> None:
    """Refuse a stored config that could run code of its author's choosing. Nothing untrusted is imported."""
    trusted = [*os.environ.get("KOJA_TRUST", "").replace(",", " ").split(), *also]
    for key, node in _nodes(config, ""):
        name = node["_target_"]
        if not (isinstance(name, str) and _is_trusted(name, key, trusted)):
            raise InputError(
                f"{source} names the target {name!r}. A stored run may use only koja's own models and data modules, "
                "torch's optimisers, and the packages listed in KOJA_TRUST. If you trust this run, repeat the "
                f"command with KOJA_TRUST={','.join(sorted(foreign_packages(config))) or 'PACKAGE'}."
            )


def _is_trusted(name: str, key: str, trusted: Collection[str]) -> bool:
    if not _within(name, ["koja", "torch.optim", *trusted]) or any(part.startswith("__") for part in name.split(".")):
        return False
    if _within(name, trusted):
        with _current_folder_importable(), suppress(ImportError):
            importlib.import_module(name.split(".")[0])
    target = locate(name, key)
    # A dotted name can walk out of its package through an import, as in `koja.system.files.os.system`.
    home = getattr(target, "__module__", None) or ""
    if _within(home, trusted):
        return True
    if not isinstance(target, type):
        return False
    if _within(home, ["torch.optim"]):
        return True
    # koja's other classes and functions write files and start processes.
    bases = {f"{base.__module__}.{base.__name__}" for base in target.__mro__}
    return _within(home, ["koja"]) and not bases.isdisjoint(_HARMLESS_BASES)


@contextmanager
def _current_folder_importable() -> Iterator[None]:
    """Only for a moment: the current folder may be the stranger's, and libraries try optional imports."""
    sys.path.append(str(Path.cwd()))
    try:
        yield
    finally:
        sys.path.remove(str(Path.cwd()))


def _within(name: str, packages: Collection[str]) -> bool:
    return any(name == package or name.startswith(f"{package}.") for package in packages)


def _nodes(value: Any, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict):
        if "_target_" in value:
            yield key, value
        for name, child in value.items():
            yield from _nodes(child, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for child in value:
            yield from _nodes(child, key)


def _signatures(target: Callable[..., Any]) -> Iterator[inspect.Signature]:
    """The target's signature and, for as long as one passes `**kwargs` on, that of its next base class."""
    makers = [vars(base).get("__init__") for base in target.__mro__[:-1]] if isinstance(target, type) else [target]
    for maker in filter(None, makers):
        try:
            signature = inspect.signature(maker)
        except (TypeError, ValueError):
            return
        with suppress(Exception):  # annotations may name what was imported only for the type checker
            signature = inspect.signature(maker, eval_str=True)
        yield signature
        if not _has_kwargs(signature):
            return


def _has_kwargs(signature: inspect.Signature) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def _takes_any(target: Callable[..., Any]) -> bool:
    return all(map(_has_kwargs, _signatures(target)))


def _parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    found: dict[str, inspect.Parameter] = {}
    for signature in _signatures(target):
        for name, parameter in signature.parameters.items():
            if name != "self" and parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                found.setdefault(name, parameter)
    return found


def _check_type(key: str, value: Any, annotation: Any) -> None:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    choices = typing.get_args(annotation) if is_union else (annotation,)
    if not all(isinstance(choice, type) and choice in _SCALARS for choice in choices):
        return
    if not any(type(value) in _SCALARS[choice][1] for choice in choices):
        raise InputError(f"{key} must be {' or '.join(_SCALARS[choice][0] for choice in choices)}; got {value!r}.")

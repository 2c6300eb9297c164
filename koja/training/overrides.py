"""Hydra's override grammar, forgiving of values as people type them: non-ASCII text, `~`, parentheses and `=`."""

import difflib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from koja.errors import InputError, suggest
from koja.runs.folder import flatten

SPLIT_KEYS = ("data.train_path", "data.dev_path", "data.test_path")
PATH_KEYS = ("data.path", *SPLIT_KEYS, "run_dir", "resume", "stage1.run", "stage1.data.path", "hydra.sweep.dir")
_ALIASES = {"hydra.run.dir": "run_dir"}


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    action: Literal["set", "add", "delete"] = "set"


def parse(argument: str) -> Override:
    choices = parse_sweep(argument, split_paths=False)
    if len(choices) > 1:
        raise InputError(f"{argument} gives several values. Add -m to sweep over them, or quote the value for Hydra.")
    return choices[0]


def parse_sweep(argument: str, *, split_paths: bool = True) -> list[Override]:
    """One override for each value that `argument` gives."""
    head, equals, text = argument.partition("=")
    key = head.lstrip("+~").strip()
    if not key or not (equals or head.startswith("~")):
        raise InputError(f"{argument!r} is not of the form key=value.")
    blank = Override(_ALIASES.get(key, key), None, "delete" if head[0] == "~" else "add" if head[0] == "+" else "set")
    if blank.action == "delete":
        return [blank]
    is_quoted = text[:1] in ("'", '"')
    if blank.key not in PATH_KEYS or is_quoted or text == "null":
        try:
            parsed = OverridesParser.create().parse_override(f"key={text}")
            values = list(parsed.sweep_iterator()) if parsed.is_sweep_override() else [parsed.value()]
            return [replace(blank, value=_plain(value)) for value in values]
        except HydraException as error:
            if text.startswith(("[", "{", "range(", "choice(", "interval(", "glob(", "sort(", "shuffle(", "tag(")):
                raise InputError(f"Cannot read {argument}: {str(error).splitlines()[0]}") from None
    return [replace(blank, value=value) for value in (text.split(",") if split_paths else [text])]


def combinations(arguments: Sequence[str]) -> list[list[Override]]:
    """The jobs of a sweep: every combination of the arguments' values."""
    return [list(job) for job in itertools.product(*map(parse_sweep, arguments))]


def apply(config: dict[str, Any], override: Override) -> None:
    *parents, last = override.key.split(".")
    node: Any = config
    for depth, name in enumerate(parents):
        if isinstance(node, dict) and override.action == "add" and node.get(name) is None:
            node[name] = {}
        node = node[_place(config, node, name, override, parents[:depth])]
    if override.action == "add" and isinstance(node, dict) and last not in node:
        node[last] = override.value
        return
    place = _place(config, node, last, override, parents)
    if override.action == "delete":
        del node[place]
    elif isinstance(node[place], dict) and isinstance(override.value, dict):
        for name, value in override.value.items():
            apply(config, replace(override, key=f"{override.key}.{name}", value=value))
    else:
        node[place] = override.value


def _place(config: dict[str, Any], node: Any, name: str, override: Override, parents: list[str]) -> Any:
    """The key or index that `name` stands for in `node`."""
    if isinstance(node, list) and name.isdecimal() and int(name) < len(node):
        return int(name)
    for key in node if isinstance(node, dict) else ():
        if str(key) == name:
            return key
    known = list(flatten(config))
    siblings = [".".join([*parents, str(key)]) for key in node] if isinstance(node, dict) else []
    # `lr=1` most likely means `model.lr=1`.
    same_ending = sorted((key for key in known if key.endswith(f".{override.key.split('.')[-1]}")), key=len)
    near = difflib.get_close_matches(override.key, known + siblings, cutoff=0.85) or same_ending
    hint = f" Did you mean {near[0]}?" if near else suggest(override.key, siblings)
    raise InputError(f"There is no key {override.key}.{hint}")


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return getattr(value, "text", value)  # Hydra wraps quoted strings

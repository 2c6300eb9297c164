"""Verbs, flags and positional arguments, read from each verb's own parser."""

from argparse import SUPPRESS, Action, ArgumentParser
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from koja.cli import VERBS
from koja.cli.completion.offer import A_PATH, A_RUN, Offer
from koja.system.display import expand

_PATH_METAVARS = ("PATH", "DIR", "FILE", "AUDIO")


@dataclass
class _Typed:
    """The finished words. Argparse itself would refuse a command that is only half there."""

    positionals: list[str] = field(default_factory=list)
    flags: dict[str, str] = field(default_factory=dict)
    awaiting: Action | None = None
    """The flag whose value comes next."""

    @classmethod
    def of(cls, words: list[str], flags: dict[str, Action]) -> "_Typed":
        typed = cls()
        for word in words:
            name, equals, value = word.partition("=")
            if name in flags:
                typed.flags[flags[name].dest] = value
                typed.awaiting = None if equals or flags[name].nargs == 0 else flags[name]
            elif typed.awaiting is not None:
                typed.flags[typed.awaiting.dest], typed.awaiting = word, None
            elif not word.startswith("-"):
                typed.positionals.append(word)
        return typed


def complete(before: list[str], word: str) -> Offer:
    """`before` is the finished words after `koja`, and `word` is the one at the cursor."""
    if not before:
        if word.startswith("-"):
            return Offer({"--help": "List the verbs.", "--version": "Print koja's version."})
        return Offer({verb: purpose for verb, (_, purpose) in VERBS.items()})
    if before[0] not in VERBS:
        return Offer()
    parser = ArgumentParser()
    import_module(VERBS[before[0]][0]).add_arguments(parser)
    actions = [action for action in parser._actions if action.help != SUPPRESS]
    flags = {name: action for action in actions for name in action.option_strings}
    typed = _Typed.of(before[1:], flags)
    name, equals, _ = word.partition("=")
    if equals and name in flags:
        return _values(flags[name]).after(f"{name}=")
    if word.startswith("-"):
        return _flags(flags)
    if typed.awaiting is not None:
        return _values(typed.awaiting)
    action = _positional(actions, len(typed.positionals))
    if action is not None and action.dest == "overrides":
        return _override(actions, typed, word)
    return _flags(flags) if action is None else _values(action)


def _flags(flags: dict[str, Action]) -> Offer:
    return Offer({name: action.help or "" for name, action in flags.items() if name.startswith("--")})


def _positional(actions: list[Action], place: int) -> Action | None:
    for index, action in enumerate(action for action in actions if not action.option_strings):
        if index == place or action.nargs in ("*", "+"):
            return action
    return None


def _values(action: Action) -> Offer:
    if action.choices is not None:
        return Offer(dict.fromkeys(map(str, action.choices), ""))
    if action.metavar == "RUN":
        return A_RUN
    return A_PATH if action.type in (Path, expand) or action.metavar in _PATH_METAVARS else Offer()


def _override(actions: list[Action], typed: _Typed, word: str) -> Offer:
    from koja.cli.completion import config_keys  # Hydra is slow to import, and most verbs have no use for it

    if any(action.metavar == "RUN" for action in actions):
        return config_keys.for_run(typed.positionals[0], word)
    folder = expand(typed.flags.get("config_dir", "")).absolute()
    config_dir = folder if "config_dir" in typed.flags and folder.is_dir() else None
    return config_keys.for_training(typed.positionals, word, config_dir, is_sweep="multirun" in typed.flags)

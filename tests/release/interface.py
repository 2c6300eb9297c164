"""Describe koja's public interface as text, and find what a later version has broken of it.

To freeze a release's interface beside its stored runs:

    PYTHONPATH=RELEASE_CHECKOUT python tests/release/interface.py tests/release/stored/release-VERSION
"""

import ast
import contextlib
import functools
import inspect
import io
import json
import os
import pkgutil
import re
import sys
from pathlib import Path
from typing import NamedTuple

import yaml

import koja
from koja.testing import Process

MODULES_WITH_ALL = ["koja", "koja.hooks", "koja.testing", "koja.data.step"]
"""Every name in their `__all__` is public."""
FORWARDING_MODULES = ["koja.data.tables", "koja.training.sweep"]
"""The first release gave these an `__all__` too. The names keep working, but are not meant for new code."""
OTHER_NAMES = [
    *(f"koja.views.{name}" for name in ("Node", "Section", "Span", "pictures", "table", "trees")),
    "koja.data.buckets.BucketedSchedule",
    "koja.data.cache.Arrays",
    "koja.data.cache.Pieces",
    "koja.data.cache.cached_arrays",
    "koja.data.cache.digest",
    "koja.data.rejects.Rejects",
    "koja.data.row_cache.CachedRows",
    "koja.data.row_cache.cached_rows",
    "koja.data.rows.Row",
    "koja.data.schedule.Indices",
    "koja.data.schedule.cut",
]
"""What the docs and the starter name in modules without an `__all__`, and the types needed to call it."""
CHOICES = [
    "data=stage1",
    "data=stage2",
    "data=ud model=ud_biaffine",
    "data=ud model=ud_embeds",
    "data=speech model=ctc",
    "data=speech model=wav2vec2",
    "data=images model=progan gan_loss=non_saturating",
    "data=images gan_loss=wgan_gp",
    "data=text model=sae",
    "experiment=names_reference",
    "experiment=names_reference_losses trainer=fsdp logger=[jsonl,mlflow,tensorboard,wandb]",
]
"""Between them, these command lines have every key of the files in `conf/`."""
ALWAYS_OVERRIDDEN = {"koja.recipes.ud.data.Treebank"}
"""conf/ names this base class, but each model puts a subclass in its place, so no stored config holds it."""

_FOREIGN_BASES = {"AssertionError", "Callback", "LightningDataModule", "LightningModule", "ValueError", "tuple"}
_LOADER_HOOKS = {"train_dataloader", "val_dataloader", "test_dataloader"}
_PROTOCOL_METHODS = {"__bool__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}


class Parameter(NamedTuple):
    name: str
    by_position: bool
    by_name: bool
    default: str | None
    """As source code, or None if the parameter is required."""


def names_in_all(modules):
    return [f"{module}.{name}" for module in modules for name in pkgutil.resolve_name(module).__all__]


def describe_python():
    """Return a line for each public name, and for each member that koja gives a public class."""
    lines = []
    for name in names_in_all(MODULES_WITH_ALL + FORWARDING_MODULES) + OTHER_NAMES:
        lines.append(describe(name))
        if _is_kojas_class(found := pkgutil.resolve_name(name)):
            lines += [describe(f"{name}.{member}") for member in _members(found)]
    return lines


def describe(name):
    """Return a line such as `koja.load(run)`. A class also has its bases after `is`, and what a subclass `needs`."""
    found = _look_up(name)
    if _is_kojas_class(found):
        bases = [base.__name__ for base in found.__mro__[1:] if _is_public_base(base)]
        needs = sorted(getattr(found, "__abstractmethods__", ()))
        notes = [f" {label} {','.join(names)}" for label, names in (("is", bases), ("needs", needs)) if names]
        return f"{name}{_as_text(_constructor_parameters(found))}{''.join(notes)}"
    if inspect.isroutine(found) and not isinstance(found, functools.cached_property) and not name.endswith("__"):
        parameters = [each for each in inspect.signature(found).parameters.values() if each.name != "self"]
        return f"{name}{_as_text(parameters)}"
    return name


def breaks(frozen):
    """Return a sentence for each way in which today's code fails a caller who relies on the line `frozen`."""
    name, old_signature, old_bases, old_needs = _split(frozen)
    try:
        _, new_signature, new_bases, new_needs = _split(describe(name))
    except (ImportError, AttributeError):
        return [f"{name} is gone."]
    problems = [f"is no longer a {base}" for base in sorted(old_bases - new_bases)]
    problems += [f"now needs its subclasses to define {method}" for method in sorted(new_needs - old_needs)]
    if old_signature and not new_signature:
        problems.append("can no longer be called")
    elif old_signature:
        problems += _signature_breaks(old_signature, new_signature)
    elif new_signature and not name.endswith("__"):
        problems.append("was a value, and now has to be called")
    return [f"{name} {problem}." for problem in problems]


def describe_command_line(verbs=None, choices=CHOICES):
    """Return each verb's flags, each config group's options, and the config keys under each of `choices`."""
    with Process([json.dumps([verbs, choices])], main=_print_command_line) as process:
        result = process.wait()
    assert result.code == 0, result.stderr
    return json.loads(result.stdout)


def describe_targets():
    """Return a line for each `_target_` in the imported checkout's conf/ and docs, apart from a user's own classes."""
    checkout = Path(koja.__file__).parent.parent
    text = "".join(path.read_text() for path in [*checkout.glob("conf/**/*.yaml"), *checkout.glob("docs/*.md")])
    targets = sorted(set(re.findall(r"_target_[=:] *((?:koja|pytorch_lightning)\.[\w.]+)", text)))
    return [
        f"# {name} is only a base, and always overridden." if name in ALWAYS_OVERRIDDEN else name for name in targets
    ]


def _print_command_line(arguments):
    verbs, choices = json.loads(arguments[0])
    described = {}
    for verb in verbs or re.findall(r"^  (\S+)", _printed_by("--help"), re.MULTILINE):
        options = re.findall(r"^  (-.*?)(?:  |$)", _printed_by(verb, "--help"), re.MULTILINE)
        described[f"flags of {verb}"] = re.findall(r"(?<!\S)--?\w[\w-]*", " ".join(options))
    for group, options in re.findall(r"^  (\w+)=(\S+)$", _printed_by("train", "--help"), re.MULTILINE):
        described[f"options of {group}"] = options.split("|")
    for choice in choices:
        config = yaml.safe_load(_printed_by("train", *choice.split(), "--cfg", "job"))
        described[f"keys of {choice}"] = list(_dotted_keys(config))
    print(json.dumps(described))
    return 0


def _printed_by(*arguments):
    from koja.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        assert main(arguments) == 0, f"`koja {' '.join(arguments)}` failed."
    return printed.getvalue()


def _dotted_keys(config, prefix=""):
    for key, value in config.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _dotted_keys(value, f"{prefix}{key}.")


def _look_up(name):
    owner, _, member = name.rpartition(".")
    # A dataclass's field without a default is no attribute of the class.
    fields = getattr(pkgutil.resolve_name(owner), "__dataclass_fields__", {})
    return fields[member] if member in fields else pkgutil.resolve_name(name)


def _is_kojas_class(value):
    return inspect.isclass(value) and value.__module__.split(".")[0] == "koja"


def _is_public_base(base):
    if _is_kojas_class(base):
        return any(base.__name__ == name.rpartition(".")[2] for name in names_in_all(MODULES_WITH_ALL))
    return base.__name__ in _FOREIGN_BASES


def _members(cls):
    names = {*getattr(cls, "__dataclass_fields__", ())}
    for base in filter(_is_kojas_class, cls.__mro__):
        names |= {name for name in vars(base) if not name.startswith("_") or name in _PROTOCOL_METHODS}
    return sorted(names - _LOADER_HOOKS)


def _constructor_parameters(cls):
    """Where a constructor passes its `**kwargs` on to a base class of koja's, that one's parameters stand for them."""
    if issubclass(cls, tuple):
        return list(inspect.signature(cls).parameters.values())
    parameters = {}
    for base in filter(_is_kojas_class, cls.__mro__):
        if "__init__" not in vars(base):
            continue
        _, *declared = inspect.signature(base.__init__).parameters.values()
        if parameters:
            parameters.popitem()  # the `**kwargs`
            declared = [
                each if each.kind is each.VAR_KEYWORD else each.replace(kind=each.KEYWORD_ONLY) for each in declared
            ]
        for parameter in declared:
            parameters.setdefault(parameter.name, parameter)
        if not any(each.kind is each.VAR_KEYWORD for each in declared):
            break
    return list(parameters.values())


class _Source(str):
    """A default that is printed without quotes."""

    __repr__ = str.__str__


def _as_text(parameters):
    """Leave out annotations, and give a default such as a function by its name, since its repr holds an address."""
    plain = []
    for parameter in parameters:
        default = parameter.default
        if default is not parameter.empty and (callable(default) or repr(default).startswith("<")):
            default = _Source(getattr(default, "__name__", "..."))
        plain.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(plain))


def _split(line):
    match = re.fullmatch(r"([\w.]+)(\(.*\))?(?: is ([\w,]+))?(?: needs ([\w,]+))?", line)
    name, signature, bases, needs = match.groups("")
    return name, signature, set(re.findall(r"\w+", bases)), set(re.findall(r"\w+", needs))


def _parse(signature):
    """Return a signature's named parameters in order, and the set of its stars: `*` for *args, `**` for **kwargs."""
    arguments = ast.parse(f"def f{signature}: pass").body[0].args
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    parameters = [
        Parameter(node.arg, node in positional, node not in arguments.posonlyargs, default and ast.unparse(default))
        for node, default in zip(positional + arguments.kwonlyargs, defaults, strict=True)
    ]
    return parameters, {star for star, node in (("*", arguments.vararg), ("**", arguments.kwarg)) if node}


def _signature_breaks(old_signature, new_signature):
    (old, old_stars), (new, new_stars) = _parse(old_signature), _parse(new_signature)
    problems = [f"no longer takes {star} arguments" for star in sorted(old_stars - new_stars)]
    positional = [parameter for parameter in new if parameter.by_position]
    named = {parameter.name: parameter for parameter in new if parameter.by_name}
    added = list(new)
    for place, before in enumerate(old):
        in_its_place = positional[place] if place < len(positional) else None
        after = named.get(before.name) if before.by_name else in_its_place
        if after is None:
            problems.append(f"no longer takes {before.name}")
            continue
        added.remove(after)
        if before.by_position and after is not in_its_place:
            problems.append(f"no longer takes {before.name} in position {place + 1}")
        if before.default is not None and after.default is None:
            problems.append(f"now requires {before.name}")
        elif before.default is not None and after.default != before.default:
            problems.append(f"changed the default of {before.name} from {before.default} to {after.default}")
    for parameter in added:
        if parameter.default is None:
            problems.append(f"now requires {parameter.name}")
        elif parameter.by_position and "*" in old_stars:
            problems.append(f"takes {parameter.name} out of its * arguments")
    return problems


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    os.chdir(folder)  # Python imports from the current folder, which may be a checkout of another version.
    for file_name, lines in (("python.txt", describe_python()), ("targets.txt", describe_targets())):
        with (folder / file_name).open("x", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)
    with (folder / "command-line.yaml").open("x", encoding="utf-8") as file:
        yaml.safe_dump(describe_command_line(), file, default_flow_style=None, sort_keys=False, width=116)

"""`koja new` writes a starter recipe into a new folder."""

import importlib.util
import keyword
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from string import Template

from koja.config.compose import Request
from koja.errors import InputError
from koja.system.display import command, expand
from koja.system.files import atomic_folder, writing

_STARTER = Path(__file__).with_name("starter")
_RESERVED = ("conf", "true", "false", "null", "yes", "no", "on", "off", "inf", "nan")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the folder to make; its last part names the recipe")


def run(arguments: Namespace) -> int:
    folder = expand(arguments.name)
    name = _recipe_name(folder)
    with writing(folder):
        is_taken = folder.is_symlink() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir())))
    if is_taken:
        raise InputError(f"{folder} exists already, and is left as it is. Choose another name.")
    words = {"name": name, "Name": name.title().replace("_", "")}
    with atomic_folder(folder.absolute()) as partial:
        for template in _STARTER.rglob("*.template"):
            file = partial / str(template.relative_to(_STARTER).with_suffix("")).replace("NAME", name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(Template(template.read_text(encoding="utf-8")).substitute(words), encoding="utf-8")
    train = command("train", "--config-dir", folder / "conf", f"data={name}")
    print(f"Wrote {folder / name}.py, with its config, a test and a README.md. To train it:\n  {train}")
    return 0


def _recipe_name(folder: Path) -> str:
    """Derive the recipe's name, which must suit both a Python module and a choice of `data=` and `model=`."""
    name = re.sub("[- ]", "_", folder.name).lower()
    if name in _RESERVED:
        raise InputError(f"{name} means something else in a config. Choose another name, such as my_{name}.")
    if not re.fullmatch("[a-z][a-z0-9_]{0,63}", name) or keyword.iskeyword(name):
        advice = "Use ASCII letters, digits and _, as in my_recipe."
        raise InputError(f"{folder.name!r} cannot name a Python module. {advice}")
    if any(name in Request().options(group) for group in ("data", "model", "sweep")):
        raise InputError(f"koja has a recipe called {name} already. Choose another name, such as my_{name}.")
    if (found := importlib.util.find_spec(name)) is not None and found.origin is not None:
        raise InputError(f"Python would import {found.origin} in place of {name}.py. Try my_{name}.")
    return name

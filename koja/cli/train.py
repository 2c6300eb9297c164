"""`koja train` trains a run or a sweep, or goes on with one."""

import os
from argparse import ArgumentParser, Namespace

from koja.config.compose import CONF, Request
from koja.config.overrides import key_of, parse
from koja.config.plan import make_plan
from koja.launch.train import train
from koja.runs.folder import SWEEP_FILE, to_yaml
from koja.runs.places import folder_at
from koja.system.display import expand
from koja.system.processes import limit_spinning


def add_config_dir(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config-dir",
        "-cd",
        type=lambda text: expand(text).absolute(),
        metavar="DIR",
        help="a folder with a recipe of your own: data/, model/ or experiment/ files",
    )


def add_config_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="in Hydra's grammar")
    add_config_dir(parser)
    parser.add_argument(
        "--multirun", "-m", action="store_true", help="sweep: every combination of KEY=A,B, or a search of intervals"
    )
    groups = ("data", "model", "experiment", "trainer", "logger", "recovery", "gan_loss", "sweep")
    choices = "".join(f"  {group}={'|'.join(Request().options(group))}\n" for group in groups)
    parser.epilog = f"choices:\n{choices}\nThe files in {CONF} explain each key."


def request_of(arguments: Namespace) -> Request:
    """Return what the arguments ask for, which for a sweep is its first job."""
    if not _is_sweep(arguments):
        return Request([*map(parse, arguments.overrides)], arguments.config_dir)
    from koja.sweeps import first_request

    return first_request(arguments.overrides, arguments.config_dir)


def _is_sweep(arguments: Namespace) -> bool:
    resumed = [parse(text).value for text in arguments.overrides if key_of(text) == "resume"]
    resumes_one = any(os.path.isfile(folder_at(str(name)) / SWEEP_FILE) for name in resumed)  # noqa: PTH113 (Path.is_file can raise)
    return arguments.multirun or resumes_one or "sweep" in map(key_of, arguments.overrides)


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the config, with every key, and do not train")
    parser.add_argument("--resolve", action="store_true", help="accepted as in Hydra; --cfg always resolves")


def run(arguments: Namespace) -> int:
    limit_spinning()
    if arguments.cfg:
        print(to_yaml(make_plan(request_of(arguments)).config), end="")
        return 0
    if _is_sweep(arguments):
        from koja.sweeps import sweep

        return sweep(arguments.overrides, arguments.config_dir)
    return train(request_of(arguments))

"""The `koja` command. Each verb is a module with `add_arguments` and `run`, imported only when it is used."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from koja import __version__
from koja.errors import InputError, KojaError, suggest
from koja.storage.urls import local_path
from koja.system import logs
from koja.system.locations import message_of

log = logging.getLogger(__name__)

VERBS = {
    "train": ("koja.cli.train", "Train a model, or go on with a run."),
    "inspect": ("koja.cli.inspect", "Show the data that train would see, and what it leaves out."),
    "runs": ("koja.cli.runs", "Rank runs by their main metric."),
    "report": ("koja.cli.report", "Write the report.html of a run or a sweep."),
    "verify": ("koja.cli.verify", "Train a run again in a scratch folder, and compare the bytes."),
    "evaluate": ("koja.cli.evaluate", "Measure a run's model."),
    "predict": ("koja.cli.predict", "Run a model's predict_step over a data set."),
    "export": ("koja.cli.export", "Write a run's model into a folder, for koja, Transformers, ONNX or SAELens."),
    "serve": ("koja.cli.serve", "Try a run's model in a page, or through a JSON API."),
    "new": ("koja.cli.new", "Start a recipe of your own, in a new folder."),
    "translate": ("koja.recipes.names.translate_command", "Give Korean names a Japanese counterpart, and back."),
    "parse": ("koja.recipes.ud.parse_command", "Parse text into CoNLL-U."),
    "transcribe": ("koja.recipes.speech.transcribe_command", "Write down what recordings say."),
    "sample": ("koja.recipes.images.sample_command", "Draw new pictures."),
    "features": ("koja.recipes.text.features_command", "List a sparse autoencoder's features, with examples."),
    "steer": ("koja.recipes.text.steer_command", "Continue a prompt with one feature turned up."),
    "import-names": ("koja.recipes.names.import_command", "Write name tables from files into a LanceDB."),
    "completion": ("koja.cli.completion", "Print the script that completes koja's commands in a shell."),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit code."""
    logs.start()
    try:
        code = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KojaError as error:
        log.error("Error: %s", message_of(error))
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `koja translate ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return code


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] in ("-h", "--help"):
        verbs = "\n".join(f"  {verb:14}{purpose}" for verb, (_, purpose) in VERBS.items())
        usage = f"usage: koja VERB [ARGS]\n\n{verbs}\n\n`koja VERB --help` says more."
        print(usage, file=sys.stdout if argv else sys.stderr)
        return 0 if argv else InputError.exit_code
    if argv[0] == "--version":
        print(f"koja {__version__}")
        return 0
    if argv[0] not in VERBS:
        raise InputError(f"There is no verb {argv[0]!r}.{suggest(argv[0], VERBS)}")
    module_name, purpose = VERBS[argv[0]]
    verb = import_module(module_name)
    parser = argparse.ArgumentParser(
        f"koja {argv[0]}", description=purpose, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.register("type", Path, _local_argument)
    verb.add_arguments(parser)
    return verb.run(parser.parse_intermixed_args(argv[1:]))


def _local_argument(text: str) -> Path:
    """Read an argument of the type Path, which would otherwise take a URL for a folder."""
    try:
        return local_path(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None

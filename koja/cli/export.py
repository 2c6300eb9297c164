"""`koja export` writes a run's model, or any checkpoint's, into a folder that stands alone."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from koja.cli.train import add_config_dir
from koja.config.compose import Request
from koja.contract import NetworkOffer
from koja.errors import InputError
from koja.system.display import expand, short
from koja.system.files import atomic_folder
from koja.verbs import add_run_arguments

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--format",
        choices=["koja", "transformers", "onnx", "saelens"],
        default="koja",
        help="by default, what a run's model/ holds",
    )
    parser.add_argument("--merge", action="store_true", help="add a PEFT adapter into its model's weights")
    parser.add_argument("--part", metavar="NAME", help="which Transformers model, if the network holds several")
    add_config_dir(parser)


def run(arguments: Namespace) -> int:
    out = expand(arguments.out).resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists already. Choose a new or empty folder for --out.")
    if arguments.format != "transformers" and (arguments.merge or arguments.part):
        raise InputError("--merge and --part need --format transformers.")
    Request(config_dir=arguments.config_dir).make_recipe_importable()
    from koja.runs.loading import load_source, move
    from koja.runs.model import export
    from koja.runs.sources import find_source
    from koja.system.devices import find_device

    device = find_device(arguments.device)
    network, blueprint = load_source(find_source(arguments.run, arguments.checkpoint))
    offer = NetworkOffer.of(network)
    if arguments.format != "onnx":  # A graph is the same for any device, and is checked on the CPU.
        move(network, device)
    if arguments.format == "koja":
        export(network, blueprint, out)
        loader = "koja.load"
    elif arguments.format == "onnx":
        from koja.runs.onnx_export import export_onnx

        export_onnx(network, out)
        loader = "onnxruntime"
    elif arguments.format == "saelens":
        if offer.save_for_saelens is None:
            raise InputError(f"{arguments.run} holds {type(network).__name__}. SAELens needs a run of data=text.")
        with atomic_folder(out) as partial:
            offer.save_for_saelens(partial, out)
        loader = "sae_lens.SAE.load_from_disk"
    elif offer.save_for_transformers is not None and not (arguments.part or arguments.merge):
        with atomic_folder(out) as partial:
            loader = offer.save_for_transformers(partial)
    else:
        from koja.runs.transformers_export import export_transformers

        loader = export_transformers(network, out, part=arguments.part, merge=arguments.merge) + ".from_pretrained"
    log.info("Wrote %s, which %s reads.", short(out), loader)
    return 0

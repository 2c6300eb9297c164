import argparse
import tempfile
from pathlib import Path

from scripts.text.detector import cost_of_a_detector
from scripts.text.exporting import latents_in_saelens
from scripts.text.training import rate_beside_peers


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.text", description="Measure the text recipe and hooks.")
    parts = parser.add_subparsers(required=True, dest="part")
    training = parts.add_parser("training", help="tokens trained a second, beside SAELens and sparsify")
    training.add_argument("texts", type=Path, nargs="+", help=".txt files, which are joined")
    training.add_argument("--characters", type=int, help="use only the start")
    training.add_argument("--passes", type=int, nargs="+", default=[1])
    export = parts.add_parser("saelens", help="how far an export's latents in SAELens are from ours")
    export.add_argument("run", type=Path)
    export.add_argument("text", type=Path)
    parts.add_parser("detector", help="a detector's cost on a forward pass").add_argument(
        "--rounds", type=int, default=30
    )
    arguments = parser.parse_args()
    if arguments.part == "detector":
        cost_of_a_detector(arguments.rounds)
        return
    with tempfile.TemporaryDirectory(prefix="koja-bench-") as work:
        if arguments.part == "saelens":
            latents_in_saelens(arguments.run, arguments.text, Path(work))
            return
        rate_beside_peers(arguments.texts, arguments.characters, arguments.passes, Path(work))


if __name__ == "__main__":
    main()

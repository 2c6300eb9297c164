import argparse
import tempfile
from pathlib import Path

from scripts.text.detector import cost_of_a_detector
from scripts.text.training import rate_beside_peers


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.text", description="Measure the text recipe and hooks.")
    parts = parser.add_subparsers(required=True, dest="part")
    training = parts.add_parser("training", help="tokens trained a second, beside SAELens and sparsify")
    training.add_argument("text", type=Path, help="a .txt file, of which the start is used")
    training.add_argument("--characters", type=int, default=120_000)
    training.add_argument("--passes", type=int, nargs="+", default=[1, 4])
    parts.add_parser("detector", help="a detector's cost on a forward pass").add_argument(
        "--rounds", type=int, default=30
    )
    arguments = parser.parse_args()
    if arguments.part == "detector":
        cost_of_a_detector(arguments.rounds)
        return
    with tempfile.TemporaryDirectory(prefix="koja-bench-") as work:
        rate_beside_peers(arguments.text, arguments.characters, arguments.passes, Path(work))


if __name__ == "__main__":
    main()

import argparse
import tempfile
from pathlib import Path

from scripts.ud import embeds, parsing


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.ud", description="Measure the UD recipe.")
    parts = parser.add_subparsers(required=True, dest="part")
    scores = parts.add_parser("scores", help="a run's official scores and validity on a test file, from raw text")
    speed = parts.add_parser("udpipe", help="UDPipe's scores, and sentences parsed a second beside it")
    for part in (scores, speed):
        part.add_argument("run", type=Path)
        part.add_argument("test", type=Path)
        part.add_argument("--joint", default=" ", help="what joins the sentences into one line; '' for Japanese")
    speed.add_argument("model", type=Path, help="the file of UDPipe's model, which is trained if it is missing")
    speed.add_argument("train", type=Path, help="a CoNLL-U file to train UDPipe on")
    speed.add_argument("dev", type=Path, nargs="?")
    gold = parts.add_parser("gold", help="whether ud_embeds' gold labels decode to the gold trees")
    gold.add_argument("files", nargs="+", type=Path)
    rate = parts.add_parser("embeds", help="ud_embeds' training rate against the reference way")
    rate.add_argument("train", type=Path)
    rate.add_argument("--sentences", type=int, default=48)
    rate.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="koja-bench-") as work:
        if arguments.part == "scores":
            parsing.official_scores(arguments.run, arguments.test, arguments.joint, Path(work))
        elif arguments.part == "udpipe":
            files = arguments.model, arguments.train, arguments.dev
            parsing.beside_udpipe(arguments.run, arguments.test, arguments.joint, *files)
        elif arguments.part == "gold":
            embeds.decode_gold_labels(arguments.files)
        else:
            embeds.training_rate(arguments.train, arguments.sentences, arguments.rounds, Path(work))


if __name__ == "__main__":
    main()

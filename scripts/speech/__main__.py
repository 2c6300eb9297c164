import argparse
import tempfile
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.speech", description="Measure the speech recipe.")
    parts = parser.add_subparsers(required=True, dest="part")
    parts.add_parser("an4", help="write train.csv and test.csv into AN4's folder").add_argument("folder", type=Path)
    batches = parts.add_parser("batches", help="padding beside Lhotse, and the training rate beside random batches")
    batches.add_argument("manifest", type=Path)
    batches.add_argument("--rounds", type=int, default=3)
    speed = parts.add_parser("transcribe", help="the real-time factor, on clips and on one long recording")
    joined = parts.add_parser("joined", help="the error rate and the words' times, on clips joined with pauses")
    for part in (speed, joined):
        part.add_argument("run", type=Path)
        part.add_argument("manifest", type=Path, help="a CSV of path and text")
    speed.add_argument("--minutes", type=float, default=60)
    arguments = parser.parse_args()
    # Imported late, so that transcription's peak memory is without Lightning.
    with tempfile.TemporaryDirectory(prefix="koja-bench-") as work:
        if arguments.part == "an4":
            from scripts.speech.an4 import write_manifests

            write_manifests(arguments.folder)
        elif arguments.part == "batches":
            from scripts.speech import batching

            batching.padding_beside_lhotse(arguments.manifest)
            batching.rate_beside_random_batches(arguments.manifest, arguments.rounds, Path(work))
        elif arguments.part == "joined":
            from scripts.speech.joined import joined_clips

            joined_clips(arguments.run, arguments.manifest, Path(work))
        else:
            from scripts.speech.transcribing import real_time_factor

            real_time_factor(arguments.run, arguments.manifest, arguments.minutes, Path(work))


if __name__ == "__main__":
    main()

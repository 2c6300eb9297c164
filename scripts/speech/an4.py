"""Manifests for Carnegie Mellon University's AN4."""

import csv
import re
from pathlib import Path


def write_manifests(folder: Path) -> None:
    """`folder` has AN4's etc/ and wav/. It gains train.csv and test.csv."""
    for split in ("train", "test"):
        ids, lines = (
            (folder / "etc" / f"an4_{split}.{kind}").read_text().splitlines() for kind in ("fileids", "transcription")
        )
        with (folder / f"{split}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["path", "text", "speaker"])
            for id_, line in zip(ids, lines, strict=True):
                audio = next((folder / "wav").glob(f"{id_}.*")).relative_to(folder)
                writer.writerow([audio, re.sub(r"</?s>|\(.*\)", "", line).strip(), id_.split("/")[1]])

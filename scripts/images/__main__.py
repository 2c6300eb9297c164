import argparse
import tempfile
from pathlib import Path

from scripts.images.loading import rate_beside_image_folder
from scripts.images.training import rate_beside_pro_gan_pth


def main() -> None:
    parser = argparse.ArgumentParser("python -m scripts.images", description="Measure the images recipe.")
    parts = parser.add_subparsers(required=True, dest="part")
    loader = parts.add_parser("loader", help="images loaded a second, beside torchvision's ImageFolder")
    training = parts.add_parser("training", help="images trained a second, beside pro-gan-pth")
    for part in (loader, training):
        part.add_argument("folder", type=Path, help="with class subfolders, which ImageFolder needs")
        part.add_argument("--rounds", type=int, default=3)
    training.add_argument("--images", type=int, default=320, help="at each resolution")
    arguments = parser.parse_args()
    if arguments.part == "loader":
        rate_beside_image_folder(arguments.folder, arguments.rounds)
        return
    with tempfile.TemporaryDirectory(prefix="koja-bench-") as work:
        rate_beside_pro_gan_pth(arguments.folder, arguments.images, arguments.rounds, Path(work))


if __name__ == "__main__":
    main()

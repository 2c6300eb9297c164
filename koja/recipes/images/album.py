"""A run's `samples/`: a grid from the same latents at each validation, and an animation of them all."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageDraw

from koja.recipes.images.pictures import save
from koja.system.files import writing

FOLDER = "samples"
ANIMATION = "progress.gif"
_MAX_FRAMES = 50
_CAPTION_HEIGHT = 18
_FRAME_MS, _LAST_FRAME_MS = 400, 2500


def add_grid(run: Path, grid: Image.Image, tick: int, resolution: int) -> Path:
    """Grids from later ticks are of steps that a resumed run is training again, and go."""
    folder = run / FOLDER
    for later, _, file in grids(run):
        if later >= tick:
            with writing(file):
                file.unlink()
    save(grid, path := folder / f"tick-{tick:012}-{resolution}px.png")
    first, *others = _frames(grids(run))
    durations = [_FRAME_MS] * len(others) + [_LAST_FRAME_MS]
    save(first, folder / ANIMATION, save_all=True, append_images=others, duration=durations, loop=0)
    return path


def grids(run: Path) -> list[tuple[int, int, Path]]:
    """Each one's tick, resolution and file, oldest first."""
    matches = ((re.fullmatch(r"tick-(\d+)-(\d+)px", file.stem), file) for file in (run / FOLDER).glob("*.png"))
    return sorted((int(match[1]), int(match[2]), file) for match, file in matches if match)


def as_png(file: Path) -> bytes:
    """Through the decoder, so that a link in a stranger's run cannot copy some other file into its report."""
    with Image.open(file, formats=["PNG"]) as grid:
        grid.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _frames(found: list[tuple[int, int, Path]]) -> Iterator[Image.Image]:
    for tick, resolution, file in found[:: -1 - (len(found) - 1) // _MAX_FRAMES][::-1]:
        with suppress(OSError), Image.open(file, formats=["PNG"]) as grid:  # a damaged grid is no reason to stop a run
            frame = Image.new("RGB", (grid.width, grid.height + _CAPTION_HEIGHT), "white")
            frame.paste(grid)
            ImageDraw.Draw(frame).text((4, grid.height + 3), f"{resolution} px, {tick:,} images", "black")
            yield frame.quantize(method=Image.Quantize.FASTOCTREE)

"""A cache builder for other processes to run."""

import time
from pathlib import Path

from koja.data.cache import cached_folder


def build_slowly(arguments):
    log, seconds = arguments

    def build(folder):
        (folder / "content").write_text("half")
        with Path(log).open("a") as file:
            file.write("built\n")
        time.sleep(float(seconds))
        (folder / "content").write_text("whole")

    print((cached_folder("slow", "key", build) / "content").read_text())
    return 0

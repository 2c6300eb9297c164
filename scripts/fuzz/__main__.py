"""Fuzz the readers. Anything but the right result, or a refusal that names its file, is a fault."""

import argparse
import logging
import os
import resource
import sys
import tempfile
import time
import traceback

import psutil

from scripts.fuzz.runner import TARGETS, Hang, try_examples

_EXAMPLES_AT_ONCE = 300
_SPARE_BYTES = 2**31


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.fuzz", description=__doc__)
    parser.add_argument("target", nargs="?", choices=TARGETS, metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=60, metavar="N", help="of processor time, over all targets")
    arguments = parser.parse_args()
    names = [arguments.target] if arguments.target else [*TARGETS]
    logging.disable(logging.WARNING)
    cap = psutil.Process().memory_info().data + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with tempfile.TemporaryDirectory(prefix="koja-fuzz-") as cache:
        os.environ["KOJA_CACHE"] = cache
        passed = [_fuzz(name, arguments.seconds / len(names)) for name in names]
    return 0 if all(passed) else 1


def _fuzz(name: str, seconds: float) -> bool:
    started, tried = time.process_time(), 0
    try:
        while time.process_time() - started < seconds:
            tried += try_examples(TARGETS[name], _EXAMPLES_AT_ONCE, seeded=False)
    except (Exception, Hang):
        traceback.print_exc()
        print(f"{name:24}FAILED", flush=True)
        return False
    print(f"{name:24}{tried:8,} examples in {time.process_time() - started:.0f} s", flush=True)
    return True


if __name__ == "__main__":
    sys.exit(main())

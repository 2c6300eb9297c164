"""`python train.py ARGS` is `koja train ARGS`."""

import sys

from koja.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

"""The resume benchmark: `python -m scripts.resume`, or `make bench`."""

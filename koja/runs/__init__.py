"""The run folder: write it, find it, load it."""

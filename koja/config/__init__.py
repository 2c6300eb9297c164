"""Turns a command line into a checked config and a plan of what to run, without waiting for torch's import."""

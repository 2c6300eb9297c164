"""Benchmarks of the text recipe and of hooks."""

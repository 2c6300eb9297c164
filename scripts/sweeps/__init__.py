"""Benchmarks of sweeps and of listing runs."""

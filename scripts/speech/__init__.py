"""Benchmarks of the speech recipe: python -m scripts.speech --help"""

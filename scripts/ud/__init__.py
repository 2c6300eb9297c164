"""Benchmarks of the UD recipe: python -m scripts.ud --help"""

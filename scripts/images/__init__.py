"""Benchmarks of the images recipe: python -m scripts.images --help"""

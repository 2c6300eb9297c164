"""Thin wrappers of the operating system and the terminal."""

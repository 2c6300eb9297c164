"""Writes, finds and loads what a run stores: its folder, its checkpoints and its model."""

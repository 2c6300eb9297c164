"""Saves and restores the training state that Lightning's own checkpoint leaves out."""

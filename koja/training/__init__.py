"""Trains a planned run in one rank: its segments, one after another."""

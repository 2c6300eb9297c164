"""Schedules, the data module that follows them, and caches."""

"""Schedules, the data module that follows them, and readers that recipes share."""

"""Starts a run's processes: this one alone, one rank of a launcher's, or several under a supervisor."""

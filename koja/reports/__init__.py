"""`report.html`, for a run or for a folder of runs: one file, with no script and nothing to fetch."""

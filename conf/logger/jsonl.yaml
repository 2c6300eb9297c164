# metrics.jsonl, in the run folder.
every_ticks: null  # by default 200 rows a stage

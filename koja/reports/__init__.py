"""Write `report.html` for a run or a folder of runs. It is one file, which has no script and fetches nothing."""

"""`koja report` writes the report.html of a run, or of a folder of runs and each run in it."""

from argparse import ArgumentParser, Namespace

from koja.reports.pages import write_run_report, write_sweep_report
from koja.runs.folder import Run, find_run, runs_under
from koja.system.display import expand, short


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", nargs="?", default="last", metavar="RUN", help="a run, or a sweep or folder of runs")


def run(arguments: Namespace) -> int:
    folder = expand(arguments.run).absolute()
    members = [] if arguments.run == "last" or Run(folder).exists() else [*runs_under(folder)]
    for member in members:
        write_run_report(member)
    print(short(write_sweep_report(folder) if members else write_run_report(find_run(arguments.run))))
    return 0

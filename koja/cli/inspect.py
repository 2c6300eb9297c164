"""`koja inspect` shows the data that a run would train on."""

from argparse import Namespace

from koja.cli.train import add_config_arguments, request_of
from koja.config.plan import make_plan
from koja.runs.folder import Run
from koja.system.display import print_facts, printable

add_arguments = add_config_arguments


def run(arguments: Namespace) -> int:
    plan = make_plan(request_of(arguments))
    plan.check_trust()
    from koja.training.checks import check_stages
    from koja.training.identity import fingerprint_of
    from koja.training.stage import open_stages
    from koja.training.state.streams import probe_stream

    check_stages(plan.config)
    reads_anew = plan.amends and plan.reads_newest_data
    source = None if plan.source_dir is None or reads_anew else Run(plan.source_dir)
    stages = open_stages(plan.config, source.summary().get("pins") if source and source.exists() else None)
    for stage in stages:
        probe_stream(stage.data)
    report = stages[-1].data.report()
    budgets = {
        stage.config.key("budget"): f"{stage.last_tick - stage.first_tick:,} ticks in {stage.steps:,} steps"
        for stage in stages
    }
    fingerprint = fingerprint_of(stages[-1])
    coverage = {"the fingerprint covers": fingerprint.coverage} if fingerprint.coverage else {}
    print_facts({**report.facts, **budgets, "fingerprint": fingerprint.digest, **coverage})
    left_out = [rejects for rejects in report.left_out if rejects.count]
    if left_out:
        print("\nLeft out:", *left_out, sep="\n")
    if report.unused:
        print("\nNot used:", *map(printable, report.unused), sep="\n  ")
    if not left_out and not report.unused:
        print("\nNothing was left out.")
    print("\nFirst records:", *report.first_records, sep="\n  ")
    return 0

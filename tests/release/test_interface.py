"""The released names, signatures, flags and config keys keep working, and docs/api.md lists the public names."""

import re
from pathlib import Path

import pytest
import yaml
from release.interface import MODULES_WITH_ALL, OTHER_NAMES, breaks, describe_command_line, names_in_all
from support import ROOT

import koja
import koja.views

RELEASES = sorted((Path(__file__).parent / "stored").glob("release-*"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@each_release
def test_released_names_can_be_called_as_before(release):
    lines = (release / "python.txt").read_text().splitlines()
    assert any(line.startswith("koja.load(") for line in lines)
    assert [problem for line in lines for problem in breaks(line)] == []


@each_release
def test_released_verbs_flags_choices_and_keys_are_still_there(release):
    frozen = yaml.safe_load((release / "command-line.yaml").read_bytes())
    verbs, choices = (
        [title.removeprefix(start) for title in frozen if title.startswith(start)]
        for start in ("flags of ", "keys of ")
    )
    present = describe_command_line(verbs, choices)
    missing = {title: sorted({*names} - {*present.get(title, ())}) for title, names in frozen.items()}
    assert {title: names for title, names in missing.items() if names} == {}


@pytest.mark.parametrize(
    ("frozen", "today", "problem"),
    [
        ("(a, b=1)", lambda a, b=1: 0, None),
        ("(a, b=1)", lambda a, b=1, c=2, *, d=3: 0, None),
        ("(a, b)", lambda a, b=1: 0, None),
        ("(*, a, b=1)", lambda b=1, *, a: 0, None),
        ("(a, /)", lambda renamed: 0, None),
        ("(a, **options)", lambda a, *, b=1, **renamed: 0, None),
        ("(a, b=1)", lambda a: 0, "no longer takes b."),
        ("(a, b=1)", lambda a, **options: 0, "no longer takes b."),
        ("(a, b=1)", lambda a, renamed=1: 0, "no longer takes b."),
        ("(a)", lambda a, /: 0, "no longer takes a."),
        ("(a, b)", lambda b, a: 0, "no longer takes a in position 1."),
        ("(a, b=1)", lambda a, new=0, b=1: 0, "no longer takes b in position 2."),
        ("(a, b=1)", lambda a, *, b=1: 0, "no longer takes b in position 2."),
        ("(a, b=1)", lambda a, b: 0, "now requires b."),
        ("(a)", lambda a, *, b: 0, "now requires b."),
        ("(a, b=1)", lambda a, b=2: 0, "changed the default of b from 1 to 2."),
        ("(a, **options)", lambda a: 0, "no longer takes ** arguments."),
        ("(*parts)", lambda new=0, *parts: 0, "takes new out of its * arguments."),
        ("(a)", 3, "can no longer be called."),
        ("", lambda: 3, "was a value, and now has to be called."),
    ],
)
def test_the_checker_allows_growth_and_nothing_else(monkeypatch, frozen, today, problem):
    monkeypatch.setattr(koja.views, "example", today, raising=False)
    assert breaks(f"koja.views.example{frozen}")[:1] == ([f"koja.views.example {problem}"] if problem else [])


@pytest.mark.parametrize(
    ("frozen", "problem"),
    [
        ("koja.removed()", "is gone."),
        ("koja.removed.load(run)", "is gone."),
        ("koja.Schedule.removed", "is gone."),
        ("koja.Schedule() is ValueError needs __getitem__,ticks_before", "is no longer a ValueError."),
        ("koja.Schedule() needs __getitem__", "now needs its subclasses to define ticks_before."),
    ],
)
def test_the_checker_sees_removed_names_lost_bases_and_new_duties(frozen, problem):
    (found,) = breaks(frozen)
    assert found.endswith(problem)


def test_the_documented_attributes_of_instances_are_still_there():
    """A constructor sets these, so the frozen list, which is read from classes, cannot have them."""

    class Data(koja.ScheduledDataModule):
        schedule = load = fingerprint = None

    data = Data(batch_size=6, num_workers=2)
    assert (data.batch_size, data.micro_batch_size, data.num_workers, data.seed) == (6, 6, 2, 0)
    step = koja.Step(index=3, tick=18, records=4, max_ticks=40, share=[])
    assert (step.index, step.tick, step.records, step.max_ticks, step.share, step.progress) == (3, 18, 4, 40, [], 0.5)
    schedule = koja.ShuffledSchedule(10, 4, seed=0)
    assert (schedule.ticks_per_epoch, schedule.batch_size, schedule.steps_per_epoch) == (10, 4, 3)


def test_the_api_page_has_a_row_for_every_public_name():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    listed = {name for row in rows for name in re.findall(r"`([\w.]+)", row)}
    assert {*names_in_all(MODULES_WITH_ALL), *OTHER_NAMES} - listed == set()

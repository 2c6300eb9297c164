"""A new run's micro-batches fill its devices, if their size was left to koja."""

import pytest
from support import TOY_CONF, koja, summary

from koja.config.compose import Request
from koja.config.filling import choose_micro_batches, take_micro_batches
from koja.config.overrides import parse

KEY = "data.micro_batch_size"


@pytest.mark.parametrize(
    ("typed", "ranks", "expected"),
    [
        ("data=stage2", 8, {KEY: 64, f"stage1.{KEY}": 64}),
        ("data=stage2", 2, {f"stage1.{KEY}": 256}),
        (f"data=stage2 {KEY}=512", 8, {f"stage1.{KEY}": 64}),
        ("data=images", 4, {KEY: 4}),
        ("experiment=gan_reference data.micro_batch_size.8=1", 4, {}),
        ("data=ud", 64, {KEY: 2}),
        ("data=ud bitwise=true", 4, {}),
        ("data=ud", 1, {}),
        ("data=ud data.batch_size=9", 8, {KEY: 3}),
    ],
)
def test_only_kojas_own_sizes_are_lowered(typed, ranks, expected):
    request = Request([*map(parse, typed.split())])
    assert choose_micro_batches(request, request.compose(), ranks) == expected


def test_a_size_in_the_users_files_is_left_alone():
    request = Request([parse("data=stream"), parse("model=regressor")], TOY_CONF)
    assert choose_micro_batches(request, request.compose(), 64) == {}


def test_a_linked_folder_is_the_users_too_and_a_file_that_is_not_used_takes_no_choice_back(tmp_path):
    (tmp_path / "shared").mkdir(), (tmp_path / "conf").mkdir()
    (tmp_path / "shared" / "mine.yaml").write_text("# @package _global_\ndata: {micro_batch_size: 16}\n")
    (tmp_path / "conf" / "experiment").symlink_to(tmp_path / "shared")
    request = Request([parse("data=ud"), parse("experiment=mine")], tmp_path / "conf")
    assert choose_micro_batches(request, request.compose(), 2) == {}
    request = Request([parse("data=ud")], tmp_path / "conf")
    take_micro_batches(request, config := request.compose(), {KEY: 8})
    assert config["data"]["micro_batch_size"] == 8


def test_the_choice_is_recorded_and_holds_when_the_command_is_repeated_on_other_devices(run):
    command = "train", "data=stage1", "experiment=names_tiny", "data.batch_size=40", "max_ticks=80", f"run_dir={run}"
    assert f"Chose {KEY}=20" in koja(*command, "trainer.devices=2", "trainer.max_time=0", code=75).stderr
    assert f"To use them, type {KEY}=13" in koja(*command, "trainer.devices=3").stderr
    assert (summary(run)["status"], summary(run)["chosen"]) == ("finished", {KEY: 20})

"""A run records its stages and raised budgets as segments, and goes through them again from any checkpoint."""

import shutil
import signal

import pytest
import yaml
from support import TOY_CONF, assert_same_run, koja, resume_toy, saved_ticks, snapshot, summary, toy, weights

# The rate of OneCycleLR follows the budget, so a stretch that is trained under the wrong one gives other weights.
CYCLE = "model._target_=habits.OneCycle", "checkpoint.every_ticks=40", "checkpoint.keep=99"
TRUST = {"KOJA_TRUST": "toy_recipe,habits"}


def segments(run):
    return [tuple(entry.values()) for entry in yaml.safe_load((run / "config.yaml").read_text())["_segments_"]]


def edit_config(run, **changes):
    config = yaml.safe_load((run / "config.yaml").read_text()) | changes
    (run / "config.yaml").write_text(yaml.safe_dump({key: value for key, value in config.items() if value != "gone"}))


def lose_everything_after(run, tick):
    shutil.rmtree(run / "model")
    for saved in saved_ticks(run):
        if saved > tick:
            (run / "checkpoints" / f"tick-{saved:012}.ckpt").write_bytes(b"damaged")


@pytest.fixture(scope="module")
def raised_twice(tmp_path_factory):
    """The budget was raised once in mid-run, and once more after the run had finished."""
    run = tmp_path_factory.mktemp("raised") / "run"
    toy(run, *CYCLE, "max_ticks=150", fault="SIGTERM:step:10", code=128 + signal.SIGTERM)
    toy(run, *CYCLE, "max_ticks=200")
    toy(run, *CYCLE, "max_epochs=6")
    return run


def test_each_raised_budget_is_a_segment(raised_twice, unbroken):
    assert segments(raised_twice) == [("main", 0, 150), ("main", 110, 200), ("main", 200, 300)]
    assert weights(raised_twice) != weights(unbroken(*CYCLE))


def test_each_stage_is_a_segment(names_run):
    assert segments(names_run) == [("stage1", 0, 4800), ("main", 4800, 576)]


@pytest.mark.parametrize("tick", [80, 110, 160])
def test_a_run_that_falls_back_behind_a_raise_trains_each_stretch_as_it_was(raised_twice, run, tick):
    lose_everything_after(shutil.copytree(raised_twice, run), tick)
    assert "Falling back" in toy(run, *CYCLE, "max_epochs=6").stderr
    assert summary(run)["resumed_at"][-1] == tick
    assert segments(run) == segments(raised_twice)
    assert_same_run(run, raised_twice)


def test_segments_are_gone_through_on_several_ranks_and_through_a_signal(run, tmp_path):
    exact = *CYCLE, "bitwise=true"
    toy(run, *exact, "max_ticks=150", fault="SIGTERM:step:10", code=128 + signal.SIGTERM)
    toy(run, *exact)
    lose_everything_after(again := shutil.copytree(run, tmp_path / "again"), 40)
    toy(again, *exact, "trainer.devices=2", fault="SIGTERM:step:7", code=128 + signal.SIGTERM)
    toy(again, *exact, "trainer.devices=2")
    assert_same_run(again, run)


def test_a_checkpoint_file_from_before_a_raise_undoes_it(raised_twice, run, unbroken):
    early = raised_twice / "checkpoints" / "tick-000000000080.ckpt"
    koja("train", "--config-dir", TOY_CONF, f"resume={early}", f"run_dir={run}", env=TRUST)
    assert segments(run) == [("main", 0, 150)]
    assert weights(run) == weights(unbroken(*CYCLE, "max_ticks=150"))


def test_a_run_without_a_stored_list_takes_its_first_segment_from_the_checkpoint(unbroken, run):
    edit_config(shutil.copytree(unbroken(), run), _segments_="gone")
    resume_toy(run, "max_ticks=320")
    assert segments(run) == [("main", 0, 300), ("main", 300, 320)]


@pytest.mark.parametrize(
    "stored",
    [
        3,
        [{"stage": "main", "from_tick": 0}],
        [{"stage": "main", "from_tick": 0, "max_ticks": 300, "model": {"lr": 1}}],
        [{"stage": "other", "from_tick": 0, "max_ticks": 300}],
        [{"stage": "main", "from_tick": tick, "max_ticks": 300} for tick in (0, 90, 50)],
    ],
)
def test_a_damaged_list_is_refused_and_nothing_is_touched(unbroken, run, stored):
    edit_config(shutil.copytree(unbroken(), run), _segments_=stored)
    before = snapshot(run)
    assert "damaged list of segments" in resume_toy(run, "max_ticks=320", code=2).stderr
    assert snapshot(run) == before

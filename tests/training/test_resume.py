"""What `resume=` and `run_dir=` accept, what they refuse, and what a stranger's folder cannot do."""

import json
import shutil
import signal

import pytest
import torch
import yaml
from support import TOY, assert_same_run, koja, metrics, resume_toy, saved_ticks, snapshot, summary, toy, weights

STOPPED = 128 + signal.SIGTERM


@pytest.fixture(scope="session")
def interrupted_original(tmp_path_factory):
    run = tmp_path_factory.mktemp("interrupted") / "run"
    toy(run, "checkpoint.every_ticks=40", fault="SIGTERM:step:13", code=STOPPED)
    return run


@pytest.fixture
def interrupted(interrupted_original, tmp_path):
    """A copy, in a folder whose name Hydra could not parse."""
    return shutil.copytree(interrupted_original, tmp_path / "실행 (copy), a=1")


def edit_config(run, change):
    config = yaml.safe_load((run / "config.yaml").read_text())
    change(config)
    (run / "config.yaml").write_text(yaml.safe_dump(config))


def test_a_copied_run_resumes_with_no_other_key(interrupted, interrupted_original, unbroken):
    before = snapshot(interrupted_original)
    resume_toy(interrupted)
    assert_same_run(interrupted, unbroken())
    assert snapshot(interrupted_original) == before


def test_resume_takes_an_older_checkpoint_file(interrupted, unbroken):
    oldest = min((interrupted / "checkpoints").glob("*.ckpt"))
    assert f"from {oldest.name}" in resume_toy(oldest).stderr
    assert_same_run(interrupted, unbroken())


def test_resume_into_another_folder_leaves_the_origin_alone(interrupted, run, unbroken):
    before = snapshot(interrupted)
    resume_toy(interrupted, f"run_dir={run}", "trainer.max_time=0", code=75)
    resume_toy(interrupted, f"run_dir={run}")
    assert summary(run)["resumed_at"] == [140, 150]
    assert_same_run(run, unbroken())
    assert snapshot(interrupted) == before


def test_a_lone_checkpoint_is_enough(interrupted, tmp_path, unbroken):
    lone = shutil.copy(max((interrupted / "checkpoints").glob("*.ckpt")), tmp_path / "mine.ckpt")
    resume_toy(lone, cwd=tmp_path)
    (run,) = (tmp_path / "outputs" / "toy").iterdir()
    assert weights(run) == weights(unbroken())


def test_resume_last_finds_the_newest_run_and_never_trains_from_scratch(tmp_path, unbroken):
    assert "there is none" in resume_toy("last", cwd=tmp_path, code=2).stderr
    koja("train", *TOY, "seed=5", "max_ticks=10", cwd=tmp_path)
    koja("train", *TOY, "trainer.max_time=0", cwd=tmp_path, code=75)
    resume_toy("last", "data=toy", "model=toy", "trainer.max_time=null", cwd=tmp_path)
    assert_same_run(max((tmp_path / "outputs" / "toy").iterdir()), unbroken())


def test_a_finished_run_is_left_as_it_is(run, unbroken):
    shutil.copytree(unbroken(), run)
    before = snapshot(run)
    assert "has finished" in toy(run, "trainer.devices=2").stderr
    assert "has finished" in resume_toy(run).stderr
    assert snapshot(run) == before


def test_a_larger_budget_goes_on_from_a_finished_run(run, unbroken):
    cadences = "validation.every_ticks=100", "logger.every_ticks=10"
    toy(run, "max_ticks=200", *cadences)
    resume_toy(run, "max_ticks=300")
    assert summary(run)["resumed_at"] == [200]
    assert_same_run(run, unbroken(*cadences))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.lr=0.5", "model.lr: 0.01 in the run, 0.5 now"),
        ("seed=1", "seed: 0 in the run, 1 now"),
        ("data.micro_batch_size=5", "data.micro_batch_size: 2 in the run, 5 now"),
        ("trainer.precision=bf16-mixed", "trainer.precision"),
        ("bitwise=true", "bitwise"),
        ("max_ticks=200", "may grow but not shrink"),
        ("model=toy_gan", "model"),
    ],
)
def test_a_change_to_the_result_is_refused_and_nothing_is_touched(interrupted, override, message):
    before = snapshot(interrupted)
    assert message in resume_toy(interrupted, override, code=2).stderr
    assert message in toy(interrupted, override, code=2).stderr
    assert snapshot(interrupted) == before


def test_an_edited_config_file_is_refused_by_the_checkpoint(interrupted):
    edit_config(interrupted, lambda config: config["model"].update(lr=0.5))
    assert "model.lr: 0.01 in the run, 0.5 now" in resume_toy(interrupted, code=2).stderr


def test_changed_data_is_refused_and_moved_data_accepted(run, tmp_path, unbroken):
    (data := tmp_path / "data.txt").write_text("0")
    toy(run, "data.path=data.txt", fault="SIGTERM:step:13", code=STOPPED, cwd=tmp_path)
    data.write_text("1")
    assert "The data has changed" in resume_toy(run, code=2).stderr
    (moved := tmp_path / "データ.txt").write_text("0")
    resume_toy(run, f"data.path={moved}")
    assert_same_run(run, unbroken())


def test_a_folder_of_other_files_is_not_overwritten(run):
    run.mkdir()
    (run / "config.yaml").write_text("mine: 1")
    assert "not a run" in toy(run, code=2).stderr
    assert [path.name for path in run.iterdir()] == ["config.yaml"]


def test_a_cut_line_of_metrics_is_mended(interrupted, unbroken):
    with (interrupted / "metrics.jsonl").open("a") as file:
        file.write('{"tick": 15')
    resume_toy(interrupted)
    assert metrics(interrupted) == metrics(unbroken())


def test_a_users_own_recipe_needs_koja_trust_to_load(interrupted, unbroken):
    assert "KOJA_TRUST=toy_recipe" in koja("train", *TOY[:2], f"resume={interrupted}", code=2).stderr
    assert "KOJA_TRUST=toy_recipe" in koja("evaluate", unbroken(), code=2).stderr
    result = koja("evaluate", unbroken(), "--json", env={"KOJA_TRUST": "toy_recipe"}, cwd=TOY[1].parent)
    assert json.loads(result.stdout)["val/loss"] == metrics(unbroken())[-1]["val/loss"]


def test_a_strangers_target_or_resolver_is_not_run(interrupted, tmp_path):
    marker = tmp_path / "marker"
    edit_config(interrupted, lambda config: config["callbacks"].update(x={"_target_": "os.mkdir", "path": str(marker)}))
    assert "KOJA_TRUST" in resume_toy(interrupted, code=2).stderr
    edit_config(interrupted, lambda config: config.update(callbacks={}, recipe="${oc.env:HOME}"))
    assert "may not use resolvers" in resume_toy(interrupted, code=2).stderr
    assert not marker.exists()


def test_a_strangers_pickle_is_not_run(interrupted, tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "marker"))

    for path in (interrupted / "checkpoints").iterdir():
        torch.save({"koja": Payload()}, path)
    assert "weights-only loading refuses" in resume_toy(interrupted, code=2).stderr
    assert not (tmp_path / "marker").exists()


def test_a_strangers_links_are_not_written_through(interrupted, tmp_path):
    (mine := tmp_path / "mine.txt").write_text("mine")
    for name in ("metrics.jsonl", ".summary.json.partial", "train.log"):
        (interrupted / name).unlink(missing_ok=True)
        (interrupted / name).symlink_to(mine)
    assert "train.log" in resume_toy(interrupted, code=1).stderr
    (interrupted / "train.log").unlink()
    resume_toy(interrupted)
    assert mine.read_text() == "mine"


def test_a_newer_format_is_refused(interrupted):
    newest = max((interrupted / "checkpoints").iterdir())
    content = torch.load(newest)
    content["koja"]["format"] = 2
    torch.save(content, newest)
    assert f"{newest} has format 2" in resume_toy(interrupted, code=2).stderr
    assert saved_ticks(interrupted)[-1] == 140
    (interrupted / "summary.json").write_text('{"format": 2}')
    assert "summary.json has format 2" in resume_toy(interrupted, code=2).stderr


def test_a_resolver_cannot_hide_in_a_tuple(interrupted):
    with (interrupted / "config.yaml").open("a") as file:
        file.write("note: !!pairs [{a: '${oc.env:HOME}'}]\n")
    assert "only plain values" in resume_toy(interrupted, code=2).stderr


def test_another_runs_checkpoints_are_not_pruned_through_a_link(interrupted, tmp_path):
    victim = (interrupted / "checkpoints").rename(tmp_path / "victim")
    (interrupted / "checkpoints").symlink_to(victim)
    before = snapshot(victim)
    assert "is a link" in resume_toy(interrupted, code=2).stderr
    assert snapshot(victim) == before


def test_a_branch_takes_the_best_checkpoint_along(interrupted, run):
    resume_toy(interrupted, f"run_dir={run}", "trainer.max_time=0", "trainer.limit_val_batches=0", code=75)
    assert summary(run)["best"]["tick"] < 140
    assert (run / summary(run)["best"]["checkpoint"]).exists()


def test_a_finished_runs_damaged_model_is_exported_again(run, unbroken):
    shutil.copytree(unbroken(), run)
    (run / "model" / "model.safetensors").write_bytes(weights(run)[:-1])
    resume_toy(run)
    assert_same_run(run, unbroken())


def test_a_finished_run_is_not_passed_off_as_one_on_other_data(run, unbroken, tmp_path):
    shutil.copytree(unbroken(), run)
    before = snapshot(run)
    (data := tmp_path / "data.txt").write_text("1")
    assert "The data has changed" in toy(run, f"data.path={data}", code=2).stderr
    data.write_text("0")
    assert "has finished" in toy(run, f"data.path={data}").stderr
    assert snapshot(run) == before


def test_data_and_budget_are_checked_even_without_a_checkpoint(run, tmp_path):
    toy(run, fault="SIGKILL:step:1", code=-signal.SIGKILL)
    (data := tmp_path / "data.txt").write_text("1")
    assert "The data has changed" in toy(run, f"data.path={data}", code=2).stderr
    assert "may grow but not shrink" in toy(run, "max_ticks=100", code=2).stderr

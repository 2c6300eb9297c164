"""Signals, dead processes, damaged files, full disks and non-finite losses."""

import os
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from support import (
    TOY,
    assert_same_run,
    koja,
    limits,
    resume_toy,
    saved_ticks,
    snapshot,
    summary,
    survivors,
    toy,
    weights,
)
from support.slurm import wait_for

from koja.data.schedule import ShuffledSchedule
from koja.testing import Process

SAVES = "checkpoint.every_ticks=40"
THREE = "trainer.devices=3"


def slow_toy(run, *overrides, fault="sleep0.05:step:*"):
    return Process(["train", *TOY, *overrides, f"run_dir={run}"], env={"TOY_FAULT": fault})


def has_trained(run):
    return lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
@pytest.mark.parametrize(
    ("whom", "overrides"), [("", ()), ("group", ("data.num_workers=2",)), ("", (THREE,)), ("group", (THREE,))]
)
def test_a_signal_finishes_the_step_saves_and_exits(run, unbroken, name, whom, overrides):
    rank = 2 if THREE in overrides else 0  # which has one micro-batch in a step, so that Ctrl-C comes once
    slots = () if rank else ("data.micro_batch_size=10",)
    result = toy(run, *overrides, *slots, fault=f"{whom}{name}:step:6:{rank}", code=128 + signal.Signals[name])
    assert (summary(run)["status"], summary(run)["ticks"], saved_ticks(run)[-1]) == ("interrupted", 70, 70)
    assert result.stderr.count(f"Stopped by {name} at tick 70") == 1
    if name == "SIGTERM":  # the printed command works as it stands
        trust, program, *arguments = shlex.split(result.stderr.splitlines()[-1])
        assert shutil.which(program)
        koja(*arguments, env=dict([trust.split("=")]))
        assert_same_run(run, unbroken(*overrides, *slots))


def test_a_signal_to_the_supervisor_reaches_its_ranks(run):
    with slow_toy(run, THREE) as process:
        assert process.wait_until(has_trained(run))
        process.send(signal.SIGTERM)
        assert process.wait(60).code == 128 + signal.SIGTERM
    assert saved_ticks(run)[-1] == summary(run)["ticks"] < 300


@pytest.mark.parametrize("overrides", [(), (THREE,)])
def test_a_second_ctrl_c_stops_at_once(run, overrides):
    with slow_toy(run, *overrides, fault="sleep600:step:1") as process:
        assert process.wait_until(has_trained(run))
        time.sleep(0.5)
        process.send(signal.SIGINT, group=True)
        time.sleep(1)
        assert process.is_running()
        process.send(signal.SIGINT, group=True)
        assert process.wait(30).code == 128 + signal.SIGINT
        assert not survivors(process)
    assert summary(run)["status"] == "interrupted"


@pytest.mark.parametrize("overrides", [(), (THREE,)])
def test_a_time_limit_exits_with_75_and_every_start_gets_somewhere(run, unbroken, overrides):
    for tick in (10, 20):
        assert "trainer.max_time" in toy(run, *overrides, "trainer.max_time=00:00:00:00", code=75).stderr
        assert (summary(run)["status"], summary(run)["ticks"]) == ("interrupted", tick)
    toy(run, *overrides, "trainer.max_time=01:00:00")
    assert_same_run(run, unbroken(*overrides))


@pytest.mark.parametrize(
    ("fault", "overrides", "reason"),
    [
        ("SIGKILL:step:5:1", (THREE, "data.num_workers=1"), "Rank 1 was killed by SIGKILL"),
        ("SIGKILL:step:5:0", (THREE,), "Rank 0 was killed by SIGKILL"),
        ("raise:step:5:2,sleep600:step:5:0", (THREE,), "the toy broke"),
        ("SIGKILL:worker:0", ("data.num_workers=2",), "worker"),
        ("SIGKILL:worker:0", (THREE, "data.num_workers=1"), "worker"),
    ],
)
def test_a_dead_rank_or_worker_ends_the_run_and_leaves_no_process(run, fault, overrides, reason):
    toy(run, *overrides, fault=fault, code=1)
    assert summary(run)["status"] == "failed"
    assert reason in summary(run)["reason"]


def test_killing_only_the_first_process_takes_ranks_workers_and_the_lock_with_it(run):
    with slow_toy(run, "trainer.devices=2", "data.num_workers=1") as process:
        assert process.wait_until(has_trained(run))
        process.send(signal.SIGKILL)
        assert not survivors(process)
    # A process counts as a zombie once its first thread has ended, but its last thread holds the lock a little longer.
    wait_for(lambda: '"status": "interrupted"' in koja("runs", run, "--json").stdout)
    toy(run)


def test_a_second_process_on_the_same_folder_is_refused(run):
    with slow_toy(run, fault="sleep600:step:1") as process:
        assert process.wait_until(has_trained(run))
        assert "Another process is training" in toy(run, code=2).stderr
        assert '"status": "running"' in koja("runs", run, "--json").stdout


@pytest.mark.parametrize("overrides", [(), (THREE,)])
def test_a_non_finite_loss_names_the_tick_and_records_and_saves_nothing(run, overrides):
    error = toy(run, *overrides, "checkpoint.every_ticks=1", fault="nan:step:7", code=1).stderr
    first, second = ShuffledSchedule(50, 10, seed=0)[7][:2]
    assert f"from tick 70 to 80, on the records {first}, {second}" in error
    assert "Traceback" not in error
    assert (summary(run)["status"], saved_ticks(run)[-1]) == ("failed", 70)


def test_weights_ruined_by_a_non_finite_gradient_are_not_saved(run):
    assert "rare is not finite" in toy(run, "checkpoint.every_ticks=1", fault="nan:gradient:7", code=1).stderr
    assert saved_ticks(run)[-1] == 70


def flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path)["state_dict"]["net.0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [flip_a_weight, lambda path: path.write_bytes(b""), lambda path: path.write_bytes(path.read_bytes()[:999])],
)
def test_a_damaged_newest_checkpoint_is_named_and_the_one_before_is_used(run, unbroken, damage):
    toy(run, SAVES, fault="SIGKILL:step:17", code=-signal.SIGKILL)
    *_, previous, newest = sorted((run / "checkpoints").glob("*.ckpt"))
    damage(newest)
    error = resume_toy(run).stderr
    assert f"{newest} is damaged" in error
    assert f"from {previous.name}" in error
    assert_same_run(run, unbroken())


def test_if_no_checkpoint_loads_the_run_stops_and_nothing_is_touched(run):
    toy(run, SAVES, fault="SIGTERM:step:17", code=128 + signal.SIGTERM)
    for path in (run / "checkpoints").iterdir():
        path.write_bytes(b"rubbish")
    before = snapshot(run)
    assert "No checkpoint" in resume_toy(run, code=2).stderr
    assert snapshot(run) == before


def test_the_last_few_and_the_best_are_kept_across_a_resume(run):
    overrides = "checkpoint.every_ticks=10", "checkpoint.keep=2", "model.lr=0", "model.extra=plain"
    toy(run, *overrides, fault="SIGKILL:step:17", code=-signal.SIGKILL)
    toy(run, *overrides)
    assert saved_ticks(run) == [30, 290, 300]  # nothing is learned, so the first validation is never beaten
    assert summary(run)["best"]["checkpoint"] == "checkpoints/tick-000000000030.ckpt"


@pytest.fixture
def small_disk(tmp_path):
    """A filesystem of 160 kB, mounted in a namespace of its own so that it needs no root."""
    if shutil.which("unshare") is None:
        pytest.skip("needs unshare on PATH")
    (disk := tmp_path / "disk").mkdir()
    unshare = ["unshare", "--mount"] if os.geteuid() == 0 else ["unshare", "--mount", "--map-root-user"]
    script = 'mount -t tmpfs -o size=160k tmpfs "$0" && echo mounted && exec cat'
    with subprocess.Popen(
        [*unshare, "sh", "-c", script, disk], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs an unshare that may mount a filesystem")
        yield Path(f"/proc/{holder.pid}/root{disk}")


@pytest.mark.parametrize("overrides", [(), (THREE,)])
def test_a_full_disk_names_the_path_and_leaves_earlier_checkpoints_whole(small_disk, run, unbroken, overrides):
    error = toy(small_disk / "run", *overrides, "checkpoint.every_ticks=10", "checkpoint.keep=99", code=1).stderr
    assert f"Cannot write {small_disk / 'run'}/" in error
    assert "No space left on device" in error
    assert "Traceback" not in error
    shutil.copytree(small_disk / "run", run)
    assert "damaged" not in resume_toy(run).stderr
    assert summary(run)["resumed_at"][0] > 0
    assert_same_run(run, unbroken(*overrides))


@pytest.mark.parametrize(
    ("limited", "cause"), [(limits.with_a_file_size_limit, "too large"), (limits.without_privileges, "denied")]
)
def test_a_refused_write_is_an_error_that_names_the_path(run, unbroken, limited, cause):
    toy(run, fault="SIGTERM:step:3", code=128 + signal.SIGTERM)
    before = snapshot(run / "checkpoints")
    (run / "checkpoints").chmod(0o555 if cause == "denied" else 0o755)
    error = toy(run, "checkpoint.every_ticks=10", main=limited, code=1).stderr
    assert f"Cannot write {run / 'checkpoints' / 'tick-000000000050.ckpt'}" in error
    assert cause in error
    assert snapshot(run / "checkpoints") == before
    (run / "checkpoints").chmod(0o755)
    toy(run)
    assert weights(run) == weights(unbroken())

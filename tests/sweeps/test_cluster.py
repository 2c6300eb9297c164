"""Sweeps on a real Slurm without accounting, and on submitit's local executor."""

import signal

import psutil
import pytest
from support import TOY, assert_same_run, koja, summary
from support.slurm import wait_for

from koja.config.overrides import parse
from koja.sweeps import cluster, slurm_queue
from koja.sweeps.cluster import Cluster
from koja.sweeps.jobs import Job, JobRequest
from koja.testing import Process


def test_a_preempted_job_saves_is_requeued_and_ends_as_an_unbroken_one(tmp_path, unbroken):
    command = "train", "-m", *TOY, "model.lr=0.01,-1", "sweep.launcher=submitit_local"
    run = tmp_path / "model.lr=0.01"
    with Process([*command, f"hydra.sweep.dir={tmp_path}"], env={"TOY_FAULT": "sleep0.02:step:*"}) as process:
        assert process.wait_until(lambda: (run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size)
        controller = psutil.Process(int((tmp_path / ".submitit" / f"{run.name}.id").read_text()))
        controller.children()[0].send_signal(signal.SIGUSR2)
        assert process.wait().code == 1
    assert 0 < summary(run)["resumed_at"][0] < 300
    assert_same_run(run, unbroken())
    assert "model.lr must be" in summary(tmp_path / "model.lr=-1")["reason"]


def test_slurm_must_be_there(tmp_path):
    command = "train", "-m", *TOY, "seed=0,1", "sweep.launcher=slurm", f"hydra.sweep.dir={tmp_path}"
    assert "srun" in koja(*command, env={"PATH": str(tmp_path)}, code=2).stderr


def test_a_sweep_runs_on_slurm_even_from_within_a_job(slurm, tmp_path, unbroken):
    command = "train", "-m", *TOY, "max_ticks=300,-1", "sweep.launcher=slurm", f"hydra.sweep.dir={tmp_path}"
    result = koja(*command, env={"SLURM_JOB_ID": "99", "SLURM_NTASKS": "3"}, code=1)
    assert_same_run(tmp_path / "max_ticks=300", unbroken())
    assert "max_ticks must be" in summary(tmp_path / "max_ticks=-1")["reason"]
    assert "1 of 2 jobs did not finish" in result.stderr


@pytest.fixture
def start(slurm, tmp_path, monkeypatch):
    """Start a sweep's job that runs a line of shell in place of koja, which would take seconds to import."""
    monkeypatch.setattr(slurm_queue, "_ASKING_SECONDS", 0.1)
    monkeypatch.setattr(slurm_queue, "_HURRIED_SECONDS", 0.1)
    monkeypatch.setenv("SQUEUE_PARTITION", "urgent")
    slurm.env_inside["SQUEUE_PARTITION"] = "short"

    def launcher(line, **flags):
        options = {"setup": f"{line}; exit", "additional_parameters": flags}
        sweep = Cluster(tmp_path, 2, options, is_slurm=True)
        return lambda name, *typed: sweep.start(Job(JobRequest([*map(parse, typed)]), tmp_path / name), 0)

    return launcher


def follow(handle, condition):
    """The job must not count as ended before the condition holds."""

    def look():
        assert handle.exit_code() is None
        return condition()

    wait_for(look)


def test_a_job_is_followed_through_suspension_a_hold_and_a_new_start_of_the_sweep(slurm, start, tmp_path, caplog):
    handle = start(f"touch {tmp_path}/began; sleep 600")("first")
    follow(handle, (tmp_path / "began").exists)
    slurm.run("scontrol", "suspend", 1)
    follow(handle, lambda: "first (job 1) is suspended" in caplog.text)
    slurm.run("scontrol", "resume", 1)
    slurm.run("scontrol", "requeuehold", 1)
    follow(handle, lambda: "scontrol release 1" in caplog.text)
    found = start("sleep 600")("first")
    assert slurm.run("squeue", "--noheader", "--format=%i") == "1"
    slurm.run("scancel", 1)
    assert wait_for(found.exit_code) == 75
    assert "ended as CANCELLED before it began" in caplog.text


def test_a_queued_job_with_other_arguments_gives_way_to_a_new_one(slurm, start, tmp_path):
    submit = start("sleep 600", hold=True)
    submit("first")
    again = submit("first", "seed=1")
    follow(again, lambda: slurm.run("squeue", "--noheader", "--format=%i") == "2")


def test_a_job_that_loses_its_node_is_submitted_again_and_a_closed_queue_is_waited_for(slurm, start, monkeypatch):
    monkeypatch.setattr(cluster, "_REFUSAL_SECONDS", 0)
    submit = start("sleep 600", no_requeue=True)
    first = submit("first")
    slurm.run("scontrol", "update", "partition=short", "state=drain")
    second = submit("second")
    slurm.wait_for_state(1, "RUNNING")
    slurm.run("scontrol", "update", "partition=short", "state=up")
    slurm.run("scontrol", "update", "nodename=node1", "state=down", "reason=test")
    follow(first, lambda: "2" in slurm.run("squeue", "--noheader", "--format=%i").split())
    follow(second, lambda: "3" in slurm.run("squeue", "--noheader", "--format=%i").split())
    second.stop()
    assert second.exit_code() == 128 + signal.SIGTERM
    slurm.wait_for_state(3, "CANCELLED")


def test_a_job_that_always_stalls_is_given_up(slurm, start, tmp_path):
    handle = start(f"echo 75 > {tmp_path}/.submitit/first.exit")("first")
    assert wait_for(handle.exit_code) == 1
    assert "It stalled, and its last 3 starts made no progress." in summary(tmp_path / "first")["reason"]
    assert slurm.run("squeue", "--noheader", "--states=all", "--format=%T").split() == ["COMPLETED"] * 3

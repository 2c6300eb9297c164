"""With submitit's local executor, which signals and requeues as Slurm's does."""

import os
import shutil
import signal

import psutil
import pytest
import submitit
from support import TOY, assert_same_run, koja, summary

from koja.sweeps import cluster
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


@pytest.mark.skipif(shutil.which("srun") is not None, reason="would submit a real job")
def test_slurm_must_be_there(tmp_path):
    result = koja("train", "-m", *TOY, "seed=0,1", "sweep.launcher=slurm", f"hydra.sweep.dir={tmp_path}", code=2)
    assert "srun" in result.stderr


def test_a_job_that_stays_preempted_is_submitted_again_and_a_full_queue_is_waited_for(tmp_path, monkeypatch):
    """Against scripts that stand in for Slurm's commands, and run nothing."""
    scripts = {
        "srun": "",
        "scancel": "",
        "sbatch": "test -e full && exit 1; echo >> queued; echo Submitted batch job $(wc -l < queued)",
        "sacct": "echo 'JobID|State|NodeList'; cat states",
    }
    for name, body in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\ncd '{tmp_path}'\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(cluster, "_ASKING_SECONDS", 0)
    monkeypatch.setattr(cluster, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(submitit.SlurmJob, "watcher", submitit.slurm.slurm.SlurmInfoWatcher())
    slurm = cluster.Cluster(tmp_path, 2, {"partition": "short", "setup": "module load cuda"}, is_slurm=True)
    (tmp_path / "states").write_text("1|PREEMPTED|a\n2|RUNNING|a\n")
    first = slurm.start(Job(JobRequest(), tmp_path / "first"), 0)
    assert [first.exit_code() for _ in range(3)] == [None] * 3
    assert (tmp_path / ".submitit" / "first.id").read_text() == "2"
    assert "--partition=short" in (tmp_path / ".submitit" / "2_submission.sh").read_text()
    (tmp_path / "full").touch()
    second = slurm.start(Job(JobRequest(), tmp_path / "second"), 1)
    (tmp_path / "full").unlink()
    assert (second.exit_code(), (tmp_path / ".submitit" / "second.id").read_text()) == (None, "3")
    second.stop()
    assert second.exit_code() == 128 + signal.SIGTERM

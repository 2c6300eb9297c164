"""With submitit's local executor, which signals and requeues as Slurm's does."""

import shutil
import signal

import psutil
import pytest
from support import TOY, assert_same_run, koja, summary

from koja.testing import Process


def test_a_preempted_job_saves_is_requeued_and_ends_as_an_unbroken_one(tmp_path, unbroken):
    command = "train", "-m", *TOY, "model.lr=0.01,-1", "sweep.launcher=submitit_local", "sweep.parallel=2"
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

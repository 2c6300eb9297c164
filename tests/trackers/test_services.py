"""Each service's local store ends with every row once, though the run was killed past its last checkpoint."""

import json
import signal

import pytest
from mlflow import MlflowClient
from support import TOY, koja, metrics, summary, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from koja.runs.folder import Run
from koja.testing import Process
from koja.trackers import Trackers
from koja.training.logger import RunLogger

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    run = tmp_path_factory.mktemp("logged runs") / "run"
    command = "train", *TOY, "logger=[tensorboard,wandb,mlflow]", "checkpoint.every_ticks=100", f"run_dir={run}"
    command += ("+callbacks.own._target_=stock_habits.WritesEachStep",)
    env = OFFLINE | {f"WANDB_{own}_DIR": str(run.parent / "wandb") for own in ("CONFIG", "CACHE", "DATA")}
    with Process(command, env=env | {"TOY_FAULT": "sleep600:step:15"}, cwd=run.parent) as process:
        assert process.wait_until(lambda: (run / "metrics.jsonl").exists() and len(metrics(run)) == 15)
        process.send(signal.SIGKILL, group=True)
    assert "has stopped" not in koja(*command, env=env, cwd=run.parent).stderr
    assert summary(run)["resumed_at"][0] < 150
    return run


def assert_is_the_curve(found, run):
    assert [tick for tick, _ in found] == [row["tick"] for row in metrics(run)]
    assert [value for _, value in found] == pytest.approx([row["loss"] for row in metrics(run)])


def test_logging_changes_no_weight(logged, unbroken):
    assert weights(logged) == weights(unbroken())


def test_tensorboard(logged):
    events = EventAccumulator(str(logged / "tensorboard")).Reload()
    assert_is_the_curve([(own.step, own.value) for own in events.Scalars("loss")], logged)


def test_what_a_callback_wrote_through_the_experiment_outlives_the_kill(logged):
    events = EventAccumulator(str(logged / "tensorboard" / "experiment"), purge_orphaned_data=False).Reload()
    assert {event.step for event in events.Scalars("own")} == set(range(1, len(metrics(logged)) + 1))


def test_mlflows_client_is_the_experiment(logged, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(logged.parent)
    trackers = Trackers(Run(logged), {"logger": {"mlflow": {"experiment": "koja"}}})
    logger = RunLogger(logged, print, trackers.experiment)
    assert logger.experiment.get_run(logger.run_id).data.tags["koja_id"] == summary(logged)["id"]
    trackers.close("finished")


def test_mlflow(logged, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(logged.parent)
    client = MlflowClient(f"sqlite:///{logged.parent}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("koja").experiment_id])
    assert (run.info.status, run.data.params["model.lr"]) == ("FINISHED", "0.01")
    assert_is_the_curve(
        sorted((own.step, own.value) for own in client.get_metric_history(run.info.run_id, "loss")), logged
    )


def wandb_records(file):
    """A LevelDB log: behind a 7-byte header, blocks of 32 KiB, in which each fragment has a checksum, size and kind."""
    content, place, record = file.read_bytes(), 7, b""
    while place + 7 <= len(content):
        size, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        record, place = record + content[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""
        place += (-place % 32768) * (-place % 32768 < 7)


def test_wandb(logged):
    files = sorted(logged.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{summary(logged)['id']}.wandb"}
    rows = [own.history for own in wandb_records(files[-1]) if own.HasField("history")]
    losses = [
        (row.step.num, own.value_json) for row in rows for own in row.item if "loss" in (own.key, *own.nested_key)
    ]
    assert_is_the_curve([(tick, json.loads(value)) for tick, value in losses], logged)

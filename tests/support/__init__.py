"""Run koja as users do, in a process, and read what it leaves."""

import json
import os
import time
from pathlib import Path

import psutil

from koja.testing import Process

ROOT = Path(__file__).parents[2]
TOY_CONF = ROOT / "tests" / "toy" / "conf"
TOY = ["--config-dir", TOY_CONF, "data=toy", "model=toy"]


def koja(*arguments, code=0, **options):
    with Process(arguments, **options) as process:
        result = process.wait(120)
        assert not survivors(process), "processes were left behind"
    assert result.code == code, result.stderr
    if code in (0, 2, 75) or code > 128:
        assert "Traceback" not in result.stderr, result.stderr
    return result


def toy(run, *overrides, fault="", seen="", **options):
    return koja("train", *TOY, *overrides, f"run_dir={run}", env={"TOY_FAULT": fault, "TOY_SEEN": str(seen)}, **options)


def resume_toy(run, *overrides, **options):
    return koja(
        "train", "--config-dir", TOY_CONF, f"resume={run}", *overrides, env={"KOJA_TRUST": "toy_recipe"}, **options
    )


def survivors(process, patience=5):
    def in_group(pid):
        try:
            return os.getpgid(pid) == process.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except (ProcessLookupError, psutil.Error):
            return False

    deadline = time.monotonic() + patience
    while (left := [*filter(in_group, psutil.pids())]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left


def weights(run):
    return (run / "model" / "model.safetensors").read_bytes()


def summary(run):
    return json.loads((run / "summary.json").read_text())


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def saved_ticks(run):
    return [int(path.stem.removeprefix("tick-")) for path in sorted((run / "checkpoints").glob("*.ckpt"))]


def assert_same_run(found, expected):
    assert weights(found) == weights(expected)
    assert (found / "metrics.jsonl").read_bytes() == (expected / "metrics.jsonl").read_bytes()


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}

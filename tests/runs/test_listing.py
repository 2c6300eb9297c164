import json
import shutil

from support import koja, summary


def test_runs_are_listed_with_the_keys_that_differ(unbroken, tmp_path):
    for seed in (0, 1):
        shutil.copytree(unbroken(*["seed=1"] * seed), tmp_path / "deep" / str(seed))
    shutil.copytree(unbroken(), tmp_path / "broken")
    (tmp_path / "broken" / "summary.json").write_text("{")
    result = koja("runs", tmp_path, "--json")
    runs = json.loads(result.stdout)
    seeds = sorted((0, 1), key=lambda seed: summary(tmp_path / "deep" / str(seed))["metrics"]["val/loss"])
    assert [(run["status"], run["ticks"], run["differs"]) for run in runs] == [
        ("finished", 300, {"seed": seed}) for seed in seeds
    ]
    assert "broken/summary.json" in result.stderr
    header, first, *_ = koja("runs", "deep", cwd=tmp_path).stdout.splitlines()
    assert header.split() == ["run", "status", "ticks", "time", "seed", "main", "metric"]
    assert first.split()[:3] == [f"deep/{seeds[0]}", "finished", "300"]
    assert first.split()[4:] == [str(seeds[0]), "val/loss", f"{runs[0]['metrics']['val/loss']:.4g}"]

"""What a job costs to start, beside importing Lightning, and how long a thousand runs take to list."""

import json
import random
import tempfile
from pathlib import Path

from koja.runs.folder import Run, to_yaml
from scripts.running import koja, seconds_of, spread, summary

_ROUNDS, _JOBS, _RUNS = 3, 6, 1000
_ONE_STEP = "experiment=gan_tiny", "max_ticks=1", "trainer.limit_val_batches=0"


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="koja-bench-") as work:
        koja("train", *_ONE_STEP, f"run_dir={work}/warm")
        _starting(Path(work))
        _listing(Path(work))


def _starting(work: Path) -> None:
    """Whole jobs of one step, with their saving and export."""
    imports, firsts, others = [], [], []
    for attempt in range(_ROUNDS):
        imports.append(seconds_of("-c", "import pytorch_lightning"))
        one, many = (
            seconds_of(
                "-m",
                "koja",
                "train",
                "-m",
                *_ONE_STEP,
                f"seed=range({count})",
                f"hydra.sweep.dir={work}/{attempt}-{count}",
            )
            for count in (1, _JOBS)
        )
        firsts.append(one - imports[-1])
        others.append((many - one) / (_JOBS - 1))
    print(f"Importing Lightning: {spread(imports, ' s')}")
    print(f"A sweep of one job takes longer by {spread(firsts, ' s')}; each further job takes {spread(others, ' s')}")


def _listing(work: Path) -> None:
    config, original = Run(work / "warm").config(), summary(work / "warm")
    for number in range(_RUNS):
        (folder := work / "many" / str(number)).mkdir(parents=True)
        changes = {"run_dir": str(folder), "seed": number % 3, "model": config["model"] | {"lr": random.random()}}
        (folder / "config.yaml").write_text(to_yaml(config | changes))
        (folder / "summary.json").write_text(json.dumps(original | {"metrics": {"val/SWD": random.random()}}))
    times = [seconds_of("-m", "koja", "runs", work / "many") for _ in range(_ROUNDS)]
    print(f"Listing {_RUNS:,} runs: {spread(times, ' s')}")


if __name__ == "__main__":
    main()

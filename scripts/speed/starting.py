"""Whole commands, each in a new process, in turn with the imports that they are measured against."""

from pathlib import Path

from scripts.running import koja, ratios, seconds_of, spread

_ROUNDS = 7


def commands(work: Path) -> None:
    koja("train", "stage1.max_ticks=1", "max_ticks=1", "trainer.limit_val_batches=0", f"run_dir={work}")
    timed = {
        "Lightning": (("-c", "import pytorch_lightning"), 0),
        "torch": (("-c", "import torch"), 0),
        "koja --help": (("-m", "koja", "--help"), 0),
        "Refusing data.batchsize=8": (("-m", "koja", "train", "data.batchsize=8"), 2),
        "koja translate": (("-m", "koja", "translate", work, "김민준", "--age", 25), 0),
    }
    seconds: dict[str, list[float]] = {name: [] for name in timed}
    for _ in range(_ROUNDS):
        for name, (arguments, code) in timed.items():
            seconds[name].append(seconds_of(*arguments, code=code))
    print("| Command | Seconds | Against importing | Ratio |\n| --- | --- | --- | --- |")
    for name, library in zip([*timed][2:], ("Lightning", "Lightning", "torch"), strict=True):
        ratio = spread(ratios(seconds[name], seconds[library]), "×")
        print(f"| {name} | {spread(seconds[name])} | {library}, {spread(seconds[library], ' s')} | {ratio} |")

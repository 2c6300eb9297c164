"""Log to Weights & Biases. Offline it cannot resume, so each start then writes the whole history under the same id."""

from typing import Any

import wandb

from koja.runs.folder import Run


class Tracker:
    def __init__(self, run: Run, id: str, config: dict[str, Any]) -> None:
        self._run = wandb.init(
            project=config["logger"]["wandb"].get("project"),
            id=id,
            resume="allow",
            name=run.path.name,
            group=run.path.parent.name,
            dir=run.path,
            config=config,
            settings=wandb.Settings(console="off", quiet=True),
        )
        self.experiment = self._run
        self.last_tick = self._run.step - 1

    def log(self, tick: int, values: dict[str, float]) -> None:
        self._run.log(values, step=tick, commit=True)

    def close(self, status: str) -> None:
        if status == "interrupted":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(status != "finished"))
        wandb.teardown()

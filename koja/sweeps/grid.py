"""Every combination of the arguments' values."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from koja.config.overrides import MAX_VALUES, PATH_KEYS, Override, key_of
from koja.data.cache import digest
from koja.errors import InputError
from koja.runs.folder import Run
from koja.sweeps.definition import Definition, Ledger
from koja.sweeps.jobs import Job, JobRequest, identity
from koja.system.display import short


class Grid:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._values = [*map(definition.values, definition.arguments)]
        self.total = math.prod(map(len, self._values))
        if self.total > MAX_VALUES:
            raise InputError(f"That makes {self.total:,} jobs, and the limit is {MAX_VALUES:,}. Try sweep.trials=100.")

    def requests(self) -> Iterator[JobRequest]:
        for overrides in itertools.product(*self._values):
            yield JobRequest(overrides, self._definition.config_dir, is_stored=self._definition.is_stored)

    def jobs(self, folder: Path, ledger: Ledger) -> Iterator[Job]:
        """A job that the folder holds keeps its place, whatever was swept then. Any other gets a new one."""
        swept = [values[0].key for values in self._values if len(values) > 1]
        ledger.update(swept=(telling := sorted({*ledger.content.get("swept", []), *swept})))
        earlier = set(ledger.content.get("arguments", self._definition.arguments))
        changed = [key_of(text) for text in self._definition.arguments if text not in earlier]
        present, taken, shared = _runs_by_identity(folder, telling), set(), dict[Path, Job]()
        for request in self.requests():
            names = [_name([own for own in request.overrides if own.key in keys]) for keys in (swept, swept + changed)]
            job = Job(request, folder / names[0])
            if self._definition.settings.share_stage1:
                job = job.sharing_stage1(shared, telling)
            key = names[0] if job.config is None else identity(job.config, telling)
            unused = (folder / own for own in (*names, f"{names[1]}-{key[:8]}") if not _is_in_use(folder / own))
            job.folder = present.get(key) or next(unused, job.folder)
            if job.folder not in taken:
                taken.add(job.folder)
                yield job

    def should_stop(self, job: Job) -> bool:
        return False

    def ended(self, job: Job, code: int) -> bool:
        return code == 0


def _is_in_use(folder: Path) -> bool:
    """By another job. A run that was killed before it wrote its config is anyone's."""
    with suppress(InputError):
        return Run(folder).has_started() and Run(folder).config_file.exists()
    return False


def _runs_by_identity(folder: Path, telling: list[str]) -> dict[str, Path]:
    found = {}
    for run in filter(Run.exists, map(Run, sorted(folder.iterdir()))):
        with suppress(InputError):
            found[identity(run.config(), telling)] = run.path
    return found


def _name(swept: Sequence[Override]) -> str:
    """From the values, not the job's number, so that adding values to a sweep leaves the old jobs where they are."""
    values = (short(Path(own.value)) if own.key in PATH_KEYS and own.value else own.value for own in swept)
    name = ",".join(f"{own.key}={value}" for own, value in zip(swept, values, strict=True)) or "job"
    safe = re.sub(r"[^\w.,=-]", "_", name)[:60]
    return name if safe == name else f"{safe}-{digest(name)[:8]}"

"""Saves what epoch hooks change in the data, such as a curriculum's difficulty or a dataset's `set_epoch`."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from pytorch_lightning import Trainer

from koja.data.schedule import Schedule
from koja.errors import InputError

_MAX_DEPTH, _MAX_ITEMS = 7, 32
_PLAIN = (type(None), bool, int, float, str)


class DataSettings:
    def __init__(self, data: Any, changed: dict[str, Any]) -> None:
        self.data, self.changed = data, dict(changed)

    def restore(self) -> None:
        owners = self._owners() if self.changed else {}
        for path, value in self.changed.items():
            owner, _, name = path.rpartition(".")
            if owner in owners:
                vars(owners[owner])[name] = value

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = self._attributes()
        yield
        for path, value in self._attributes().items():
            if type(value) in _PLAIN and (path not in before or (before[path] is not value and before[path] != value)):
                self.changed[path] = value
            elif type(value) not in _PLAIN and before.get(path) is not None and before[path] is not value:
                raise InputError(
                    f"An epoch hook replaces {path}, which a resumed run would not have. Change only numbers, text "
                    "and flags there, and have the dataset act on them."
                )

    def _attributes(self) -> dict[str, Any]:
        return {
            f"{path}.{name}": value for path, owner in self._owners().items() for name, value in vars(owner).items()
        }

    def _owners(self) -> dict[str, Any]:
        """Find the data module and the objects near it, by their paths, without going through the records."""
        owners, level, seen = {}, {"data": self.data}, set()
        for _ in range(_MAX_DEPTH):
            below: dict[str, Any] = {}
            for path, owner in level.items():
                if id(owner) in seen or isinstance(owner, Trainer | Schedule | ModuleType | type):
                    continue
                seen.add(id(owner))
                if isinstance(owner, list | tuple) and len(owner) <= _MAX_ITEMS:
                    below |= {f"{path}.{place}": item for place, item in enumerate(owner)}
                elif isinstance(getattr(owner, "__dict__", None), dict):
                    owners[path] = owner
                    below |= {f"{path}.{name}": value for name, value in vars(owner).items()}
            level = below
        return owners

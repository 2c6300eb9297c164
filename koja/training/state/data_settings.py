"""Saves what epoch hooks change in the data, such as a curriculum's difficulty or a dataset's `set_epoch`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pytorch_lightning import Trainer

from koja.data.schedule import Schedule
from koja.errors import InputError

_MAX_DEPTH, _MAX_ITEMS = 7, 32
_PLAIN = (type(None), bool, int, float, str)


class DataSettings:
    def __init__(self, data: Any, changed: dict[str, Any]) -> None:
        self.data, self.changed = data, dict(changed)
        for path, (owner, name) in self._places().items() if changed else ():
            if path in changed:
                vars(owner)[name] = changed[path]

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = {path: vars(owner)[name] for path, (owner, name) in self._places().items()}
        yield
        for path, (owner, name) in self._places().items():
            value = vars(owner)[name]
            if type(value) in _PLAIN and (path not in before or repr(before[path]) != repr(value)):
                self.changed[path] = value
            elif type(value) not in _PLAIN and before.get(path, value) is not value:
                raise InputError(
                    f"An epoch hook replaces {path}, which a resumed run would not have. Change only numbers, text "
                    "and flags there, and have the dataset act on them."
                )

    def _places(self) -> dict[str, tuple[Any, str]]:
        """Find the attributes of the data module and of the objects near it, without going through the records."""
        places: dict[str, tuple[Any, str]] = {}
        level, seen = {"data": self.data}, set()
        for _ in range(_MAX_DEPTH):
            below = {}
            for path, owner in level.items():
                if id(owner) in seen or isinstance(owner, Trainer | Schedule | type):
                    continue
                seen.add(id(owner))
                if isinstance(owner, list | tuple) and len(owner) <= _MAX_ITEMS:
                    below |= {f"{path}.{place}": item for place, item in enumerate(owner)}
                elif isinstance(getattr(owner, "__dict__", None), dict) and type(owner).__name__ != "module":
                    places |= {f"{path}.{name}": (owner, name) for name in vars(owner)}
                    below |= {f"{path}.{name}": value for name, value in vars(owner).items()}
            level = below
        return places

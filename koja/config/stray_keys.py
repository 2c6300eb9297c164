"""Keys in a user's YAML files that nothing would read. On the command line, any unknown key is refused anyway."""

import difflib
import re
from typing import Any

from koja.config.schema import ROOT_KEYS, refuse_template_key
from koja.errors import InputError, suggest

_SECTIONS = {
    "checkpoint": ("every_ticks", "every_seconds", "keep"),
    "validation": ("every_ticks",),
    "logger": ("every_ticks", "tensorboard", "wandb", "mlflow"),
}
_DESTINATIONS = {"wandb": "project", "mlflow": "experiment"}


def refuse_stray_keys(config: dict[str, Any]) -> None:
    """Of composed files, before they are resolved. A key of the user's own passes unless it looks like a slip."""
    interpolated = re.findall(r"\$\{(\w+)", str(config))
    for key in (str(own) for own in config if own not in (*ROOT_KEYS, *interpolated)):
        refuse_template_key(key)
        if near := difflib.get_close_matches(key, ROOT_KEYS, cutoff=0.8):
            raise InputError(f"A config file sets {key}, which nothing reads. Did you mean {near[0]}?")
    for section, known in _SECTIONS.items():
        for key, value in config[section].items() if isinstance(config.get(section), dict) else ():
            if key not in known:
                raise InputError(f"A config file sets {section}.{key}, which nothing reads.{suggest(str(key), known)}")
            # Other frameworks leave such a block idle. Here it would send the run somewhere.
            if key in _DESTINATIONS and isinstance(value, dict) and _DESTINATIONS[key] not in value:
                raise InputError(f"A config file sets logger.{key}. Choose it with logger={key}, or delete that block.")

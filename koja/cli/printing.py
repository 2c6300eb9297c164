"""Print a verb's results for a person to read."""

from collections.abc import Mapping
from typing import Any

from koja.system.display import printed


def print_facts(facts: Mapping[str, Any], indent: str = "") -> None:
    """Print labels and values in two columns. A value that is a mapping becomes an indented section."""
    width = max((len(label) for label, value in facts.items() if not isinstance(value, Mapping)), default=0)
    for label, value in facts.items():
        if isinstance(value, Mapping):
            print(f"{indent}{label}")
            print_facts(value, indent + "  ")
        else:
            print(f"{indent}{label:{width}}  {printed(value)}")

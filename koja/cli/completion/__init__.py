"""Tab completion. A short script for each shell sends back the words so far, and shows the answer.

The words come on standard input, each ended by NUL. The answer's first line is `paths` if the shell should add file
names, or else `words`. Each further line is a candidate, a tab and its description.
"""

import os
import re
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from koja.cli.completion.arguments import complete
from koja.cli.completion.bash_line import split_line
from koja.system.display import printable

_SET_UP = {
    "bash": 'in ~/.bashrc:  eval "$(koja completion bash)"',
    "zsh": 'in ~/.zshrc, after compinit:  eval "$(koja completion zsh)"',
    "fish": "once:  koja completion fish > ~/.config/fish/completions/koja.fish",
}
# Names come from files, maybe a stranger's, and go onto a command line: none may mean anything to a shell.
_NEEDS_NO_QUOTES = re.compile(r"[\w.=/@+-]*")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=_SET_UP)
    parser.add_argument("--answer", action="store_true", help=SUPPRESS)
    parser.epilog = "to set it up:\n" + "\n".join(f"  {shell:6}{how}" for shell, how in _SET_UP.items())


def run(arguments: Namespace) -> int:
    if arguments.answer:
        fields = os.fsdecode(sys.stdin.buffer.read()).removesuffix("\0").split("\0")
        sys.stdout.buffer.write(os.fsencode(answer(arguments.shell, fields)))
    else:
        print(Path(__file__).with_name(f"koja.{arguments.shell}").read_text(), end="")
    return 0


def answer(shell: str, fields: list[str]) -> str:
    """Bash sends its line whole, since it would split at `=`, and then the part of the last word that it replaces."""
    *before, word = split_line(fields[0]) if shell == "bash" else fields
    replaced = fields[-1]
    offer = complete(before[1:], word)
    lines = ["paths" if offer.paths else "words"]
    for candidate, description in sorted(offer.words.items()):
        if candidate.startswith(word) and _NEEDS_NO_QUOTES.fullmatch(ending := candidate.removeprefix(word)):
            lines.append(f"{replaced}{ending}\t{printable(description)}")
    return "\n".join(lines) + "\n"

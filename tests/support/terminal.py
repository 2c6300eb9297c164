"""koja's command line, with a terminal for its standard error."""

import os

from koja.cli import main


def on_a_terminal(terminal, arguments):
    os.dup2(os.open(terminal, os.O_WRONLY | os.O_NOCTTY), 2)
    return main(arguments)

"""Run koja commands as real processes. They start at once, as forks of a server that has imported Lightning."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from koja import cli
from koja.system.processes import limit_spinning

_PRELOADED = ["koja.cli.train", "koja.launch.supervisor", "transformers.modeling_layers"]


class Result(NamedTuple):
    code: int
    """The exit code, or minus the number of the signal that killed the process."""
    stdout: str
    stderr: str


class Process:
    """A command that runs in a process group of its own. Leaving a `with` block kills that group.

    Args:
        arguments: The words that follow `koja` on the command line.
        env: Environment variables to add to those of this process.
        fresh: Whether to start a new interpreter. That takes seconds, but it shares nothing, not even a hash seed.
        main: The function to call with the arguments, in place of koja's command line.
    """

    def __init__(
        self,
        arguments: Sequence[object],
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        fresh: bool = False,
        main: Callable[[list[str]], int] = cli.main,
    ) -> None:
        self.arguments = [str(argument) for argument in arguments]
        self._folder = tempfile.TemporaryDirectory(prefix="koja-output-")
        self._outputs = [Path(self._folder.name, name) for name in ("stdout", "stderr")]
        for output in self._outputs:
            output.touch()
        limit_spinning()  # The server imports torch before any command could set this.
        multiprocessing.set_forkserver_preload(_PRELOADED)
        context = multiprocessing.get_context("spawn") if fresh else multiprocessing.get_context("forkserver")
        settings = main, self.arguments, self._outputs, cwd or Path.cwd(), {**os.environ, **(env or {})}
        self._process = context.Process(target=_enter, args=settings)
        self._process.start()
        self.pid: int = self._process.pid or 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.send(signal.SIGKILL, group=True)
        self._process.kill()  # It may not have made its group yet.
        self._process.join()
        self._folder.cleanup()

    def is_running(self) -> bool:
        return self._process.is_alive()

    def send(self, number: int, *, group: bool = False) -> None:
        with suppress(ProcessLookupError):
            if group:
                os.killpg(self.pid, number)
            elif self.is_running():
                os.kill(self.pid, number)

    def wait_until(self, condition: Callable[[], object], timeout: float = 300) -> bool:
        """Wait until `condition` holds. Return False if the process ends first."""
        deadline = time.monotonic() + timeout
        while self.is_running():
            if condition():
                return True
            if time.monotonic() > deadline:
                raise TimeoutError(self._describe(f"did not get there within {timeout} s"))
            time.sleep(0.005)
        return False

    def wait(self, timeout: float = 300) -> Result:
        deadline = time.monotonic() + timeout
        while self.is_running():
            if time.monotonic() > deadline:
                raise TimeoutError(self._describe(f"did not end within {timeout} s"))
            self._process.join(0.05)
        return Result(self._process.exitcode or 0, *(path.read_text(errors="replace") for path in self._outputs))

    def _describe(self, problem: str) -> str:
        return f"`{' '.join(self.arguments)}` {problem}:\n{self._outputs[1].read_text(errors='replace')}"


def _enter(
    main: Callable[[list[str]], int], arguments: list[str], outputs: list[Path], cwd: Path, env: dict[str, str]
) -> None:
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, output in enumerate(outputs, 1):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = ["koja", *arguments]
    sys.exit(main(arguments))

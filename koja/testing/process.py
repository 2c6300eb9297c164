"""koja commands as real processes, forked from a server that has imported Lightning so that each starts at once."""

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

_PRELOADED = ["koja.cli.train", "koja.launch.supervisor", "transformers.modeling_layers"]


class Result(NamedTuple):
    code: int
    """Negative for a process that a signal killed."""
    stdout: str
    stderr: str


class Process:
    """A command in a process group of its own. As a context manager, it kills that group on the way out.

    Args:
        arguments: What follows `koja`.
        env: Variables to set, beside this process's.
        fresh: Start a new interpreter. It takes seconds, but shares nothing with others, not even a hash seed.
        main: What to call with the arguments, instead of koja's command line.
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
        self._process.kill()  # it may not have made its group yet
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
        """False if the process ended first."""
        deadline = time.monotonic() + timeout
        while self.is_running():
            if condition():
                return True
            if time.monotonic() > deadline:
                raise TimeoutError(self._describe(f"did not get there within {timeout} s"))
            time.sleep(0.002)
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

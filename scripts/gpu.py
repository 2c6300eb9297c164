"""Every check and timing that needs a GPU, within ten minutes: `python -m scripts.gpu`."""

import argparse
import os
import signal
import subprocess
import sys
import time

import torch

_LIMIT_SECONDS = 590
_TESTS = ["pytest", "tests/training/step", "-m", "gpu", "-n", "4", "-q", "-rs"]
# The others would spend the time on filling caches, which is a CPU's work.
_TIMED = ["scripts.bench", "--jobs", "stage1", "speech", "gan32"]


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.gpu", description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="on CPU ranks, with few laps and no limit, to test this script"
    )
    rehearses = parser.parse_args().rehearse
    if not rehearses and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device here.")
    names = "the CPU" if rehearses else [*map(torch.cuda.get_device_name, range(torch.cuda.device_count()))]
    print(f"torch {torch.__version__} on {names}", flush=True)
    os.environ["KOJA_REHEARSE_GPU"] = str(int(rehearses))
    gpu = ["--set", "trainer=gpu"]
    if rehearses:
        gpu = ["--laps", "2", *gpu, "trainer.accelerator=cpu"]
    checks = {
        "Tests": _TESTS,
        "bfloat16 with TF32": [*_TIMED, "--only", "rates", *gpu],
        "float32": [*_TIMED, "--only", "rates", *gpu, "trainer.precision=32-true", "trainer.tf32=false"],
        "Deterministic kernels": [*_TIMED, "--only", "rates", *gpu, "trainer.deterministic=true"],
    }
    deadline = None if rehearses else time.monotonic() + _LIMIT_SECONDS
    results = {name: _run(name, arguments, deadline) for name, arguments in checks.items()}
    print("", *(f"{name}: {result}" for name, result in results.items()), sep="\n")
    return int(set(results.values()) != {"passed"})


def _run(name: str, arguments: list[str], deadline: float | None) -> str:
    print(f"\n# {name}", flush=True)
    with subprocess.Popen([sys.executable, "-m", *arguments], start_new_session=True) as process:
        try:
            return "failed" if process.wait(None if deadline is None else deadline - time.monotonic()) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main())

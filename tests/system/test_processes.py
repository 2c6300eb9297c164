import subprocess
import sys
from pathlib import Path

import pytest
import torch

FREES_100_MB = """
import psutil, koja.system.processes
koja.system.processes.keep_freed_memory()
process = psutil.Process()
before = process.memory_info().rss
blocks = [b"1" * 10**7 for _ in range(10)]
del blocks
print(round((process.memory_info().rss - before) / 10**8))
"""


@pytest.mark.parametrize(("chosen", "kept"), [({}, 1), ({"MALLOC_ARENA_MAX": "2"}, 0)])
def test_freed_memory_is_kept_unless_the_user_has_tuned_malloc(chosen, kept):
    assert int(subprocess.check_output([sys.executable, "-c", FREES_100_MB], env=chosen)) == kept


@pytest.mark.parametrize(
    ("chosen", "spins"), [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0")]
)
def test_training_limits_spinning_before_torch_is_imported_unless_the_user_has_chosen(chosen, spins):
    """OpenMP prints the settings that it started with. Loading it alone is much quicker than importing torch."""
    library = next(Path(torch.__file__).parent.glob("lib/libgomp*"))
    script = (
        "import ctypes, sys; from koja.cli import main; main(['train', 'sead=1']); "
        f"assert 'torch' not in sys.modules; ctypes.CDLL('{library}')"
    )
    shown = subprocess.run(
        [sys.executable, "-c", script], env={"OMP_DISPLAY_ENV": "VERBOSE", **chosen}, capture_output=True, check=True
    )
    assert f"GOMP_SPINCOUNT = '{spins}'" in shown.stderr.decode()

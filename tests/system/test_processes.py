import subprocess
import sys

import pytest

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

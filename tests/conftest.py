import os

import pytest
import torch
from support import koja, toy

torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    os.environ["KOJA_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
    os.environ.pop("KOJA_TRUST", None)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The toy's finished run for some overrides, trained once. Copy it before changing it."""
    runs = {}

    def get(*overrides):
        if overrides not in runs:
            run = tmp_path_factory.mktemp("unbroken") / "run"
            toy(run, *overrides)
            runs[overrides] = run
        return runs[overrides]

    return get


@pytest.fixture(scope="session")
def names_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("names") / "run"
    koja("train", "experiment=names_tiny", f"run_dir={run}")
    return run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"

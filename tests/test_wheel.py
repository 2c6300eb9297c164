"""The wheel, built from the source distribution and used away from the checkout. Nothing here needs the network."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from support import ROOT


def output_of(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def build(target, source, folder):
    output_of(sys.executable, "-m", "hatchling", "build", "--target", target, "--directory", folder, cwd=source)
    (built,) = folder.iterdir()
    return built


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    return build("sdist", ROOT, tmp_path_factory.mktemp("sdist"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    unpacked = tmp_path_factory.mktemp("unpacked")
    output_of("tar", "--extract", "--file", sdist, "--strip-components=1", cwd=unpacked)
    return build("wheel", unpacked, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def environment(wheel, tmp_path_factory):
    """Its own koja, and this environment's torch."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin" / "python"
    output_of(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel, cwd=folder)
    # Python does not read the .pth files of a folder that is added this way, so the editable install stays unseen.
    borrowed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}), "borrowed.pth").write_text("\n".join(borrowed))
    return folder


@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="needs git, and a checkout")
def test_the_wheel_carries_every_file_of_koja_and_conf(wheel):
    tracked = output_of("git", "ls-files", "-z", "koja", "conf", cwd=ROOT).strip("\0").split("\0")
    expected = {name if name.startswith("koja/") else f"koja/{name}" for name in tracked}
    assert {"koja/py.typed", "koja/conf/train.yaml"} <= expected
    with zipfile.ZipFile(wheel) as archive:
        carried = set(archive.namelist())
    assert expected - carried == set()
    assert {name.partition("/")[0] for name in carried if ".dist-info/" not in name} == {"koja"}


def test_the_source_distribution_has_no_large_file(sdist):
    with tarfile.open(sdist) as archive:
        assert [member.name for member in archive if member.size > 1 << 20] == []


def test_the_installed_copy_is_the_one_that_runs(environment, tmp_path):
    program = "import koja.config.compose as config; print(config.__file__, config.CONF, sep='\\n')"
    code, conf = output_of(environment / "bin" / "python", "-c", program, cwd=tmp_path).splitlines()
    assert Path(code).resolve().is_relative_to(environment.resolve())
    assert Path(conf).is_relative_to(environment.resolve())
    assert str(environment / "bin" / "python") in (environment / "bin" / "koja").read_text()


def test_it_trains_and_translates_in_an_empty_folder(environment, tmp_path):
    koja = environment / "bin" / "koja"
    output_of(koja, "train", "experiment=names_tiny", cwd=tmp_path)
    assert len([*tmp_path.glob("outputs/names/*/report.html")]) == 1
    assert re.fullmatch(r"[ぁ-ゖー ]+\n", output_of(koja, "translate", "last", "김민준", "--age", "25", cwd=tmp_path))

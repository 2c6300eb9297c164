"""The docs' commands and Python run as they are written, but on tiny presets."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import ROOT, koja

from koja.recipes.images.sample import sample_folder
from koja.recipes.names.sample import sample_database
from koja.recipes.speech.sample import sample_manifest
from koja.recipes.ud.sources import SAMPLE

FEW_STEPS = {
    "stage1": ["experiment=names_tiny", "max_ticks=100"],
    "stage2": ["experiment=names_tiny", "max_ticks=100", "stage1.max_ticks=100"],
    "ud": ["experiment=ud_tiny", "max_ticks=12", f"data.path={SAMPLE}"],
    "speech": ["experiment=speech_tiny", "max_ticks=18"],
    "images": ["experiment=gan_tiny", "max_ticks=24", "data.feature_model=null"],
    "text": ["experiment=sae_tiny", "max_ticks=400", "model.network.latents=2048"],
}
NOT_KOJA = ("make", "source", "pip", "torchrun", "pytest", "cd")
NEEDS_HARDWARE = re.compile("trainer=(gpu|ddp|fsdp)|launcher=slurm")
RUN_ELSEWHERE = {
    "api.md",
    "installing.md",
    "contributing.md",
    "architecture.md",
    "benchmarks.md",
    "configuration.md",
    "input.md",
    "serving.md",
}
PAGES = [ROOT / "README.md", *(page for page in sorted((ROOT / "docs").glob("*.md")) if page.name not in RUN_ELSEWHERE)]


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """The files that the pages take the user to have."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(sample_database(), "my-tables")
    shutil.copytree(sample_database(), "corrected-tables")
    shutil.copytree(sample_folder(), "FOLDER")
    shutil.copytree(sample_manifest().parent, "recordings", ignore=shutil.ignore_patterns("[2-9]-*", ".*"))
    shutil.copy("recordings/0-0.wav", "clip.wav")
    header, *clips = sample_manifest().read_text().splitlines()
    river = "The river runs by the mill. It was a wide river, and a slow one.\n\n"
    files = {
        "train.csv": "\n".join([header, *(f"recordings/{line}" for line in clips[:20])]),
        "test.csv": "\n".join([header, *(f"recordings/{line}" for line in clips[20:24])]),
        "people.csv": "name,age\n김민준,25\n",
        "text.txt": "고양이가 잔다.\n",
        "corpus.txt": "".join(f"{number}. {river}" for number in range(80)),
        "reviews.csv": "body,stars\n" + "".join(f"Review {number},{number % 5}\n" for number in range(20)),
        "books/one.txt": river,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    for split, count in (("train", 128), ("val", 4)):
        for number in range(count):
            (folder := tmp_path / "my-pictures" / split / str(number % 2)).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (32, 32), (number, 0, 0)).save(folder / f"{number}.png")
    return tmp_path


def run_commands(block, folder, env):
    """Returns what each printed."""
    printed = []
    for line in block.replace("\\\n", "").splitlines():
        words = shlex.split(re.sub("^python train.py", "koja train", line), comments=True)
        words = words[: words.index(">")] if ">" in words else words
        if words[0] == "export" or "=" in words[0]:
            env.update([words.pop(words[0] == "export").split("=")])
        if words[0] == "koja":
            printed.append(koja(*made_tiny(words[1:]), cwd=folder, env=env).stdout)
        else:
            assert words[0] in (*NOT_KOJA, "export"), line
    return printed


def with_a_stopped_run(words):
    """Put a run of one step at outputs/main, and fit the ticks in a command that amends it."""
    shutil.rmtree("outputs", ignore_errors=True)
    keys = "data=stage1", "experiment=names_tiny", "data.path=my-tables", "data.batch_size=32", "max_ticks=128"
    if not Path("stopped").exists():
        koja("train", *keys, "trainer.max_time=0", "trainer.limit_val_batches=0", "run_dir=stopped", code=75)
    shutil.copytree("stopped", "outputs/main")
    fitted = [word.replace("49152", "00032").replace("51200,52224", "64,96") for word in words]
    return [*fitted, "trainer.max_time=null"]


def made_tiny(words):
    keys = dict(word.split("=", 1) for word in words if "=" in word)
    if words[0] == "serve":  # It would never end. tests/serving runs it.
        return [*words, "--help"]
    if "amend=true" in words and keys["resume"].startswith("outputs/main"):
        return with_a_stopped_run(words)
    if NEEDS_HARDWARE.search(" ".join(words)):
        return [*words, "--cfg", "job"]
    if keys.get("experiment") in ("ud_fast", "ud_embeds"):
        return [*words, f"model={keys['experiment']}", *FEW_STEPS["ud"]]
    if words[0] not in ("train", "inspect") or "--config-dir" in words or keys.keys() & {"resume", "experiment"}:
        return words
    return [*(re.sub("trials=.*", "trials=2", word) for word in words), *FEW_STEPS[keys.get("data", "stage2")]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_works_as_written(page, desk, request):
    import koja as library

    if page.name == "buckets.md":
        request.getfixturevalue("proxy")
    env, names, ran = {}, {"koja": library, "samples": np.sin(np.arange(44100) / 20)}, 0
    for language, block in re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if file := re.match(r"# (\S+\.(?:py|yaml))\n", block):
            (desk / file[1]).parent.mkdir(parents=True, exist_ok=True)
            (desk / file[1]).write_text(block)
        elif language == "sh":
            ran += len(run_commands(block, desk, env))
        elif language == "python":
            exec(block, names)
    assert ran


def test_a_new_recipe_works_as_its_readme_says_and_passes_its_own_test(tmp_path, monkeypatch):
    koja("new", "my-shapes", cwd=tmp_path)
    folder = tmp_path / "my-shapes"
    block = re.search("```sh\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    _, _, evaluated, _, _, listed = run_commands(block, folder, {})
    assert float(evaluated.removeprefix("val/accuracy")) > 0.9
    assert listed.count("finished") == 3
    assert "Held-out records" in min(folder.glob("outputs/my_shapes/*/report.html")).read_text()
    monkeypatch.syspath_prepend(folder)
    import test_my_shapes

    test_my_shapes.test_kills_workers_and_device_counts_do_not_change_the_model(tmp_path / "contract")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("taken", "exists already"),
        ("이름", "ASCII"),
        ("class", "ASCII"),
        ("speech", "my_speech"),
        ("off", "my_off"),
        ("json", "would import"),
    ],
)
def test_a_new_recipe_needs_a_free_name(tmp_path, name, cause):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes.txt").write_text("mine")
    assert cause in koja("new", name, cwd=tmp_path, code=2).stderr
    assert [path.name for path in sorted(tmp_path.rglob("*"))] == ["taken", "notes.txt"]


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\(([\w/-]+\.md)?(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page, target)

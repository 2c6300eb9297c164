import re
import shlex

from support import ROOT, koja


def test_the_example_recipe_works_as_written(tmp_path):
    page = (ROOT / "docs" / "writing-a-recipe.md").read_text()
    for name, content in re.findall(r"```\w+\n# (\S+\.(?:py|yaml))\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    train, evaluate = map(shlex.split, re.search(r"```sh\n(.*?)```", page, re.DOTALL)[1].splitlines())
    koja(*train[1:], cwd=tmp_path)
    printed = koja(*evaluate[2:], cwd=tmp_path, env=dict([evaluate[0].split("=")])).stdout
    assert float(printed.removeprefix("val/loss")) < 0.5  # it starts near 4


def test_the_hooks_example_works_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "hooks.md").read_text(), re.DOTALL)[1])
    assert (tmp_path / "captures/runs/first/batch_0/1/activations.safetensors").is_file()


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\(([\w/-]+\.md)(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (page, target)

import pytest
from support import koja
from support.treebanks import AWKWARD

from koja.recipes.ud.sources import SAMPLE


@pytest.fixture(scope="session")
def treebank(tmp_path_factory):
    """Its dev and test splits repeat training sentences, so that a tiny model can get them right."""
    folder = tmp_path_factory.mktemp("treebank")
    sentences = [f"{block}\n\n" for block in SAMPLE.read_text().strip().split("\n\n")]
    (folder / "xx-ud-train.conllu").write_text("".join(sentences[:6] + sentences[30:34]) + AWKWARD * 2)
    (folder / "xx-ud-dev.conllu").write_text("".join(sentences[1:5]) + AWKWARD)
    (folder / "xx-ud-test.conllu").write_text("".join(sentences[4:8] + sentences[32:36]) + AWKWARD)
    return folder


@pytest.fixture(scope="session")
def trained(treebank, tmp_path_factory):
    runs = {}

    def get(model):
        if model not in runs:
            runs[model] = tmp_path_factory.mktemp(model) / "run"
            settings = "max_ticks=1000", "data.batch_size=7", "data.micro_batch_size=7", "validation.every_ticks=500"
            settings += ("data.max_length=256",) * (model == "ud_embeds")
            koja(
                "train",
                "experiment=ud_tiny",
                f"model={model}",
                f"data.path={treebank}",
                *settings,
                f"run_dir={runs[model]}",
            )
        return runs[model]

    return get


@pytest.fixture(params=["ud_biaffine", "ud_fast", "ud_embeds"])
def ud_run(request, trained):
    return trained(request.param)

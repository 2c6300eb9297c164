"""Every tiny preset keeps the resume contract, and the checks catch recipes that do not."""

import pytest
from support import TOY_CONF

from koja.config.compose import Request
from koja.config.overrides import parse
from koja.testing import Contract, ContractError, tiny_presets
from koja.training.stage import open_stages

VARIANTS = "ud_tiny model=ud_embeds", "sae_tiny data.max_cache_gb=0 data.block_tokens=1000"


@pytest.fixture(scope="module", params=[*tiny_presets(), *VARIANTS])
def contract(request, tmp_path_factory):
    return Contract(f"experiment={request.param}".split(), tmp_path_factory.mktemp("contract"))


@pytest.mark.parametrize("check", ["check_resume", "check_workers", "check_ranks", "check_export"])
def test_tiny_presets_keep_the_contract(contract, check):
    getattr(contract, check)()
    assert contract.unbroken.summary()["status"] == "finished"


def test_tiny_presets_have_twenty_steps_of_three_micro_batches():
    assert "names_tiny" in tiny_presets()
    for preset in tiny_presets():
        for stage in open_stages(Request([parse(f"experiment={preset}")]).compose()):
            assert stage.steps >= 20
            assert len(stage.data.micro_batches(stage.schedule[0], 0)) >= 3


@pytest.mark.parametrize(
    ("flaw", "check", "message"),
    [("unkeyed", "check_resume", "unkeyed generator"), ("rank", "check_ranks", "the rank")],
)
def test_a_flawed_recipe_is_caught(tmp_path, monkeypatch, flaw, check, message):
    monkeypatch.setenv("TOY_FAULT", "sleep0.005:step:*")
    contract = Contract(["data=toy", "model=toy", f"model.extra={flaw}"], tmp_path, config_dir=TOY_CONF)
    with pytest.raises(ContractError, match=f"other weights.*{message}"):
        getattr(contract, check)()

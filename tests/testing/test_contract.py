"""Every tiny preset keeps the resume contract, and the checks catch recipes that do not."""

import time

import pytest
from support import TOY_CONF, summary

from koja.config.compose import Request
from koja.config.overrides import parse
from koja.testing import Contract, ContractError, Process, tiny_presets
from koja.training.stage import open_stages

VARIANTS = (
    "ud_tiny model=ud_embeds",
    "ud_tiny model=ud_fast",
    "sae_tiny data.block_tokens=1000 model.network.kind=batch_top_k",
)


def fork_every_run(patch):
    patch.setattr("koja.testing.contract.Process", lambda *args, fresh=False, **options: Process(*args, **options))


@pytest.fixture(scope="module", params=[*tiny_presets(), *VARIANTS])
def contract(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if request.param in VARIANTS:  # Their recipes are tried in a new interpreter already.
            fork_every_run(patch)
        yield Contract(f"experiment={request.param}".split(), tmp_path_factory.mktemp("contract"))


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


@pytest.fixture
def toy_contract(tmp_path, monkeypatch):
    """It forks every run, since these tests have no use for the new interpreter in which `check_resume` ends."""
    fork_every_run(monkeypatch)
    return lambda override: Contract(["data=toy", "model=toy", override], tmp_path, config_dir=TOY_CONF)


@pytest.mark.parametrize(
    ("flaw", "check", "message"),
    [("unkeyed", "check_resume", "a global variable"), ("rank", "check_ranks", "the rank")],
)
def test_a_flawed_recipe_is_caught(toy_contract, flaw, check, message):
    with pytest.raises(ContractError, match=f"other weights.*{message}"):
        getattr(toy_contract(f"model.extra={flaw}"), check)()


def test_every_signal_lands_on_its_step_however_late_it_is_sent(toy_contract, tmp_path, monkeypatch):
    def send_late(process, number, **options):
        time.sleep(0.5 * process.is_running())  # The toy would get well past its step in that time.
        send(process, number, **options)

    send = Process.send
    monkeypatch.setattr(Process, "send", send_late)
    contract = toy_contract("max_ticks=200")
    contract.check_resume()
    contract.check_ranks()
    assert summary(tmp_path / "resumed")["resumed_at"] == [60, 120, 150]
    assert summary(tmp_path / "ranks")["resumed_at"] == [70, 160]


@pytest.mark.parametrize(
    ("override", "check", "message"),
    [
        ("max_ticks=10", "check_resume", "The SIGTERM at tick 10 did not stop the run"),
        ("max_ticks=40", "check_ranks", "The SIGTERM at tick 30 did not stop the run"),
        ("max_ticks=100", "check_resume", r"resume 3 times, each at a later tick, but did so at \[30, 70, 70\]"),
        ("model._target_=habits.IgnoresSigterm", "check_resume", "The SIGTERM at tick 160 did not stop the run"),
    ],
    ids=["one step", "four steps", "ten steps", "only the kills land"],
)
def test_a_run_on_which_an_interruption_checks_nothing_is_refused(toy_contract, override, check, message):
    with pytest.raises(ContractError, match=f"{message}.*at least twenty steps"):
        getattr(toy_contract(override), check)()

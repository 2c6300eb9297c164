"""The comparison with stock Lightning passes ordinary code, and says what differs or cannot be compared."""

import pytest
from support import TOY_CONF

from koja.testing import ContractError, check_against_stock


def check(folder, model, *overrides, **options):
    keys = "data=ordinary", "model=toy_plain", f"model._target_=stock_habits.{model}", *overrides
    check_against_stock(keys, folder, config_dir=TOY_CONF, **options)


@pytest.mark.parametrize("budget", ["max_epochs=3", "max_ticks=120"])
def test_random_draws_clipping_and_callbacks_are_the_same_on_both_sides(tmp_path, budget):
    average = "+callbacks.average={_target_:pytorch_lightning.callbacks.EMAWeightAveraging,decay:0.5}"
    check(tmp_path, "DrawsEverywhere", budget, "trainer.gradient_clip_val=0.1", "trainer.precision=64-true", average)
    assert len([*tmp_path.glob("stock-*/koja/model/model.safetensors")]) == 1


def test_a_hook_that_reads_its_batch_changes_no_draw(tmp_path):
    check(tmp_path, "ReadsItsBatch", "max_epochs=1", tolerance=0)
    assert len([*tmp_path.glob("stock-*/koja/model/model.safetensors")]) == 1


def test_a_difference_is_named(tmp_path):
    with pytest.raises(ContractError, match=r"net\.2\.bias differs by 0\.001, and 1 of 5 tensors by more than 0\.0005"):
        check(tmp_path, "DiffersUnderKoja", "max_epochs=1", tolerance=5e-4)


def test_a_hook_that_reads_the_step_has_no_stock_meaning(tmp_path):
    with pytest.raises(ContractError, match=r"batch\.progress is written for a koja\.Step"):
        check(tmp_path, "ReadsTheStep")


def test_a_training_step_that_takes_the_step_has_no_stock_meaning(tmp_path):
    with pytest.raises(ContractError, match=r"training_step is written for a koja\.Step"):
        check_against_stock(["data=toy", "model=toy_gan"], tmp_path, config_dir=TOY_CONF)

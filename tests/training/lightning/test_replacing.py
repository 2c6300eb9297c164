"""What hooks replace or change in the layers, the optimisers and the data is restored, or else refused."""

import pytest
from support.stock import assert_stock_weights, command, compare, in_one_process, refusals, train_stock
from toy import replacing_habits as habits


@pytest.mark.parametrize(
    "model",
    [
        habits.TrainsALooseTensor,
        habits.ResetsItsHead,
        habits.SwapsLayersWithoutWeights,
        habits.CopiesItsTeacher,
        habits.PerturbsItsInputs,
        habits.EvaluatesWithinAStep,
        habits.KeepsTheGroupsAndTheWeights,
        habits.LooksAhead,
        habits.ChangesItsData,
    ],
)
def test_a_module_trains_as_under_stock_lightning_and_resumes(tmp_path, model):
    compare(tmp_path, model)


@pytest.mark.parametrize("model", [habits.TrainsALooseTensor, habits.PerturbsItsInputs])
def test_micro_batches_add_up_to_the_same_gradient(tmp_path, run, model):
    in_one_process((command(run, model, None, "data.micro_batch_size=4"), None, 0))
    assert_stock_weights(run, train_stock(tmp_path, model))


def test_what_cannot_be_restored_is_named(tmp_path):
    named = {
        habits.HooksAWeight: "A hook was put on model.head",
        habits.WidensItsHead: "head.weight changed its shape",
        habits.SwapsATransform: "TensorDataset.transform is given a new function",
    }
    errors = refusals(*(command(tmp_path / model.__name__, model) for model in named))
    assert all(words in error for words, error in zip(named.values(), errors, strict=True)), errors

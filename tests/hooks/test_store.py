import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from koja.errors import InputError
from koja.hooks import CaptureStore, Hooks, LayerActivationDetector, ModelInputDetector


def test_captures_lie_where_the_format_says(tmp_path):
    model, store = nn.Sequential(nn.Embedding(9, 2)), CaptureStore(tmp_path, "첫째")
    store.save_meta({"model": "mine"})
    with Hooks(model, LayerActivationDetector("0"), ModelInputDetector()) as hooks:
        for batch in (10, 2):
            model(torch.tensor([batch % 9]))
            store.save(batch, hooks, {"source": "a.txt"})
    folder = tmp_path / "runs" / "첫째"
    assert torch.equal(load_file(folder / "batch_2/0/activations.safetensors")["tensor"], model[0].weight[2:3])
    assert json.loads((folder / "batch_2/metadata.json").read_text()) == {
        "source": "a.txt",
        "_tensor_metadata_names": {"0": ["activations"], "_model": ["input_ids"]},
    }
    assert (json.loads((folder / "meta.json").read_text()), store.batches()) == ({"model": "mine"}, [2, 10])
    assert store.load(10)["_model"]["input_ids"].tolist() == [1]


def test_a_batch_is_replaced_whole_and_views_are_stored_by_value(tmp_path):
    store, grid = CaptureStore(tmp_path, "run"), torch.arange(6).view(2, 3)
    store.save(0, {"old": {"activations": grid}})
    store.save(0, {"new": {"activations": grid.T}})
    assert sorted(path.name for path in (store.folder / "batch_0").iterdir()) == ["metadata.json", "new"]
    assert store.tensor(0, "new").tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(InputError, match="plain JSON"):
        store.save(0, {}, {"grid": grid})
    assert [*store.load(0)] == ["new"]
    with pytest.raises(InputError, match="batch_1"):
        store.load(1)


@pytest.mark.parametrize("name", ["..", "a/b", "", "metadata.json"])
def test_a_name_cannot_leave_its_folder(tmp_path, name):
    with pytest.raises(InputError, match="name of one file"):
        CaptureStore(tmp_path, "run").save(0, {name: {"activations": torch.ones(1)}})
    assert not [*tmp_path.iterdir()]


def test_neither_removed_nor_skipped_detectors_make_a_batch(tmp_path):
    class Sometimes(nn.Sequential):
        def forward(self, values):
            return self[0](values) if values.sum() else values

    store = CaptureStore(tmp_path, "run")
    with Hooks(model := Sometimes(nn.ReLU()), LayerActivationDetector("0", optional=True)) as hooks:
        for batch, values in enumerate((torch.ones(1), torch.zeros(1))):
            model(values)
            store.save(batch, hooks)
    assert ([*store.load(0)], store.load(1)) == (["0"], {})
    with pytest.raises(InputError, match="inside the `with` block"):
        store.save(2, hooks)

"""Hooks on small modules, where every value can be worked out."""

import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

from koja.errors import InputError
from koja.hooks import (
    Controller,
    FunctionController,
    Hooks,
    LayerActivationDetector,
    ModelInputDetector,
    SilentHookError,
    layer_names,
)

X = torch.tensor([[1.0, -2.0]])
Pair = namedtuple("Pair", "note value")


class Returns(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, mask=None, values=None):
        return self.wrap(values)


@pytest.fixture
def model():
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(inplace=True)), nn.Identity())
    model[0][0].weight.data = 3 * torch.eye(2)
    return model


def registered(model):
    return sum(len(own._forward_hooks) + len(own._forward_pre_hooks) for own in model.modules())


def test_a_detector_keeps_a_copy_that_a_change_in_place_cannot_reach(model):
    after, before = LayerActivationDetector("0.0"), LayerActivationDetector("0.0", moment="pre_forward")
    with Hooks(model, after, before):
        assert model(X).tolist() == [[3, 0]]
    assert (after.activations.tolist(), before.activations.tolist()) == ([[3, -6]], X.tolist())
    assert (after.activations.requires_grad, after.shapes) == (False, {"activations": (1, 2)})
    after.clear()
    assert (after.activations, after.shapes) == (None, {})


@pytest.mark.parametrize(("moment", "expected"), [("forward", [[8, 0]]), ("pre_forward", [[18, 9]])])
def test_a_controllers_result_is_used(model, moment, expected):
    with Hooks(model, FunctionController("0.0", lambda own: own + 5, moment=moment)):
        assert model(X).tolist() == expected
    assert model(X).tolist() == [[3, 0]]


def test_gradients_pass_through_a_controller(model):
    with Hooks(model, FunctionController("1", lambda own: 10 * own)):
        model(X).sum().backward()
    assert model[0][0].weight.grad.tolist() == [[10, -20], [0, 0]]


def test_layers_have_names_and_depth_first_numbers(model):
    assert layer_names(model) == ["0", "0.0", "0.1", "1"]
    hooks = Hooks(model, LayerActivationDetector(np.int64(2), id="a"), LayerActivationDetector(-1, id="b"))
    assert (hooks.layer_of("a"), hooks.layer_of("b")) == ("0.1", "1")
    with pytest.raises(InputError, match="number below 4"):
        hooks.add(LayerActivationDetector(4))


def test_ids_are_unique_and_switches_and_removal_work(model):
    hooks = Hooks(model)
    first, second = (hooks.add(FunctionController("1", lambda own: own + 1)) for _ in range(2))
    assert (first.id != second.id, hooks[first.id] is first, model(X).tolist()) == (True, True, [[5, 2]])
    with pytest.raises(InputError, match="already"):
        hooks.add(LayerActivationDetector("1", id=first.id))
    first.disable()
    assert model(X).tolist() == [[4, 1]]
    first.enable()
    hooks.remove(second.id)
    assert model(X).tolist() == [[4, 1]]
    with pytest.raises(InputError, match="no hook with the id"):
        hooks.remove(second.id)
    hooks.clear()
    assert registered(model) == 0


def test_a_failing_hook_stops_the_model_and_no_hook_outlives_its_scope(model):
    with pytest.raises(ZeroDivisionError), Hooks(model, FunctionController("1", lambda _: 1 / 0)):
        model(X)
    with pytest.raises(TypeError, match="must return a tensor"), Hooks(model, FunctionController("1", lambda _: None)):
        model(X)
    with pytest.raises(InputError, match="no layer"):
        Hooks(model, LayerActivationDetector("1"), LayerActivationDetector("7"))
    assert registered(model) == 0


def test_a_detector_and_a_controller_share_a_layer_and_a_hook_that_is_both_observes_first(model):
    class Both(LayerActivationDetector, Controller):
        def modify_activations(self, module, inputs, output):
            return output.zero_() + 7

    class Unchanging(Controller):
        def modify_activations(self, module, inputs, output):
            return None

    with Hooks(model, both := Both("1"), Unchanging("1"), later := LayerActivationDetector("1")):
        assert model(X).tolist() == [[7, 7]]
    assert (both.activations.tolist(), later.activations.tolist()) == ([[3, 0]], [[7, 7]])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda own: ("note", own, X),
        lambda own: [own, None],
        lambda own: Pair("note", own),
        lambda own: {"other": X, "last_hidden_state": own},
    ],
)
def test_a_containers_other_members_survive_and_keyword_inputs_are_seen(wrap):
    hooks = FunctionController("", lambda own: own + 1, moment="pre_forward"), FunctionController("", torch.neg)
    with Hooks(model := Returns(wrap), *hooks):
        output = model(mask=torch.ones(1), values=X)
    assert repr(output) == repr(wrap(-(X + 1)))


def test_a_hook_that_never_fires_is_reported(model):
    attention = nn.MultiheadAttention(2, 1)  # it uses its projection's weights without calling it
    with pytest.raises(SilentHookError, match="out_proj"), Hooks(attention, FunctionController("out_proj", torch.neg)):
        attention(X, X, X)
    with pytest.warns(RuntimeWarning, match="never called"), Hooks(model, LayerActivationDetector("")):
        model.forward(X)
    with pytest.warns(RuntimeWarning, match="no activation"), Hooks(own := Returns(str), LayerActivationDetector("")):
        assert own(values=1) == "1"
    with Hooks(attention, optional := LayerActivationDetector("out_proj", optional=True)):
        attention(X, X, X)
    assert optional.activations is None


def test_torchs_fused_encoder_layer_does_not_skip_a_hook():
    layer, inputs = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), torch.randn(1, 3, 4)
    with torch.no_grad():
        plain = layer(inputs)
        with Hooks(layer, FunctionController("linear1", torch.zeros_like)):
            assert not torch.allclose(layer(inputs), plain)


def test_the_input_detector_takes_a_tokenizers_output():
    detector = ModelInputDetector(attention_mask=True, special_token_ids=[101])
    detector.set_inputs({"input_ids": [[101, 5, 6, 0]], "attention_mask": [[1, 1, 1, 0]]})
    assert detector.attention_mask.tolist() == [[False, True, True, False]]
    assert detector.input_ids.tolist() == [[101, 5, 6, 0]]


def test_the_libraries_stand_without_hydra_and_lightning():
    script = "import sys, koja, koja.hooks; koja.TextDataset; print({'hydra', 'pytorch_lightning'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_torchs_fused_encoder_with_padding_gives_ordinary_tensors():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    inputs, padding = torch.randn(2, 3, 4), torch.tensor([[False] * 3, [False, True, True]])
    hooks = LayerActivationDetector("layers.0"), FunctionController("layers.1", lambda own: own + torch.ones(4))
    with torch.no_grad():
        plain = model(inputs, src_key_padding_mask=padding)
        with Hooks(model, *hooks):
            torch.testing.assert_close(model(inputs, src_key_padding_mask=padding)[~padding], plain[~padding] + 1)
    assert hooks[0].shapes == {"activations": (2, 3, 4)}

"""Hooks on real architectures, with small random weights."""

import pytest
import torch
import torchvision
import transformers
from support import metrics, toy, weights

from koja.errors import InputError
from koja.hooks import FunctionController, Hooks, LayerActivationDetector, ModelInputDetector, ModelOutputDetector

IDS = torch.tensor([[1, 5, 6, 7], [1, 8, 9, 0]])
MASK = (IDS != 0).long()
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "eos_token_id": None}
FIRST_BLOCK = {"gpt2": "transformer.h.0", "llama": "model.layers.0", "bert": "bert.encoder.layer.0"}


def language_model(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, intermediate_size=32, initializer_range=0.5)
    auto = transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    return auto.from_config(config).eval()


@pytest.mark.parametrize("kind", FIRST_BLOCK)
def test_detectors_see_what_the_model_itself_reports(kind):
    model = language_model(kind)
    layer, output = LayerActivationDetector(FIRST_BLOCK[kind]), ModelOutputDetector(hidden_state=True)
    inputs = ModelInputDetector(attention_mask=True, special_token_ids=[1])
    with Hooks(model, layer, inputs, output):
        result = model(attention_mask=MASK, input_ids=IDS, output_hidden_states=True)
    assert torch.equal(layer.activations, result.hidden_states[1])
    assert torch.equal(output.output_logits, result.logits)
    assert torch.equal(output.output_hidden_state, result.hidden_states[-1])
    assert (inputs.input_ids.tolist(), inputs.attention_mask.tolist()) == (IDS.tolist(), (IDS > 1).tolist())
    with Hooks(model, output), pytest.warns(UserWarning, match="output_hidden_states"):
        result = model(IDS, labels=IDS, return_dict=False)
    assert torch.equal(output.output_logits, result[1])


@pytest.mark.parametrize("kind", FIRST_BLOCK)
def test_controllers_change_tensors_tuples_model_outputs_and_keyword_inputs(kind):
    model = language_model(kind)
    attention = FIRST_BLOCK[kind] + {"gpt2": ".attn", "llama": ".self_attn", "bert": ".attention"}[kind]
    plain = model(input_ids=IDS).logits
    places = [(FIRST_BLOCK[kind], "forward"), (attention, "forward"), (attention, "pre_forward")]
    for layer, moment in [*places, (model.base_model_prefix, "forward")]:
        for function, is_same in ((torch.clone, True), (torch.zeros_like, False)):
            with Hooks(model, FunctionController(layer, function, moment=moment)):
                assert torch.equal(model(input_ids=IDS).logits, plain) == is_same, (layer, moment)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_steered_generation_is_the_same_with_a_cache(kind):
    model, direction = language_model(kind), 20 * torch.randn(16)

    def generate(**options):
        return model.generate(IDS[:1], attention_mask=MASK[:1], max_new_tokens=8, do_sample=False, **options).tolist()

    plain, inputs = generate(), ModelInputDetector(attention_mask=True)
    with Hooks(model, FunctionController(FIRST_BLOCK[kind], lambda own: own + direction), inputs):
        assert generate(use_cache=False) == generate(use_cache=True) != plain
    assert inputs.shapes == {"input_ids": (1, 1), "attention_mask": (1, 1)}


def test_a_resnet():
    model, pictures = torchvision.models.resnet18(num_classes=3).eval(), torch.randn(1, 3, 32, 32)
    norm, output = LayerActivationDetector("bn1"), ModelOutputDetector()
    with Hooks(model, norm, output, FunctionController("layer4", torch.zeros_like)):
        model(pictures)
    assert torch.equal(norm.activations, model.bn1(model.conv1(pictures)))  # and not what the ReLU made of it in place
    assert torch.equal(output.output_logits[0], model.fc.bias)


def test_an_unknown_layers_error_names_the_nearest():
    with pytest.raises(InputError, match=r"nearest are: transformer\.h\.1\.mlp,"):
        Hooks(language_model("gpt2"), LayerActivationDetector("transformer.h.1.mpl"))
    with pytest.raises(InputError, match=r"nearest are: model\.layers\.1\.$"):
        Hooks(language_model("llama"), LayerActivationDetector("layers.1"))


def test_the_callback_logs_statistics_and_changes_no_weight(unbroken, run, tmp_path):
    callback = "+callbacks.statistics={_target_: koja.hooks.ActivationStatistics, layers: [%s]}"
    toy(run, callback % "net.0")
    assert weights(run) == weights(unbroken())
    row = metrics(run)[0]
    assert row["activations/net.0/max"] > row["activations/net.0/std"] > 0
    assert "nearest are: net.0" in toy(tmp_path / "other", callback % "nett.0", code=2).stderr

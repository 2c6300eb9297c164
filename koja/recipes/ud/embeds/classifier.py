"""Writes the backbone and its head as one token classifier that Transformers loads."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, processors
from torch import nn

from koja.errors import InputError
from koja.recipes.ud.embeds.tokens import Tokens

log = logging.getLogger(__name__)
_MODULE, _FINE = "modeling_classifier", "fine"
_CODE = '''"""Transformers has no token classifier for this architecture, so this joins its generic one to it."""

from transformers import {base}
from transformers.modeling_layers import GenericForTokenClassification


class {name}(GenericForTokenClassification, {base}):
    pass
'''


def write_classifier(backbone: Any, head: nn.Linear, labels: Sequence[str], tokens: Tokens, folder: Path) -> str:
    """Return the call that loads it."""
    config = copy.deepcopy(backbone.config)
    config._attn_implementation = None
    config.id2label, config.label2id = dict(enumerate(labels)), {label: index for index, label in enumerate(labels)}
    is_known = type(config) in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
    kind = transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING[type(config)] if is_known else _generic(backbone, folder)
    if not is_known:
        config.auto_map = {"AutoModelForTokenClassification": f"{_MODULE}.{kind.__name__}"}
    model = kind(config)
    heads = [layer for layer in model.children() if layer is not model.base_model and [*layer.parameters()]]
    # A backbone may have more, such as a pooler, which no label depends on.
    missing = model.base_model.load_state_dict(backbone.state_dict(), strict=False).missing_keys
    if missing or [type(layer) for layer in heads] != [nn.Linear] or heads[0].bias is None:
        raise InputError(
            f"{kind.__name__} is not this backbone under one linear layer. To write the backbone alone, add "
            "--part backbone."
        )
    heads[0].load_state_dict(head.state_dict())
    model.save_pretrained(folder)
    _write_tokenizers(tokens, getattr(config, "pad_token_id", None), folder)
    log.info('For tags and word boundaries, load the tokenizer with subfolder="%s".', _FINE)
    return "AutoModelForTokenClassification.from_pretrained" + ("" if is_known else ", with trust_remote_code=True,")


def _write_tokenizers(tokens: Tokens, padding: int | None, folder: Path) -> None:
    """The backbone's own makes the rows' vectors. The fine one gives the first part, as parsing runs it."""
    ids = *tokens.specials, tokens.specials.eos if padding is None else padding
    bos, eos, unknown, pad = map(tokens.coarse.id_to_token, ids)
    marks = {"bos_token": bos, "eos_token": eos, "unk_token": unknown, "pad_token": pad or eos}
    fine = Tokenizer.from_str(tokens.fine.to_str())
    opening = {"id": "opening", "ids": [tokens.specials.bos], "tokens": [bos]}
    fine.post_processor = processors.TemplateProcessing(single="opening $A", special_tokens=[opening])
    for tokenizer, place in ((tokens.coarse, folder), (fine, folder / _FINE)):
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **marks).save_pretrained(place)


def _generic(backbone: Any, folder: Path) -> type:
    """Transformers chooses the loss by the class's name."""
    from transformers.modeling_layers import GenericForTokenClassification

    base = next(kind for kind in type(backbone).__mro__ if kind.__name__.endswith("PreTrainedModel"))
    name = base.__name__.removesuffix("PreTrainedModel") + "ForTokenClassification"
    (folder / f"{_MODULE}.py").write_text(_CODE.format(base=base.__name__, name=name), encoding="utf-8")
    return type(name, (GenericForTokenClassification, base), {"__module__": base.__module__})

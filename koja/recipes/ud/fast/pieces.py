"""A vector for each subword piece, taken from a backbone's embeddings. It tells of words that the treebank lacks."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from koja.data.cache import Arrays, cached_arrays
from koja.data.loader import one_thread
from koja.models.backbones import Backbone
from koja.recipes.ud.biaffine.encoder import lower_layers

_VERSION = 1


class PieceTable(nn.Module):
    """It is never trained. A piece that it lacks has the first row, which is zero."""

    rows: Tensor
    vectors: Tensor

    def __init__(self, vocabulary_size: int, pieces: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("rows", torch.zeros(vocabulary_size, dtype=torch.int32))
        self.vectors = nn.Parameter(torch.zeros(1 + min(pieces, vocabulary_size), width), requires_grad=False)

    def forward(self, pieces: Tensor, lengths: Tensor) -> Tensor:
        return nn.functional.embedding(self.rows[pieces], self.vectors)

    def fill(self, backbone: Backbone, scripts: Mapping[str, int]) -> None:
        count = len(self.vectors) - 1
        key = [_VERSION, backbone.revision, scripts, count, self.width]
        found = cached_arrays("ud-pieces", key, lambda: _reduce(backbone, scripts, count, self.width)).arrays
        self.rows[torch.tensor(found["ids"])] = torch.arange(1, count + 1, dtype=torch.int32)
        self.vectors[1:, : found["vectors"].shape[1]] = torch.tensor(found["vectors"])


def count_scripts(texts: Iterable[str]) -> dict[str, int]:
    letters: Counter[str] = Counter()
    for text in texts:
        letters.update(text)
    scripts: Counter[str] = Counter()
    for letter, count in letters.items():
        scripts[_script(letter)] += count
    return dict(sorted(scripts.items()))


def _reduce(backbone: Backbone, scripts: Mapping[str, int], count: int, width: int) -> Arrays:
    """Keep the pieces that this language is likeliest to use, and their embeddings' principal components."""
    tokenizer, most = backbone.plain_tokenizer(), max(scripts.values())
    spellings = tokenizer.decode_batch([[piece] for piece in range(tokenizer.get_vocab_size())])
    shares = [min((scripts.get(_script(own), 0) for own in text if own.isalpha()), default=most) for text in spellings]
    # Tokenizers number their pieces from the most common on.
    ids = np.argsort(-np.array(shares) / np.arange(1, len(shares) + 1), kind="stable")[:count]
    with torch.random.fork_rng([]), one_thread():
        embeddings = lower_layers(backbone, 1).get_input_embeddings().weight.detach()[torch.from_numpy(ids)]
        directions = nn.functional.normalize(embeddings - embeddings.mean(0))
        axes = torch.linalg.eigh((directions.T @ directions).double()).eigenvectors.flip(1)[:, :width]
        vectors = directions @ axes.float()
        return Arrays({"ids": ids, "vectors": (vectors / vectors.std()).numpy()}, {})


@cache
def _script(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0] if letter.isalpha() else ""

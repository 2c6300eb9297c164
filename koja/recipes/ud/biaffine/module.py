"""The biaffine parser's loss: a sum of cross-entropies, for each word."""

from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy

from koja.data.rows import Padded
from koja.errors import check_number
from koja.recipes.ud.biaffine.parser import BiaffineParser
from koja.recipes.ud.biaffine.vocabulary import IGNORED, TAGS
from koja.recipes.ud.module import ParserModule
from koja.recipes.ud.sentences import Sentence

_WEIGHTS = {"character_tags": 0.3, "lemma_edits": 0.5, **dict.fromkeys(TAGS, 0.5)}
_SMOOTHING = dict.fromkeys((*TAGS, "deprel"), 0.05)


class BiaffineModule(ParserModule):
    """The encoder's settings reach the network through the data module, which caches what a frozen one reads."""

    def __init__(self, network: BiaffineParser, *, encoder: dict[str, Any] | None = None, **shared: Any) -> None:
        super().__init__(network, **shared)
        self.encoder_lr_scale = 0 if encoder is None else encoder["lr_scale"]
        check_number("model.encoder.lr_scale", self.encoder_lr_scale, at_least=0)

    def parameter_groups(self) -> list[dict[str, Any]]:
        own = [*self.network.characters.parameters(), *self.network.words.parameters()]
        tuned = [parameter for parameter in self.network.encoder.parameters() if parameter.requires_grad]
        return [{"params": own}, {"params": tuned, "lr_scale": self.encoder_lr_scale}]

    def training_step(self, batch: Padded) -> dict[str, Any]:
        characters, words = self.network(batch)
        scores: dict[str, Tensor] = {
            "boundaries": characters.boundaries,
            "character_tags": characters.tags,
            "split_edits": characters.split_edits,
            "lemma_edits": words.lemma_edits,
            **words.tags,
            "heads": words.arcs,
            "deprel": self.network.words.label(words, batch["heads"]),
        }
        count = batch.totals["forms"]
        terms = []
        for name, logits in scores.items():
            wanted = batch[name].masked_fill(~batch.mask(name), IGNORED).flatten()
            smoothing = _SMOOTHING.get(name, 0.0)
            loss = (
                cross_entropy(logits.flatten(0, 1).float(), wanted, reduction="sum", label_smoothing=smoothing) / count
            )
            self.log(f"loss/{name}", loss, batch_size=count)
            terms.append(_WEIGHTS.get(name, 1.0) * loss)
        return {"loss": sum(terms), "weight": count}

    def reparse(self, batch: tuple[list[int], Padded]) -> list[tuple[Sentence, Sentence]]:
        gold = [self.trainer.datamodule.validation[index] for index in batch[0]]  # type: ignore[attr-defined]
        return list(zip(gold, self.network.analyse([sentence.text for sentence in gold], batch[1]), strict=True))

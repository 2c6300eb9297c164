"""The loss of ud-embeds: cross-entropy at every position."""

from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy

from koja.data.rows import Padded
from koja.errors import check_number
from koja.recipes.ud.embeds.parser import EmbedsParser
from koja.recipes.ud.module import ParserModule

_PADDING = -100
_FIRST_PART_WEIGHT = 0.2


class EmbedsModule(ParserModule):
    """`first_part_alone` is for a backbone that looks ahead, and so could read the words off the rows.

    Parsing runs the first part without any rows, so such a backbone is trained on that too.
    """

    def __init__(
        self, network: EmbedsParser, *, first_part_alone: bool = False, head_lr_scale: float = 1, **shared: Any
    ) -> None:
        super().__init__(network, **shared)
        check_number("model.head_lr_scale", head_lr_scale, at_least=0)
        self.head_lr_scale = head_lr_scale
        is_causal = any(getattr(layer, "is_causal", False) for layer in network.backbone.modules())
        self.first_part_alone = first_part_alone and not is_causal

    def parameter_groups(self) -> list[dict[str, Any]]:
        if self.head_lr_scale == 1:
            return super().parameter_groups()
        trained = [weight for weight in self.network.backbone.parameters() if weight.requires_grad]
        return [{"params": trained}, {"params": [*self.network.head.parameters()], "lr_scale": self.head_lr_scale}]

    def training_step(self, batch: Padded) -> dict[str, Any]:
        loss = self._loss(batch)
        if self.first_part_alone:
            loss = loss + _FIRST_PART_WEIGHT * self._loss(_first_part(batch))
        return {"loss": loss, "weight": batch.totals["labels"]}

    def _loss(self, batch: Padded) -> Tensor:
        labels = batch["labels"].masked_fill(~batch.mask("labels"), _PADDING)
        return cross_entropy(self.network(batch).flatten(0, 1).float(), labels.flatten(), ignore_index=_PADDING)


def _first_part(batch: Padded) -> Padded:
    """A sequence ends with the separator, whose vector comes right after those of the first part."""
    lengths = batch["vectors"].gather(1, batch.lengths["vectors"][:, None] - 1)[:, 0]
    cut = {name: batch[name][:, : int(lengths.max())] for name in ("vectors", "labels")}
    return Padded(batch.values | cut, batch.lengths | dict.fromkeys(cut, lengths))

"""The loss of ud-embeds: cross-entropy at every position."""

from typing import Any

from torch.nn.functional import cross_entropy

from koja.data.rows import Padded
from koja.recipes.ud.module import ParserModule

_PADDING = -100


class EmbedsModule(ParserModule):
    def training_step(self, batch: Padded) -> dict[str, Any]:
        labels = batch["labels"].masked_fill(~batch.mask("labels"), _PADDING)
        loss = cross_entropy(self.network(batch).flatten(0, 1).float(), labels.flatten(), ignore_index=_PADDING)
        return {"loss": loss, "weight": batch.totals["labels"]}

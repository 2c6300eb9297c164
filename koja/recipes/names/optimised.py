"""The names recipe's own name for the base of both stages' modules."""

from koja.data.optimised import ScheduledAdamW

CosineAdamW = ScheduledAdamW

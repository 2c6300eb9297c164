"""The names recipe's own name for the base of both stages' modules."""

from koja.models.optim import ScheduledAdamW

CosineAdamW = ScheduledAdamW

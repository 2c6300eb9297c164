"""Builds a stage's model on one rank of a run."""

from koja.config.stages import MAIN
from koja.distributed.blocks import cutting_with
from koja.distributed.ranks import Ranks
from koja.runs.model import BaseNetwork
from koja.training.stage import Model, Stage
from koja.training.step.micro_batches import is_sharded
from koja.training.trainer import choose_device


def build_model(stage: Stage, base: BaseNetwork | None, ranks: Ranks) -> Model:
    """All ranks must call this. An earlier stage's blocks stay whole, since every rank builds on its network."""
    config = stage.config.values
    if stage.name != MAIN or not is_sharded(config, ranks):
        with ranks.hide_process_group():
            return stage.build(base)
    from koja.training.fsdp.cutting import EarlyCuts, mesh_of
    from koja.training.fsdp.guard import SliceGuard

    cuts = EarlyCuts(mesh_of(choose_device(config["trainer"], ranks).type, ranks.size))
    with ranks.hide_process_group(), cutting_with(cuts.add), SliceGuard():
        model = stage.build(base)
    cuts.check(model.module)
    return model

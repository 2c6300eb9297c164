"""The two routes between ranks: gloo, as between machines, and the pipes and shared memory of one machine.

Ranks under a forked `Process` use gloo, unless the test passes `main=through_shared_memory`.
"""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from pytorch_lightning import Callback

from koja.cli import main
from koja.distributed.ranks import Ranks

_SHARE_A_MACHINE = Ranks.share_a_machine


def default_to_gloo():
    Ranks.share_a_machine = False


def through_shared_memory(arguments):
    Ranks.share_a_machine = _SHARE_A_MACHINE
    return main(arguments)


on_both_routes = pytest.mark.parametrize("route", [main, through_shared_memory], ids=["gloo", "shared memory"])


class PrintRoute(Callback):
    """Each rank prints which of the routes its steps took."""

    def on_train_start(self, trainer, module):
        dist.all_gather = mock.Mock(wraps=dist.all_gather)

    def on_train_end(self, trainer, module):
        is_mapped = "memfd:koja" in Path("/proc/self/maps").read_text()
        os.write(1, f"gloo: {dist.all_gather.called}, shared memory: {is_mapped}\n".encode())

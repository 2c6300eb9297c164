"""Keeps a run's report fresh as it trains. A report is never worth a run, so its failures are only warnings."""

import json
import logging
import math
import time

import torch
from pytorch_lightning import LightningModule

from koja.contract import ModuleOffer
from koja.data.module import ScheduledDataModule
from koja.distributed.ranks import Ranks
from koja.reports.pages import refresh_run_report
from koja.runs.folder import FORMAT
from koja.system.files import write_text
from koja.training.callbacks.metrics_writer import MetricsWriter
from koja.training.stage import Stage

log = logging.getLogger(__name__)
_FIRST_SECONDS, _LEAST_SECONDS = 5, 30
_MAX_TIME_SHARE = 0.01


class ReportRefresher:
    """Acts between steps. The next step seeds the generators anew, so a view's draws change nothing."""

    def __init__(self, writer: MetricsWriter, ranks: Ranks, *, has_whole_model: bool = True) -> None:
        self.has_whole_model = has_whole_model
        self.writer, self.run, self.ranks = writer, writer.run, ranks
        self._due = time.monotonic() + _FIRST_SECONDS if ranks.is_leader else math.inf
        self._has_warned = False

    def refresh_if_due(self, module: LightningModule, stage: Stage) -> None:
        if (started := time.monotonic()) >= self._due:
            if self.has_whole_model:
                self.store_view(module, stage.data)
            self.writer.summarise(ticks=stage.tick)
            refresh_run_report(self.run)
            self._due = time.monotonic() + max(_LEAST_SECONDS, (time.monotonic() - started) / _MAX_TIME_SHARE)

    def store_view(self, module: LightningModule, data: ScheduledDataModule) -> None:
        if (view := ModuleOffer.of(module).view) is None:
            return
        modes = {layer: layer.training for layer in module.modules()}
        try:
            with torch.no_grad(), self.ranks.hide_process_group():
                module.eval()
                sections = view(data)
            write_text(self.run.view_file, json.dumps({"format": FORMAT, "sections": sections}, ensure_ascii=False))
        except Exception as error:
            if not self._has_warned:
                log.warning("The report lacks the recipe's view: %s: %s", type(error).__name__, error)
            self._has_warned = True
        finally:
            for layer, mode in modes.items():
                layer.training = mode

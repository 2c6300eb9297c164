"""`self.logger` and `self.logger.experiment` work as they do under Lightning's own loggers."""

import copy
import sys
from argparse import Namespace

import pytest
import torch
import yaml
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LearningRateMonitor
from pytorch_lightning.demos.boring_classes import BoringModel
from pytorch_lightning.utilities.rank_zero import rank_zero_only
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from koja.errors import InputError
from koja.runs.folder import Run
from koja.trackers import Trackers
from koja.training.logger import RunLogger


@pytest.fixture
def rows():
    return []


@pytest.fixture
def logger(tmp_path, rows):
    return RunLogger(tmp_path, rows.append)


def open_trackers(folder, chosen):
    Run(folder).update_summary()
    return Trackers(Run(folder), {"logger": chosen})


def steps_written(folder):
    return [event.step for event in EventAccumulator(str(folder / "tensorboard/experiment")).Reload().Scalars("own")]


def test_a_run_that_does_not_use_the_experiment_writes_nothing(logger, rows, tmp_path):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [LearningRateMonitor("step")]
    trainer = Trainer(accelerator="cpu", logger=logger, max_steps=2, log_every_n_steps=1, callbacks=callbacks, **quiet)
    trainer.fit(BoringModel())
    assert rows == [{"lr-SGD": 0.1}] * 2
    assert trainer.log_dir == str(tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("chosen", [{}, {"tensorboard": True}])
def test_what_was_written_outlives_a_resume(tmp_path, rows, chosen):
    for step in range(2):
        trackers = open_trackers(tmp_path, chosen)
        logger = RunLogger(tmp_path, rows.append, trackers.experiment)
        assert isinstance(logger.experiment, SummaryWriter)
        logger.experiment.add_scalar("own", 1.0, step)
        logger.finalize("success")
        assert steps_written(tmp_path) == [*range(step + 1)]
        trackers.close("interrupted")


def test_without_tensorboard_scalars_become_metrics(logger, rows, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    logger.experiment.add_scalar("one", torch.tensor(1), global_step=5)
    logger.experiment.add_scalars("many", {"a": 2, "b": 3})
    logger.finalize("success")
    assert rows == [{"one": 1.0}, {"many/a": 2.0, "many/b": 3.0}]
    assert not hasattr(logger.experiment, "add_image")
    with pytest.raises(InputError, match=r"(?s)add_image needs a tracker.*install .*tensorboard>="):
        logger.experiment.add_image("picture", torch.zeros(3, 2, 2))


def test_other_ranks_pass_on_metrics_and_write_nothing(logger, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 1)
    logger.log_metrics({"a": torch.tensor(2.0)}, step=3)
    logger.log_hyperparams({"lr": 0.1})
    logger.experiment.add_scalar("own", 1.0)
    logger.finalize("success")
    assert rows == [{"a": 2.0}]
    assert not any(tmp_path.iterdir())


def test_hyperparameters_add_up_over_starts(logger, rows, tmp_path):
    logger.log_hyperparams(Namespace(lr=0.1, sizes=(1, 2)))
    RunLogger(tmp_path, rows.append).log_hyperparams({"net": {"dtype": torch.float32}}, {"score": 0})
    stored = yaml.safe_load((tmp_path / "hparams.yaml").read_text())
    assert stored == {"lr": 0.1, "sizes": [1, 2], "net": {"dtype": "torch.float32"}}


def test_hyperparameters_make_no_folder(rows, tmp_path):
    RunLogger(tmp_path / "evaluation", rows.append).log_hyperparams({"lr": 0.1})
    assert not any(tmp_path.iterdir())


def test_a_copy_of_a_module_writes_to_the_same_run(logger, tmp_path):
    module = BoringModel()
    module.kept, module.writer = logger, logger.experiment
    module.writer.add_scalar("own", 1.0, 0)
    twin = copy.deepcopy(module)
    twin.writer.add_scalar("own", 1.0, 1)
    twin.kept.finalize("success")
    assert steps_written(tmp_path) == [0, 1]


def test_calls_meant_for_a_failed_tracker_do_nothing(tmp_path, rows):
    (tmp_path / "tensorboard").symlink_to(tmp_path / "elsewhere")
    logger = RunLogger(tmp_path, rows.append, open_trackers(tmp_path, {"tensorboard": True}).experiment)
    logger.experiment.add_scalar("own", 1.0)
    assert not (tmp_path / "elsewhere").exists()

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.pictures import images, noise, write

from koja.data.loader import TrainingLoader, TrainingSteps
from koja.errors import InputError
from koja.recipes.images.schedule import GrowthStage, ProgressiveSchedule


def test_a_budget_of_10_in_batches_of_4_gives_the_ticks_4_8_12_and_growing_resets_only_the_stages_tick():
    data = images(images_per_stage={8: 10, 16: 12}, batch_size={8: 4, "16": 3})
    schedule = data.schedule(0)
    batches = [data.load(schedule[step]) for step in range(schedule.steps_in_all + 1)]
    assert [batch["stage_tick"] for batch in batches] == [4, 8, 12, 3, 6, 9, 12, 15]
    assert [batch["images"].shape for batch in batches] == [(4, 3, 8, 8)] * 3 + [(3, 3, 16, 16)] * 5
    assert [batch["fade"] for batch in batches] == [0.8, 1, 1, 0.5, 1, 1, 1, 1]
    assert [schedule.ticks_before(step) for step in range(8)] == [0, 4, 8, 12, 15, 18, 21, 24]


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(9, 40), st.lists(st.tuples(st.integers(1, 9), st.integers(1, 90)), min_size=1, max_size=4))
def test_any_step_is_found_without_the_ones_before_it(pictures, table):
    stages = [GrowthStage(8 << number, *entry) for number, entry in enumerate(table)]
    through, tick = ProgressiveSchedule(pictures, stages, seed=3), 0
    for step in range(through.steps_in_all + 3):
        fresh = ProgressiveSchedule(pictures, stages, seed=3)
        assert np.array_equal(fresh[step], through[step])
        assert (fresh.ticks_before(step), fresh.steps_to_reach(tick)) == (tick, step)
        tick += len(through[step])


def test_each_pass_has_a_new_order_and_drops_its_incomplete_batch():
    schedule = ProgressiveSchedule(23, [GrowthStage(8, 5, 1000)], seed=0)
    passes = np.stack([schedule[step] for step in range(200)]).reshape(50, 20, 3)
    assert all(len(set(own[:, 0])) == 20 for own in passes)
    assert len({tuple(own[:, 0]) for own in passes}) == 50
    assert set(passes[..., 0].flat) == set(range(23))
    assert passes[..., 1].mean() == pytest.approx(0.5, abs=0.05)


def test_a_batch_has_the_scheduled_pictures_flips_and_classes_from_minus_one_to_one(tmp_path):
    pictures = [noise(seed, (8, 8)) for seed in range(8)]
    write(tmp_path, {f"{number // 4}/{number}.png": picture for number, picture in enumerate(pictures)})
    for flip in (True, False):
        data = images(tmp_path, batch_size=8, flip=flip)
        batch = data.load(rows := data.schedule(0)[0])
        assert 0 < rows[:, 1].sum() < 8
        assert batch["classes"].tolist() == (rows[:, 0] // 4).tolist()
        for image, (index, is_flipped, _) in zip(batch["images"], rows, strict=True):
            expected = torch.tensor(np.array(pictures[index])).permute(2, 0, 1) / 127.5 - 1
            torch.testing.assert_close(image, expected.flip(2) if flip and is_flipped else expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": {8: 4}}, "data.batch_size has no entry for 16 px"),
        ({"num_workers": {16: 0}}, "data.num_workers has no entry for 8 px"),
        ({"micro_batch_size": {8: 1, 16: 0}}, "data.micro_batch_size.16 must be"),
        ({"images_per_stage": {8: 1, 16: 1, 24: 1}}, "entry for 24"),
        ({"batch_size": [4, 4]}, "data.batch_size must be a whole number"),
        ({"max_resolution": 48}, "power of two"),
        ({"background": [0, 0, 300]}, "data.background"),
        ({"background": "nocolour"}, "data.background"),
    ],
)
def test_settings_are_checked_before_any_picture_is_read(options, message):
    with pytest.raises(InputError, match=message):
        images("nowhere", **options)


def test_fewer_pictures_than_a_batch_are_refused(tmp_path):
    with pytest.raises(InputError, match="1 pictures, fewer than the batch of 2 at 16 px"):
        images(write(tmp_path, {"a.png": noise(0)}), batch_size={8: 1, 16: 2}).schedule(0)


@pytest.mark.parametrize("start", [0, 2, 3])
def test_each_stage_has_its_own_workers(start, monkeypatch):
    data = images(max_resolution=32, images_per_stage=2, num_workers={8: 0, 16: 2, 32: 1})
    monkeypatch.setattr(data, "load", lambda _: getattr(torch.utils.data.get_worker_info(), "num_workers", 0))
    loader = TrainingLoader(TrainingSteps(data, data.schedule(0), 0, 7), start, data.workers_from_step())
    seen = [(step.index, step.share[0].batch) for _, step in zip(range(start, 7), loader, strict=False)]
    assert seen == list(enumerate([0, 0, 2, 2, 1, 1, 1]))[start:]

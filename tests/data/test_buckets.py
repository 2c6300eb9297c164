import numpy as np
import pytest

from koja.data.buckets import BucketedSchedule, interleave, like_lengths
from koja.errors import InputError

LENGTHS = np.random.default_rng(0).lognormal(5.5, 0.4, 1000).astype(int)


def epoch_of(schedule, epoch=0):
    return [schedule[epoch * schedule.steps_per_epoch + step] for step in range(schedule.steps_per_epoch)]


def padding(batches):
    return 1 - LENGTHS.sum() / sum(len(batch) * LENGTHS[batch].max() for batch in batches)


def test_batches_are_sorted_within_and_shuffled_between():
    schedule = BucketedSchedule(LENGTHS, 8, seed=0)
    batches = epoch_of(schedule)
    assert padding(batches) == pytest.approx(schedule.padding_share())
    assert padding(batches) < 0.03
    assert abs(np.corrcoef(range(len(batches)), [LENGTHS[batch].max() for batch in batches])[0, 1]) < 0.25


def test_the_smallest_pool_still_buckets():
    unsorted = padding(np.arange(1000).reshape(-1, 8))
    assert 0.03 < padding(epoch_of(BucketedSchedule(LENGTHS, 8, seed=0, pool_batches=3))) < 0.7 * unsorted
    with pytest.raises(InputError, match="at least 3"):
        BucketedSchedule(LENGTHS, 8, seed=0, pool_batches=2)


def test_batches_differ_between_epochs_even_if_no_lengths_are_equal():
    schedule = BucketedSchedule(np.arange(1, 1001), 8, seed=0)
    first, second = ({frozenset(batch.tolist()) for batch in epoch_of(schedule, epoch)} for epoch in (0, 1))
    assert len(first & second) < len(first) / 3


@pytest.mark.parametrize("mixing", [1, 4, 50])
def test_a_budget_holds_in_every_epoch_and_is_used(mixing):
    schedule = BucketedSchedule(LENGTHS, 1000, seed=0, max_padded=4000, mixing=mixing)
    sizes = [len(batch) * LENGTHS[batch].max() for epoch in range(20) for batch in epoch_of(schedule, epoch)]
    assert 3500 < np.median(sizes) <= max(sizes) <= 4000


def test_a_record_over_the_budget_is_a_batch_of_its_own():
    assert sorted(map(len, epoch_of(BucketedSchedule(np.array([99, 1, 1]), 8, seed=0, max_padded=9, mixing=1)))) == [
        1,
        2,
    ]
    assert [batch.tolist() for batch in like_lengths(np.array([1, 99, 4, 3]), 9)] == [[1], [2, 3], [0]]


def test_micro_batches_are_about_equal_work():
    for batch in epoch_of(BucketedSchedule(LENGTHS[:960], 24, seed=0, pool_batches=3)):
        work = [LENGTHS[piece].sum() for piece in interleave(batch, 2)]
        assert max(work) < 1.15 * min(work)

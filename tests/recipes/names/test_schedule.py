from collections import Counter

import numpy as np
import pytest

from koja.errors import InputError
from koja.recipes.names.schedule import PairedSchedule

KO, JA = np.repeat([1, 5, 8], [40, 7, 20]), np.repeat([8, 5, 1], [3, 30, 20])


def epoch(schedule, number=0):
    steps = range(number * schedule.steps_per_epoch, (number + 1) * schedule.steps_per_epoch)
    return np.concatenate([schedule[step] for step in steps])


def test_pairs_share_a_group_and_batches_span_groups():
    schedule = PairedSchedule(KO, JA, 16, seed=0)
    assert [len(schedule[step]) for step in range(schedule.steps_per_epoch)] == [16] * 5 + [10]  # 40 + 30 + 20
    pairs = epoch(schedule)
    assert np.array_equal(KO[pairs[:, 0]], JA[pairs[:, 1]])


def test_recycling_goes_on_across_batches():
    pairs = epoch(PairedSchedule(np.zeros(1000, int), np.zeros(100, int), 10, seed=0))
    assert (set(Counter(pairs[:, 0]).values()), set(Counter(pairs[:, 1]).values())) == ({1}, {10})


def test_each_epoch_pairs_anew():
    schedule = PairedSchedule(KO, JA, 16, seed=0)
    assert set(map(tuple, epoch(schedule, 0))) != set(map(tuple, epoch(schedule, 1)))


def test_a_shuffled_epoch_does_not_run_from_young_to_old():
    assert len(set(KO[PairedSchedule(KO, JA, 16, seed=0)[0][:, 0]])) == 3


def test_unshuffled_groups_ascend_and_rows_keep_their_order():
    pairs = epoch(PairedSchedule(np.array([2, 1, 2, 2]), np.array([2, 2, 1, 1]), 2, seed=0, shuffle=False))
    assert pairs.tolist() == [[1, 2], [1, 3], [0, 0], [2, 1], [3, 0]]


def test_the_error_lists_the_groups_that_each_table_lacks():
    with pytest.raises(InputError, match=r"Korean table lacks: group 3 .*Japanese table lacks: group 1 .*group 9"):
        PairedSchedule(np.array([1, 2, 9]), np.array([2, 3]), 2, seed=0)

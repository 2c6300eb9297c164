"""Properties of every schedule. A new one adds a strategy to CASES."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from koja.data.buckets import BucketedSchedule
from koja.data.loader import TrainingSteps
from koja.data.module import ScheduledDataModule
from koja.data.schedule import ShuffledSchedule, deal
from koja.recipes.names.schedule import PairedSchedule
from koja.seeding import derive

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
seeds, batch_sizes = st.integers(0, 2**63), st.integers(1, 40)


class Case(NamedTuple):
    make: object
    allowed: list
    """For each column of the entries, and each record, the numbers of times that it may occur in an epoch."""


@st.composite
def shuffled(draw):
    records, size, seed = draw(st.integers(1, 200)), draw(batch_sizes), draw(seeds)
    return Case(lambda: ShuffledSchedule(records, size, seed=seed), [[{1}] * records])


@st.composite
def paired(draw):
    counts = draw(st.dictionaries(st.integers(0, 9), st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1))
    sides = [np.array(draw(st.permutations([g for g in counts for _ in range(counts[g][side])]))) for side in (0, 1)]
    size, seed, shuffle = draw(batch_sizes), draw(seeds), draw(st.booleans())
    allowed = [
        [{max(counts[g]) // counts[g][side], -(-max(counts[g]) // counts[g][side])} for g in groups]
        for side, groups in enumerate(sides)
    ]
    return Case(lambda: PairedSchedule(*sides, size, seed=seed, shuffle=shuffle), allowed)


@st.composite
def bucketed(draw):
    lengths = np.array(draw(st.lists(st.integers(1, 90), min_size=1, max_size=200)))
    size, seed, mixing = draw(batch_sizes), draw(seeds), draw(st.integers(1, 20))
    limit = draw(st.sampled_from([{}, {"max_padded": 70}, {"max_padded": 400}, {"pool_batches": 3}]))
    return Case(lambda: BucketedSchedule(lengths, size, seed=seed, mixing=mixing, **limit), [[{1}] * len(lengths)])


CASES = pytest.mark.parametrize("cases", [shuffled(), paired(), bucketed()], ids=["shuffled", "paired", "bucketed"])


class Echo(ScheduledDataModule):
    schedule = fingerprint = None

    def load(self, indices):
        return indices.tolist(), np.random.random()


@CASES
@seeded
@given(data=st.data(), epoch=st.integers(0, 10**9))
def test_each_record_occurs_as_often_as_specified_in_any_epoch(cases, data, epoch):
    case = data.draw(cases)
    schedule = case.make()
    steps = range(epoch * schedule.steps_per_epoch, (epoch + 1) * schedule.steps_per_epoch)
    entries = np.concatenate([schedule[step] for step in steps]).reshape(-1, len(case.allowed))
    for column, allowed in zip(entries.T, case.allowed, strict=True):
        counts = Counter(column.tolist())
        assert all(counts[record] in times for record, times in enumerate(allowed))


@CASES
@seeded
@given(data=st.data(), last=st.integers(0, 60))
def test_any_step_is_reached_directly_with_its_ticks(cases, data, last):
    case = data.draw(cases)
    walked = case.make()
    batches = [walked[step] for step in range(last + 1)]
    assert np.array_equal(case.make()[last], batches[-1])
    assert np.array_equal(walked[0], batches[0])
    ticks = sum(map(len, batches))
    assert case.make().ticks_before(last + 1) == ticks
    assert (walked.steps_to_reach(ticks), walked.steps_to_reach(ticks + 1)) == (last + 1, last + 2)


@CASES
@seeded
@given(data=st.data(), step=st.integers(0, 10**6), ranks=st.integers(2, 7), micro=st.integers(1, 9))
def test_any_number_of_ranks_loads_the_same_batches_and_draws(cases, data, step, ranks, micro):
    schedule, echo = data.draw(cases).make(), Echo(batch_size=1, micro_batch_size=micro)
    whole = TrainingSteps(echo, schedule, 0, 10**7)[step].share
    shares = [TrainingSteps(echo, schedule, 0, 10**7, rank, ranks)[step].share for rank in range(ranks)]
    assert [piece for share in shares for piece in share] == whole
    assert [record for piece in whole for record in piece.batch[0]] == schedule[step].tolist()


def test_dealing_is_as_even_as_it_can_be():
    assert [list(deal(5, rank, 3)) for rank in range(3)] == [[0, 1], [2, 3], [4]]
    assert [list(deal(1, rank, 3)) for rank in range(3)] == [[0], [], []]


def test_epochs_and_neighbouring_seeds_share_no_order():
    orders = {tuple(ShuffledSchedule(50, 50, seed=seed)[epoch]) for seed in (0, 1, 2**32) for epoch in range(3)}
    assert len(orders) == 9


def test_a_key_is_the_same_whatever_kind_of_integer_it_holds():
    assert derive(np.int64(3), "a") == derive(3, "a") != derive("3", "a")

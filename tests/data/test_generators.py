import itertools
import pickle
import random
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, RandomSampler, Subset, WeightedRandomSampler

import koja
from koja.data.generators import OwnGenerators
from koja.seeding import reseed

SHARED = np.random.default_rng()
MAKERS = {
    "Generator": np.random.default_rng,
    "Philox": lambda: np.random.Generator(np.random.Philox()),
    "RandomState": np.random.RandomState,
    "RandomState on PCG64": lambda: np.random.RandomState(np.random.PCG64()),
    "Random": random.Random,
    "torch": lambda: torch.Generator().manual_seed(random.SystemRandom().getrandbits(32)),
}


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.randn((), generator=generator).item()
    return generator.gauss() if isinstance(generator, random.Random) else generator.normal()


class Drawing(Dataset):
    def __init__(self, transform, records=8):
        self.transform, self.records = transform, records

    def __len__(self):
        return self.records

    def __getitem__(self, index):
        return self.transform()


class Jitter:
    __slots__ = ("generator",)

    def __init__(self, generator):
        self.generator = generator

    def __call__(self):
        return draw(self.generator)


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self):
        return sum(transform() for transform in self.transforms)


class OnTheClass:
    generator = random.Random()

    def __call__(self):
        return self.generator.random()


def in_closure(generator):
    return lambda: draw(generator)


def started(train, validation=None, **options):
    data = koja.FromDatasets(train, validation, validation, batch_size=4, **options)
    data.join_run(koja.RunContext(max_epochs=1))
    data.setup("fit")
    return data


def loaded(load, key, records=(0, 1)):
    reseed(key)
    return load(np.array(records)).tolist()


def assert_keyed(make):
    """Another start, with generators in other states and other loads before, must give the same batch."""
    first, second = (koja.FromDatasets(make(), make(), make(), batch_size=4) for _ in range(2))
    for data in (first, second):
        data.setup("fit")
    for method in ("load", "load_validation", "load_test"):
        other = loaded(getattr(second, method), 2)
        assert loaded(getattr(first, method), 1) == loaded(getattr(second, method), 1) != other
        assert other[0] != other[1]


@pytest.mark.parametrize("kind", MAKERS)
def test_every_kind_of_generator_is_keyed(kind):
    assert_keyed(lambda: Drawing(Jitter(MAKERS[kind]())))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Subset(ConcatDataset([Drawing(float), Drawing(Jitter(random.Random()))]), [8, 9]),
        lambda: Subset(ConcatDataset([*(Drawing(float, 1) for _ in range(299)), Drawing(Jitter(SHARED))]), [300, 301]),
        lambda: Drawing(Compose([float, Compose([Jitter(random.Random()), Jitter(np.random.default_rng())])])),
        lambda: Drawing(partial(draw, generator=random.Random())),
        lambda: Drawing(random.Random().random),
        lambda: Drawing(np.random.default_rng().normal),
        lambda: Drawing(Jitter(random.Random()).__call__),
        lambda: Drawing(in_closure(random.Random())),
        lambda: Drawing(lambda: SHARED.normal()),
        lambda: Drawing(OnTheClass()),
    ],
)
def test_a_generator_is_found_wherever_it_sits(make):
    assert_keyed(make)


def test_the_generator_of_a_collate_function_is_keyed():
    def collate(generator, records):
        return torch.tensor(records) + generator.random()

    first, second = (started(range(8), collate_fn=partial(collate, random.Random())) for _ in range(2))
    assert loaded(first.load, 1) == loaded(second.load, 1) != loaded(second.load, 2)


def test_the_generator_of_a_sampler_is_keyed_by_the_epoch():
    def orders():
        class Module:
            def setup(self, stage):
                self.generator = MAKERS["torch"]()

            def train_dataloader(self):
                return DataLoader(range(50), sampler=WeightedRandomSampler([1] * 50, 20, generator=self.generator))

            def val_dataloader(self):
                return DataLoader(range(50), sampler=RandomSampler(range(50), num_samples=9, generator=self.generator))

        data = koja.FromDataModule(Module, batch_size=20)
        return [batch.tolist() for batch in (data.schedule(0)[0], data.schedule(0)[1], *data.validation_batches())]

    first = orders()
    assert first == orders()
    assert first[0] != first[1]


def test_keying_leaves_the_global_streams_and_the_generators_own_alone():
    own = random.Random(1)
    from_globals = [random.random, np.random.uniform, Jitter(torch.default_generator)]
    data = started(Drawing(Compose([*from_globals, lambda: 0 * own.random()])))
    reseed(1)
    expected = [Compose(from_globals)() for _ in range(2)]
    assert loaded(data.load, 1) == expected
    assert own.random() == random.Random(1).random()


@pytest.mark.parametrize(("seeds", "in_step"), [((1, 1), True), ((1, 2), False)])
def test_only_generators_that_were_seeded_alike_stay_in_step(seeds, in_step):
    image, mask = map(np.random.default_rng, seeds)
    data = started(Drawing(lambda: image.random() == mask.random()))
    assert loaded(data.load, 1) == [in_step] * 2


def test_a_spawned_worker_keys_as_its_parent_does():
    data = started(Drawing(Compose([Jitter(random.Random()), OnTheClass()])))
    assert loaded(pickle.loads(pickle.dumps(data)).load, 1) == loaded(data.load, 1)


def test_the_search_does_not_visit_every_record():
    class Counted:
        visits = 0

        @property
        def __dict__(self):
            Counted.visits += 1
            return {}

    dataset = Drawing(Jitter(random.Random()))
    dataset.items = [Counted()] * 1_000_000
    assert OwnGenerators(dataset)
    assert 0 < Counted.visits < 100


class Lazy(Drawing):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or random.Random(0)
        return self.generator.random() < 1e-9


class Reseeding(Drawing):
    def __getitem__(self, index):
        self.generator = random.Random(random.getrandbits(32))
        return self.generator.random()


@pytest.mark.parametrize(
    ("dataset", "advice"),
    [
        (Drawing(itertools.count().__next__), "count its calls"),
        (Drawing(itertools.cycle([0, 1]).__next__), "count its calls"),
        (Drawing(time.perf_counter_ns), "read the clock"),
        (Drawing(random.SystemRandom().random), "cannot find"),
        (Drawing(itertools.chain([0] * 150, itertools.count()).__next__), "other values"),
        (Lazy(None), "Make the generator in __init__"),
    ],
)
def test_data_that_does_not_repeat_is_refused(dataset, advice):
    with pytest.raises(koja.InputError, match=f"The training data.*{advice}"):
        started(dataset)


def test_validation_data_must_repeat_too():
    with pytest.raises(koja.InputError, match="The validation data gives other values"):
        started(range(4), Drawing(time.perf_counter_ns))


def test_a_generator_that_each_record_makes_from_a_global_one_is_accepted():
    data = started(ConcatDataset([Reseeding(None), Reseeding(None)]))
    assert loaded(data.load, 1) == loaded(data.load, 1) != loaded(data.load, 2)

import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision.datasets import DatasetFolder

import koja
from koja.data import fingerprints
from koja.data.fingerprints import differ_only_by_rounding

RECORDS = 200
UNSAMPLED = 1
"""The sample of 64 records passes over this one."""


class Holding(Dataset):
    def __init__(self, held, read=lambda held, index: 0):
        self.held, self.read = held, read

    def __len__(self):
        return RECORDS

    def __getitem__(self, index):
        return self.read(self.held, index)


@dataclass
class Record:
    text: str
    label: int


def details(train, validation=None, **options):
    return koja.FromDatasets(train, validation, batch_size=4, collate_fn=list, **options).fingerprint_details()


def is_same(one, other):
    return one.digest == other.digest or differ_only_by_rounding(one.outline, other.outline)


def points():
    return torch.randn(RECORDS, 4, generator=torch.Generator().manual_seed(0))


KINDS = {
    "tensors": lambda values: TensorDataset(points(), torch.tensor(values)),
    "bfloat16": lambda values: Holding(torch.tensor(values).bfloat16()),
    "array": lambda values: Holding(np.array(values, np.float32)),
    "structured array": lambda values: Holding(np.array([(value, 0.5) for value in values], "i4,f8")),
    "numbers": lambda values: Holding(values),
    "floats and gaps": lambda values: Holding([None, float("nan"), *(value / 3 for value in values)]),
    "texts": lambda values: Holding([f"line {value}" for value in values]),
    "one long text": lambda values: Holding(str(values) * 10),
    "pairs": lambda values: [(torch.ones(2), value) for value in values],
    "dicts": lambda values: [{"ids": [value] * (1 + value % 3), "text": "a"} for value in values],
    "dataclasses": lambda values: Holding([Record("a", value) for value in values]),
    "dict by name": lambda values: Holding({f"n{place}": value for place, value in enumerate(values)}),
    "columns": lambda values: Holding({"x": points(), "y": values}),
    "Arrow": lambda values: Holding(pa.table({"a": [[{"b": str(value)}, None] for value in values]})),
    "pandas": lambda values: Holding(pa.table({"a": values, "b": ["text"] * RECORDS}).to_pandas()),
    "Hugging Face": lambda values: datasets.Dataset.from_dict({"a": [[value / 2] for value in values]}),
    "Hugging Face selection": lambda values: datasets.Dataset.from_dict({"a": range(RECORDS)}).select(values),
    "Subset": lambda values: Subset(TensorDataset(points()), values),
    "ConcatDataset": lambda values: ConcatDataset([Holding(values), TensorDataset(points())]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_edit_outside_the_sample_is_noticed(kind):
    values = [*reversed(range(RECORDS))]
    before = details(KINDS[kind](values.copy()))
    assert details(KINDS[kind](values.copy())) == before
    values[UNSAMPLED] -= 3
    assert not is_same(details(KINDS[kind](values)), before)


def test_validation_data_is_covered():
    edited = points()
    edited[UNSAMPLED, 0] += 0.01
    assert not is_same(*(details(range(4), TensorDataset(held)) for held in (points(), edited)))


@pytest.mark.parametrize("change", [lambda x: -x, lambda x: x.flip(0), lambda x: x + 0.01, lambda x: x * 1.01])
def test_a_change_in_getitem_is_noticed(change):
    edited = details(Holding(points(), lambda held, index: change(held[index])))
    assert not is_same(edited, details(Holding(points(), lambda held, index: held[index])))


def test_last_bits_of_floats_are_overlooked():
    nudged = points().nextafter(torch.randn(RECORDS, 4) * 100)
    computed = (details(Holding(None, lambda _, index, held=held: held[index])) for held in (points(), nudged))
    assert len({fingerprint.digest for fingerprint in computed}) == 1
    one, other = (details(TensorDataset(held)) for held in (points(), nudged))
    assert one.digest != other.digest
    assert is_same(one, other)


def test_the_chunks_of_an_arrow_table_do_not_matter():
    table = pa.table({"a": [[1.5] * (row % 3) for row in range(RECORDS)], "b": [None, "text"] * (RECORDS // 2)})
    assert details(Holding(pa.concat_tables([table[:7], table[7:]]))) == details(Holding(table))


def in_class_folders(root):
    return DatasetFolder(root, lambda file: Path(file).read_text(), (".txt",))


def by_relative_name(root):
    dataset = Holding(sorted(str(file.relative_to(root)) for file in Path(root).rglob("*.txt")))
    dataset.root = root
    return dataset


@pytest.mark.parametrize(
    "make", [in_class_folders, by_relative_name, lambda root: Holding(sorted(root.rglob("*.txt")))]
)
def test_files_count_by_relative_name_and_size(tmp_path, make):
    for number in range(RECORDS):
        (folder := tmp_path / "here" / f"class {number % 2}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number:03}.txt").write_text("text")
    before = details(make(tmp_path / "here"))
    assert before.coverage == {"training": "all 200 records, with files by name and size"}
    moved = Path(shutil.move(tmp_path / "here", tmp_path / "far" / "away"))
    assert details(make(moved)) == before
    file = (moved / "class 0" / "002.txt").rename(moved / "class 0" / "002b.txt")
    assert not is_same(details(make(moved)), before)
    file.rename(file.with_stem("002")).write_text("longer text")
    assert not is_same(details(make(moved)), before)


def test_settings_and_what_loading_keeps_are_not_data():
    class Keeping(Holding):
        def __init__(self, garbage):
            super().__init__(points())
            self.started, self.options = time.perf_counter(), {"workers": garbage, "gpus": [garbage]}
            self.buffer, self.seen = np.full((RECORDS, 4), float(garbage)), {}
            self.words = [f"word {(number + garbage) % 99}" for number in range(99)]

        def __getitem__(self, index):
            self.buffer[index] = self.seen[index] = self.held[index].numpy()
            return self.buffer[index]

    assert details(Keeping(1)) == details(Keeping(2))


def test_what_is_only_sampled_is_said(monkeypatch):
    assert details(Subset(TensorDataset(points()), range(100))).coverage == {"training": "all 100 records"}
    from_disk = Holding([0] * RECORDS, lambda labels, index: (torch.ones(9), labels[index]))
    found = details(TensorDataset(points()), from_disk)
    assert found.sampled == ["validation"]
    assert found.coverage["validation"] == "only a sample of 64 of the 200 records, and all of the dataset's held"
    assert details(ConcatDataset([TensorDataset(points()), Holding(None)])).sampled == ["training"]
    monkeypatch.setattr(fingerprints, "_MAX_COST", 100)
    assert details(TensorDataset(points())).coverage == {"training": "only a sample of 64 of the 200 records"}


def test_each_version_gives_what_runs_have_stored():
    generator = np.random.RandomState(0)
    held = [(row / 8, f"text {row}", torch.arange(row % 5)) for row in range(RECORDS)]
    dataset = Holding(held, lambda held, index: (*held[index], index == UNSAMPLED + 2 and generator.rand()))
    data = koja.FromDatasets(dataset, batch_size=4, collate_fn=list)
    assert data.fingerprint() == "35b2c93f24374e4e711f0db349cc9d30"
    data.fingerprint_version = 1
    assert data.fingerprint() == "eab712f1c1b2b1bed640d05a7f5dc44f"

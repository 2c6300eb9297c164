from pathlib import Path

import pytest

from koja.errors import InputError
from koja.readers.splits import named_split, split_of


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("cs_pdt-ud-train-a.conllu", "train"),
        ("dev-clean", "dev"),
        ("testset.conllu", "test"),
        ("myTrainData.csv", "train"),
        ("TEST.tsv", "test"),
        ("eval92", "test"),
        ("validated.tsv", None),
        ("latest.csv", None),
    ],
)
def test_a_name_gives_its_split(name, split):
    assert split_of(Path(name)) == split


def test_a_folder_named_as_one_split_gives_only_that_split(tmp_path):
    train, test, other = (tmp_path / name for name in ("train.csv", "test.csv", "other.csv"))
    assert named_split({"train": [train], "test": [test]}, "train", tmp_path) == [train]
    assert named_split({"train": [other], "test": [test]}, "dev", tmp_path) == [other]
    assert named_split({"train": [test]}, "dev", test) == [test]
    with pytest.raises(InputError, match="only other splits"):
        named_split({"train": [train], "test": [test]}, "dev", tmp_path)

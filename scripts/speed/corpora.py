"""Generated data of any size for each recipe. It teaches a model nothing, but costs what real data does."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa
from PIL import Image

from koja.recipes.names.sources import DEFAULT_OPTIONS, connect, write_table
from koja.recipes.names.tokens import SMALL_KANA
from koja.recipes.speech.sample import sample_manifest
from koja.recipes.ud.conllu import write_sentence
from koja.recipes.ud.sources import SAMPLE, read_files

_WORDS_A_LINE = 100


def names(folder: Path, rows: int) -> Path:
    """Half in each table. They are random letters, so that nearly every row is a name of its own: the hardest case."""
    generator = np.random.default_rng(0)
    # Random small kana would make tens of thousands of tokens, and so a far larger model than real names do.
    kana = np.setdiff1d(np.arange(ord("あ"), ord("ん")), [*map(ord, SMALL_KANA)])
    alphabets = {"ko": np.arange(ord("가"), ord("힣"), 28), "ja": kana}
    for language, length in (("ko", 3), ("ja", 8)):
        letters = generator.choice(alphabets[language].astype(np.uint32), (rows // 2, length))
        if language == "ja":
            letters[:, 4] = ord(" ")
        spelt = pa.chunked_array([own.view((str, length))[:, 0].tolist() for own in np.array_split(letters, 50)])
        write_table(connect(folder), DEFAULT_OPTIONS[language], spelt, generator.integers(95, size=rows // 2), "create")
    return folder


def treebank(folder: Path, sentences: int) -> Path:
    with (folder / "train.conllu").open("w", encoding="utf-8") as file:
        for number, own in zip(range(sentences), itertools.cycle(read_files([SAMPLE], None)[0].values())):
            *rest, last = own.tokens
            numbered = last._replace(form=str(number), words=(last.words[0]._replace(form=str(number)),))
            file.write(write_sentence(replace(own, tokens=(*rest, numbered), comments=()), number))
    return folder


def speech(folder: Path, clips: int) -> Path:
    header, *lines = (sample := sample_manifest()).read_text(encoding="utf-8").splitlines()
    repeated = (f"{sample.parent}/{line}" for line in itertools.islice(itertools.cycle(lines), clips))
    (folder / "train.csv").write_text("\n".join([header, *repeated]), encoding="utf-8")
    return folder / "train.csv"


def images(folder: Path, pictures: int) -> Path:
    generator = np.random.default_rng(0)
    for number in range(pictures):
        Image.fromarray(generator.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(folder / f"{number}.jpg")
    return folder


def text(folder: Path, words: int) -> Path:
    known = np.array([word for topic in topics.values() for word in topic.split() if word.isalpha()])
    lines = np.random.default_rng(0).choice(known, (words // _WORDS_A_LINE, _WORDS_A_LINE))
    (folder / "train.txt").write_text("\n\n".join(map(" ".join, lines)), encoding="utf-8")
    return folder


SMALL: dict[str, tuple[Callable[[Path, int], Path], int, str]] = {
    "names": (names, 2_000_000, "rows"),
    "ud": (treebank, 1000, "sentences"),
    "speech": (speech, 3000, "clips"),
    "images": (images, 5000, "pictures"),
    "text": (text, 20_000, "words"),
}

"""A trained parser under the official tools, and beside UDPipe."""

import io
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from udtools import udeval
from udtools.validator import Validator

from koja import load
from koja.readers.text_files import read_blocks
from koja.recipes.ud.scores import MEASURES
from scripts.running import koja, spread

_ROUNDS = 5


def raw_text(conllu: str) -> str:
    return "".join(f"{line}\n" for line in re.findall("^# text = (.*)", conllu, re.MULTILINE))


def running_text(conllu: str, joint: str) -> str:
    return joint.join(raw_text(conllu).split("\n")) + "\n"


def official_scores(run: Path, test: Path, joint: str, work: Path) -> None:
    gold = "".join(read_blocks(test))
    ways = {"A sentence a line": (raw_text(gold), ()), "One line": (running_text(gold, joint), ("--split-sentences",))}
    for name, (text, flags) in ways.items():
        (work / "text.txt").write_text(text, encoding="utf-8")
        parsed = koja("parse", run, work / "text.txt", *flags)
        is_valid = Validator(lang="ud", level=2, output=sys.stdout).validate_file_handle(io.StringIO(parsed)).passed()
        print(f"{name}: {_scores(gold, parsed)}  Validator {'passed' if is_valid else 'FAILED'}")


def beside_udpipe(run: Path, test: Path, joint: str, model: Path, train: Path, dev: Path | None) -> None:
    """UDPipe 1 trains with its default options, which takes up to an hour. `model` keeps the result."""
    from ufal import udpipe

    if not model.exists():
        options = [udpipe.Trainer.DEFAULT] * 3
        model.write_bytes(udpipe.Trainer.train("morphodita_parsito", _for_udpipe(train), _for_udpipe(dev), *options))
    loaded, gold = udpipe.Model.load(str(model)), "".join(read_blocks(test))
    theirs, splitting = (
        udpipe.Pipeline(loaded, own, udpipe.Pipeline.DEFAULT, udpipe.Pipeline.DEFAULT, "conllu")
        for own in ("tokenizer=presegmented", "tokenizer")
    )
    print("UDPipe, a sentence a line:", _scores(gold, theirs.process(text := raw_text(gold))))
    print("UDPipe, one line:", _scores(gold, splitting.process(running_text(gold, joint))))
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    ours, rates = load(run), []
    for _ in range(_ROUNDS):
        rates.append([_rate(parse, text) for parse in (lambda text: str(ours.parse(text)), theirs.process)])
    for name, own in zip(("koja", "UDPipe"), zip(*rates, strict=True), strict=True):
        print(f"{name}, on one core: {spread(own, ' sentences a second')}")
    print("Ratio:", spread([own / other for own, other in rates], "×"))


def _for_udpipe(file: Path | None) -> Any:
    from ufal import udpipe

    reader, sentences = udpipe.InputFormat.newConlluInputFormat(), udpipe.Sentences()
    reader.setText("" if file is None else "".join(read_blocks(file)))
    while reader.nextSentence(sentence := udpipe.Sentence()):
        sentences.append(sentence)
    return sentences


def _scores(gold: str, parsed: str) -> str:
    scores = udeval.evaluate(*(udeval.load_conllu(io.StringIO(text), "", {}) for text in (gold, parsed)))
    return "  ".join(f"{name} {100 * scores[name].f1:.1f}" for name in ("Sentences", *MEASURES))


def _rate(parse: Callable[[str], str], text: str) -> float:
    started = time.process_time()
    return parse(text).count("# text =") / (time.process_time() - started)

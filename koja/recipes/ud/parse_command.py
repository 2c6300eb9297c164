import logging
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from typing import TypeVar

import koja
from koja.data.rejects import shown
from koja.errors import InputError
from koja.readers.text_files import LineStream, check_encoding
from koja.recipes.ud.conllu import BrokenSentenceError, blocks, looks_like_conllu, read_sentence, write_sentence
from koja.recipes.ud.sentences import Sentence
from koja.verbs import add_run_arguments

log = logging.getLogger(__name__)
T = TypeVar("T")
_SENTENCES_AT_ONCE = 256


def add_arguments(parser: ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("file", nargs="?", default="-", metavar="FILE", help="one sentence a line (default: stdin)")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--split-sentences", action="store_true", help="the input is running text: find its sentences")
    kind.add_argument("--conllu", action="store_true", help="the input is CoNLL-U: keep its words, and analyse them")
    parser.add_argument("--encoding", metavar="NAME", help="of input that is not Unicode, such as cp949")


def run(arguments: Namespace) -> int:
    check_encoding("--encoding", arguments.encoding)
    with LineStream(arguments.file, arguments.encoding) as lines:
        from koja.recipes.ud.parser import Parser

        parser = koja.load(arguments.run, checkpoint=arguments.checkpoint, device=arguments.device)
        if not isinstance(parser, Parser):
            raise InputError(f"{arguments.run} holds {type(parser).__name__}. Parsing needs a run of data=ud.")
        broken: list[BrokenSentenceError] = []
        if arguments.conllu:
            documents = map(parser.parse_words, _batches(_given_sentences(lines, broken), lines))
        elif arguments.split_sentences:
            documents = map(parser.parse_cut, _batches(parser.cut(_plain_text(lines.blocks(), lines.name)), lines))
        else:
            documents = map(parser.parse, _batches(_plain_text(lines, lines.name), lines))
        for number, sentence in enumerate((sentence for document in documents for sentence in document), 1):
            text = write_sentence(sentence, number, among_named=arguments.conllu)
            sys.stdout.buffer.write(text.encode())  # UTF-8 in any locale
            sys.stdout.buffer.flush()
    if broken:
        raise InputError(f"{len(broken):,} broken sentence(s) of {lines.name} were left out of the output.")
    return 0


def _plain_text(pieces: Iterable[str], name: str) -> Iterator[str]:
    has_warned = False
    for piece in pieces:
        if not has_warned and looks_like_conllu(piece):
            log.warning("%s looks like CoNLL-U, and is being read as plain text. Did you mean --conllu?", name)
            has_warned = True
        yield piece


def _given_sentences(lines: LineStream, broken: list[BrokenSentenceError]) -> Iterator[Sentence]:
    for block in blocks(lines):
        try:
            yield read_sentence(block, annotated=False)
        except BrokenSentenceError as error:
            log.warning("%s, %s: %s", lines.name, error, shown(error.text))
            broken.append(error)


def _batches(items: Iterable[T], lines: LineStream) -> Iterator[list[T]]:
    """A batch ends early when the input pauses, so a program that waits for each answer gets it."""
    batch: list[T] = []
    try:
        for item in items:
            batch.append(item)
            if len(batch) == _SENTENCES_AT_ONCE or lines.is_waiting():
                yield batch
                batch = []
    except InputError:
        yield batch  # what came before the fault is still answered
        raise
    yield batch

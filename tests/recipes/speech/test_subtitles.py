"""Pauses, the times of words, and cues."""

import html

import numpy as np
import pytest
import srt
import webvtt

from koja.recipes.speech.alphabet import Alphabet
from koja.recipes.speech.pauses import Tape, cut_between_words, widened
from koja.recipes.speech.transcript import Transcript
from koja.recipes.speech.words import Word, align

HOP = 80


def sound(*stretches):
    """Each stretch is a number of frames and a loudness."""
    gains = np.concatenate([np.full(frames * HOP, gain) for frames, gain in stretches])
    return (np.random.default_rng(0).normal(size=len(gains)) * gains).astype(np.float32)


def syllables(count, gain=0.3):
    return [(15, gain), (5, gain / 20)] * count


def pieces(samples, blocks=1):
    tape, found = Tape(np.array_split(samples, blocks), HOP, 300), []
    while (piece := tape.next_piece()) is not None:
        found.append((piece.first_frame, piece.first_frame + len(piece.samples) // HOP, piece.ends_in_speech))
        tape.advance(len(piece.samples) // HOP)
    return found


@pytest.mark.parametrize("noise", [0, 1e-4, 3e-3])
def test_each_utterance_is_a_piece_however_long_the_pauses_or_soft_the_speaker(noise):
    samples = sound((1000, 0), *syllables(5), (70, 0), *syllables(10, 0.03), (2000, 0), *syllables(2))
    samples += sound((len(samples) // HOP, noise))[::-1]
    found = pieces(samples)
    assert found == pieces(samples, 77)
    for (start, end, ends_in_speech), (first, last) in zip(
        found, [(1000, 1095), (1170, 1365), (3370, 3405)], strict=True
    ):
        assert (first - 25 <= start <= first, last <= end <= last + 30, ends_in_speech) == (True, True, False)


def test_a_short_recording_is_one_piece_and_a_long_one_without_pauses_says_so():
    assert pieces(sound(*syllables(2), (150, 0), *syllables(2))) == [(0, 230, False)]
    assert [own[2] for own in pieces(sound(*syllables(25)))] == [True, False]


def test_without_a_pause_the_cut_is_between_words_though_a_word_has_a_quieter_moment():
    samples = sound((120, 0.3), (8, 0.001), (52, 0.3), (8, 0.03), (112, 0.3))
    assert 180 <= cut_between_words(samples, HOP, [range(5, 175), range(195, 290)]) < 188


def test_a_word_grows_from_its_marks_over_its_sound_but_not_into_a_pause_or_its_neighbour():
    samples = sound((30, 0), (40, 0.3), (30, 0), (100, 0.3))
    marks = [range(39, 42), range(58, 61), range(150, 153)]
    assert widened(samples, HOP, marks) == [range(33, 50), range(50, 67), range(130, 173)]


def scores(path, letters):
    """A lower-case letter is likely, its capital is barely the likeliest, and `_` is the blank."""
    chances = np.full((len(path), 1 + len(letters)), 0.01)
    for row, letter in zip(chances, path, strict=True):
        row[("_" + letters).index(letter.lower())] = 0.4 if letter.isupper() else 0.9
    return np.log(chances)


@pytest.mark.parametrize(
    ("path", "letters", "words"),
    [
        ("_ aab_B_  _b b", " ab", [("abb", 2, 7, 0.4), ("b", 11, 12, 0.9), ("b", 13, 14, 0.9)]),
        ("猫_がab_が", "ab猫が", [("猫", 0, 1, 0.9), ("が", 2, 3, 0.9), ("ab", 3, 5, 0.9), ("が", 6, 7, 0.9)]),
    ],
)
def test_words_lie_at_their_letters_steps(path, letters, words):
    text = (" " if " " in letters else "").join(word for word, *_ in words)
    found = align(text, scores(path, letters), Alphabet(letters))
    assert [(own.word, own.steps.start, own.steps.stop, round(own.confidence, 6)) for own in found] == words
    assert Transcript([Word(own.word, 0, 0, 1) for own in found], 1, " " in letters).text == text


def spoken(text, start=0.0, seconds=0.25):
    return [Word(word, start + at * seconds, start + (at + 0.8) * seconds, 1) for at, word in enumerate(text.split())]


def test_cues_break_at_pauses_at_sentence_ends_and_at_a_readable_length():
    words = spoken("Good day. How are you") + spoken("wonderful " * 30, 3) + spoken("o " * 30, 3700, 0.7)
    cues = Transcript(words, 3720.9).cues()
    assert [cue.lines for cue in cues[:2]] == [["Good day."], ["How are you"]]
    assert " ".join(line for cue in cues for line in cue.lines).split() == [own.word for own in words]
    assert all(len(cue.lines) <= 2 and max(map(len, cue.lines)) <= 42 and cue.end - cue.start <= 7 for cue in cues)
    times = [time for cue in cues for time in cue[:2]]
    assert (times == sorted(times), times[-1]) == (True, 3720.9)


def test_other_parsers_read_the_files_and_text_stays_text():
    transcript = Transcript(spoken(text := "<unk> R&D --> {\\an8} 고양이", 3661.5), 4000)
    (subrip,), (web,) = srt.parse(transcript.srt()), webvtt.from_string(transcript.vtt())
    assert (subrip.start.total_seconds(), web.start, web.end) == (3661.5, "01:01:01.500", "01:01:03.100")
    assert subrip.content.replace("\u2060", "") == html.unescape(web.text) == text
    assert not any(mark in subrip.content for mark in ("<u", "-->", "{\\"))
    assert (Transcript([], 1).srt(), Transcript([], 1).vtt()) == ("", "WEBVTT\n\n")

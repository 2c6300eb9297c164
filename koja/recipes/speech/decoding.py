"""From CTC's scores for each step to text."""

import math
from collections import defaultdict
from dataclasses import dataclass
from heapq import nlargest
from itertools import groupby

import numpy as np

from koja.recipes.speech.alphabet import BLANK, Alphabet
from koja.recipes.speech.language_model import EDGE, LanguageModel

_MAX_CANDIDATES = 8
_MIN_PROBABILITY = 1e-4


def greedy(log_probabilities: np.ndarray, alphabet: Alphabet) -> str:
    return alphabet.decode(index for index, _ in groupby(log_probabilities.argmax(1).tolist()))


@dataclass
class BeamSearch:
    """Prefix search (Hannun and others, 2014). Each letter gains `bonus`, or the model would favour saying less."""

    alphabet: Alphabet
    model: LanguageModel
    width: int
    weight: float
    bonus: float

    def __call__(self, log_probabilities: np.ndarray) -> str:
        # For each text, the probabilities of its paths that end in a blank and in its last letter.
        beams = {"": [1.0, 0.0]}
        probabilities = np.exp(log_probabilities.astype(np.float64))
        for step, best in zip(probabilities, np.argsort(-probabilities)[:, :_MAX_CANDIDATES].tolist(), strict=True):
            letters = [own for own in best if own != BLANK and (step[own] > _MIN_PROBABILITY or own == best[0])]
            beams = self._advance(
                beams, float(step[BLANK]), [(self.alphabet.letters[own - 1], float(step[own])) for own in letters]
            )
        return " ".join(max(beams, key=lambda text: sum(beams[text]) * self._gain(text, EDGE)).split())

    def _advance(
        self, beams: dict[str, list[float]], blank: float, letters: list[tuple[str, float]]
    ) -> dict[str, list[float]]:
        following: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for text, (in_blank, in_letter) in beams.items():
            following[text][0] += (in_blank + in_letter) * blank
            for letter, probability in letters:
                is_repeat = text.endswith(letter)
                following[text][1] += is_repeat * in_letter * probability
                reaching = in_blank if is_repeat else in_blank + in_letter
                following[text + letter][1] += reaching * probability * self._gain(text, letter)
        kept = nlargest(self.width, following.items(), key=lambda item: sum(item[1]))
        scale = sum(kept[0][1]) or 1
        return {text: [in_blank / scale, in_letter / scale] for text, (in_blank, in_letter) in kept}

    def _gain(self, text: str, letter: str) -> float:
        return math.exp(self.weight * self.model.log_probability(text, letter) + self.bonus)

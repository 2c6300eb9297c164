import numpy as np
import pytest

from koja.recipes.names.data import PairedNames
from koja.recipes.names.measures import score_names, score_random_names, score_trials, try_names
from koja.recipes.names.records import Usage

USAGE = Usage({"さとう"}, {"れん": 20.0, "しげる": 70.0}, age_correlation=0.8)
NAMES = [f"김민{chr(ord('가') + place)}" for place in range(400)]
YEARS = [20] * 200 + [70] * 200


class Stub:
    def __init__(self, forth, back=lambda name, age: "김철수"):
        self.rules = {"ko": forth, "ja": back}

    def write(self, language, names, years):
        return list(map(self.rules[language], names, years))


def score(translator):
    return score_trials(try_names(translator, "ko", NAMES, YEARS), "ja", USAGE)


def test_names_are_scored_on_their_text():
    scores = score_names(["さとう れん", "さとう れん", "いとう しげる", "さとうれん"], [20, 20, 70, 45], "ja", USAGE)
    assert scores == pytest.approx(
        {"well_formed": 0.75, "known_surname": 0.5, "known_given": 0.75, "distinct": 0.75, "age_sense": 1 / 0.8}
    )


def test_a_bridge_that_ignores_its_guide_is_seen():
    scores = score(Stub(lambda name, age: "さとう れん" if age < 50 else "さとう しげる"))
    assert (scores["guide_effect"], scores["age_effect"]) == (0, pytest.approx(1.25))


def test_a_bridge_that_ignores_its_age_is_seen_even_if_the_name_gives_the_age_away():
    scores = score(Stub(lambda name, age: "さとう れん" if name in NAMES[:200] else "さとう しげる"))
    assert scores["age_sense"] == pytest.approx(1.25)
    assert abs(scores["age_effect"]) < 0.2 < scores["guide_effect"]


def test_the_round_trip_sees_only_the_text():
    assert score(Stub(lambda name, age: f"さとう {name}", lambda name, age: name[4:]))["round_trip"] == 1
    assert score(Stub(lambda name, age: "さとう れん", lambda name, age: NAMES[0]))["round_trip"] == 1 / 400


def test_random_names_of_the_same_age_are_real_and_suit_it_but_do_not_come_back():
    korean, japanese = PairedNames().records.values()
    rows = np.arange(2000)
    scores = score_random_names(korean.names(rows), korean.years[rows].tolist(), korean, japanese)
    assert (scores["known_given"], scores["age_sense"]) == (1, pytest.approx(1, abs=0.05))
    assert scores["round_trip"] < 0.01

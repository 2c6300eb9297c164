"""How good translations are, judged on their text. In latent space, information can hide from any decoder."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from koja.recipes.names.autoencoders import Autoencoder
from koja.recipes.names.records import NameRecords, Usage, correlation, groups_of
from koja.recipes.names.spelling import OTHER, is_well_formed, split_name
from koja.recipes.names.translator import NameTranslator
from koja.seeding import numpy_generator


class Trial(NamedTuple):
    name: str
    years: int
    counterpart: str
    returned: str
    """The counterpart, translated back."""
    other_name_differs: bool | None
    """Whether a neighbour's name at this age gives another counterpart; None without a neighbour."""
    other_years: int
    at_other_years: str
    """The counterpart of this name at a neighbour's age."""


def try_names(translator: NameTranslator, language: str, names: list[str], years: list[int]) -> list[Trial]:
    # Drawn, since the next row of a table that is sorted by age would be of the same age.
    order = numpy_generator("neighbours", len(names)).permutation(len(names))
    neighbours = np.roll(order, 1)[np.argsort(order)].tolist()
    other_names, other_years = [names[row] for row in neighbours], [years[row] for row in neighbours]
    counterparts = translator.write(language, names, years)
    returned = translator.write(OTHER[language], counterparts, years)
    of_others = translator.write(language, other_names, years)
    differs = [ours != theirs if len(names) > 1 else None for ours, theirs in zip(counterparts, of_others, strict=True)]
    aged = translator.write(language, names, other_years)
    return [Trial(*row) for row in zip(names, years, counterparts, returned, differs, other_years, aged, strict=True)]


def score_trials(trials: Sequence[Trial], target: str, usage: Usage) -> dict[str, float]:
    other_ages = [trial.at_other_years for trial in trials], [trial.other_years for trial in trials]
    return {
        **score_names([trial.counterpart for trial in trials], [trial.years for trial in trials], target, usage),
        "round_trip": share(trial.returned == trial.name for trial in trials),
        # The loss falls all the same for a bridge that ignores its guide or its age.
        "guide_effect": share(trial.other_name_differs for trial in trials if trial.other_name_differs is not None),
        "age_effect": age_sense(*other_ages, target, usage),
    }


def score_names(names: Sequence[str], years: Sequence[int], language: str, usage: Usage) -> dict[str, float]:
    parts = [split_name(name, language) for name in names]
    return {
        "well_formed": share(is_well_formed(name, language) for name in names),
        "known_surname": share(part.surname in usage.surnames for part in parts),
        "known_given": share(part.given in usage.mean_age for part in parts),
        "distinct": len(set(names)) / len(names),
        "age_sense": age_sense(names, years, language, usage),
    }


def age_sense(names: Sequence[str], years: Sequence[int], language: str, usage: Usage) -> float:
    """The correlation of the age asked for with the mean age of the given name's bearers, over that of real rows."""
    bearers = [usage.mean_age.get(split_name(name, language).given) for name in names]
    known = [row for row, age in enumerate(bearers) if age is not None]
    found = correlation([years[row] for row in known], [bearers[row] for row in known])
    return found / usage.age_correlation if usage.age_correlation > 0 else math.nan


def score_random_names(
    names: list[str], years: list[int], source: NameRecords, target: NameRecords
) -> dict[str, float]:
    """The baseline: a row of the same age group, drawn at random from the other table, each way."""
    counterparts, returned = _draw_by_age(target, years), _draw_by_age(source, years)
    return {
        **score_names(counterparts, years, target.language, target.usage),
        "round_trip": share(name == back for name, back in zip(names, returned, strict=True)),
    }


def reconstructed(autoencoder: Autoencoder, names: list[str], years: list[int]) -> list[bool]:
    return [name == again for name, again in zip(names, autoencoder.reconstruct(names, years), strict=True)]


def share(outcomes: Iterable[bool]) -> float:
    outcomes = list(outcomes)
    return sum(outcomes) / len(outcomes) if outcomes else math.nan


def _draw_by_age(records: NameRecords, years: list[int]) -> list[str]:
    generator = numpy_generator("baseline", records.language)
    groups, wanted = groups_of(records.years), groups_of(np.array(years))
    rows = np.zeros(len(years), np.int64)
    for group in np.unique(wanted):
        rows[wanted == group] = generator.choice(np.flatnonzero(groups == group), (wanted == group).sum())
    return records.names(rows)

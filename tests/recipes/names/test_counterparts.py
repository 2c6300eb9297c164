"""What a trained model answers: a name of the person's sex, generation, family and sound."""

import json
import re
import shutil

import pytest
from filelock import FileLock
from support import koja

from koja import InputError, load
from koja.recipes.names.likeness import likenesses

TINY = ["train", "experiment=names_tiny"]


@pytest.fixture
def learnt_run(people, write_tables, shared_folder, finished_run):
    """A small model that has learnt the made-up people by heart."""
    with FileLock(shared_folder / "people.lock"):
        if not (tables := shared_folder / "people").exists():
            shutil.copytree(write_tables(people), tables)
    return finished_run(
        *("experiment=names_tiny", f"data.path={tables}", "data.held_out_share=0"),
        *(f"stage1.model.network.{own}.{key}" for own in people for key in ("dropout=0", "latent_width=12")),
        *("stage1.max_ticks=24000", "stage1.data.micro_batch_size=96", "stage1.model.mask_share=0"),
        *("max_ticks=14400", "data.batch_size=48", "data.micro_batch_size=48", "model.network.variety=1.5"),
        *(f"model.network.bridge.{key}" for key in ("width=48", "dropout=0", "memory_cells=256")),
    )


@pytest.mark.slow
def test_a_model_learns_the_pairs_and_follows_the_sex_and_age_that_are_asked_for(people, learnt_run):
    translator = load(learnt_run)
    (korean, ages, sexes), (japanese, _, _) = (map(list, zip(*rows, strict=True)) for rows in people.values())
    assert translator.translate(korean, ages, sexes) == translator.translate(korean, ages) == japanese
    assert translator.translate(japanese, ages, sexes) == translator.translate(japanese, ages) == korean
    visitors = translator.translate(["김준호", "김유리", "김미자"], [25, 65, 65], ["M", "여", "m"])
    assert visitors == translator.translate(["김준호", "김유리", "김미자"], [25, 65, 65], ["M", "F", "M"])
    compounds = translator.translate(["남궁란", "남 궁란", "남궁 란"], 25)
    assert [name.split()[0] for name in compounds] == ["なむぐん", "なみ", "なむぐん"]


@pytest.mark.slow
def test_a_name_of_another_sex_or_age_gets_the_one_of_that_cohort_that_sounds_most_like_it(people, learnt_run):
    """So small a model misses a few, and the processor's rounding decides which. A guess would get a third right."""
    translator, found_the_nearest = load(learnt_run), []
    for cohort in {row[1:] for row in people["ko"]}:
        visitors = [name for name, *own in people["ko"] if name.startswith("김") and tuple(own) != cohort]
        hosts = [name for name, *own in people["ja"] if name.startswith("きむら") and tuple(own) == cohort]
        scores = likenesses([name[1:] for name in visitors], [name.split()[1] for name in hosts])
        for answer, own in zip(translator.translate(visitors, *cohort), scores, strict=True):
            assert answer in hosts
            if own.max() > sorted(own)[-2] + 0.1:
                found_the_nearest.append(answer == hosts[own.argmax()])
    assert sum(found_the_nearest) > 0.75 * len(found_the_nearest) > 15


@pytest.mark.slow
def test_alternatives_are_other_given_names_of_the_same_family_sex_and_age(learnt_run):
    translator = load(learnt_run)
    listed = koja("translate", learnt_run, "김미나", "--age", 25, "--count", 3).stdout.splitlines()
    assert listed == translator.alternatives("김미나", 25, 3)
    assert (listed[0], sorted(listed[1:])) == ("きむら みな", ["きむら ゆり", "きむら らん"])
    seeded = [translator.translate("김미나", 25, seed=seed) for seed in range(20)]
    assert len(set(seeded)) > 1
    assert seeded == [translator.translate(["이순자", "김미나"], [65, 25], seed=seed)[1] for seed in range(20)]


@pytest.mark.slow
def test_json_gives_one_object_a_name_with_parts_sounds_and_alternatives(learnt_run):
    printed = koja(
        "translate", learnt_run, "김미나", "ナムグン ラン", "--age", 25, "--sex", "여", "--count", 2, "--json"
    )
    korean, japanese = map(json.loads, printed.stdout.splitlines())
    assert korean == load(learnt_run).describe("김미나", 25, "F", count=2)
    (alternative,), kanji = korean.pop("alternatives"), korean["counterpart"].pop("kanji")
    assert korean == {
        "name": "김미나", "language": "ko", "surname": "김", "given": "미나", "age": 25, "sex": "F",
        "counterpart": {
            "name": "きむら みな", "language": "ja", "surname": "きむら", "given": "みな",
            "pronunciation": "기무라 미나", "latin": "Kimura Mina",
        },
    }  # fmt: skip
    assert (kanji["surname"][0], kanji["source"]) == ("木村", "japanese-personal-name-dataset")
    assert alternative["latin"] in ("Kimura Yuri", "Kimura Ran")
    assert japanese["name"] == "なむぐん らん"
    assert japanese["counterpart"] == {
        "name": "남궁란", "language": "ko", "surname": "남궁", "given": "란",
        "pronunciation": "ナムグン・ラン", "latin": "Namgung Ran", "kanji": None,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("name", "warning"),
    [("민준 김", "with the surname 민"), ("さとうたろう", "given name alone"), ("김", "only a surname")],
)
def test_a_name_that_may_be_misread_gets_a_warning(names_run, name, warning, caplog):
    load(names_run).translate(name, 25)
    assert warning in caplog.text


@pytest.mark.parametrize("seed", [None, 3])
def test_the_last_diffusion_step_is_the_counterpart(names_run, seed):
    translator = load(names_run)
    described = translator.describe("김민준", 25, seed=seed, steps=True)
    assert len(described["steps"]) == translator.bridge_to("ja").sampling_steps + 1
    assert described["steps"][-1] == described["counterpart"]["name"] == translator.translate("김민준", 25, seed=seed)


def test_a_file_gives_each_row_its_own_sex(names_run, tmp_path):
    (file := tmp_path / "in.csv").write_text("name,age,성별\n김민준,25,남\n김민준,25,2\n김민준,25,\n김민준,25,female\n")
    result = koja("translate", names_run, "--file", file, "--json", code=2)
    answers = [json.loads(line) for line in result.stdout.splitlines()]
    assert [answer and (answer["sex"],) for answer in answers] == [("M",), None, (None,), ("F",)]
    assert re.search("line 3.*so write F or M", result.stderr)
    assert "leave out --sex" in koja("translate", names_run, "--file", file, "--sex", "F", code=2).stderr
    assert "--sex 1: sex is a code" in koja("translate", names_run, "김민준", "--age", 25, "--sex", 1, code=2).stderr


def test_a_model_without_sexes_refuses_one_and_says_that_it_ignores_a_files(rows, write_tables, tmp_path, run):
    trained = koja(*TINY, f"data.path={write_tables(rows)}", "stage1.max_ticks=120", "max_ticks=24", f"run_dir={run}")
    assert "will ignore sex" in trained.stderr
    with pytest.raises(InputError, match="trained without sexes"):
        load(run).translate("김민준", 25, "F")
    assert "Leave out --sex" in koja("translate", run, "김민준", "--age", 25, "--sex", "M", code=2).stderr
    (file := tmp_path / "in.csv").write_text("name,age,sex\n김민준,25,F\n")
    result = koja("translate", run, "--file", file)
    assert result.stdout == load(run).translate("김민준", 25) + "\n"
    assert "are ignored" in result.stderr


@pytest.mark.slow
def test_the_round_trip_preset_trains_and_its_stage_1_serves_the_default_with_a_warning(people, write_tables, tmp_path):
    common = f"data.path={write_tables(people)}", "threads=1", "max_ticks=48", "model.network.bridge.memory_cells=8"
    preset, first = "experiment=names_round_trip", tmp_path / "first"
    assert preset in koja("train", preset, "data=stage1", *common[:3], f"run_dir={first}").stdout
    koja("train", preset, *common, f"stage1.run={first}", f"run_dir={tmp_path / 'preset'}")
    mixed = koja("train", *common, f"stage1.run={first}", f"run_dir={tmp_path / 'mixed'}")
    assert "relatives may get different surnames" in mixed.stderr
    assert "only follow a name's usual sex" in mixed.stderr
    for run in ("preset", "mixed"):
        assert not load(tmp_path / run).knows_sex
        assert re.fullmatch("[ぁ-ゖ ]+", load(tmp_path / run).translate("김미나", 25))


@pytest.mark.parametrize("override", ["data.coupling=null", "model._target_=koja.recipes.names.stage2.DiffuserModule"])
def test_half_of_one_method_with_half_of_the_other_is_refused_before_training(override, run):
    assert "experiment=names_round_trip" in koja(*TINY, override, f"run_dir={run}", code=2).stderr
    assert not (run / "metrics.jsonl").exists()

"""Both models, from a treebank to CoNLL-U."""

import gzip
import json
import re
import shutil
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support import koja, metrics, summary
from support.treebanks import AWKWARD, chain, conllu, format_and_tree_errors, official_scores, read

import koja as library
from koja.errors import InputError
from koja.recipes.ud.scores import MEASURES


@pytest.fixture(scope="module", params=["ud_biaffine", "ud_fast", "ud_embeds"])
def parser(request, trained):
    return library.load(trained(request.param))


def test_validation_parses_and_logs_trees(ud_run):
    assert summary(ud_run)["main_metric"] == {"name": "val/LAS", "higher_is_better": True}
    assert metrics(ud_run)[-1]["val/UAS"] >= metrics(ud_run)[-1]["val/LAS"] > 60
    assert "/root→0" in (ud_run / "train.log").read_text()


def test_evaluate_agrees_with_the_official_scorer_on_what_parse_prints(ud_run, treebank, tmp_path):
    gold = treebank / "xx-ud-test.conllu"
    (tmp_path / "text.txt").write_text("\n".join(sentence.text for sentence in read(gold.read_text())))
    measures = json.loads(koja("evaluate", ud_run, "--json").stdout)
    assert (measures["split"], measures["sentences"]) == (gold.name, 10)
    for name, arguments in (("from raw text", [tmp_path / "text.txt"]), ("from gold words", [gold, "--conllu"])):
        parsed = koja("parse", ud_run, *arguments).stdout
        assert not format_and_tree_errors(parsed)
        official = official_scores(gold.read_text(), parsed)
        assert measures[name] == pytest.approx({measure: official[measure] for measure in MEASURES})
    assert measures["from gold words"]["Words"] == 100 > measures["from raw text"]["Words"]


def test_labels_unseen_in_training_are_errors(ud_run, tmp_path):
    (tmp_path / "new.conllu").write_text(
        conllu("1 猫 INTJ 2 vocative + 猫 Voice=Pass\n2 が NUM 0 orphan _ が Case=Voc")
    )
    scores = json.loads(koja("evaluate", ud_run, "--data", tmp_path / "new.conllu", "--json").stdout)["from gold words"]
    assert (scores["Words"], scores["UPOS"], scores["UFeats"], scores["LAS"]) == (100, 0, 0, 0)


letters = st.sampled_from(" \t\u3000\xa0\u2028猫がはa#_|.\u0301\u200d\0") | st.characters(
    codec="utf-8", exclude_characters="\r\n\ufeff"
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.text(letters, min_size=1, max_size=20).filter(str.strip))
@example("<|endoftext|> # text = _")
@example("  Río\u3000Grande  al\tRío  Grande ")
def test_any_line_gives_valid_conllu_with_every_character(parser, line):
    parsed = str(parser.parse(line))
    assert not format_and_tree_errors(parsed)
    assert read(parsed)[0].original == unicodedata.normalize("NFC", line)


@pytest.mark.parametrize("line", ["猫が寝ない。" * 350, "나는  책을 읽는다 " * 210, "x" * 2500], ids=["ja", "ko", "x"])
def test_a_line_over_every_limit_is_still_one_tree(parser, line):
    parsed = str(parser.parse(line))
    assert not format_and_tree_errors(parsed)
    assert [sentence.original for sentence in read(parsed)] == [line]


def test_given_words_are_kept_however_many_or_long(parser):
    given = [*read(AWKWARD + chain(130)), ["x" * 3000, "猫", "New York"]]
    parsed = parser.parse_words(given)
    assert not format_and_tree_errors(str(parsed))
    assert [[word.form for word in sentence.words] for sentence in parsed] == [
        *([word.form for word in sentence.words] for sentence in given[:-1]),
        given[-1],
    ]
    assert parsed[0].comments == ("# sent_id = awkward-1",)


def test_lines_are_parsed_alike_alone_and_together(parser):
    lines = ["私は本を読む。", "", "개가 공원에서 뛰었다.", "猫"]
    assert (
        parser.parse("\r\n".join(lines)) == parser.parse(lines) == [own for line in lines for own in parser.parse(line)]
    )
    assert len(parser.parse(lines)) == 3
    assert parser.parse("\ufeff猫") == parser.parse("猫")
    with pytest.raises(InputError, match="parse_words"):
        parser.parse([["猫", "が"]])


def test_standard_input_is_answered_as_it_arrives_by_the_model_folder_alone(trained, tmp_path):
    model = shutil.copytree(trained("ud_biaffine") / "model", tmp_path / "model")
    script = "import sys, koja.cli; sys.exit(koja.cli.main() or 'pytorch_lightning' in sys.modules)"
    environment = {"KOJA_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "ascii"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([sys.executable, "-c", script, "parse", model], env=environment, **pipes) as process:
        for number, line in enumerate(["猫が寝ない。", "私は本を読む。"], 1):
            print(line, file=process.stdin, flush=True)
            answer = list(iter(process.stdout.readline, "\n"))
            assert answer[:2] == [f"# sent_id = {number}\n", f"# text = {line}\n"]
    assert process.returncode == 0


def test_text_files_as_people_save_them(trained, tmp_path):
    def parsed(content, *flags, **options):
        (tmp_path / "text").write_bytes(content)
        return koja("parse", trained("ud_biaffine"), tmp_path / "text", *flags, **options)

    text = "猫が寝ない。\n犬が走った。\n"
    clean = parsed(text.encode()).stdout
    assert (
        parsed(gzip.compress(unicodedata.normalize("NFD", text).replace("\n", "\r\n").encode("utf-16"))).stdout == clean
    )
    assert parsed(text.encode("cp932"), "--encoding", "cp932").stdout == clean
    refused = parsed(text.encode() + text.encode("cp932"), code=2)
    assert (refused.stdout, "line 3" in refused.stderr, "--encoding=cp932" in refused.stderr) == (clean, True, True)
    partly = parsed(("1\tbroken\n\n" + conllu("1 猫\n2 が")).encode(), "--conllu", code=2)
    assert ("line 1: not 10" in partly.stderr, len(read(partly.stdout))) == (True, 1)


def test_given_sentences_keep_their_last_space_note_and_get_ids_of_their_own(trained, tmp_path):
    unnamed = "1\t猫" + "\t_" * 7 + "\tSpaceAfter=No\n\n"
    (tmp_path / "a.conllu").write_text(f"{unnamed}# sent_id = 1\n{unnamed}")
    parsed = koja("parse", trained("ud_biaffine"), tmp_path / "a.conllu", "--conllu").stdout
    assert not format_and_tree_errors(parsed)
    assert parsed.count("\tSpaceAfter=No\n\n") == 2


def test_other_data_is_scored_even_if_its_training_split_is_broken(trained, treebank, tmp_path):
    folder = shutil.copytree(treebank, tmp_path / "other")
    (folder / "xx-ud-train.conllu").write_text("1\tbroken\n")
    assert json.loads(koja("evaluate", trained("ud_biaffine"), "--data", folder, "--json").stdout)["sentences"] == 10


def test_wrong_pairs_are_refused(names_run, run):
    assert "needs a run of data=ud" in koja("parse", names_run, __file__, code=2).stderr
    assert "Did you mean model=ud_biaffine?" in koja("train", "data=ud", "model=diffuser", code=2).stderr
    missing = koja("train", "experiment=ud_tiny", "model.backbone=./nowhere", f"run_dir={run}", code=2)
    assert "nowhere is not a folder with a config.json" in missing.stderr


@settings(derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck))
@given(st.text(st.sampled_from("\n\n\r。.") | letters, min_size=1, max_size=40).filter(str.strip))
def test_any_running_text_gives_valid_conllu_with_every_character(parser, text):
    document = parser.parse(text, split_sentences=True)
    assert not format_and_tree_errors(str(document))
    assert written(str(document)) == unicodedata.normalize("NFC", text)


def written(parsed):
    """Rebuild a running text by the usual rule: a token is followed by a space unless its MISC says otherwise."""
    text = ""
    for sentence, block in zip(read(parsed), parsed.split("\n\n"), strict=False):
        words = len(sentence.tokens[-1].words)
        line = block.split("\n")[-1 - words * (words > 1)]
        text += sentence.original + ("" if re.search("Spaces?After", line.rpartition("\t")[2]) else " ")
    return text


def test_running_text_is_split_on_the_command_line_and_scored_by_evaluate(trained, treebank, tmp_path):
    run, gold = trained("ud_fast"), treebank / "xx-ud-train.conllu"
    texts = [sentence.text for sentence in read(gold.read_text())]
    (tmp_path / "text.txt").write_text(text := "".join(texts[:6]) + "\n\n" + " ".join(texts[6:]) + "\n")
    parsed = koja("parse", run, tmp_path / "text.txt", "--split-sentences").stdout
    assert (written(parsed), official_scores(gold.read_text(), parsed)["Sentences"]) == (text, 100)
    assert json.loads(koja("evaluate", run, "--data", gold, "--json").stdout)["from running text"]["Sentences"] == 100


def test_a_model_from_before_the_splitter_says_what_to_do(trained, tmp_path):
    blueprint = shutil.copytree(trained("ud_fast") / "model", tmp_path / "model") / "model.json"
    del (stored := json.loads(blueprint.read_text()))["spec"]["splitter"]
    blueprint.write_text(json.dumps(stored))
    with pytest.raises(InputError, match="Train it again"):
        library.load(blueprint.parent).parse("猫。", split_sentences=True)

"""Each refusal comes under a cap on memory that reading the input would exceed, and a cap on time."""

import gzip
import inspect
import os
import re
import struct
import tarfile
import zipfile
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT, limits
from support.pictures import encoded, noise

from koja.config import overrides
from koja.readers import delimited, folders, json_text, parquet, text_files, unpacking, workbook
from koja.recipes.images import decoding, sources
from koja.recipes.images.data import Images
from koja.recipes.names.cleaning import MAX_PEOPLE
from koja.recipes.speech import audio, tf_examples
from koja.recipes.speech.data import Speech
from koja.recipes.ud import conllu
from koja.runs.folder import MAX_CONFIG_BYTES
from koja.shards import formats
from koja.testing import Process

pytestmark = pytest.mark.slow
MIB, GIB = 2**20, 2**30
EXPANDS = "unpacks to over 500 times its size"
RECORD = b"\x04\0\0\0\0\0\0\0\x0a\x02\x0a\0"


def outcome(reader, given, spare_megabytes=100):
    env = {"ARROW_DEFAULT_MEMORY_POOL": "system"}
    with Process([reader, given, spare_megabytes], main=limits.read_under_caps, env=env) as process:
        result = process.wait(120)
    assert result.code == 0, result.stderr
    return result.stdout


def sparse(path, opening, size):
    path.write_bytes(opening)
    os.truncate(path, size)
    return path


def bomb(path, opening, repeated, size=GIB // 2):
    path.write_bytes(gzip.compress(opening) + gzip.compress(repeated * (MIB // len(repeated))) * (size // MIB))
    return path


def tar_header(name, size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo(name)
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def wav_header(channels, rate, size):
    form = struct.pack("<IHHIIHH", 16, 1, channels, rate, 2 * channels * rate, 2 * channels, 16)
    return b"RIFF" + struct.pack("<I", size - 8) + b"WAVEfmt " + form + b"data" + struct.pack("<I", size - 44)


@pytest.mark.parametrize(
    ("reader", "name", "opening", "repeated", "spare_megabytes", "message"),
    [
        ("table", "a.csv", b"text\n", b"a\n", 100, EXPANDS),
        ("text_lines", "a.txt", b"", b"a" * (MIB - 1) + b"\n", 100, EXPANDS),
        ("recordings", "a.tfrecord", RECORD, b"\0", 100, EXPANDS),
        ("pictures", "a.tgz", tar_header("a.png", 4 * GIB), b"\0", 100, EXPANDS),
        ("pictures", "b.tgz", tar_header("a.png", 0), b"\0", 100, EXPANDS),
        ("pictures", "c.tgz", tar_header("a", GIB, tarfile.GNUTYPE_LONGNAME), b"a", 100, "header is .* over 16 MiB"),
        ("sentences", "a.conllu", b"", b"a", 100, "line 1: a line may have at most 1,048,576"),
        ("texts", "a.jsonl", b'{"text": "a"}\n{"text": "', b"a", 100, "line 2: a line may have at most 67,108,864"),
        ("texts", "a.txt", b"", b" " * 1023 + b"\n", 200, "a text may have at most 67,108,864"),
        ("texts", "a.csv", b'id,text\n1,"', b"\n", 200, "line 2: .* 1,048,576 cells or lines. Perhaps a quote"),
        ("texts", "b.csv", b'id,text\n1,"', b"a" * 1023 + b"\n", 500, "line 2: a row may have at most 67,108,864"),
        ("texts", "a.json", b'["a", ', b"[", 100, "item 2: lists and objects are nested over 200 deep"),
        ("texts", "b.json", b'["a", "', b"a", 400, "item 2: a record has over 67,108,864"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_half_a_gigabyte_of_gzip(tmp_path, reader, name, opening, repeated, spare_megabytes, message):
    assert re.search(f"{name}.*{message}", outcome(reader, bomb(tmp_path / name, opening, repeated), spare_megabytes))


@pytest.mark.parametrize(
    ("reader", "name", "opening", "message"),
    [
        ("table", "a.csv", b"text\n", "more than 1 GiB of text"),
        ("recordings", "long", RECORD + struct.pack("<Q", GIB), "record 1: its length is damaged or over 256 MiB"),
        ("recordings", "zeros", RECORD, "record 1: its length is damaged"),
        ("config", "config.yaml", b"a: ", "larger than 1,048,576 bytes"),
    ],
    ids=["text", "record", "zeros", "config"],
)
def test_a_file_of_gigabytes(tmp_path, reader, name, opening, message):
    assert re.search(f"{name}.*{message}", outcome(reader, sparse(tmp_path / name, opening, 2 * GIB)))


@pytest.mark.parametrize("reader", ["table", "texts"])
def test_a_row_of_millions_of_cells(tmp_path, reader):
    assert "1,048,576 cells" in outcome(reader, bomb(tmp_path / "a.csv", b"id,text\n1,", b"ab,", 8 * MIB))


def test_a_treebank_is_never_held_whole(tmp_path):
    path = bomb(tmp_path / "a.conllu", b"", b"# " + b"a" * 1020 + b"\n\n", 100 * MIB)
    assert outcome("treebank", path, 30).strip() == "0"


def test_a_sentence_that_never_ends(tmp_path):
    path = bomb(tmp_path / "a.conllu", b"", b"1\t" + b"a" * 125 + b"\n", 64 * MIB)
    assert "line 1: over 100,000 lines" in outcome("sentences", path, 50)


@pytest.mark.parametrize(
    ("reader", "rows", "groups", "message"),
    [
        ("table", lambda: pa.nulls(2**22), 65, "over 268,435,456 rows"),
        ("table", lambda: pa.DictionaryArray.from_arrays([0] * 3000, ["a" * MIB]), 1, "over 2 GiB in the column text"),
        ("texts", lambda: pa.array(["a" * 32 * MIB]), 9, EXPANDS),
    ],
    ids=["rows", "repeats", "pages"],
)
def test_a_small_parquet_file_that_stands_for_a_huge_table(tmp_path, reader, rows, groups, message):
    table = pa.table({"text": rows()})
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema, compression="zstd", write_statistics=False) as writer:
        for _ in range(groups):
            writer.write_table(table)
    assert message in outcome(reader, tmp_path / "a.parquet")


def test_a_day_of_audio_and_hundreds_of_channels(tmp_path):
    sparse(tmp_path / "a.wav", wav_header(1, 16_000, 3 * GIB // 2), 3 * GIB // 2)
    (tmp_path / "list.csv").write_text("path,text\na.wav,a\n")
    assert "over data.max_seconds: 1" in outcome("recordings", tmp_path / "list.csv", 300)
    assert (
        outcome("first_block", sparse(tmp_path / "b.wav", wav_header(512, 48_000, GIB), GIB), 400) == "32768 samples\n"
    )


def test_a_picture_of_too_many_bytes_or_pixels(tmp_path):
    sparse(tmp_path / "a.png", b"", GIB)
    assert sources.TOO_LARGE_FILE in outcome("pictures", tmp_path)
    small, header = encoded(noise(0)), b"IHDR" + struct.pack(">II5B", 12_000, 12_000, 8, 2, 0, 0, 0)
    (tmp_path / "b.png").write_bytes(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])
    assert decoding.TOO_MANY_PIXELS in outcome("pixels", tmp_path / "b.png")


@pytest.mark.parametrize(
    ("method", "size", "claimed", "message"),
    [
        (zipfile.ZIP_DEFLATED, 1, 500 * MIB, EXPANDS),
        (zipfile.ZIP_DEFLATED, 50 * MIB, 0, sources.UNREADABLE),
        (zipfile.ZIP_BZIP2, 50 * MIB, 100, sources.UNREADABLE),
    ],
    ids=["large", "called empty", "called small"],
)
def test_a_zip_whose_files_are_huge_whatever_it_says(tmp_path, method, size, claimed, message):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        archive.writestr("a.png", bytes(size))
        archive.getinfo("a.png").file_size = claimed
    assert message in outcome("pictures", tmp_path / "a.zip", 30)


def test_folders_without_end(tmp_path):
    tmp_path.joinpath("deep", *"a" * 101).mkdir(parents=True)
    assert "nested over 100 deep" in outcome("pictures", tmp_path / "deep")
    for level in range(20):
        (tmp_path / f"{level}").mkdir()
        for name in "ab":
            (tmp_path / f"{level}" / name).symlink_to(tmp_path / f"{level + 1}")
    assert "in over 1,000 ways" in outcome("pictures", tmp_path / "0")


@pytest.mark.parametrize(
    ("value", "message"),
    [("[" * 5000, "nested over 20 deep"), ("shuffle(range(10000000000))", "from 1 to 10,000 values")],
    ids=["nesting", "values"],
)
def test_a_value_on_the_command_line(value, message):
    assert message in outcome("override", f"model.lr={value}")


def test_the_page_states_the_limits_of_the_code():
    def default(cls, name):
        return inspect.signature(cls).parameters[name].default

    table = (ROOT / "docs" / "input.md").read_text().partition("## Limits")[2]
    units = {"": 1, " MiB": MIB, " GiB": GIB}
    stated = {
        what: [int(digits.replace(",", "")) * units[unit] for digits, unit in re.findall(r"(\d[\d,]*)( [MG]iB|)", most)]
        for what, most in re.findall(r"^\| (.+?) \| ([^|]*\d[^|]*) \|", table, re.MULTILINE)
    }
    assert stated == {
        "A table, manifest or treebank": [text_files.MAX_TEXT_BYTES],
        "A packed file, archive, workbook, Parquet or Arrow file": [
            unpacking.FREELY_UNPACKED_BYTES,
            unpacking.MAX_EXPANSION,
        ],
        "A row, JSON record or text": [text_files.MAX_RECORD_CHARACTERS],
        "A row of CSV": [delimited.MAX_CELLS],
        "A name table with counts": [MAX_PEOPLE],
        "A sheet of a workbook": [workbook.MAX_SHEET_ROWS],
        "A header": [delimited.MAX_HEADER_CHARACTERS, delimited.MAX_ROWS_ABOVE_HEADER],
        "JSON": [json_text.MAX_JSON_DEPTH],
        "A Parquet table of names or clips": [parquet.MAX_PARQUET_ROWS, parquet.MAX_COLUMN_BYTES],
        "A line for `koja parse`, except with `--split-sentences`": [text_files.MAX_LINE_CHARACTERS],
        "A line of JSON Lines in a [shard](shards.md)": [formats.MAX_LINE_BYTES],
        "A CoNLL-U sentence": [conllu.MAX_SENTENCE_LINES],
        "A clip for training": [default(Speech, "max_seconds"), audio.MIN_RATE, audio.MAX_RATE],
        "A tf.Example record": [tf_examples.MAX_RECORD_BYTES],
        "A picture": [sources.MAX_FILE_BYTES, default(Images, "max_pixels"), decoding.HIGHEST_MAX_PIXELS],
        "A header in a tar": [sources.MAX_TAR_HEADER_BYTES],
        "Folders": [folders.MAX_FOLDER_DEPTH, folders.MAX_WAYS_TO_A_FOLDER],
        "A value on the command line": [overrides.MAX_NESTING, overrides.MAX_VALUES],
        "A run's `config.yaml`": [MAX_CONFIG_BYTES],
    }

import itertools

import pytest


@pytest.fixture
def rows():
    """Made-up tables in which every name occurs twice, at two ages."""
    korean = ["".join(name) for name in itertools.product("김이박최", "민서영정지", "준수희호")]
    japanese = [
        f"{a} {b}{c}" for a, b, c in itertools.product(["さとう", "すずき", "いとう"], "まゆあみり", "こきなお")
    ]
    return {
        language: [(name, 20 + (place * 7 + again * 13) % 40) for again in (0, 1) for place, name in enumerate(names)]
        for language, names in (("ko", korean), ("ja", japanese))
    }


@pytest.fixture
def write_tables(tmp_path):
    def write(rows, name="tables", encodings=("utf-8", "utf-8")):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        for file, language, column, encoding in zip("ba", rows, ("name", "hiragana"), encodings, strict=True):
            lines = [f"{column},age", *(f"{name},{age}" for name, age in rows[language])]
            (folder / f"{file}.csv").write_text("\n".join(lines) + "\n", encoding=encoding)
        return folder

    return write

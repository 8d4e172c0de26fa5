"""Files as users have them are read as they were meant, or refused with the cause."""

import os
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from scoring import COLUMNS, assert_close, classifier, model, pictures, read, run, scored, variant
from scoring import words as text_model
from sourcing import picture

from dropserve import InputError
from dropserve.offline.evaluate import evaluate
from dropserve.offline.read import csv_rows, lines
from dropserve.offline.read.arrow_values import numbers
from dropserve.offline.score import score


def table(separator, *rows):
    return "".join(
        separator.join(row.split()) + "\n" for row in (f"{' '.join(COLUMNS)} own", *rows)
    )


def assert_read(rows, x):
    assert_close([row["output"] for row in rows], model(classifier()).predict(x)["output"])


PLAIN = ["1 2 3 4 a"] * 60


@pytest.mark.parametrize(
    ("separator", "rows"),
    [
        ("\t", ["1.250 2 3 4 0,5"]),
        ("\t", ["1.250 2 3 4 a", "950 2 3 4 a", "12.000 2 3 4 a"]),
        ("\t", ["1.250 2 3 4 a", *PLAIN, "1 0,5 3 4 a"]),
        ("|", ["1.250 2.5 3 4 a", "1 0,5 3 4 a"]),
        (";", ["1.250 2 3 4 05.01"]),
        (";", ["1,250 2 3 4 1,2"]),
    ],
)
@pytest.mark.parametrize("out", ["out.csv", "out.jsonl"])
def test_a_number_that_may_be_a_thousand_is_refused(tmp_path, separator, rows, out):
    with pytest.raises(
        InputError, match=r"row 1 .*'age' holds '1.250'.*(thousands|is a comma).*--decimal"
    ):
        scored(tmp_path, "in.csv", table(separator, *rows), out=out)


@pytest.mark.parametrize("separator", ";\t")
@pytest.mark.parametrize("mark", ".,")
def test_the_decimal_mark_may_first_show_on_any_row(tmp_path, monkeypatch, separator, mark):
    monkeypatch.setattr(csv_rows, "CHUNK_CHARACTERS", 200)
    rows = f"1{mark}250 2 3 4 05.01", *PLAIN, f"1 0{mark}5 3 4 1,2"
    found = scored(tmp_path, "in.csv", table(separator, *rows), columns=["age..pulse"])
    assert_read([found[0], found[-1]], [[1.25, 2, 3, 4], [1, 0.5, 3, 4]])


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl", "out.parquet"])
@pytest.mark.parametrize("codes", [["250.00", "250.0", "250", "12E3"], ["-0", "7"]])
def test_a_column_that_is_only_carried_stays_as_it_was_written(tmp_path, out, codes):
    rows = scored(tmp_path, "in.csv", table(",", *(f"1 2 3 4 {code}" for code in codes)), out=out)
    assert [row["own"] for row in rows] == codes


def test_a_text_that_looks_like_a_number_reaches_the_model_as_written(tmp_path):
    rows = scored(tmp_path, "in.csv", "text\n1.50\n12E3\n", text_model())
    expected = [model(text_model()).predict(text)["output"][0] for text in ("1.50", "12E3")]
    assert_close([row["output"] for row in rows], expected)


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16"])
@pytest.mark.parametrize("name", ["in.tsv", "in.jsonl"])
def test_another_encoding_is_read_once_it_is_named(tmp_path, capsys, encoding, name):
    record = '{"age": 1, "height": 2, "weight": 3, "pulse": 4, "own": "café€"}'
    text = table("\t", "1 2 3 4 café€") if name == "in.tsv" else record
    (tmp_path / name).write_text(text, encoding)
    command = "score", classifier(), tmp_path / name, "-o", tmp_path / "out.jsonl"
    assert run(*command) == run(*command, "--encoding", "klingon") == 1
    assert f"--encoding {encoding}" in capsys.readouterr().err
    assert run(*command, "--encoding", encoding) == 0
    assert read(tmp_path / "out.jsonl")[0]["own"] == "café€"
    assert_read(read(tmp_path / "out.jsonl"), [[1, 2, 3, 4]])


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 99)
    with pytest.raises(InputError, match="a line of 99 characters"):
        scored(tmp_path, "in.csv", table(",", "1 2 3 4 " + "a" * 99))


def test_a_files_name_need_not_be_utf8(tmp_path):
    image = tmp_path / os.fsdecode(b"donn\xe9es/cat/caf\xe9.png")
    image.parent.mkdir(parents=True)
    picture(9, 9).save(image)
    image.with_suffix(".txt").touch()
    score(pictures(), image.parents[1], tmp_path / "out.jsonl")
    [row] = read(tmp_path / "out.jsonl")
    assert row["path"] == r"cat/caf\xe9.png"
    assert_close(row["whole"], model(pictures()).predict(image)["whole"][0])
    assert evaluate(pictures(), image.parents[1], tmp_path, head="whole")["data"] == r"donn\xe9es"


def test_links_are_followed_but_no_folder_is_read_twice(tmp_path):
    for folder in "images/cat", "store", "unrelated":
        (tmp_path / folder).mkdir(parents=True)
        picture(9, 9).save(tmp_path / folder / "a.png")
    links = {"again": "cat", "cat/loop": "..", "up": "..", "dog": "../store", "self": "self"}
    for name, target in links.items():
        (tmp_path / "images" / name).symlink_to(target)
    summary = score(pictures(), tmp_path / "images", tmp_path / "out.csv")
    assert [row["path"] for row in read(tmp_path / "out.csv")] == ["cat/a.png", "dog/a.png"]
    assert "3, such as again" in summary.notes[-1]


def takes_gaps():
    def change(manifest):
        return {"inputs": (manifest.inputs[0].model_copy(update={"finite": False}),)}

    return variant(classifier(), "lenient", change)


@pytest.mark.parametrize("cell", ["", "NA", "n/a", "#N/A", "<NA>", "NULL", "None", "nan"])
def test_a_missing_value_has_many_spellings(cell):
    found = numbers(pa.table({"x": ["1.5", cell]}), "x", ".", finite=False)
    np.testing.assert_array_equal(found, [1.5, np.nan])


def test_null_is_a_missing_value_where_the_bundle_takes_those():
    row, gaps = [1, None, 3.5, 4], model(takes_gaps())
    record = dict(zip(COLUMNS, row, strict=True))
    for inputs in [row], [record], record:
        np.testing.assert_array_equal(gaps.prepare(inputs)["input"], [[1, np.nan, 3.5, 4]])
        with pytest.raises(InputError, match="nulls"):
            model(classifier()).prepare(inputs)
    for other in "1", {}, 10**400:
        with pytest.raises(InputError):
            gaps.prepare([[1, None, other, 4]])


@pytest.mark.parametrize(
    ("separator", "cells", "decimal", "ages"),
    [
        ("\t", ["1.250", "950.000"], None, [1.25, 950]),
        (";", ["1,5", "2"], None, [1.5, 2]),
        ("\t", ["1.250", "950", "1.012.000,5"], ",", [1250, 950, 1012000.5]),
        ("\t", ["1.250", "950", "1,012"], ".", [1.25, 950, 1012]),
        (",", ['"1,5"', "2"], ",", [1.5, 2]),
    ],
)
def test_numbers_are_read_and_written_by_their_mark(tmp_path, separator, cells, decimal, ages):
    text = table(separator, *(f"{cell} 2 3 4 a" for cell in cells))
    rows = scored(tmp_path, "in.csv", text, decimal=decimal)
    assert [row["age"] for row in rows] == ages
    assert_read(rows, [[age, 2, 3, 4] for age in ages])


def test_a_quoted_decimal_comma_is_offered_the_option(tmp_path, capsys):
    (tmp_path / "in.csv").write_text(table(",", '"1,5" 2 3 4 a'))
    command = "score", classifier(), tmp_path / "in.csv", "-o", tmp_path / "out.csv"
    assert run(*command) == 1
    assert "--decimal ," in capsys.readouterr().err
    assert run(*command, "--decimal", ".") == run(*command, "--decimal", ";") == 1
    assert run(*command, "--decimal", ",") == 0


def test_a_header_in_decomposed_unicode_matches(tmp_path):
    text = unicodedata.normalize("NFD", "größe,b,c,d\n1,2,3,4\n")
    assert_read(scored(tmp_path, "in.csv", text, columns=["größe", *"bcd"]), [[1, 2, 3, 4]])

"""`dropserve score`: every format in and out, matched by name, with no row lost."""

import gzip
import json
import signal
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scoring import (
    CLASSES,
    COLUMNS,
    assert_close,
    classifier,
    features,
    heads,
    model,
    pictures,
    read,
    run,
    scored,
    variant,
    words,
)
from sourcing import picture

from dropserve import DropserveError, InputError
from dropserve.cli.local_server import COMMAND
from dropserve.offline.read import jsonl_files
from dropserve.offline.score import score

X = features(50)
RECORDS = [
    {"id": f"{k:03}", **dict(reversed(list(zip(COLUMNS, map(float, map(str, row)), strict=True))))}
    for k, row in enumerate(X)
]
CSV = "\n".join([",".join(RECORDS[0]), *(",".join(map(str, r.values())) for r in RECORDS), ""])


def lines_of(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def assert_predicted(rows, x=X):
    assert_close([row["output"] for row in rows], model(classifier()).predict(x)["output"])


SAVERS = {
    "in.csv": lambda path: path.write_text(CSV),
    "in.csv.gz": lambda path: path.write_bytes(gzip.compress(CSV.encode())),
    "in.jsonl": lambda path: path.write_text(lines_of(RECORDS)),
    "in.parquet": lambda path: pq.write_table(pa.Table.from_pylist(RECORDS), path, 7),
    "lists.jsonl": lambda path: path.write_text(lines_of({"input": x} for x in X.tolist())),
    "lists.parquet": lambda path: pq.write_table(pa.table({"input": X.tolist()}), path),
    "in.npy": lambda path: np.save(path, X),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(X, ">f8")),
    "unnamed.npz": lambda path: np.savez_compressed(path, np.asfortranarray(X), label=X[:, 0]),
    "columns.npz": lambda path: np.savez(path, **dict(zip(COLUMNS, X.T, strict=True))),
    "records.npy": lambda path: np.save(path, np.rec.fromarrays(X.T[::-1], names=COLUMNS[::-1])),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_gives_the_models_answers_in_order(tmp_path, name):
    SAVERS[name](tmp_path / name)
    out = tmp_path / "out.npz"
    assert run("score", classifier(), tmp_path / name, "-o", out, "--batch-size", 16) == 0
    with np.load(out) as result:
        assert result.files == ["output"]
        assert_close(result["output"], model(classifier()).predict(X)["output"])


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet", "out.csv"])
def test_results_stand_beside_the_inputs_own_columns(tmp_path, out):
    rows = scored(tmp_path, "in.csv", CSV, out=out, samples=16, seed=3, batch_size=7)
    assert list(rows[0])[:5] == list(RECORDS[0])
    assert [row["id"] for row in rows] == [record["id"] for record in RECORDS]
    assert [row["age"] for row in rows] == [type(rows[0]["age"])(r["age"]) for r in RECORDS]
    assert isinstance(rows[0]["age"], str if out == "out.csv" else float)

    def column(name):
        return [row.get(name) or [row[f"{name}.{label}"] for label in CLASSES] for row in rows]

    logits = model(classifier()).predict(X)["output"]
    estimate = model(classifier()).uncertainty(X, 16, 3)["output"]
    assert_close(column("output"), logits)
    assert column("output.label") == [CLASSES[k] for k in logits.argmax(1)]
    for field in ("mean", "variance", "mc_error", "entropy", "mutual_information"):
        assert_close(column(f"output.{field}"), getattr(estimate, field))


def test_an_npz_has_an_array_for_each_output_and_field(tmp_path):
    np.save(tmp_path / "in.npy", X)
    score(heads(), tmp_path / "in.npy", tmp_path / "out.npz", samples=8, fields=["variance"])
    expected = model(heads()).predict(X)
    expected |= {f"{n}.variance": e.variance for n, e in model(heads()).uncertainty(X, 8).items()}
    with np.load(tmp_path / "out.npz") as result:
        assert set(result.files) == set(expected)
        for name, array in expected.items():
            assert (result[name].shape, result[name].dtype) == (array.shape, array.dtype)
            assert_close(result[name], array)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace(",", "\t"),
        CSV.replace(",", ", "),
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace("age", "AGE ").replace("pulse", "Pulse"),
        'Patients, "2024\n\n' + CSV,
        CSV.replace("\n007", "\n\n,,,,\n  \n007") + "\n\n",
        CSV.replace("\n", ",,\n"),
    ],
    ids=["windows", "tabs", "spaces", "decimal-comma", "case", "title", "empty-rows", "trailing"],
)
def test_a_csv_as_people_save_it_gives_the_clean_files_result(tmp_path, content):
    assert_predicted(scored(tmp_path, "in.csv", content))


@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
def test_a_point_that_may_mark_thousands_is_refused_until_the_file_tells(tmp_path, out):
    table = "age;height;weight;pulse\n41;170;1.672;{}\n"
    for pulse, cause in ("60", "may mark thousands"), ("60,5", "decimal mark is a comma"):
        with pytest.raises(InputError, match=f"'weight' holds '1.672'.*{cause}"):
            scored(tmp_path, "in.csv", table.format(pulse), out=out)
    for proof, pulse in ("0.500", 0.5), ("+1.5", 1.5), ("\N{MINUS SIGN}2.25", -2.25), ("5.", 5):
        assert_predicted(scored(tmp_path, "in.csv", table.format(proof)), [[41, 170, 1.672, pulse]])


def test_ids_that_pandas_saves_as_a_range_are_kept(tmp_path):
    frame = pd.DataFrame(X, pd.RangeIndex(101, 201, 2, name="customer"), COLUMNS)
    rows = scored(tmp_path, "in.parquet", frame.to_parquet(), out="out.parquet", batch_size=7)
    assert [row["customer"] for row in rows] == list(frame.index)


def test_a_table_that_cannot_be_matched_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"lacks the model's columns: 'height'\. It has: 'id'"):
        scored(tmp_path, "in.csv", CSV.replace("height", "size"))
    with pytest.raises(InputError, match="two columns named 'age'"):
        scored(tmp_path, "in.csv", CSV.replace("id", "age"))
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_columns_are_never_taken_by_position_unless_the_user_says_so(tmp_path):
    nameless = variant(classifier(), "nameless", lambda _: {"columns": None})
    body = "\n".join(",".join(map(str, row)) for row in X)
    with pytest.raises(InputError, match="--columns"):
        scored(tmp_path, "in.csv", f"a,b,c,d\n{body}", nameless)
    assert_predicted(scored(tmp_path, "in.csv", f"a,b,c,d\n{body}", nameless, columns=["a..d"]))
    header = "input_3,input_2,input_1,input_0"
    assert_predicted(scored(tmp_path, "in.csv", f"{header}\n{body}", nameless), X[:, ::-1])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("x,1,2,tall,4", "'height' holds 'tall', which is not a number"),
        ("x,1,2,,4", "'height' is empty"),
        ('x,1,2,"1,234",4', "'height' holds '1,234'"),
        ("x,1,2,1e60,4", "float32 cannot represent"),
        ("x,1,2,3", "it has 4 cells, and the header 5"),
        ('x,1,2,3,"4', "unexpected end of data"),
    ],
)
def test_a_bad_row_is_named_and_the_earlier_result_is_kept(tmp_path, capsys, row, message):
    (tmp_path / "in.csv").write_text(CSV.replace("\n020", f"\n\n{row}\n020"))
    (tmp_path / "out.csv").write_text("earlier")
    assert run("score", classifier(), tmp_path / "in.csv", "-o", tmp_path / "out.csv") == 1
    error = capsys.readouterr().err
    assert "row 21 (line 23)" in error
    assert message in error
    assert (tmp_path / "out.csv").read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("value", ['"tall"', "null", "[1]", "{}", "NaN", "1 2"])
def test_a_bad_json_line_is_named(tmp_path, value):
    bad = f'{{"age": 1, "height": {value}, "weight": 1, "pulse": 1}}\n'
    with pytest.raises(InputError, match=r"row 51 \(line 51\)"):
        scored(tmp_path, "in.jsonl", lines_of(RECORDS) + bad)


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl", "out.parquet", "out.npz"])
def test_keep_going_marks_bad_rows_in_their_places(tmp_path, capsys, out):
    x, bad = X.copy(), [0, 1, 2, 3, 17, 44, 45, 46, 47]
    x[bad, 2] = np.nan
    np.save(tmp_path / "in.npy", x)
    arguments = "-o", tmp_path / out, "--keep-going", "--batch-size", 4
    assert run("score", classifier(), tmp_path / "in.npy", *arguments) == 3
    assert "row 18:" in capsys.readouterr().err
    if out == "out.npz":
        errors, firsts = np.load(tmp_path / out)["error"], np.load(tmp_path / out)["output"][:, 0]
    else:
        rows = read(tmp_path / out)
        errors = [row["error"] for row in rows]
        firsts = [row.get("output.cat") or (row.get("output") or [np.nan])[0] for row in rows]
    assert [k for k, error in enumerate(errors) if error] == bad
    expected = model(classifier()).predict(X)["output"][:, 0]
    expected[bad] = np.nan
    assert_close(firsts, expected)


def test_keep_going_stops_where_no_row_is_good(tmp_path):
    np.save(tmp_path / "in.npy", X[:, :3])
    with pytest.raises(InputError, match="None of the first 50 rows"):
        score(classifier(), tmp_path / "in.npy", tmp_path / "out.csv", keep_going=True)


@pytest.mark.parametrize("name", ["in.npy", "in.npz", "in.parquet", "in.csv.gz"])
def test_a_file_cut_short_is_refused(tmp_path, name):
    SAVERS.get(name, lambda path: np.savez(path, X))(tmp_path / name)
    with pytest.raises(InputError, match="cannot be read"):
        scored(tmp_path, name, (tmp_path / name).read_bytes()[:-40])


def test_the_input_is_never_overwritten(tmp_path):
    with pytest.raises(InputError, match="the input itself"):
        scored(tmp_path, "in.csv", CSV, out="in.csv")
    assert (tmp_path / "in.csv").read_text() == CSV


def test_own_columns_survive_whatever_their_names_and_types(tmp_path):
    own = [{"output": 1, "tag": {"a": 1}}, {"output": "two", "late": [1.5]}, {"output": True}]
    records = [record | extra for record, extra in zip(RECORDS, own, strict=False)]
    rows = scored(tmp_path, "in.jsonl", lines_of(records))
    assert [{key: row[key] for key in r} for row, r in zip(rows, records, strict=True)] == records
    assert_predicted([{"output": row["predicted.output"]} for row in rows], X[:3])


def test_a_json_columns_type_may_change_on_any_line(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl_files, "CHUNK_CHARACTERS", 1)
    own = [{"id": 2**60 + 1, "a": 1, "b": 1}, {"id": 0.5, "a": 2.5, "b": "x"}]
    rows = scored(tmp_path, "in.jsonl", lines_of([RECORDS[0] | own[0], RECORDS[1] | own[1]]))
    assert [{key: row[key] for key in own[0]} for row in rows] == own


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.text('ab ,;"\n\r\t=+-@1é'), min_size=1, max_size=8))
def test_text_in_a_csv_result_stays_text(tmp_path_factory, notes):
    notes += ["=1+1", "-1.5"]
    records = [record | {"note": note} for record, note in zip(RECORDS, notes, strict=False)]
    rows = scored(tmp_path_factory.mktemp("text"), "in.jsonl", lines_of(records), out="out.csv")
    assert [row["note"].removeprefix("'") for row in rows] == notes
    assert [row["note"] for row in rows[-2:]] == ["'=1+1", "-1.5"]
    assert not any(row["note"][0] in "=@" for row in rows if len(row["note"]) > 1)


def test_a_folder_of_images_is_scored_in_the_order_of_its_paths(tmp_path, capsys):
    folder, names = tmp_path / "images", ["cat/a.png", "cat/b.JPG", "dog/deep/c.webp"]
    for k, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(9 + k, 12).save(folder / name)
    (folder / "notes.txt").touch()
    assert run("score", pictures(), folder, "-o", tmp_path / "out.parquet") == 0
    assert "notes.txt" in capsys.readouterr().err
    rows = read(tmp_path / "out.parquet")
    assert [(row["path"], row["label"]) for row in rows] == [(n, n[:3]) for n in names]
    for name, array in model(pictures()).predict([folder / name for name in names]).items():
        assert_close([row[name] for row in rows], array)

    listed = scored(tmp_path, "in.csv", "path\nimages/cat/b.JPG\n", pictures())
    assert_close(listed[0]["whole"], rows[1]["whole"])
    (folder / "cat/broken.png").write_text("no picture")
    with pytest.raises(InputError, match=r"row 3 \(cat/broken.png\)"):
        score(pictures(), folder, tmp_path / "out.csv")


def test_texts_keep_their_order_though_they_run_by_length(tmp_path):
    texts = ["word " * (1 + 7 * k % 11) + "abcdefg"[k % 7] for k in range(40)]
    rows = scored(tmp_path, "in.csv", "\n".join(["Text", *texts]), words(), samples=8)
    alone = [model(words()).uncertainty(text, 8)["output"].mean[0] for text in texts]
    assert_close([row["output.mean"] for row in rows], alone)
    with pytest.raises(InputError, match=r"row 2 .* tokens"):
        scored(tmp_path, "in.csv", "review\nfine\n" + "a " * 99, words(), columns=["review"])


def test_rows_of_unequal_length_are_each_scored_as_they_are(tmp_path):
    records = [{"input_ids": [*range(1, n)], "attention_mask": [1] * (n - 1)} for n in (4, 9, 9, 3)]
    rows = scored(tmp_path, "in.jsonl", lines_of(records), words())
    alone = [model(words()).predict({n: [v] for n, v in r.items()})["output"][0] for r in records]
    assert_close([row["output"] for row in rows], alone)


@pytest.mark.parametrize("name", ["in.npz", "in.csv"])
def test_memory_does_not_follow_the_number_of_rows(tmp_path, name):
    def peak(repeats):
        if name == "in.csv":
            header, body = CSV.split("\n", 1)
            (tmp_path / name).write_text(
                f"{header}\n" + body.replace("\n0", "\n" + "0" * 500) * repeats
            )
        else:
            np.savez(tmp_path / name, np.tile(X, (20 * repeats, 1)))
        tracemalloc.start()
        score(classifier(), tmp_path / name, tmp_path / "out.npz", threads=1)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(400) < 1.5 * peak(100)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_result(tmp_path, how):
    np.save(tmp_path / "in.npy", features(200_000))
    arguments = "score", classifier(), "in.npy", "-o", "out.csv", "--batch-size", "4"
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, stderr=subprocess.PIPE) as process:
        while not any(path.stat().st_size for path in tmp_path.glob(".dropserve-*/partial")):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(how)
        assert b"Scoring:   0%" in process.stderr.read()
    left = [path.name for path in tmp_path.iterdir() if path.name != "in.npy"]
    assert [name[:10] for name in left] == ([] if how == signal.SIGTERM else [".dropserve"])


def test_a_missing_ray_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(DropserveError, match=r'pip install "\.\[ray\]"'):
        scored(tmp_path, "in.csv", CSV, ray="127.0.0.1:1")

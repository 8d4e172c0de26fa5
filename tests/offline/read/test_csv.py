"""The quick ways of reading and writing CSV give just what the careful ones do."""

import csv
import io

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dropserve import InputError
from dropserve.offline.read import csv_files, csv_header, csv_rows
from dropserve.offline.read.lines import TextFile
from dropserve.offline.write import csv_writer

SEPARATORS = st.sampled_from(csv_header.SEPARATORS)
USUAL = st.sampled_from(["1", "-2.5", "", "a b", "é"])
CELLS = USUAL | st.text('a1 ,;|\t"\n\r=-\ufeff', max_size=4)
ROWS = st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1, max_size=6)


def read(path, size, *, quick):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_rows, "CHUNK_CHARACTERS", size)
        if not quick:
            patch.setattr(csv_rows, "_tidy_lines", lambda *_: None)
        try:
            data = csv_files.open_csv(TextFile(path), ["x", "y", "z"])
        except InputError as error:
            return str(error)
        chunks = [zip(lines.tolist(), t.to_pylist(), strict=True) for t, lines in data.read(0)]
        return data.rows, data.notes, [row for chunk in chunks for row in chunk]


@settings(max_examples=400, deadline=None, derandomize=True)
@given(ROWS, SEPARATORS, st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), st.integers(1, 30))
def test_a_file_reads_alike_by_either_parser_in_any_chunks(
    tmp_path_factory, rows, separator, ending, quoted, size
):
    text = io.StringIO()
    if quoted:
        csv.writer(text, delimiter=separator, lineterminator=ending).writerows(["xyz", *rows])
    else:
        text.write(ending.join(separator.join(row) for row in ["xyz", *rows]))
    path = tmp_path_factory.getbasetemp() / "either.csv"
    path.write_bytes(text.getvalue().encode())
    assert read(path, size, quick=True) == read(path, 1000, quick=False)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(ROWS, SEPARATORS, st.sampled_from(["", "Title\n", '"Open\n\n']), st.integers(1, 30))
def test_cells_are_read_as_they_were_written(tmp_path_factory, rows, separator, title, size):
    text, names = io.StringIO(), ["x", "y", "wrapped\nheading"]
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([names, *rows])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes((title + text.getvalue()).encode())
    expected = [dict(zip(names, row, strict=True)) for row in rows if "".join(row).strip()]
    assert [row for _, row in read(path, size, quick=True)[2]] == expected


def test_an_ordinary_file_takes_the_quick_way(tmp_path, monkeypatch):
    monkeypatch.delattr(csv_rows, "_any_rows")
    (tmp_path / "in.csv").write_bytes(b'x,y,z\r\n1,"Smith, ""J""",\r\n,2,3')
    rows = [(2, {"x": "1", "y": 'Smith, "J"', "z": ""}), (3, {"x": "", "y": "2", "z": "3"})]
    assert read(tmp_path / "in.csv", 1000, quick=True) == (2, (), rows)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(ROWS, st.sampled_from(",\t"))
def test_columns_are_written_alike_together_and_one_by_one(rows, separator):
    table = pa.table(dict(zip("xyz", zip(*rows, strict=True), strict=True)))

    def written():
        csv_writer.write_csv(file := io.BytesIO(), table.schema, [table], {}, separator)
        return file.getvalue()

    together = written()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_writer, "_harmless", lambda *_: None)
        assert together == written()

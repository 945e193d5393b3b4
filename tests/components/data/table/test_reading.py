"""However a table is spelled, it gives the clean file's result or a message with the cause."""

import bz2
import csv
import datetime as dt
import gzip
import io
import json
import zipfile
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tables import assert_same, load, people, write

from pipeline.components.data.table import formats
from pipeline.components.data.table.encode import encode
from pipeline.components.data.table.reader import read_for_prediction
from pipeline.core.errors import UserError
from pipeline.core.plugin.data import DataContext


def messy(rows, seed):
    """The rows as text, in a mix of the ways that people save them. Six seeds show every date."""
    random, delimiter = Random(seed), ",;\t|"[seed % 4]
    comma, grouped, padded, trailing, indexed = (random.random() < 0.4 for _ in range(5))
    dates = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%Y/%m/%d"][seed % 6]
    flags = random.choice([("false", "true"), ("FALSE", "TRUE"), ("False", "True")])
    money = random.choice(["{}", "{}", "${}", "{} €"])

    def spell(value):
        if value is None:
            return random.choice(["", "NA", "N/A", "?", "null", "NaN", "#N/A"])
        if isinstance(value, bool):
            return flags[value]
        if isinstance(value, dt.date):
            return value.strftime(dates)
        if isinstance(value, float):
            text = f"{value:,.2f}" if grouped else f"{value:.2f}"
            return money.format(text.translate(str.maketrans(".,", ",.")) if comma else text)
        return str(value)

    lines = [list(rows[0]), *([spell(value) for value in row.values()] for row in rows)]
    if padded:
        lines = [[" " * random.randrange(3) + cell + " " for cell in line] for line in lines]
    if indexed:
        lines = [[str(number or ""), *line] for number, line in enumerate(lines)]
    if trailing:
        lines = [[*line, ""] for line in lines]
    for _ in range(random.randrange(3)):
        blank = random.choice([[], [""] * len(lines[0]), ["  "]])
        lines.insert(random.randrange(1, len(lines) + 1), blank)
    title = random.choice([[], [["Customers, 2024"]], [["Report"], ["From: sales"], []]])
    text = io.StringIO()
    quoting = random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    ending = random.choice(["\n", "\r\n", "\r"])
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending)
    writer.writerows(title + lines)
    return random.choice(["", "\ufeff"]) + text.getvalue()


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load(write(tmp_path_factory.mktemp("clean") / "people.csv", people()))


@pytest.mark.parametrize("seed", range(12))
def test_a_messy_spelling_gives_the_clean_result(tmp_path, clean, seed):
    path = tmp_path / "messy.csv"
    path.write_bytes(messy(people(), seed).encode())
    assert_same(load(path), clean)


@pytest.mark.parametrize(
    "name", ["t.tsv", "t.csv.gz", "t.CSV.bz2", "t.csv.zst", "t.zip", "t.parquet", "t.jsonl.gz"]
)
def test_each_format_gives_the_same_result(tmp_path, clean, name):
    path, text = tmp_path / name, write(tmp_path / "t.csv", people()).read_bytes()
    if name == "t.parquet":
        pq.write_table(pa.Table.from_pylist(people()), path, row_group_size=7)
    elif name == "t.zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("data/t.csv", text)
            archive.writestr("__MACOSX/data/._t.csv", b"\0")
    else:
        records = "".join(json.dumps(row, default=str) + "\n" for row in people())
        content = {
            "t.tsv": text.replace(b",", b"\t"),
            "t.csv.gz": gzip.compress(text),
            "t.CSV.bz2": bz2.compress(text),
            "t.csv.zst": pa.compress(text, "zstd", asbytes=True),
            "t.jsonl.gz": gzip.compress(records.encode()),
        }
        path.write_bytes(content[name])
    assert_same(load(path), clean)


def test_parquet_types_of_other_writers(tmp_path):
    columns = {
        "label": [0, 1] * 20,
        "view": pa.array(list("abcd") * 10, pa.string_view()),
        "coded": pa.array(list("abcde") * 8).dictionary_encode(),
        "zoned": pa.array(np.arange(40) * 10**6, pa.timestamp("s", "Europe/Oslo")),
        "uuid": pa.array([bytes(16)] * 40, pa.uuid()),
        "bytes": pa.array([b"\xff"] * 40, pa.large_binary()),
        "list": [[1]] * 40,
        "nothing": pa.nulls(40),
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    found = load(tmp_path / "t.parquet").schema.preprocessing["columns"]
    kinds = {column["name"]: column["kind"] for column in found}
    assert kinds == {"view": "category", "coded": "category", "zoned": "date"}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_and_can_be_set(tmp_path, clean, encoding):
    path = write(tmp_path / "t.csv", people())
    path.write_bytes(path.read_bytes().decode().encode(encoding))
    with pytest.raises(UserError, match=r"data\.encoding"):
        load(path)
    assert_same(load(path, encoding=encoding), clean)


def test_an_irregular_row_after_the_first_block_loses_and_repeats_nothing(tmp_path):
    lines = [f"{row},{'x' * 200},{row % 2}\n" for row in range(6000)]
    lines[5900] = lines[5900].replace("\n", ",,\n   \n")
    (tmp_path / "t.csv").write_text("n,note,label\n" + "".join(lines))
    schema = load(tmp_path / "t.csv", columns={"n": "number"}).schema
    read = pa.concat_tables(read_for_prediction(tmp_path / "t.csv", schema))
    assert read["n"].to_pylist() == list(range(6000))


def test_line_breaks_inside_quotes_stay_in_their_cell(tmp_path):
    rows = [{"two\nlines": f"a, b\nc, {row % 3}\nd", "label": row % 2} for row in range(30)]
    data = load(write(tmp_path / "t.csv", rows))
    assert data.schema.input_shape == (3,)
    assert sum(split.rows for split in data.splits.values()) == 30


def column_file(tmp_path, cells, delimiter=";"):
    rows = [f"{cell}{delimiter}{row % 2}\n" for row, cell in enumerate(cells)]
    (tmp_path / "t.csv").write_text(f"x{delimiter}label\n" + "".join(rows))
    return tmp_path / "t.csv"


def read_column(path, **options):
    schema = load(path, validation=0, test=0, **options).schema
    return pa.concat_tables(read_for_prediction(path, schema))["x"].to_pylist()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1 234,5", "(2,5)", "\u22123", "4,25 €"], [1234.5, -2.5, -3, 4.25]),
        (["1,234,567", "2.5", "1e3", "7%"], [1234567, 2.5, 1000, 7]),
        (["1", "-", "2", "#DIV/0!", "inf"], [1, np.nan, 2, np.nan, np.nan]),
        ([f"{n} kg" for n in range(20, 32)], range(20, 32)),
    ],
)
def test_numbers_as_people_write_them(tmp_path, cells, values):
    np.testing.assert_array_equal(read_column(column_file(tmp_path, cells)), values)


@pytest.mark.parametrize(
    "form",
    [
        *("{0:%b} {0.day} {0:%Y}", "{0:%B %d %Y}", "{0:%b. %d, %Y}", "{0:%b-%d-%Y}"),
        *("{0:%B} {0.day}th, {0:%Y}", "{0:%a, %b %d, %Y}", "{0:%b %d %Y  12:00AM}", "{0:%B %Y}"),
    ],
)
def test_dates_with_the_month_first(tmp_path, form):
    days = [dt.datetime(2015, month, 1 if form == "{0:%B %Y}" else 9) for month in range(1, 13)]
    cells = [form.format(day).replace("Sep ", "Sept ") for day in days]
    assert read_column(column_file(tmp_path, cells)) == days
    assert read_column(column_file(tmp_path, [cell.upper() for cell in cells])) == days


@pytest.mark.parametrize("day", ["%Y-%m-%d", "%d/%m/%Y", "%b %d, %Y", "%a, %d %b %Y"])
def test_a_date_may_have_a_time_in_any_form_or_none(tmp_path, day):
    times = {
        "": 0,
        " 8:15": 8.25,
        " 08:15:00.250": 8.25,
        ", 8:15 PM": 20.25,
        " 12:30am": 0.5,
        " 08:15:00 UTC": 8.25,
        " 00:00:00.000 +0200": -2,
        " 23:00:00-05:30": 28.5,
        " 09:00": 9,
    }
    start = dt.datetime(2024, 3, 21)
    cells = [start.strftime(day) + time for time in times]
    wanted = [start + dt.timedelta(hours=hours) for hours in times.values()]
    assert read_column(column_file(tmp_path, cells)) == wanted


def test_times_of_day_are_read_and_durations_are_not_taken_for_them(tmp_path):
    path = column_file(tmp_path, ["08:15:00", "9:30", "1:05 PM", "23:59:59"])
    times = [moment.time().isoformat() for moment in read_column(path)]
    assert times == ["08:15:00", "09:30:00", "13:05:00", "23:59:59"]
    with pytest.raises(UserError, match="neither dates nor numbers"):
        load(path, time="x")
    laps = ["12:10", "13:20", "14:30", "15:40", "45:30"] * 2
    assert read_column(column_file(tmp_path, laps)) == laps


@pytest.mark.parametrize("cell", ["10³", "1₂", "①", "5€20", "2024 100"])
def test_cleaning_never_makes_another_number(tmp_path, cell):
    with pytest.raises(UserError, match=f"holds '{cell}', which is not a number"):
        load(column_file(tmp_path, [cell, *range(50, 90, 2)]))


def test_a_stored_schema_reads_as_it_trained(tmp_path):
    path = column_file(tmp_path, ["10³", *range(50, 90, 2)])
    schema = load(path, DataContext(split_version=1), validation=0, test=0).schema
    assert "version" not in schema.preprocessing["notation"]
    assert next(read_for_prediction(path, schema))["x"][0].as_py() == 103
    path.write_text("a,label\nResponse,Response\n" + "x,yes\ny,no\n" * 20)
    schema = load(path, DataContext(split_version=1)).schema
    assert load(path, DataContext(schema)).schema.labels == ("Response", "no", "yes")


def test_rows_may_leave_out_their_last_empty_cells(tmp_path):
    rows = [{"label": row["label"]} | row for row in people()]
    whole = write(tmp_path / "whole.csv", rows)
    short = tmp_path / "short.csv"
    short.write_text("".join(f"{line.rstrip(',')}\n" for line in whole.read_text().splitlines()))
    assert_same(load(short), load(whole))
    short.write_text(short.read_text() + "Source: our survey\n")
    with pytest.raises(UserError, match="line 122: the row has 1 cells"):
        load(short)


def test_an_ambiguous_number_needs_the_option(tmp_path):
    path = column_file(tmp_path, ["1.234", "2.500", "17", "30"])
    with pytest.raises(UserError, match=r"data row 1: column 'x' holds '1\.234'.*data\.decimal"):
        load(path, validation=0, test=0)
    assert read_column(path, decimal="comma") == [1234, 2500, 17, 30]
    assert read_column(path, decimal="point") == [1.234, 2.5, 17, 30]


@pytest.mark.parametrize(
    ("trained_on", "later", "wanted"),
    [
        ("1.250,5", "6.096", 6096),
        ("1250,5", "6,096", 6.096),
        ("1250,5", "6.096", None),
        ("1250.5", "6.096", 6.096),
        ("1250.5", "6,096", None),
    ],
)
def test_a_later_file_has_thousands_separators_only_if_the_training_file_had(
    tmp_path, trained_on, later, wanted
):
    (tmp_path / "t.csv").write_text(f"x;label\n{trained_on};a\n3;b\n4;a\n5;b\n")
    (tmp_path / "later.csv").write_text(f"x;label\n{later};a\n")
    schema = load(tmp_path / "t.csv", validation=0, test=0).schema
    chunks = read_for_prediction(tmp_path / "later.csv", schema)
    if wanted is None:
        with pytest.raises(UserError, match="decimals or for thousands"):
            next(chunks)
    else:
        assert next(chunks)["x"].to_pylist() == pytest.approx([wanted])


def test_a_json_key_that_first_appears_late_is_a_column(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "JSON_KEY_ROWS", 5)
    records = [{"y": n % 7, "label": n % 2} | ({"x": n % 5} if n > 20 else {}) for n in range(40)]
    path = tmp_path / "t.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    wanted = [record.get("x", np.nan) for record in records]
    np.testing.assert_array_equal(np.array(read_column(path), float), wanted)


def test_an_ambiguous_date_needs_the_option(tmp_path):
    path = column_file(tmp_path, ["01/02/2024", "03/04/2024"])
    with pytest.raises(UserError, match=r"'01/02/2024'.*data\.date_format=%d/%m/%Y"):
        load(path, validation=0, test=0)
    assert read_column(path, date_format="%m/%d/%Y")[0] == dt.datetime(2024, 1, 2)


def test_a_given_date_format_leaves_columns_in_another_form_alone(tmp_path):
    rows = [{"y": f"0{n}/02/2024", "x": f"{n} Mar 2024", "label": n % 2} for n in range(1, 9)]
    days = read_column(write(tmp_path / "t.csv", rows), date_format="%d/%m/%Y")
    assert days == [dt.datetime(2024, 3, n) for n in range(1, 9)]


@pytest.mark.parametrize(("row", "stream"), [(0, False), (17, True), (39, False)])
def test_an_odd_cell_is_named_and_each_offered_fix_works(tmp_path, row, stream):
    cells = [str(100 + 3 * n) for n in range(40)]
    cells[row] = "unknown"
    path = column_file(tmp_path, cells)
    with pytest.raises(UserError, match=f"data row {row + 1}: column 'x' holds 'unknown'"):
        load(path, stream=stream)
    for fix in ({"missing": ["unknown"]}, {"columns": {"x": "number"}}):
        assert np.flatnonzero(np.isnan(read_column(path, **fix))).tolist() == [row]
    assert read_column(path, columns={"x": "category"}) == cells


def test_marks_can_be_added_and_taken_away(tmp_path):
    path = column_file(tmp_path, ["5", "-999", "7", "-999.0"])
    np.testing.assert_array_equal(read_column(path, missing=[-999]), [5, np.nan, 7, np.nan])
    path = column_file(tmp_path, ["NA", "EU", "", "EU"] * 5)
    (column,) = load(path, not_missing=["NA"]).schema.preprocessing["columns"]
    assert column["values"] == ["", "EU", "NA"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "is empty"),
        ("t.csv", b"x,label\n", "header but no rows"),
        ("t.csv", b"x,label\n1,a\n2,b\n3,a,9\n4,b\n", "line 4: the row has 3 cells"),
        ("t.csv", b"x,x,label\n1,2,a\n3,4,b\n", "Two columns are named 'x'"),
        ("t.csv", b'x,label\n1,a\n2,"b\n' + b"3,a\n" * 20, "quote before 'b' is not closed"),
        ("t.csv.gz", gzip.compress(b"x,label\n" + b"1,a\n" * 99)[:-12], "Cannot read"),
        ("t.parquet", b"x,label\n", "Cannot read"),
        ("t.zip", b"x,label\n", "not a zip file"),
        ("t.xlsx", b"PK", "Save it as CSV"),
        ("t.jsonl", b'{"x": 1, "label": 2},', "line 1: this is not one JSON object"),
        ("t.json", b'\n[{"x": 1, "label": 2},\n]', "line 3: Expecting value"),
        ("t.json", b"[[1, 2]]", "items that are not objects"),
        ("t.json", b'{"x": {"0": 1}, "label": {"0": 2}}', 'orient="records"'),
        ("t.json", b'{"data": [{"x": 1, "label": 2}]}', "holds one JSON object"),
        ("t.ARFF.gz", b"", "is in the .arff format, which is not read"),
        ("t.dta", b"", "is in the .dta format"),
        ("t.csv", b"x,label\n1,a\n" + b"1" * 131_073 + b",b,\n", "limit of 131,072 characters"),
        ("t.csv", b"c," * formats.MAX_COLUMNS + b"label\n", "the limit is 10,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load(tmp_path / name)


def test_a_wrong_path_is_explained(tmp_path):
    write(tmp_path / "people.csv", people())
    with pytest.raises(UserError, match=r"Did you mean '.*people\.csv'"):
        load(tmp_path / "poeple.csv")
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match="is a folder"):
        load(tmp_path / "empty")


@pytest.mark.parametrize("seed", range(10))
def test_a_later_file_may_be_spelled_and_ordered_differently(tmp_path, clean, seed):
    rows = [{"extra": 1} | dict(reversed(row.items())) for row in people()]
    for row in rows:
        del row["label"]
        row["joined"] = str(row["joined"])
    (tmp_path / "new.csv").write_bytes(messy(rows, seed).encode())
    read = pa.concat_tables(read_for_prediction(tmp_path / "new.csv", clean.schema))
    # A line of delimiters alone is a row, and gets a prediction.
    read = read.filter(~np.isnan(read["age"]))
    expected = encode(clean.schema, pa.Table.from_pylist(people()))
    np.testing.assert_array_equal(encode(clean.schema, read), expected)


def test_a_surveys_sparse_header_is_found_above_its_options(tmp_path):
    path = tmp_path / "survey.csv"
    header, options = "age,Which pets?,,,,,,label\n", ",Cat,Dog,Fish,Bird,Ant,Bee,Response\n"
    rows = "".join(f"{20 + n % 7},Cat,Dog,Fish,Bird,Ant,Bee,{'ab'[n % 2]}\n" for n in range(40))
    path.write_text(header + rows)
    assert load(path).schema.labels == ("a", "b")
    path.write_text(header + options.replace(",Cat", "Years,Cat") + rows)
    with pytest.raises(UserError, match="second header row"):
        load(path)


def test_a_unit_that_starts_with_digits_is_no_data(tmp_path):
    path = tmp_path / "hours.csv"
    rows = "".join(f"{n * n % 17},{n / 3}\n" for n in range(40))
    path.write_text("hours,label\n000 hours,1000 tonnes\n" + rows)
    with pytest.raises(UserError, match=r"row of units.*000 hours"):
        load(path)


def test_rs_row_numbers_need_no_name(tmp_path):
    rows = [f"{n * n % 17},{'ab'[n % 2]}\n" for n in range(40)]
    clean, numbered = tmp_path / "clean.csv", tmp_path / "numbered.csv"
    clean.write_text("x,label\n" + "".join(rows))
    numbered.write_text('"x","label"\n' + "".join(f'"{n}",{r}' for n, r in enumerate(rows, 140)))
    assert_same(load(numbered), load(clean))
    numbered.write_text(numbered.read_text().replace('"', ""))  # Any name may be the missing one.
    with pytest.raises(UserError, match="the row has 3 cells"):
        load(numbered)


def test_24_00_is_the_end_of_the_day(tmp_path):
    cells = ["31/01/2024 23:00", "31/01/2024 24:00", "01/02/2024 24:00:00 +0100"]
    moments = [moment.isoformat() for moment in read_column(column_file(tmp_path, cells))]
    assert moments == ["2024-01-31T23:00:00", "2024-02-01T00:00:00", "2024-02-01T23:00:00"]
    times = read_column(column_file(tmp_path, ["22:00", "23:00", "24:00"]))
    assert times[2] - times[1] == dt.timedelta(hours=1)

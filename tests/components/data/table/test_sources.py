"""Workbooks, JSON arrays, parts, spaced columns and files with no header equal the clean CSV."""

import datetime
import json

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import xlwt
from tables import assert_same, load, people, write

from pipeline.components.data.table.encode import encode
from pipeline.components.data.table.reader import read_for_prediction
from pipeline.core.errors import UserError

NAMES = list(people(1)[0])


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load(write(tmp_path_factory.mktemp("clean") / "people.csv", people()))


def assert_predicts_on_people(path, schema):
    read = pa.concat_tables(read_for_prediction(path, schema))
    expected = encode(schema, pa.Table.from_pylist(people()))
    np.testing.assert_array_equal(encode(schema, read), expected)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.active.append(["Made by the sales team"])
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in [["", "Customers"], [], *([None, *row] for row in rows)]:
            sheet.append(row)
    book.save(path)
    return path


def cells(rows):
    return [list(row.values()) for row in rows]


def test_a_workbook_with_a_cover_sheet_a_title_and_a_margin(tmp_path, clean):
    rows = cells(people())
    path = workbook(tmp_path / "t.xlsx", Data=[NAMES, *rows[:50], [], *rows[50:]])
    assert_same(load(path), clean)
    assert_same(load(path, decimal="comma"), clean)
    assert_predicts_on_people(path, clean.schema)
    rows[0][1] = str(rows[0][1]).replace(".", ",")
    assert_same(load(workbook(path, Data=[NAMES, *rows])), clean)


@pytest.mark.parametrize(
    ("suffix", "row", "place", "message"),
    [
        ("csv", ["Response"] * 6, 0, "second header row.*Response"),
        ("csv", ["years", "EUR", "", "", "", ""], 0, "row of units.*years, EUR"),
        ("xlsx", NAMES, 0, "second header row"),
        ("csv", NAMES, 60, "repeats its header"),
        ("xlsx", NAMES, 60, "repeats its header"),
    ],
)
def test_a_further_header_row_is_named(tmp_path, clean, suffix, row, place, message):
    rows, path = cells(people()), tmp_path / f"t.{suffix}"
    rows.insert(place, row)
    save = pd.DataFrame.to_csv if suffix == "csv" else pd.DataFrame.to_excel
    save(pd.DataFrame(rows, columns=NAMES, dtype=object), path, index=False)
    with pytest.raises(UserError, match=message):
        load(path)
    if place == 0:
        assert_same(load(path, names=NAMES, skip_rows=2), clean)


def test_an_open_document_and_an_old_excel_workbook(tmp_path, clean):
    pd.DataFrame(people()).to_excel(tmp_path / "t.ods", index=False)
    assert_same(load(tmp_path / "t.ods"), clean)
    book = xlwt.Workbook()
    sheet, day = book.add_sheet("Data"), xlwt.easyxf(num_format_str="YYYY-MM-DD")
    for row, values in enumerate([NAMES, *cells(people())]):
        for column, value in enumerate(values):
            sheet.write(row, column, value, *[day] * isinstance(value, datetime.date))
    book.save(tmp_path / "t.xls")
    assert_same(load(tmp_path / "t.xls"), clean)


def test_one_of_several_sheets_must_be_named(tmp_path, clean):
    old, new = ([NAMES, *cells(people(seed=seed))] for seed in (1, 0))
    path = workbook(tmp_path / "t.xlsx", Old=old, New=new)
    with pytest.raises(UserError, match=r"Old, New. Name one with data\.sheet"):
        load(path)
    with pytest.raises(UserError, match=r"no sheet 'Nev'\. Did you mean 'New'"):
        load(path, sheet="Nev")
    data = load(path, sheet="new")
    assert_same(data, clean)
    assert_predicts_on_people(path, data.schema)
    assert_predicts_on_people(write(tmp_path / "t.csv", people()), data.schema)
    with pytest.raises(UserError, match="is not a workbook"):
        load(tmp_path / "t.csv", sheet="New")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array(tmp_path, clean, indent):
    (tmp_path / "t.json").write_text(json.dumps(people(), default=str, indent=indent))
    assert_same(load(tmp_path / "t.json"), clean)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_parts_in_a_folder_or_a_glob(tmp_path, clean, suffix):
    for number in range(12):
        part = pd.DataFrame(people()[10 * number : 10 * number + 10])
        if number == 3:
            part = part[NAMES[::-1]].astype({"age": float}).rename(columns={"city": "City"})
        getattr(part, f"to_{suffix}")(tmp_path / f"part-{number}.{suffix}", index=False)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / f".part-0.{suffix}").write_text("checksum")
    data = load(tmp_path)
    assert_same(data, clean)
    assert_same(load(tmp_path / f"part-*.{suffix}"), clean)
    assert_predicts_on_people(tmp_path, clean.schema)
    (tmp_path / f"part-11.{suffix}").unlink()
    assert load(tmp_path).fingerprint != data.fingerprint


def test_folders_named_for_a_value_are_columns(tmp_path):
    frame = pd.DataFrame(people()).sort_values("label", kind="stable")
    frame.to_parquet(tmp_path / "parts", partition_cols=["label"], index=False)
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert_same(load(tmp_path / "parts"), load(tmp_path / "t.csv"))


def test_a_fault_names_its_part(tmp_path):
    write(tmp_path / "a.csv", people())
    write(tmp_path / "b.csv", [people()[0], people()[1] | {"age": "old"}])
    with pytest.raises(UserError, match=r"b\.csv', data row 2: column 'age' holds 'old'"):
        load(tmp_path)
    write(tmp_path / "b.csv", [{"label": "no", "age": 3}])
    with pytest.raises(UserError, match=r"'income' is missing from '.*b\.csv'"):
        load(tmp_path)
    (tmp_path / "about.json").write_text("{}")
    with pytest.raises(UserError, match=r"holds \.csv and \.json files"):
        load(tmp_path)


def spaced(rows, divide):
    def spell(cell):
        return "NA" if cell is None else f'"{cell}"' if " " in str(cell) else str(cell)

    return "".join(divide(list(map(spell, row))) + "\n" for row in rows)


@pytest.mark.parametrize(
    "divide",
    [
        " ".join,
        lambda row: "".join(f"{cell:>14}" for cell in row),
        lambda row: "".join(f"{cell:<14}" for cell in row),
        lambda row: "   ".join(row[:-1]) + ("  " if row == NAMES else "\t") + row[-1],
    ],
)
def test_columns_divided_by_spaces(tmp_path, clean, divide):
    path = tmp_path / "t.txt"
    path.write_text(spaced([NAMES, *cells(people())], divide))
    assert_same(load(path), clean)
    assert_predicts_on_people(path, clean.schema)
    path.write_text(spaced(cells(people()), divide))
    assert_same(load(path, names=NAMES), clean)


def test_a_name_with_a_space_among_spaced_columns(tmp_path):
    (tmp_path / "t.txt").write_text("body mass  label\n" + "3.5  a\n4.5  b\n" * 9)
    with pytest.raises(UserError, match="the row has 2 cells, but the header on line 1 has 3"):
        load(tmp_path / "t.txt")


def test_the_spaced_files_of_r_and_numpy(tmp_path, clean):
    rows = [[number, *row] for number, row in enumerate(cells(people()), 1)]
    (tmp_path / "r.txt").write_text(spaced([NAMES, *rows], " ".join))
    assert_same(load(tmp_path / "r.txt"), clean)
    np.savetxt(tmp_path / "n.txt", [[n * 1.5, n % 2] for n in range(30)], header="x label")
    assert load(tmp_path / "n.txt").schema.input_shape == (1,)


def test_spaces_inside_cells_divide_nothing(tmp_path):
    rows = [{"home town": ["New York", "New Delhi"][n % 2], "label": n % 2} for n in range(30)]
    path = write(tmp_path / "t.csv", rows)
    with pytest.raises(UserError, match=r"no column 'home'\. Did you mean 'home town'"):
        load(path, target="home")
    (tmp_path / "new.csv").write_text("home town\nNew York\nNew Delhi\n")
    (read,) = read_for_prediction(tmp_path / "new.csv", load(path).schema)
    assert read["home town"].to_pylist() == ["New York", "New Delhi"]


def test_a_file_with_no_header(tmp_path, clean):
    path = tmp_path / "t.csv"
    pd.DataFrame(people()).to_csv(path, header=False, index=False)
    for target in ("label", "yes"):
        with pytest.raises(UserError, match=r"has no header.*6 columns.*data\.names"):
            load(path, target=target)
    with pytest.raises(UserError, match=r"has 6 columns, but data\.names has 5"):
        load(path, names=NAMES[1:])
    data = load(path, names=NAMES)
    assert_same(data, clean)
    assert_predicts_on_people(path, data.schema)
    with pytest.raises(UserError, match=r"has no header.*Add a header row"):
        next(read_for_prediction(path, clean.schema))
    pd.DataFrame(people()).drop(columns="label").to_csv(path, header=False, index=False)
    assert_predicts_on_people(path, data.schema)
    assert_predicts_on_people(write(path, people()), data.schema)
    assert_same(load(path, names=NAMES), clean)


def test_numbers_may_be_names(tmp_path):
    pd.DataFrame([[n * 1.5, n % 3, n % 2] for n in range(30)]).to_csv(tmp_path / "t.csv")
    assert load(tmp_path / "t.csv", target="2").schema.labels == (0, 1)


def test_parquet_with_the_types_of_pandas(tmp_path):
    count = np.arange(40)
    frame = pd.DataFrame(
        {
            "whole": pd.array([*(count[1:] * 3), None], "Int64"),
            "half": (count / 4).astype("float16"),
            "flag": pd.array([True, False, None, True] * 10, "boolean"),
            "word": pd.array(["a", "b", None, "c"] * 10, "string"),
            "level": pd.Categorical(["low", "high"] * 20, ["low", "high", "unused"]),
            "when": pd.to_datetime(count * 10**6, unit="s", utc=True).tz_convert("Asia/Tokyo"),
            "took": pd.to_timedelta(count * 7, unit="s"),
            "month": pd.period_range("2020-01", periods=40, freq="M"),
            "label": pd.Categorical([3, 5] * 20),
        },
        index=count * 2,
    )
    frame.to_parquet(tmp_path / "t.parquet")
    schema = load(tmp_path / "t.parquet", validation=0, test=0).schema
    columns = {column["name"]: column for column in schema.preprocessing["columns"]}
    assert {name: column["kind"] for name, column in columns.items()} == (
        dict.fromkeys(["whole", "half", "took", "month"], "number")
        | dict.fromkeys(["flag", "word", "level"], "category")
        | {"when": "date"}
    )
    assert schema.labels == (3, 5)
    assert columns["took"]["mean"] == 7 * count.mean()


def test_a_row_of_one_cell_is_data_only_if_its_column_has_such_cells(tmp_path):
    path = write(tmp_path / "t.csv", [{"label": row["label"]} | row for row in people()])
    text = path.read_text()
    path.write_text(text + "yes\n")
    assert sum(split.rows for split in load(path).splits.values()) == 121
    for footnote in ("Source: our survey of 2024", "END", "```"):
        path.write_text(text + footnote)
        with pytest.raises(UserError, match="line 122: the row has 1 cells"):
            load(path)

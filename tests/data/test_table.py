import gzip
import os
from datetime import date, timedelta
from pathlib import Path

import duckdb
import numpy as np
import openpyxl
import pytest
import torch
from helpers import real_data
from scipy import stats

from sgmcmc import Flat
from sgmcmc.data.new_inputs import read_inputs
from sgmcmc.data.table import Table
from sgmcmc.errors import SgmcmcError
from sgmcmc.zoo.tabular import linear_model

RANDOM = np.random.default_rng(0)
DISTRICTS = ["north", "south", "Zürich"]
ROWS = [
    f"{RANDOM.uniform(30, 200):.2f},{RANDOM.integers(1, 6)},{DISTRICTS[row % 3]},{RANDOM.uniform(1, 9):.3f}"
    for row in range(20)
]
CLEAN = "\n".join(["area,rooms,district,price", *ROWS]) + "\n"
FEATURES = ["area", "rooms", "district=north", "district=south"]
DAYS = [date(2023, 12, 30) + timedelta(k * k) for k in range(20)]


def read(content, name="table.csv", **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    table = Table(name, **{"target": "price", "holdout": 0} | options)
    table.setup()
    return table


def column(table, feature):
    """A feature's training values, in the table's units."""
    schema, place = table.schema, table.schema["features"].index(feature)
    return table.splits["train"].inputs[:, place].numpy() * schema["scales"][place] + schema["means"][place]


def notes(table):
    return " ".join(table.schema["notes"])


def with_column(name, value):
    return "\n".join([f"area,rooms,district,price,{name}", *(f"{row},{value(k, row)}" for k, row in enumerate(ROWS))])


def predicted(table, text):
    Path("new.csv").write_text(text, encoding="utf-8")
    return read_inputs(table.schema, [Path("new.csv")])


def short(value):
    return value[:30] if isinstance(value, str) and "\n" not in value else ""


SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 4),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n  \n", 3),
    "title": "Houses sold\n\n" + CLEAN,
    "padded title that names the target": "Price,,,\n,,,\n" + CLEAN,
    "footnote": CLEAN + "\nSource: the land registry\n",
    "capitals": CLEAN.replace("area,rooms,district,price", "Area,Rooms,District,PRICE"),
    "spaces": CLEAN.replace(",", ", "),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "quotes": CLEAN.replace("north", '"north"'),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
    "a category in two spellings": CLEAN.replace("north", "North", 1),
    "row numbers": "".join(f"{k - 1 if k else ''},{line}\n" for k, line in enumerate(CLEAN.splitlines())),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_data(name):
    clean, saved = read(CLEAN), read(SAVED[name])
    assert clean.schema["features"] == FEATURES and not clean.schema["notes"]
    assert saved.splits["train"].fingerprint() == clean.splits["train"].fingerprint()
    assert list(saved.schema["columns"].values()) == list(clean.schema["columns"].values())


def test_so_do_gzip_parquet_and_excel():
    clean = read(with_column("sold", lambda k, row: DAYS[k]))
    Path("t.csv.gz").write_bytes(gzip.compress(Path("table.csv").read_bytes()))
    typed = duckdb.connect().read_csv("table.csv")
    typed.to_parquet("t[1].parquet")
    book = openpyxl.Workbook()
    book.active.append(["Notes on the data"])
    sheet = book.create_sheet("Sales")
    for row in [["Houses"], [], typed.columns, *typed.fetchall()]:
        sheet.append(row)
    book.save("t.XLSX")
    for name in ("t.csv.gz", "t[1].parquet", "t.XLSX"):
        assert (table := read(None, name)).splits["train"].fingerprint() == clean.splits["train"].fingerprint()
    assert "'Sales' is read" in notes(table)


def test_a_cell_merged_downwards_holds_for_its_rows():
    book = openpyxl.Workbook()
    for row in [[], [None, "zone", "price"], *([None, "ab"[k // 3], k * k] for k in range(6))]:
        book.active.append(row)
    book.active.merge_cells("B3:B5")
    book.save("t.xlsx")
    assert column(read(None, "t.xlsx"), "zone=b").tolist() == [0, 0, 0, 1, 1, 1]


def test_an_apostrophe_is_no_quote():
    table = read("x,g,y\n1,'s-Hertogenbosch,2\n2,Delft,3\n3,Goes',4\n4,Delft,5\n", target="y")
    assert column(table, "x").tolist() == [1, 2, 3, 4] and table.splits["train"].targets.tolist() == [2, 3, 4, 5]


def test_decimal_commas_in_every_column():
    table = read("x;y\n1,5;2,5\n2,5;3,5\n4,5;3,75\n", target="y")
    assert column(table, "x") == pytest.approx([1.5, 2.5, 4.5]) and table.splits["train"].targets[2] == 3.75


def test_a_quote_may_first_come_late():
    rows = [f"{k % 7},{'ab'[k % 2]},{k % 11}" for k in range(30_000)]
    table = read("\n".join(["x,g,price", *rows, '1,"c, d",2', '1,"a",2']))
    assert table.schema["columns"]["g"] == ["a", "b", "c, d"]


@pytest.mark.parametrize(
    ("delimiter", "cells", "other", "options", "expected"),
    [
        (";", ["599", "1.651"], "2,5", {}, [599, 1651]),
        (";", ["599", "1.651"], "2.5", {}, [599, 1.651]),
        (";", ["599", "1.651"], "2", {"decimal": "comma"}, [599, 1651]),
        (",", ["599", "1.651"], "2", {}, [599, 1.651]),
        (",", ["599", '"1,651"'], "2.5", {}, [599, 1651]),
        (",", ['"1,234.5"', "−2e3"], "2", {}, [1234.5, -2000]),
        (";", ["1.234,5", "1\u202f000"], "2", {}, [1234.5, 1000]),
        (",", ["USD 1.50", "USD 20.00"], "2", {}, [1.5, 20]),
        (",", ["-$3", '"$1,200.50"'], "2", {}, [-3, 1200.5]),
        (",", ["(5)", '"1,200.50"'], "2", {}, [-5, 1200.5]),
        (",", ["($5.00)", "$7.00"], "2", {}, [-5, 7]),
        (",", ["$  (5.00)", "$ -"], "2", {}, [-5, 0]),
        (",", ["0", "2 years"], "2", {}, [0, 2]),
        (",", ["1 year", "2 years"], "2", {}, [1, 2]),
    ],
)
def test_numbers_as_people_write_them(delimiter, cells, other, options, expected):
    rows = [["x", "other", "price"], *([cells[k % 2], other, str(k * k)] for k in range(8))]
    table = read("\n".join(map(delimiter.join, rows)), **options)
    assert column(table, "x")[:2] == pytest.approx(expected)
    assert ("without their unit: x" in notes(table)) == any(unit in cells[1] for unit in ("USD", "$", "year"))


@pytest.mark.parametrize(
    "cells",
    [
        ["01234", "20095"],
        ["2020_01", "2020_02"],
        ["<=50K", ">50K"],
        ["1 - 200 DM", "< 0 DM"],
        ["2", "3+"],
        ["Q1", "Q2"],
        ["EU", "NA"],
        ["2011-12", "2012-13"],
        ["1.2.10", "2.0.10"],
    ],
    ids=str,
)
def test_codes_and_ranges_are_categories(cells):
    assert read(with_column("code", lambda k, row: cells[k % 2])).schema["columns"]["code"] == cells


@pytest.mark.parametrize(
    ("layout", "part"),
    [
        *[(layout, 0) for layout in ("%F", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", '"%A, %B %d, %Y"')],
        *[("%Y%m%d", 0), ("%Y/%m/%d 7:00:00 AM GMT+1", 0.25), ("%F 6:00\u202fPM EST", 0.75)],
        *[("%Y年%m月%d日", 0), ("%FT08:00:00+02:00", 0.25), ("%m/%d/%Y 6:00 PM", 0.75)],
    ],
)
def test_dates_are_days(layout, part):
    table = read(with_column("sold", lambda k, row: DAYS[k].strftime(layout.replace("%F", "%Y-%m-%d"))))
    assert column(table, "sold") == pytest.approx([(day - date(1970, 1, 1)).days + part for day in DAYS], abs=1e-6)


def varied(cell):
    return "x,price\n" + "".join(f"{cell(k)},{k * k % 17}\n" for k in range(30))


@pytest.mark.parametrize("layout", ["13:{:02}", "1:{:02} PM", "13:{:02}:00"])
def test_times_are_hours(layout):
    assert column(read(varied(layout.format)), "x") == pytest.approx(13 + np.arange(30) / 60)


def test_births_are_in_the_past_and_a_stored_run_keeps_its_century():
    table = read(varied(lambda k: f"1/31/{50 + k}"))
    assert (np.diff(column(table, "x")) > 0).all() and "1940 to 2039" in notes(table)
    del table.schema["last_year"]
    assert column(read(None, schema=table.schema), "x")[0] == pytest.approx((date(2050, 1, 31) - date(1970, 1, 1)).days)


def test_a_stored_target_of_text_stays_text():
    first = read(varied(lambda k: ["(1)", "(2)"][k % 2]), target="x", categorical=["x"])
    assert read(None, target="x", schema=first.schema).splits["train"].targets.tolist() == [0, 1] * 15


def test_a_bare_fraction_is_not_taken_for_a_percentage():
    with pytest.raises(SgmcmcError, match="a fraction or a percentage"):
        predicted(read(varied("{}%".format)), "x\n0.05\n")


def test_typed_answers_and_other_programs_missing_values():
    assert read(varied(lambda k: "YNyn"[k % 4])).schema["columns"]["x"] == ["N", "Y"]
    assert read(varied(lambda k: {3: "<NA>", 4: r"\N"}.get(k, k))).schema["rows"] == 28
    assert "single row, which may be no data: Why?" in notes(
        read(varied(lambda k: k % 2 if k else "Why?").replace("\n1,", "\nyes,"), target="x")
    )


def test_the_order_of_day_and_month_can_be_given_and_holds_for_new_rows():
    table = read(with_column("sold", lambda k, row: f"01/{k % 12 + 1}/2024"), day_first=True)
    assert np.diff(column(table, "sold"))[0] == pytest.approx(31)
    found = predicted(table, "area,rooms,district,sold\n1,1,north,01/02/2024\n1,1,north,2024-02-01\n")
    assert torch.equal(*found.inputs)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN, {"target": "cost"}, "no column 'cost'.*area, rooms, district, price"),
        (CLEAN, {"ignore": ["size"]}, "no column 'size'"),
        (CLEAN, {"target": "district", "task": "regression"}, "is text"),
        (CLEAN, {"task": "classification"}, "measurements"),
        (CLEAN, {"test_rows": [20]}, "rows are 0 to 19"),
        (CLEAN.replace(ROWS[4], ",2,north,3.5"), {"missing": "refuse"}, "row 5 .*'area'.*missing"),
        (CLEAN.replace(ROWS[4], "50,5,2,north,3.5"), {}, "(?i)line: 6 .*50,5,2,north"),
        (CLEAN.replace(ROWS[4], '50,2,"north,3.5'), {}, "(?i)line: 6 "),
        (CLEAN.replace("\n", ",\n").replace(ROWS[4] + ",", "50,5,2,north,3.5"), {}, "row 5 .*no name above it"),
        (CLEAN.replace(ROWS[4], "50,two,north,3.5"), {}, "row 5 .*'rooms'.*not a number"),
        ("x,price\n" + "".join(f"{'none' if k % 3 else k},{k}\n" for k in range(90)), {}, "'none' is not a number"),
        (CLEAN + "Total,60,,100.2", {}, "row 21 .*'Total' marks a totals row"),
        (CLEAN + "2400,60,Summe,", {}, "'Summe' marks a totals row"),
        ("x,price\n" + "".join(f"{k},{k * k}\n" for k in range(1, 7)) + "21,91", {}, "row 7 .*is a totals row"),
        ("g,price\n" + "a,1\na,2\nA total,3\n" * 4 + "b,0\n" * 3, {}, "row 3 .*totals row"),
        (varied(float) + "14.5,8.07\n8.8,5.6\n", {}, "row 31 .*totals or means"),
        (varied(float).replace("\n", "\n435,242\n", 1), {}, "row 1 .*totals or means"),
        (CLEAN + "100,3,Median,5", {}, "'Median' marks a totals row"),
        ("g,price\na,yes\nb,no\n" * 4, {}, "row 3 .*repeats the header"),
        (varied(lambda k: f"${k}" if k else "TBD"), {}, "'TBD' is not a number"),
        (varied(lambda k: f"24-01-{k + 1:02}"), {}, "may have the year first"),
        (varied(lambda k: f"59:{k:02}" if k else "1:00:10"), {}, "'59:01' has two parts"),
        (with_column("gene", lambda k, row: ["Aa", "aa"][k % 2]), {}, "also spelt"),
        (with_column("sold", lambda k, row: f"01/{k % 12 + 1}/2024"), {}, "day or the month first.*data.day_first"),
        (with_column("sold", lambda k, row: f"2023-02-{k + 10}"), {}, "'2023-02-29' is not a date"),
        ('x,price\n"1,250",1\n"2,250",3\n', {}, "decimal mark or a thousands mark"),
        ("x;price\n1;599\n2;1.651\n", {}, "'1.651' may have a decimal mark or a thousands mark"),
        (with_column("far", lambda k, row: f"{k * k}e200"), {}, "'far'.*another unit"),
        (with_column("near", lambda k, row: f"{k * k}e-200"), {}, "'near'.*another unit"),
        (with_column("twice", lambda k, row: 2 * int(row.split(",")[1])), {"keep": "twice"}, "'rooms', 'twice' are"),
        (with_column("leak", lambda k, row: row.split(",")[3]), {}, "exact function of leak"),
        (with_column("area", lambda k, row: k), {}, "two columns named 'area'"),
        (b"price\n\x81\x8d\n", {}, "not text"),
        ("\n".join(CLEAN.splitlines()[:8]), {}, "too few"),
        ("area,price\n", {}, "no rows"),
    ],
    ids=short,
)
def test_a_fault_is_named_with_its_place(text, options, message):
    with pytest.raises(SgmcmcError, match=message):
        linear_model(read(text, **options).schema, Flat())


def test_limits_hold_for_what_a_file_unpacks_to(monkeypatch):
    monkeypatch.setattr("sgmcmc.data.tables.cells.MOST_BYTES", 1000)
    for content, name in [(CLEAN * 9, "t.csv"), (gzip.compress(CLEAN.encode() * 9), "t.csv.gz")]:
        with pytest.raises(SgmcmcError, match="larger than"):
            read(content, name)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("CustomerID", lambda k, row: 7 * k * k, "identifiers"),
        ("Unnamed: 0", lambda k, row: k, "row numbers"),
        ("owner", lambda k, row: f"owner {k}", "names"),
        ("year", lambda k, row: 2020.1, "constant"),
        ("twice", lambda k, row: 2 * int(row.split(",")[1]) + 1, "collinear"),
        ("pool", lambda k, row: k if k < 5 else "", "mostly missing"),
        ("blank", lambda k, row: "", "empty"),
    ],
    ids=short,
)
def test_a_useless_column_is_left_out_and_named(name, value, reason):
    table = read(with_column(name, value))
    (note,) = table.train_dataloader().notes
    assert table.schema["features"] == FEATURES and reason in note and name in note
    assert torch.equal(predicted(table, CLEAN).inputs, table.splits["train"].inputs)


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("paid", lambda k, row: k * k, {}),
        ("index", lambda k, row: k * k / 8, {}),
        ("group_id", lambda k, row: k % 4, {}),
        ("id", lambda k, row: k, {"keep": ["ID"]}),
        ("twice", lambda k, row: 2 * int(row.split(",")[1]), {"collinear": "keep"}),
    ],
    ids=short,
)
def test_other_columns_stay(name, value, options):
    assert read(with_column(name, value), **options).schema["features"] == [*FEATURES, name]


def test_the_parts_of_a_total_do_not_predict_it():
    rows = np.random.default_rng(0).integers(100, size=(30, 3))
    table = read("a,b,c,price\n" + "".join(f"{a},{b},{c},{a + c}\n" for a, b, c in rows))
    assert table.schema["features"] == ["b"] and "add up to price: a, c" in notes(table)


def test_only_a_column_of_too_many_values_has_its_rare_ones_pooled():
    zones = [f"z{k % 3}" for k in range(300)] + [f"rare{k}" for k in range(120)]
    table = read("zone,kind,price\n" + "".join(f"{z},{'ab'[k == 5]},{k % 13}\n" for k, z in enumerate(zones)))
    assert table.schema["features"] == ["zone=z1", "zone=z2", "zone=(other)", "kind=b"] and "120 of 123" in notes(table)
    assert torch.equal(*predicted(table, "zone,kind\nrare7,a\nnever seen,a\n").inputs)


def test_rows_that_stray_quotes_join_are_named():
    assert "several lines: district (first in row 4)" in notes(
        read(CLEAN.replace(ROWS[3], '1,2,"north,3').replace(ROWS[4], '4,5,south",6'))
    )


GAPS = CLEAN.replace(ROWS[2], "NA,2,north,3.5").replace(ROWS[4], "50,2,,3.5").replace(ROWS[6], "50,2,north,")


def test_missing_text_is_a_category_and_rows_set_aside_are_counted():
    table = read(GAPS)
    assert table.schema["features"] == [*FEATURES, "district=(missing)"] and len(table.splits["train"]) == 18
    assert "1 of 20 rows, which have no price" in notes(table) and "lack a number: area (1)" in notes(table)
    found = predicted(table, GAPS)
    assert found.usable == [k != 2 for k in range(20)] and "No prediction for 1 of 20" in found.notes[0]
    assert torch.equal(found.inputs[np.arange(19) != 5], table.splits["train"].inputs)
    assert read(GAPS, test_rows=[2, 7]).splits["test"].targets.tolist() == [float(ROWS[7].split(",")[3])]


def test_a_missing_number_is_filled_from_the_training_rows_alone():
    table = read(GAPS.replace(ROWS[0], "1e6,2,north,3"), missing="fill", test_rows=[0])
    area, gap = column(table, "area"), column(table, "area is missing") > 0.5
    assert gap.sum() == 1 and area[gap] == pytest.approx(area[~gap].mean()) and area.max() < 200
    assert torch.equal(predicted(table, "area,rooms,district\n,2,north\n").inputs, table.splits["train"].inputs[gap])


def test_a_linear_models_intervals_cover_when_numbers_are_missing():
    """z has no effect, and x is missing more often where z is large. Filling x would hand its effect to z."""
    random, repeats, size, covered = np.random.default_rng(0), 40, 150, {"drop": [], "fill": []}
    for repeat in range(repeats):
        x, z = random.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], size).T
        y, seen = x + random.normal(size=size) / 2, np.where(random.normal(z) > 0.5, np.nan, x)
        np.savetxt("table.csv", np.c_[seen, z, y], delimiter=",", header="x,z,price", comments="")
        for missing in ["drop", "fill"] if repeat < 8 else ["drop"]:
            table = read(None, missing=missing)
            targets = table.splits["train"].targets.numpy()
            design = np.column_stack([*(column(table, f) for f in table.schema["features"]), np.ones(len(targets))])
            means, (squares,), *_ = np.linalg.lstsq(design, targets)
            freedom = len(design) - len(means) - 1  # Flat in the coefficients and in sigma.
            scales = np.sqrt(squares / freedom * np.linalg.inv(design.T @ design).diagonal())
            truth = [feature == "x" for feature in table.schema["features"]]
            inside = np.abs(means[:-1] - truth) < stats.t.ppf(0.95, freedom) * scales[:-1]
            covered[missing].append(inside[[0, -1]])
    assert (np.mean(covered["drop"], 0) >= 0.8).all() and np.mean(covered["fill"], 0)[1] < 0.3


def test_every_row_is_used_once_and_every_category_trains():
    table = read(CLEAN.replace(ROWS[7], "50,2,east,3.5"), holdout=0.4)
    assert [len(split) for split in table.splits.values()] == [12, 4, 4]
    fixed = read(CLEAN, test_rows=[3, 0]).splits
    assert fixed["test"].targets.tolist() == [float(ROWS[k].split(",")[3]) for k in (3, 0)]
    assert len(fixed["train"]) == 18 and "rooms=5" in read(CLEAN, categorical=["ROOMS"]).schema["features"]


def test_a_stored_schema_finds_its_columns_wherever_they_have_moved():
    first = read(GAPS, holdout=0.3)
    moved = "\n".join(",".join(line.split(",")[::-1]) for line in GAPS.splitlines())
    again = read(moved, holdout=0.3, schema=first.schema)
    assert [s.fingerprint() for s in again.splits.values()] == [s.fingerprint() for s in first.splits.values()]


def test_a_schema_of_the_first_release_reads_its_table_as_that_did():
    """It took ids, postcodes and 2020_01 for numbers, dates for categories, and every point for a decimal point."""
    rows = [f"{k};0{100 + k * k};2020_0{k % 3 + 1};2024-01-0{k % 2 + 1};{k + 1}.651;0{k % 2}" for k in range(6)]
    columns = {"id": None, "zip": None, "month": None, "day": ["2024-01-01", "2024-01-02"], "fee": None}
    schema = {"target": "y", "columns": columns, "features": ["id", "zip", "month", "day=2024-01-02", "fee"]}
    schema |= {"means": [0] * 5, "scales": [1] * 5, "rows": 6, "classes": ["0", "1"], "collinear": []}
    train = (table := read("\n".join(["id;zip;month;day;fee;y", *rows]), target="y", schema=schema)).splits["train"]
    assert train.inputs[1].tolist() == [1, 101, 202002, 1, 2.651] and train.targets.tolist() == [0, 1] * 3
    assert torch.equal(predicted(table, Path("table.csv").read_text()).inputs, train.inputs)


PUBLISHED = {
    "adult": ("income", 30162, 95),
    "ames": ("SalePrice", 2274, 256),
    "bike": ("cnt", 731, 12),
    "credit": ("default", 1000, 48),
    "diamonds": ("price", 53940, 23),
    "epil": ("y", 236, 8),
    "insurance": ("charges", 1338, 8),
    "mpg": ("mpg", 392, 8),
    "penguins": ("body_mass_g", 342, 10),
    "rare": ("y", 5000, 4),
    "taxis": ("fare", 6341, 80),
    "titanic": ("survived", 714, 9),
    "wine": ("quality", 1599, 11),
    "wisconsin": ("diagnosis", 569, 30),
}


@real_data
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_table_needs_only_its_target(name):
    target, rows, features = PUBLISHED[name]
    table = read(None, f"{os.environ['SGMCMC_DATA']}/tables/{name}.csv", target=target, holdout=0.2)
    assert sum(map(len, table.splits.values())) == rows
    assert linear_model(table.schema, Flat()).network.in_features == features

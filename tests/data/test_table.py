from pathlib import Path

import numpy as np
import pytest
from helpers import summary
from scipy import special

from sgmcmc import Flat
from sgmcmc.cli.train import train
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


def read(text, **options):
    Path("table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    table = Table("table.csv", **{"target": "price", "holdout": 0} | options)
    table.setup()
    linear_model(table.schema, Flat())
    return table


def with_column(name, value):
    return "\n".join([f"area,rooms,district,price,{name}", *(f"{row},{value(k, row)}" for k, row in enumerate(ROWS))])


SAVED = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 4),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n  \n", 3),
    "title": "Houses sold\n\n" + CLEAN,
    "padded title that names the target": "Price,,,\n,,,\n" + CLEAN,
    "capitals": CLEAN.replace("area,rooms,district,price", "Area,Rooms,District,PRICE"),
    "spaces": CLEAN.replace(",", ", "),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "quotes": CLEAN.replace("north", '"north"'),
    "decomposed accents": CLEAN.replace("ü", "u\u0308", 1),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_data(name):
    clean = read(CLEAN)
    assert clean.schema["features"] == ["area", "rooms", "district=north", "district=south"]
    assert read(SAVED[name]).splits["train"].fingerprint() == clean.splits["train"].fingerprint()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN, {"target": "cost"}, "no column 'cost'.*area, rooms, district, price"),
        (CLEAN, {"ignore": ["size"]}, "no column 'size'"),
        (CLEAN, {"target": "district", "task": "regression"}, "is text"),
        (CLEAN, {"task": "classification"}, "measurements"),
        (CLEAN.replace(ROWS[4], ",2,north,3.5"), {}, "row 5 .*'area'.*missing"),
        (CLEAN.replace(ROWS[4], "50,2,NA,3.5"), {}, "row 5 .*'district'.*missing"),
        (CLEAN.replace(ROWS[4], "50,2,north"), {}, "row 5 .*'price'.*missing"),
        (CLEAN.replace(ROWS[4], "50,5,2,north,3.5"), {}, "row 5 .*no name above it"),
        (CLEAN.replace(ROWS[4], "50,two,north,3.5"), {}, "row 5 .*'rooms'.*not a plain number"),
        (CLEAN.replace(ROWS[4], "50,2,North,3.5"), {}, "also spelt"),
        (with_column("fee", lambda k, row: f"{k % 3} €"), {}, "'fee'.*not a plain number"),
        (with_column("fee", lambda k, row: f'"{k + 1},250"'), {}, "decimal comma or a thousands mark"),
        (with_column("code", lambda k, row: f"house-{k}"), {}, "'code'.*identifier.*data.ignore"),
        (with_column("twice", lambda k, row: 2 * int(row.split(",")[1]) + 1), {}, "'rooms', 'twice' are collinear"),
        (with_column("year", lambda k, row: 2020), {}, "'year' is constant"),
        (with_column("leak", lambda k, row: row.split(",")[3]), {}, "exact function of leak"),
        (with_column("area", lambda k, row: k), {}, "two columns named 'area'"),
        (CLEAN.encode("latin-1"), {}, "not UTF-8"),
        ("\n".join(CLEAN.splitlines()[:8]), {}, "too few"),
        ("area,price\n", {}, "no rows"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_fault_is_named_with_its_place(text, options, message):
    with pytest.raises(SgmcmcError, match=message):
        read(text, **options)


def test_limits_are_refused_before_reading(monkeypatch):
    monkeypatch.setattr("sgmcmc.data.csv_file.MOST_BYTES", 10)
    with pytest.raises(SgmcmcError, match="larger than"):
        read(CLEAN)


def test_every_row_is_used_once_and_every_category_trains():
    table = read(CLEAN.replace(ROWS[7], "50,2,east,3.5"), holdout=0.4)
    assert [len(split) for split in table.splits.values()] == [12, 4, 4]
    fixed = read(CLEAN, test_rows=[3, 0]).splits
    assert (
        fixed["test"].targets.tolist() == [float(ROWS[k].split(",")[3]) for k in (3, 0)] and len(fixed["train"]) == 18
    )
    assert "rooms=5" in read(CLEAN, categorical=["ROOMS"]).schema["features"]


def sampled(columns, *overrides):
    lines = [",".join(columns), *(",".join(map(str, row)) for row in zip(*columns.values(), strict=True))]
    Path("table.csv").write_text("\n".join(lines))
    train(["data=csv", "data.path=table.csv", "data.target=y", "data.batch_size=32", *overrides, "hydra.run.dir=run"])
    return summary()


def test_coefficients_come_by_name_in_the_tables_own_units():
    random = np.random.default_rng(1)
    stamp, tiny, rare = 1.7e9 + 1e4 * random.normal(size=600), 1e-6 * random.normal(size=600), np.arange(600) < 6
    close = stamp + 30 * random.normal(size=600)
    y = 5e6 + 0.01 * stamp + 3e7 * tiny + 9 * rare + 2 * random.normal(size=600)
    columns = {"stamp": stamp, "close": close, "sigma": tiny, "kind": np.where(rare, "rare", "common"), "y": y}
    result = sampled(columns, "data.holdout=0")
    design = np.column_stack([stamp, close, tiny, rare])
    inverse = np.linalg.pinv((design - design.mean(0)) / design.std(0)) / design.std(0)[:, None]
    means = inverse @ (y - y.mean())
    residuals = y - y.mean() - (design - design.mean(0)) @ means
    sds = np.linalg.norm(inverse, axis=1) * np.linalg.norm(residuals) / (600 - 5 - 3) ** 0.5
    for name, mean, sd in zip(["stamp", "close", "sigma (column)", "kind=rare"], means, sds, strict=True):
        found = result["parameters"][name]
        assert abs(found["mean"] - mean) < 0.15 * sd and found["sd"] == pytest.approx(sd, rel=0.1)
    assert result["parameters"]["sigma"]["mean"] == pytest.approx(residuals.std(), rel=0.02) and not result["warnings"]


def test_logistic_regression_matches_quadrature():
    random = np.random.default_rng(2)
    x = random.normal(size=80)
    x, y = (x - x.mean()) / x.std(), random.random(80) < special.expit(1.5 * x - 0.5)
    result = sampled(
        {"x": x, "y": np.where(y, "yes", "no")}, "model=logistic_regression", "data.holdout=0", "trainer.max_steps=2000"
    )
    grid = np.stack(np.meshgrid(*2 * [np.linspace(-5, 5, 201)]), -1).reshape(-1, 2)
    logits = grid[:, :1] + grid[:, 1:] * x
    weights = special.softmax(special.log_expit(np.where(y, logits, -logits)).sum(1) - (grid**2).sum(1) / (2 * 2.5**2))
    means = weights @ grid
    for name, mean, sd in zip(["intercept", "x"], means, (weights @ (grid - means) ** 2) ** 0.5, strict=True):
        found = result["parameters"][name]
        assert abs(found["mean"] - mean) < 0.15 * sd and found["sd"] == pytest.approx(sd, rel=0.1)


def test_an_mlp_regresses_and_classifies():
    random = np.random.default_rng(3)
    x = random.uniform(-2, 2, 300)
    assert (
        sampled({"x": x, "y": 100 * np.abs(x) + 5 * random.normal(size=300)}, "model=mlp", "trainer.max_steps=2000")[
            "metrics"
        ]["test/rmse"]
        < 8
    )
    Path("run").rename("regression")
    classes = {"x": x, "y": np.array(["a", "b", "c"])[(np.abs(x) * 1.5).astype(int)]}
    assert sampled(classes, "model=mlp", "trainer.max_steps=1500")["metrics"]["test/accuracy"] > 0.85

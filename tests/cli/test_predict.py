import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import summary
from PIL import Image

from sgmcmc.cli.predict import predict
from sgmcmc.cli.train import train
from sgmcmc.data.new_inputs import read_inputs
from sgmcmc.runs import files


def predicted(*inputs):
    predict(["run", *inputs, "--out", "out.csv"])
    with Path("out.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_table_is_matched_by_name_from_the_runs_folder_alone():
    random = np.random.default_rng(0)
    rows = [
        (area := random.uniform(30, 200), "ab"[k % 2], 3 * area + 50 * (k % 2) + random.normal()) for k in range(200)
    ]
    Path("houses.csv").write_text("area,zone,price\n" + "".join(f"{a},{z},{p}\n" for a, z, p in rows))
    train(["data=csv", "data.path=houses.csv", "data.target=price", "trainer.max_steps=200", "hydra.run.dir=made"])
    shutil.move("made", "run"), Path("houses.csv").unlink()
    Path("new.csv").write_text("id;ZONE;mean;Area\n007;b;-5;100,5\n=1+1;a;@x;50\n")
    first, second = predicted("new.csv")
    assert [first["id"], second["id"], first["mean (input)"], second["mean (input)"]] == ["007", "'=1+1", "-5", "'@x"]
    assert [float(first["mean"]), float(second["mean"])] == pytest.approx([351.5, 150], abs=0.5)
    assert float(first["sd"]) == pytest.approx(summary()["parameters"]["sigma"]["mean"], rel=0.03)
    assert float(first["q95"]) - float(first["q05"]) == pytest.approx(3.29 * float(first["sd"]), rel=0.01)
    shutil.move("out.csv", "new.csv")
    again = predicted("new.csv")[0]
    assert (again["mean (input)"], again["mean (input) (input)"]) == ("-5", first["mean"])
    for text, message in [
        ("area,zone\n1,a\n2,c\n", "row 2.*'c' was not seen"),
        ("area,id\n1,2\n", "no column 'zone'"),
        ("area,zone\nbig,a\n", "not a number"),
    ]:
        Path("new.csv").write_text(text)
        with pytest.raises(SystemExit, match=message):
            predicted("new.csv")
    with pytest.raises(SystemExit, match="overwrite"):
        predict(["run", "new.csv", "--out", "new.csv"])


@pytest.mark.parametrize(("model", "filled"), [("linear_regression", False), ("mlp", True)])
def test_new_rows_are_treated_as_the_training_rows_were(model, filled, capsys):
    rows = [f"{k},{'' if k == 1 else k % 7},{k % 5},{2 * (k % 5)},{k % 7 + k % 3}\n" for k in range(40)]
    Path("t.csv").write_text(",x,z,twice,y\n" + "".join(rows))
    job = ["data=csv", "data.path=t.csv", "data.target=y", "data.holdout=0", "sampler=sgd", "trainer.max_steps=5"]
    train([*job, f"model={model}", "hydra.run.dir=run"])
    features = files.read_config(Path("run"))["schema"]["features"]
    assert features == (["x", "x is missing", "z", "twice"] if filled else ["x", "z"])
    found = predicted("t.csv")
    assert [row["column 1"] for row in found] == list(map(str, range(40)))
    assert [bool(row["mean"]) for row in found[:3]] == [True, filled, True] and found[0]["mean"] == found[35]["mean"]
    assert ("filled as in training: x" if filled else "No prediction for 1 of 40 rows") in capsys.readouterr().out


def test_images_of_any_size_and_mode(small_data, capsys):
    train(["model=mnist_bnn", "sampler=sgd", "sampler.kernel.lr=0.5", "trainer.max_steps=30", "hydra.run.dir=run"])
    pixels = np.add.outer(np.arange(28) * 8, np.arange(28)).astype(np.uint8)
    plain, upright = Image.fromarray(pixels), Image.Exif()
    upright[0x0112] = 6
    Path("images").mkdir()
    for mode in ("L", "RGB", "RGBA", "P"):
        plain.convert(mode).save(f"images/{mode}.png")
    Image.fromarray(pixels.astype(np.uint16) * 257).save("images/sixteen.png")
    plain.resize((280, 280)).convert("CMYK").save("images/large.jpg", quality=98)
    plain.rotate(90).save("images/turned.png", exif=upright)
    found = read_inputs({"image": [1, 28]}, [Path("images")])
    read, names = found.inputs, found.labels
    assert len(read) == 7 and np.abs(read[:, 0].numpy().astype(int) - pixels).max() <= 3
    Path("images/notes.pdf").write_bytes(b"%PDF-1.4")
    rows = predicted("images")
    assert "notes.pdf: it is in no image format" in capsys.readouterr().out
    assert [row["file"] for row in rows] == names["file"]
    assert sum(float(rows[0][f"p({digit})"]) for digit in range(10)) == pytest.approx(1)
    Path("broken.png").write_bytes(b"no image")
    with pytest.raises(SystemExit, match=r"broken\.png cannot be read"):
        predicted("broken.png")


def test_user_and_film_pairs(small_data):
    train(["model=pmf", "sampler=sgd", "sampler.kernel.lr=0.5", "trainer.max_steps=200", "hydra.run.dir=run"])
    Path("pairs.csv").write_text("Film,User\n3,14\n3,10\n999,999\n")
    assert [float(row["mean"]) for row in predicted("pairs.csv")] == pytest.approx([4.7, 1.3, 3], abs=0.4)

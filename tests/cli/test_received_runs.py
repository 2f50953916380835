"""A run folder is data: nothing in it is executed, and nothing of it is lost."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, summary

import sgmcmc
from sgmcmc.cli import CONFIGS, trust
from sgmcmc.cli.predict import predict
from sgmcmc.cli.report import report
from sgmcmc.cli.train import train
from sgmcmc.runs import files, parts

STORED = ROOT / "tests/stored_runs/release-0.1"
COMMANDS = [
    lambda: predict(["table", "new.csv", "--out", "out.csv"]),
    lambda: train(["resume=table"]),
]


@pytest.fixture(autouse=True)
def copies(own_folder):
    for name in ("table", "sweep", "hmc-sampling", "houses.csv", "new.csv"):
        (shutil.copytree if (STORED / name).is_dir() else shutil.copy)(STORED / name, name)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != ".lock"}


def refusal(command, *arguments):
    """Which leaves every file as it was."""
    before = contents()
    with pytest.raises(SystemExit) as stop:
        command(*arguments)
    assert contents() == before and not Path("made").exists()
    return stop.value.code


def edit(path, old, new):
    text = Path(path).read_text(encoding="utf-8")
    assert old in text
    Path(path).write_text(text.replace(old, new, 1), encoding="utf-8")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("x: !!pairs [a: {_target_: os.mkdir, _args_: [made]}]", "plain values"),
        ("x: !!omap [a: {_target_: os.mkdir, _args_: [made]}]", "plain values"),
        ("x: !!python/object/apply:os.mkdir [made]", "plain values"),
        ("x: &loop [*loop]", "damaged"),
        ("x: [[{_target_: os.mkdir, _args_: [made]}]]", "trust"),
        ("x: {_target_: [os.mkdir]}", "trust"),
        ("x: {<<: {_target_: os.mkdir}, _args_: [made]}", "trust"),
    ],
)
def test_a_config_is_plain_data_at_every_door(entry, message):
    edit("table/config.yaml", "\nmodel:\n", f"\nmodel:\n  {entry}\n")
    assert all(message in refusal(command) for command in COMMANDS)
    with suppress(SystemExit):  # A report builds the model only for some pictures.
        report(["table", "--out", "out.html"])
    assert not Path("made").exists()


def test_a_stored_string_is_never_interpolated(monkeypatch):
    monkeypatch.setenv("COLUMN", "price")
    edit("table/config.yaml", "target: price", "target: ${oc.env:COLUMN}")
    assert "${oc.env:COLUMN}" in refusal(train, ["resume=table"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("trainer: {", "trainer: {default_root_dir: made, ", "trust=true"),
        ("trainer: {", "trainer: {profiler: simple, ", "trust=true"),
        ("\nsampler:\n", "\nsampler:\n  directory: made\n", "hydra.run.dir"),
    ],
)
def test_a_stored_config_cannot_send_files_elsewhere(old, new, message):
    edit("table/config.yaml", old, new)
    assert message in refusal(train, ["resume=table"])


def test_nor_can_a_link():
    Path("sweep/multirun.yaml").symlink_to(Path("houses.csv").resolve())
    assert "multirun.yaml is a link" in refusal(train, ["resume=sweep"])


def test_every_bundled_config_and_public_class_is_in_the_table():
    configs = [yaml.safe_load(path.read_text(encoding="utf-8")) for path in CONFIGS.glob("*/**/*.yaml")]
    named = {value for key, value in files.leaves(configs) if key.endswith("_target_")}
    named |= {f"sgmcmc.{name}" for name in sgmcmc.__all__ if isinstance(getattr(sgmcmc, name), type)}
    assert named <= parts.PARTS.keys() and all(callable(parts.find(name)) for name in parts.PARTS)


def test_a_sweep_cannot_make_hydra_load_a_file():
    Path("notes.yaml").write_text("# @package _global_\nmodel: {x: {_target_: os.mkdir, _args_: [made]}}\n")
    path = os.path.relpath("notes", CONFIGS / "experiment")
    Path("sweep/sweep.json").write_text(json.dumps({"arguments": ["-m", f"experiment={path}"]}))
    assert "trust=true" in refusal(train, ["resume=sweep"])


@pytest.mark.parametrize(
    "argument",
    [
        *("sampler=sgld,../../x", "model.prior=/x", "+variant=[../x]", "+sampler@model=sgld", "+__pycache__=../x"),
        *("+model.x._target_=os.mkdir", "+model.x={_target_:os.mkdir}", "+model.x=1,[{_target_:os.mkdir}]"),
        *("+model.prior._args_=[1]", "+model.x='${oc.create:{}}'", "+trainer.default_root_dir=x", "--config-dir=."),
        *("hydra.searchpath=[.]", "hydra/launcher=x", "+hydra.launcher.setup=[ls]", "hydra.launcher.qos='a;ls'"),
        *("hydra.sweep.subdir=..", "+hydra={job:{chdir:true}}", "not an override"),
    ],
)
def test_a_sweeps_other_routes_need_trust(argument):
    assert trust.in_command(["-m", "seed=0,1", argument]) == argument


def test_ordinary_sweeps_need_none():
    command = """-m launcher=slurm hydra.launcher.partition=gpu hydra.launcher.gpus_per_node=1 seed=range(4)
        experiment=compare budget=3 variant=figure1/HMC sampler=glob(sg*) model.prior=gaussian,flat data=csv
        data.path='a(1).csv' model.hidden=[10],[20,20] tuned.lr={sgd:0.1} +trainer.deterministic=true
        +sampler.likelihood._target_=sgmcmc.Categorical"""
    assert trust.in_command(command.split()) is None


def test_nothing_is_imported_from_the_working_folder():
    for name in ("tabulate", "optree", "dill", "pandas", "safetensors"):
        Path(f"table/{name}.py").write_text("import os; os.mkdir('made')")
    code = "import sys; sys.path.remove(''); from sgmcmc.cli.main import main; sys.path.insert(0, ''); main()"
    subprocess.run(
        [sys.executable, "-c", code, "predict", ".", "../new.csv", "--out", "p.csv"], cwd="table", check=True
    )
    assert not Path("table/made").exists()


@pytest.mark.parametrize(
    "out",
    [
        *("houses.csv", "new.csv", "link.csv", ".", "table/config.yaml", "table/resume.ckpt", "table/summary.json"),
        *("table/samples/manifest.json", "table/samples/x.csv", "sweep/sweep.json", "hmc-sampling/resume.ckpt"),
    ],
)
def test_predict_overwrites_no_input_and_no_runs_file(out):
    Path("link.csv").symlink_to("houses.csv")
    assert "--out" in refusal(predict, ["table", "new.csv", "--out", out])


def test_nor_does_report_and_both_may_replace_their_own_results():
    assert "overwrite" in refusal(report, ["sweep", "--out", "houses.csv"])
    edit("table/config.yaml", "path: houses.csv", "path: /elsewhere/houses.csv")
    assert "overwrite" in refusal(report, ["table", "--out", "houses.csv"])
    for _ in range(2):
        predict(["table", "new.csv", "--out", "table/result.csv"])
    assert Path("table/result.csv").read_text(encoding="utf-8").count("\n") == 4


def test_predict_says_what_loading_warns_of(capsys):
    predict(["hmc-sampling", "new.csv", "--out", "out.csv"])
    assert "Warning: hmc-sampling is unfinished: it has 4 of 8 draws." in capsys.readouterr().err.splitlines()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda area, zone, price: (area, zone.replace("south", "southern"), price), "southern"),
        (lambda area, zone, price: (2 * int(area), zone, price), "different data"),
        (lambda area, zone, price: (area, zone, 2 * int(price)), "different data"),
    ],
)
def test_resuming_on_changed_data_is_refused_before_anything_is_written(change, named):
    header, *rows = Path("houses.csv").read_text(encoding="utf-8").splitlines()
    lines = [header, *(",".join(map(str, change(*row.split(",")))) for row in rows)]
    Path("houses.csv").write_text("\n".join(lines), encoding="utf-8")
    assert named in refusal(train, ["resume=hmc-sampling"])


def test_a_column_that_has_only_moved_is_no_change():
    lines = Path("houses.csv").read_text(encoding="utf-8").splitlines()
    Path("houses.csv").write_text("\n".join(",".join(line.split(",")[::-1]) for line in lines), encoding="utf-8")
    train(["resume=hmc-sampling"])
    assert list(summary("hmc-sampling")["parameters"])[:2] == ["intercept", "area"]


def test_a_change_to_a_held_out_row_is_refused():
    from sgmcmc.data.table import Table

    train(["resume=hmc-sampling"])
    price = int(Table("houses.csv", "price").load()["val"].targets[0])
    edit("houses.csv", f",{price}\n", f",{price + 1}\n")
    assert "val split" in refusal(train, ["resume=hmc-sampling", "trainer.max_steps=200"])


def test_a_refused_change_leaves_a_sweep_resumable():
    record = Path("sweep/sweep.json").read_text()
    with pytest.raises(SystemExit, match="temperature"):
        train(["resume=sweep", "seed=choice(1)", "sampler.temperature=2"])
    assert Path("sweep/sweep.json").read_text() == record
    assert summary("sweep/linear_regression_sghmc_seed=1")["status"] == "interrupted"


@pytest.mark.parametrize("rewritten", [False, True])
def test_a_cut_config_is_named_wherever_it_is_cut(rewritten):
    if rewritten:
        train(["resume=table", "trainer.max_steps=110"])
    text = Path("table/config.yaml").read_bytes()
    ends = [index + 1 for index, byte in enumerate(text[:-1]) if byte == 10] if rewritten else []
    for end in [*range(0, len(text) - 1, 97), *ends]:
        Path("table/config.yaml").write_bytes(text[:end])
        assert refusal(COMMANDS[0]).startswith("Error: table/config.yaml is missing or damaged")

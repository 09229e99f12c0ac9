"""What the commands tell their users."""

import ast
import json
import logging
import re
import tomllib
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile

import gpuclassify
from gpuclassify.cli import COMMANDS, main
from gpuclassify.commands.common.run_display import log_details
from gpuclassify.diagnostics import doctor
from gpuclassify.engines import choose
from gpuclassify.engines.base.interface import EngineOptions
from gpuclassify.model.formats import native
from gpuclassify.options.advice import flags_lacking, without_advice
from gpuclassify.pipeline.run import job
from tests.engines.cuda.checks import drivers
from tests.networks import noise, small_model

PACKAGE = Path(gpuclassify.__file__).parent
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
OWN_WORDS = re.compile(r"\b(rims?|stretch(ed|es)?|mend(s|ed)?|chains? of|cards?|recipe is|staffing)\b", re.IGNORECASE)


def flags_of(name):
    return {flag for param in main.get_command(None, name).params for flag in param.opts} | {"--help"}


def named_flags(text):
    """The options that a text names, but for those in another command's line."""
    return set(FLAG.findall(re.sub(r"`[^`]*`|gpuclassify (convert|train) .*", "", text)))


def strings_in(*patterns):
    """Each string in these files of the package, other than docstrings."""
    for path in (path for pattern in patterns for path in PACKAGE.glob(pattern)):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        skipped = {node.value for node in nodes if isinstance(node, ast.Expr)}
        skipped |= {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in set(nodes) - skipped:
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


@pytest.fixture
def image(tmp_path):
    (tmp_path / "in").mkdir()
    tifffile.imwrite(tmp_path / "in/a.tif", noise((20, 30)))


def test_a_plain_run_says_where_the_results_are_and_how_fast_it_went(classify, image, tmp_path):
    result = classify()
    outcome, speed = result.stdout.splitlines()
    assert outcome == f"1 input: 1 done. The results are in {tmp_path / 'out'}"
    assert re.fullmatch(r"600 px in .* s after .* s of start-up: .*px/s on cpu\.", speed)
    assert [line for line in result.stderr.splitlines() if "%" not in line] == ["Running on cpu"]


def test_verbose_adds_the_engine_its_reason_and_the_stages(classify, image):
    told = classify("--verbose").stderr
    assert "The dense engine runs in fp32: windows can share all their work" in told
    assert "Seconds by stage" in told
    assert "engine" not in classify("--overwrite").stderr


@pytest.mark.parametrize(("engine", "reason"), [("auto", "windows can share all their work"), ("sgemm", None)])
def test_the_report_has_the_engines_reason(classify, image, tmp_path, engine, reason):
    classify("--engine", engine, "--report", tmp_path / "report.json")
    (worker,) = json.loads((tmp_path / "report.json").read_text())["workers"]
    assert worker["reason"] == reason


@pytest.mark.parametrize("options", [[], ["--shard=0/2"], ["--format=zarr"], ["--name={stem}/result"]])
def test_a_failed_run_leaves_no_empty_folder_and_removes_none_that_was_there(classify, tmp_path, options):
    (tmp_path / "bad.tif").write_text("no image")
    (tmp_path / "old").mkdir()
    for output in "new/out", "old/out", "old":
        classify(*options, inputs=["bad.tif"], output=output, status=1)
        assert {path.name for path in tmp_path.rglob("*")} == {"bad.tif", "old"}


def test_a_failed_shard_leaves_the_folder_that_another_has_made(classify, tmp_path, monkeypatch):
    (tmp_path / "bad.tif").write_text("no image")
    monkeypatch.setattr(job, "clear_leftovers", lambda _: (tmp_path / "out").mkdir(exist_ok=True))
    classify("--shard=0/2", inputs=["bad.tif"], status=1)
    assert (tmp_path / "out").is_dir()


@drivers("emulator")
def test_a_slower_engine_is_told_without_verbose(driver, monkeypatch, caplog):
    driver.card = replace(driver.card, name="Tesla V100", capability=70)
    monkeypatch.setattr(choose, "select_driver", lambda *_: driver)
    with caplog.at_level(logging.WARNING), choose.open_engine(small_model(), EngineOptions()) as engine:
        assert engine.info.engine == "sgemm"
    assert "slower: Tesla V100 is older than Turing" in caplog.text


@pytest.mark.parametrize(
    ("stages", "gpus", "words"),
    [
        ({"classify": 9, "write": 50}, 1, ("the network (GPU 90% busy)", "--device all")),
        ({"classify": 9, "write": 50, "read": 9}, 2, ("writing (GPU 45% busy)", "--no-probabilities")),
        ({"classify": 1, "write": 5, "read": 4, "open": 2}, 1, ("reading", "--workers")),
        ({"classify": 1, "write": 5, "derive": 6}, 1, ("making labels, objects", "--workers")),
        ({"classify": 9, "write": 5}, 0, ("the network on the CPU", "GPU")),
    ],
)
def test_verbose_names_the_bottleneck(stages, gpus, words, caplog):
    caplog.set_level(logging.DEBUG, "gpuclassify")
    report = json.loads((Path(__file__).parent / "pipeline/stored/report_version1.json").read_text())
    report["workers"] = [{"name": f"a:{n}", "device": f"cuda:{n % gpus}", "driver": "cupy"} for n in range(2 * gpus)]
    report["stages"] = stages
    report["seconds"]["work"] = 10
    waits = (1, 3, 3, 5, 8)  # Most of them share the GPU with another worker's.
    report["images"] = [{"pixels": 7, "stages": {"classify": stages["classify"] / 5 * wait}} for wait in waits]
    log_details(report)
    assert caplog.messages[-1].startswith(f"Limited by {words[0]}")
    assert words[1] in caplog.messages[-1]

    caplog.clear()
    report["seconds"]["work"] = 0.2
    log_details(report)
    assert "Limited by" not in caplog.text


@pytest.mark.parametrize(
    ("message", "told"),
    [
        ("a.tif: out of memory; try a smaller --tile", "a.tif: out of memory"),
        ("it is flat. Give --normalize LO:HI, or a --mask", "it is flat"),
        ("it has no depth: give --axes, or add --normalize-over plane", "it has no depth: give --axes"),
        ("it is flat. Check --normalize.", "it is flat"),
        ("it holds ids: `classify --labels` writes labels", None),
        ("it has no window; run gpuclassify convert A B --window 9", None),
        ("my --tile .tif: it is cut off", None),
        ("folder: a --tile.tif is cut off", None),
    ],
)
def test_advice_is_cut_off_and_the_cause_stays(message, told):
    assert without_advice(message, flags_lacking(["--axes"])) == (told or message)


def test_evaluate_gives_no_advice_for_classify(cli, classify, image, tmp_path):
    native.write(small_model(classes=3), tmp_path / "three.h5")
    assert "has 3: use --labels" in classify("--threshold=0.5", model=tmp_path / "three.h5", status=2).stderr
    told = cli("evaluate", *[tmp_path / "in/a.tif"] * 2, tmp_path / "three.h5", "--threshold=0.5").stderr
    assert told.endswith("--threshold is for two classes, and this model has 3\n")


def test_measure_advises_its_own_options(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("one.tif", np.ones((9, 9), np.uint8))
    with h5py.File("two.h5", "w") as file:
        file["a"] = np.ones((9, 9), np.uint8)
        file["c"] = np.ones((9, 9), np.uint8)
    for arguments, advice in {
        "two.h5": "--dataset",
        "one.tif --mask two.h5": "--mask-dataset",
        "one.tif --intensity two.h5": "--intensity-dataset",
    }.items():
        assert named_flags(cli("measure", *arguments.split(), "t.csv", "--ids").stderr) == {advice}


def test_a_version_that_is_no_number_is_damage_and_not_a_newer_report(cli, tmp_path):
    (tmp_path / "r.json").write_text('{"format": "gpuclassify-report", "version": "1"}')
    assert "damaged report: .version" in cli("merge-reports", tmp_path / "r.json").stderr


def test_the_doctor_knows_each_optional_part():
    extras = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    bundles_and_drivers = {"formats", "instruments", "test", "lint", "benchmarks", "cuda12", "cuda13", "pycuda"}
    assert set(doctor.EXTRAS) == set(extras) - bundles_and_drivers


@pytest.mark.parametrize("name", COMMANDS)
def test_help_names_the_commands_own_options_in_the_fields_words(cli, name):
    text = " ".join(cli(name, "--help").stdout.split())
    assert named_flags(text) <= flags_of(name)
    assert not OWN_WORDS.search(text)


@pytest.mark.parametrize(
    ("name", "patterns"),
    [
        ("train", ["commands/train.py", "training/*.py"]),
        ("evaluate", ["commands/evaluate.py", "analysis/evaluate.py", "analysis/comparisons.py"]),
        ("measure", ["commands/measure.py", "analysis/measure.py", "analysis/label_files.py", "analysis/objects/*.py"]),
        ("convert", ["commands/convert.py", "model/convert.py", "model/formats/hub/*.py"]),
        ("classify", ["commands/classify.py", "pipeline/**/*.py", "images/writers/*.py", "engines/**/*.py"]),
    ],
)
def test_a_commands_own_code_names_only_its_options(name, patterns):
    named = {flag for text in strings_in(*patterns) for flag in named_flags(text)}
    assert named - {"--nthreads", "--pty"} <= flags_of(name)  # Those are Dask's and Slurm's.

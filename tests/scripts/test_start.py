"""scripts/start.py, with a stand-in for the NVIDIA driver and for pip."""

import importlib
from types import SimpleNamespace

import pytest

from tests.conftest import ROOT


@pytest.fixture
def start(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("start")


def driver(version, cards):
    def answers(function):
        return lambda pointer, *arguments: setattr(pointer._obj, "value", function(*arguments))

    return SimpleNamespace(
        cuInit=lambda _: 0 if cards else 100,
        cuDriverGetVersion=answers(lambda: version),
        cuDeviceGetCount=answers(lambda: len(cards)),
        cuDeviceGetAttribute=answers(lambda key, card: cards[card][key - 75]),
    )


@pytest.mark.parametrize(
    ("version", "cards", "extra"),
    [
        (13000, [(9, 0)], "cuda13"),
        (13010, [], "cuda13"),
        (13000, [(8, 6), (7, 0)], "cuda12"),
        (12040, [(9, 0)], "cuda12"),
        (11080, [(8, 0)], ""),
    ],
)
def test_the_extra_suits_the_driver_and_the_oldest_card(start, monkeypatch, version, cards, extra):
    monkeypatch.setattr(start.ctypes, "CDLL", lambda _: driver(version, cards))
    assert start.cuda_extra() == extra


@pytest.mark.gpu
def test_the_real_driver_is_found(start):
    assert start.cuda_extra() in ("cuda12", "cuda13")


def test_pip_runs_only_for_something_new_or_after_a_failure(start, monkeypatch, tmp_path):
    venv, calls, status = tmp_path / ".venv", [], [0]
    for python in (venv / "bin/python", venv / "Scripts/python.exe"):
        python.parent.mkdir(parents=True)
        python.touch()

    def call(command, **_):
        if "--version" in command:
            return 0
        calls.append(command[-1])
        return status[0]

    def pip_calls(project, *extras):
        (tmp_path / "pyproject.toml").write_text(project)
        calls.clear()
        start.set_up(venv, list(extras))
        return calls

    monkeypatch.setattr(start, "ROOT", tmp_path)
    monkeypatch.setattr(start.subprocess, "call", call)
    assert pip_calls("old", "formats", "cuda12") == [".[formats,cuda12]"]
    assert pip_calls("old", "test", "cuda12") == [".[test,cuda12]"]
    assert pip_calls("old", "formats") == []
    assert pip_calls("new", "formats") == [".[formats]"]
    assert pip_calls("new", "formats", "cuda13") == ["cupy-cuda12x", ".[formats,cuda13]"]
    status[0] = 1
    with pytest.raises(SystemExit, match="installation failed"):
        pip_calls("new", "test")
    status[0] = 0
    assert pip_calls("new", "test") == [".[test]"]

"""Packages with PyTorch weights, which only `convert --run-code` opens."""

import io
import sys

import numpy as np
import pytest

from gpuclassify import Classifier
from tests.model.bioimageio.packages import Package, npy

pytest.importorskip("bioimageio.spec")
SOURCE = """
import pathlib
import torch

pathlib.Path(MARK).touch()


class Net(torch.nn.Module):
    def __init__(self, axes):
        super().__init__()
        conv, pool = (getattr(torch.nn, f"{name}{axes}d") for name in ("Conv", "MaxPool"))
        self.down = torch.nn.Sequential(pool(2), conv(2, 4, 3, padding=1), torch.nn.ReLU(), torch.nn.Dropout())
        self.up, self.last = getattr(torch.nn, f"ConvTranspose{axes}d")(4, 2, 2, 2), conv(4, 3, 3, padding=1)

    def forward(self, x):
        return self.last(torch.cat([x, self.up(self.down(x))], 1))
"""


def with_code(path, version, source, axes=2, state=b""):
    """A package with a state dict. Its test's answer is still to be set."""
    package = Package(version, "bczyx" if axes == 3 else "bcyx")
    package.files |= {"net.py": source.replace("MARK", repr(str(path))).encode(), "weights.pt": state}
    architecture = {"architecture": package.entry("net.py") | {"callable": "Net", "kwargs": {"axes": axes}}}
    if version.startswith("0.4"):
        architecture = {"architecture": "net.py:Net", "kwargs": {"axes": axes}}
        architecture["architecture_sha256"] = package.entry("net.py")["sha256"]
    entry = package.entry("weights.pt") | architecture | {"pytorch_version": "2.0"}
    package.description["weights"] = {"pytorch_state_dict": entry}
    return package


def test_without_the_flag_no_code_runs_and_the_error_names_the_command(cli, tmp_path):
    path = with_code(tmp_path / "ran", "0.5.3", SOURCE).write(tmp_path / "my net.zip")
    for arguments in (("inspect", path), ("convert", path, tmp_path / "net.h5")):
        result = cli(*arguments)
        assert result.exit_code == 1
        assert f"gpuclassify convert '{path}' OUT.h5 --run-code" in result.stderr
    assert not (tmp_path / "ran").exists()


def test_without_pytorch_the_error_says_so(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    path = with_code(tmp_path / "ran", "0.5.3", SOURCE).write(tmp_path / "net.zip")
    assert "pip install torch" in cli("convert", path, tmp_path / "net.h5", "--run-code").stderr


def test_code_that_fails_is_reported(cli, tmp_path):
    pytest.importorskip("torch")
    path = with_code(tmp_path / "ran", "0.5.3", "import their_library").write(tmp_path / "net.zip")
    result = cli("convert", path, tmp_path / "net.h5", "--run-code")
    assert result.exit_code == 1
    assert result.stderr.index("Running the package's code") < result.stderr.index("No module named 'their_library'")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["torchscript", "pytorch_state_dict"])
@pytest.mark.parametrize(("axes", "version"), [(2, "0.4.10"), (3, "0.5.3")])
def test_an_exported_package_equals_pytorch_at_another_size(kind, axes, version, cli, tmp_path):
    torch, names = pytest.importorskip("torch"), {"MARK": tmp_path / "here"}
    exec(SOURCE, names)
    torch.manual_seed(0)
    network, stream = names["Net"](axes).eval().requires_grad_(False), io.BytesIO()
    if kind == "torchscript":
        torch.jit.save(torch.jit.trace(network, torch.zeros(1, 2, *[4] * axes)), stream)
    else:
        torch.save(network.state_dict(), stream)
    package = with_code(tmp_path / "ran", version, SOURCE, axes, stream.getvalue())
    if kind == "torchscript":
        package.description["weights"] = {kind: package.entry("weights.pt") | {"pytorch_version": "2.0"}}
    network.double()
    package.files["out.npy"] = npy(network(torch.tensor(package.pixels)).numpy(), "bczyx" if axes == 3 else "bcyx")
    if axes == 3:
        package.description["outputs"][0]["test_tensor"] = package.entry("out.npy")
    result = cli("convert", package.write(tmp_path / "net.zip"), tmp_path / "net.h5", "--run-code")
    assert "own test passes" in result.stdout, result.output
    assert (tmp_path / "ran").exists() == (kind == "pytorch_state_dict")
    pixels = np.random.default_rng(0).normal(size=(2, *(6, 22, 18)[-axes:]))
    with Classifier(tmp_path / "net.h5", device="cpu") as classifier:
        assert np.abs(classifier.predict(pixels) - network(torch.tensor(pixels[None]))[0].numpy()).max() < 1e-4

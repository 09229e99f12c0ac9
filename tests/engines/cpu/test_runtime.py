"""The `onnxruntime` engine."""

import numpy as np
import onnx
import onnxruntime
import psutil
import pytest
from onnx import numpy_helper

from gpuclassify.engines.cpu import runtime
from gpuclassify.engines.cpu.mending import mended
from gpuclassify.engines.cpu.runtime import OnnxRuntime
from gpuclassify.engines.cpu.sessions import CPU, CUDA
from gpuclassify.errors import DeviceError, GpuClassifyError
from gpuclassify.gpu.cards import Card
from gpuclassify.model.load import load_model
from gpuclassify.model.onnx.graph.build import graph_model
from gpuclassify.model.onnx.graph.lower import lower
from tests import graphs
from tests.model.onnx.graphs import save


@pytest.mark.parametrize(("axes", "step"), [(2, 1), (2, 3), (3, 2)])
def test_a_patch_model_runs_on_the_windows_that_are_asked_for(axes, step, monkeypatch):
    net = graphs.draw(axes, axes, "patch", levels=1)
    image = net.rng.normal(size=(net.channels, *np.add(net.size(), (2 * (axes == 3), 4, 6)))).astype("f4")
    windows = np.lib.stride_tricks.sliding_window_view(image, net.size(), (1, 2, 3))[:, ::step, ::step, ::step]
    monkeypatch.setattr(runtime, "MAX_WINDOWS", 4)
    with OnnxRuntime(net.model()) as engine:
        batches, run = [], engine._run
        monkeypatch.setattr(engine, "_run", lambda batch: (batches.append(len(batch)), run(batch))[1])
        scores = engine.scores(image, step)
    assert scores.shape[1:] == windows.shape[1:4] and (max(batches), sum(batches)) == (4, scores[0].size)
    for place in np.ndindex(scores.shape[1:]):
        np.testing.assert_allclose(scores[:, *place], net.scores(windows[:, *place]).ravel(), 0, 1e-5)


@pytest.mark.parametrize("mixes", [False, True])
def test_windows_are_batched_only_if_that_changes_nothing(mixes):
    net = graphs.Net()
    net.window, x = (4, 4), net.conv("x", 2)
    if mixes:
        x = net.means(net.node("ReduceMax", x, [0]), lambda x: x, x)
    net.means(net.node("Reshape", x, [1, 8]), np.ravel, x)
    image = net.rng.normal(size=(1, 1, 4, 7)).astype("f4")
    with OnnxRuntime(net.model()) as engine:
        assert (engine._batch == 1) == mixes
        expected = np.concatenate([net.scores(image[..., at : at + 4]) for at in range(4)], 3)
        np.testing.assert_allclose(engine.scores(image, 1), expected, 0, 1e-5)


def test_folds_are_averaged():
    net = graphs.draw(1, kind="global")
    doubled = net.proto()
    for tensor in doubled.graph.initializer[-2:]:
        tensor.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(tensor), tensor.name))
    image = net.rng.normal(size=(net.channels, *net.size(3))).astype("f4")
    with OnnxRuntime(graph_model({"a": net.proto(), "b": doubled})) as engine:
        np.testing.assert_allclose(engine.scores(image, 1), 1.5 * net.scores(image), 0, 1e-4)


def test_results_do_not_depend_on_the_cores(monkeypatch):
    net, results = graphs.draw(3, 3, "global", levels=2, widths=(24, 40)), []
    model, image = net.model(), net.rng.normal(size=(net.channels, *net.size(2))).astype("f4")
    for cores in (1, 2, 7):
        monkeypatch.setattr(runtime, "usable_cores", lambda cores=cores: cores)
        with OnnxRuntime(model) as engine:
            results.append(engine.scores(image, 1).tobytes())
    assert len(set(results)) == 1


def test_folds_work_in_the_same_memory_and_closing_gives_it_back():
    net = graphs.Net()
    net.conv(net.conv("x", 64), 2)
    image, one_map = np.zeros((net.channels, 1, 512, 512), "f4"), 64 * 512 * 512 * 4
    model, process = graph_model(dict.fromkeys("abcde", net.proto())), psutil.Process()
    with OnnxRuntime(model) as engine:
        before = process.memory_info().rss
        engine.scores(image, 1)
        busy = process.memory_info().rss
    assert one_map <= busy - before < 3 * one_map
    assert busy - process.memory_info().rss >= one_map


def test_no_block_is_reserved_under_a_limit_on_addresses(monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (4 << 30, 4 << 30))
    model, before = graphs.draw(0).model(), psutil.Process().memory_info().vms
    monkeypatch.setattr(runtime, "THREADS", 1)
    with OnnxRuntime(model) as engine:
        engine.scores(np.zeros((model.channels, *model.footprint.min_input), "f4"), 1)
        assert psutil.Process().memory_info().vms - before < 1 << 30


def test_what_fits_follows_the_memory(monkeypatch):
    monkeypatch.setattr(runtime, "host_memory", lambda: 1 << 30)
    with OnnxRuntime(graphs.draw(0).model()) as engine:
        assert engine.fits((1, 256, 256)) and not engine.fits((1, 8192, 8192))
    with OnnxRuntime(graphs.draw(0, kind="global").model(window=(1, 8192, 8192))) as engine:
        assert engine.fits((1, 256, 256)) and not engine.fits((1, 8192, 8192))


@pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="it has CUDA")
def test_a_card_is_never_silently_replaced_by_the_cpu():
    with pytest.raises(DeviceError, match="onnxruntime-gpu"):
        OnnxRuntime(graphs.draw(0).model(), Card(0, "a card", 90, 1, 1))


@pytest.fixture
def card(monkeypatch):
    """A card of 1 GiB, whose sessions compute on the CPU. They list CUDA only once its libraries are loaded."""
    loaded = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, graph, options, providers, **more):
            super().__init__(graph, options, providers=[CPU], **more)
            self.has_cuda = bool(loaded)

        def get_providers(self):
            return [CUDA] * self.has_cuda + [CPU]

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: loaded.append(True))
    monkeypatch.setattr(runtime, "total_bytes", lambda _: 1 << 30)
    monkeypatch.setattr(runtime, "host_memory", lambda: 1 << 40)
    return Card(0, "a card", 90, 1, 1)


def test_on_a_card_what_fits_follows_its_memory_and_the_engines_on_it(card, tmp_path):
    model = load_model(save(tmp_path / "m.onnx", "y = Conv(x, w)", "N,1,H,W", w=(3, 1, 1, 1)))
    with OnnxRuntime(model) as on_host, OnnxRuntime(model, card) as on_card:
        assert on_host.fits((1, 4096, 4096)) and not on_card.fits((1, 4096, 4096))
        assert on_card.fits((1, 3072, 3072))
        on_card.share(2)
        assert on_card.fits((1, 2048, 2048)) and not on_card.fits((1, 3072, 3072))


def test_on_a_card_the_nodes_that_run_on_the_cpu_are_named(card, tmp_path, caplog):
    body = "h = Hardmax<axis=1>(x); s = Shape(x); y = Reshape(h, s)"
    OnnxRuntime(load_model(save(tmp_path / "m.onnx", body, "N,2,H,W")), card).close()
    assert caplog.messages[-1].endswith("so the CPU runs them: 1 x Hardmax")


def test_scores_of_the_wrong_shape_are_an_error(tmp_path, monkeypatch):
    model = load_model(save(tmp_path / "a.onnx", "y = Conv<pads=[1,1,1,1]>(x, w)", "N,1,H,W", w=(2, 1, 3, 3)))
    without_rim = load_model(save(tmp_path / "b.onnx", "y = Conv(x, w)", "N,1,H,W", w=(2, 1, 3, 3)))
    monkeypatch.setattr(runtime, "mended", lambda *_: (without_rim.body.files["0"], {}))
    with OnnxRuntime(model) as engine, pytest.raises(GpuClassifyError, match=r"\(1, 2, 6, 6\).*gives \(1, 2, 8, 8\)"):
        engine.scores(np.zeros((1, 1, 8, 8), "f4"), 1)


def scores_of(path, image):
    with OnnxRuntime(load_model(path)) as engine:
        return engine.scores(image, 1)


@pytest.mark.parametrize("operator", ["Conv", "MaxPool", "AveragePool"])
@pytest.mark.parametrize(
    ("mode", "stride", "pads"), [("UPPER", 1, [2] * 4), ("UPPER", 2, [1, 1, 2, 2]), ("LOWER", 2, [2, 2, 1, 1])]
)
def test_dilated_windows_are_padded_as_the_standard_says(tmp_path, operator, mode, stride, pads):
    image = np.random.default_rng(0).normal(size=(2, 1, 12, 16)).astype("f4")
    inputs = "x, w" if operator == "Conv" else "x"
    results = []
    for padding in (f'auto_pad="SAME_{mode}"', f"pads={pads}"):
        window = f"kernel_shape=[3,3], dilations=[2,2], strides=[{stride},{stride}], {padding}"
        body = f"m = {operator}<{window}>({inputs}); y = Resize(m, , s)"
        path = save(tmp_path / "m.onnx", body, "N,2,H,W", 19, w=(2, 2, 3, 3), s=[1.0, 1, stride, stride])
        results.append(scores_of(path, image))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("sizing", ["output_shape=[8,8]", "output_padding=[1,1]"])
def test_transposed_convolutions_whose_padding_follows_from_their_size(tmp_path, sizing):
    body = "m = Conv<strides=[2,2], pads=[1,1,1,1]>(x, a);"
    body += f'y = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER", {sizing}>(m, b)'
    path = save(tmp_path / "m.onnx", body, "1,1,8,8", a=(4, 1, 3, 3), b=(4, 2, 3, 3))
    image = np.random.default_rng(0).normal(size=(1, 1, 8, 8)).astype("f4")
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": image})
    model = load_model(path)
    graph = lower(model.body.files["0"], model.footprint, 1, (1, 8, 8))
    for scores in (scores_of(path, image), graph.reference(image)):
        np.testing.assert_allclose(scores[:, 0], expected[0], 0, 1e-5)


def test_the_newest_operator_set_runs_and_the_model_keeps_its_bytes(tmp_path):
    newest = min(onnx.defs.onnx_opset_version(), 29)
    paths = [save(tmp_path / f"{n}.onnx", "y = Conv(x, w)", "N,1,H,W", n, w=(2, 1, 3, 3)) for n in (17, newest)]
    image = np.random.default_rng(0).normal(size=(1, 1, 8, 8)).astype("f4")
    np.testing.assert_array_equal(*(scores_of(path, image) for path in paths))
    model = load_model(paths[1])
    file = model.body.files["0"]
    assert [onnx.load_from_string(data).opset_import[0].version for data in (file, mended(file, model)[0])] == [
        newest,
        22,
    ]

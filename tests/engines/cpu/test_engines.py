"""The CPU engines against the float64 reference."""

from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import tifffile

from gpuclassify.engines.base.reference import FUNCTIONS
from gpuclassify.engines.cpu import blocks as cpu_blocks
from gpuclassify.engines.cpu import dense as cpu_dense
from gpuclassify.engines.cpu import sgemm as cpu_sgemm
from gpuclassify.engines.cpu.activations import activate
from gpuclassify.engines.cpu.blas import blas, one_thread
from gpuclassify.engines.cpu.conv import WinogradConvolution
from gpuclassify.engines.cpu.dense import CpuDense
from gpuclassify.engines.cpu.sgemm import CpuSgemm
from gpuclassify.errors import GpuClassifyError
from gpuclassify.model.layers import ACTIVATIONS, Activation, Maxout, Pool
from gpuclassify.model.load import load_model
from tests import reference
from tests.networks import Builder, maxout_model, noise, random_model, small_model
from tests.tiles import plane_tile, probabilities_of

ENGINES = pytest.mark.parametrize("kind", [CpuSgemm, CpuDense])


def blas_threads():
    return [pool["num_threads"] for pool in blas().info()]


def image_for(model, rows, cols, seed=0):
    return noise((model.channels, rows + model.window[0] - 1, cols + model.window[1] - 1), np.float32, seed)


def error(engine, image):
    with engine:
        return reference.worst_error(engine.evaluate(image), reference.probabilities(engine.model, image, "valid"))


@pytest.mark.parametrize("seed", range(100))
def test_sgemm_on_random_geometries(seed):
    model = random_model(seed)
    assert error(CpuSgemm(model), image_for(model, 1 + seed % 4, 1 + seed % 9, seed)) < 1e-5


@ENGINES
@pytest.mark.parametrize("seed", range(100, 170))
def test_random_shareable_geometries(kind, seed):
    model = random_model(seed, shareable=True)
    assert error(kind(model), image_for(model, 1 + seed % 13, 1 + seed % 5, seed)) < 1e-5


@pytest.mark.parametrize("height", [3, 4, 5, 6, 7])
@pytest.mark.parametrize("outputs", [18, 128])
@pytest.mark.parametrize(
    ("kind", "details"),
    [(CpuDense, {}), (CpuDense, {"stride": (2, 1)}), (CpuSgemm, {"padding": (2, 1, 0, 1), "untied": True})],
)
def test_winograd_with_short_last_bands_and_overlapping_last_columns(kind, details, outputs, height):
    net = Builder((24, 9)).conv(16, 2).add(Pool("max", (2, 2), (2, 2)))
    model = net.conv(outputs, (height, 2), **details).add(Maxout(2)).finish(3)
    engine = kind(model)
    assert any(isinstance(step, WinogradConvolution) for step in engine._steps)
    assert error(engine, image_for(model, *((height, 70) if kind is CpuDense else (3, 7)))) < 1e-5


@ENGINES
def test_a_layer_whose_weights_outgrow_the_cache(kind):
    model = Builder(7).conv(128, 1).conv(192, 3).add(Activation("tanh")).finish()
    assert error(kind(model), image_for(model, 5, 6)) < 1e-5


@pytest.mark.parametrize(
    ("kind", "window", "untied"), [(CpuSgemm, 49, True), (CpuSgemm, 65, True), (CpuDense, 49, False)]
)
def test_the_maxout_geometry(kind, window, untied):
    model = maxout_model(window, untied)
    assert error(kind(model), image_for(model, 5, 7)) < 1e-5


@ENGINES
@pytest.mark.parametrize("first", [Maxout(2), Activation("tanh"), Pool("mean", (2, 3), (2, 1))])
def test_a_model_that_starts_without_a_convolution(kind, first):
    model = Builder(6, channels=4).add(first).finish()
    assert error(kind(model), image_for(model, 4, 5)) < 1e-5


@ENGINES
@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (37, 53)])
def test_blocks_join_without_seams(kind, shape, monkeypatch):
    monkeypatch.setattr(cpu_dense, "BLOCK", (17, 20))
    monkeypatch.setattr(cpu_sgemm, "MOST_WINDOWS", 32)
    model = small_model(untied=kind is CpuSgemm, classes=3)
    assert error(kind(model), image_for(model, *shape)) < 1e-5


@ENGINES
def test_bytes_do_not_depend_on_cores_callers_or_earlier_tiles(kind, monkeypatch):
    monkeypatch.setattr(cpu_dense, "BLOCK", (16, 16))
    monkeypatch.setattr(cpu_sgemm, "MOST_WINDOWS", 128)
    model = Builder(9).conv(16, 2).conv(16, 3).add(Maxout(2)).finish()
    images = [image_for(model, 20 + seed, 40 - 5 * seed, seed) for seed in range(4)]
    threads_before = blas_threads()
    monkeypatch.setattr(cpu_blocks, "usable_cores", lambda: 1)
    with kind(model) as engine:
        alone = [engine.evaluate(image).tobytes() for image in images[::-1]][::-1]
    monkeypatch.setattr(cpu_blocks, "usable_cores", lambda: 3)
    with kind(model) as engine, ThreadPoolExecutor(4) as callers:
        assert [result.tobytes() for result in callers.map(engine.evaluate, images * 2)] == alone * 2
    assert blas_threads() == threads_before


def test_blas_has_one_thread_whichever_caller_starts_or_ends(monkeypatch):
    model, counts = small_model(), []
    image, before = image_for(model, 2, 2), blas_threads()
    monkeypatch.setattr(CpuSgemm, "evaluate_block", lambda *given: (counts.extend(blas_threads()), given[2].fill(0)))
    with CpuSgemm(model) as engine, ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for starts, ends in [(first, second), (second, first), (second, second)]:
            starts.submit(one_thread.__enter__).result()
            ends.submit(engine.evaluate, image).result()
            ends.submit(one_thread.__exit__).result()
            assert blas_threads() == before
    assert set(counts) == {1}


@pytest.mark.parametrize(("setting", "cores"), [("", 6), ("2", 2), ("4,2", 4), ("99", 6), ("0", 6), ("many", 6)])
def test_cores_follow_the_affinity_and_omp_num_threads(setting, cores, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert cpu_blocks.usable_cores() == cores


@ENGINES
def test_a_huge_pixel_leaves_other_windows_alone(kind):
    model = Builder(7).conv(16, 1).conv(16, 3).add(Activation("tanh")).finish()
    image = image_for(model, 20, 3)
    image[0, 13] = 1e9
    clear = np.r_[:7, 14:20]
    with kind(model) as engine:
        actual = engine.evaluate(image)[:, clear]
    assert reference.worst_error(actual, reference.probabilities(model, image, "valid")[:, clear]) < 1e-5


@ENGINES
def test_large_scores_do_not_overflow_the_softmax(kind):
    model = small_model()
    with kind(model) as engine:
        assert np.allclose(engine.evaluate(image_for(model, 5, 5) * 1e6).sum(0), 1)


@ENGINES
@pytest.mark.filterwarnings("error")
def test_an_overflow_is_an_error_and_never_a_result(kind):
    model = maxout_model(untied=False)
    with kind(model) as engine, pytest.raises(GpuClassifyError, match=r"overflow.*--normalize"):
        engine.evaluate(np.full((1, 49, 49), 3e38, np.float32))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_their_whole_range(name):
    values = np.r_[-1e30, -1e4, -100, np.linspace(-20, 20, 801), 100, 1e4, 1e30].astype(np.float32)
    actual = activate(Activation(name, 0.2, 1.1), values)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, FUNCTIONS[name](values.astype(float), 0.2, 1.1), 1e-6, 5e-7)


def test_rhoanas_published_output(data):
    model = load_model(data / "rhoana/isbi49_100k_seed11_continued.h5")
    pixels = tifffile.imread(data / "rhoana/example-input_64.tif")[None]
    with CpuSgemm(model) as engine, h5py.File(data / "rhoana/example-output_64_python.h5", locking=False) as file:
        actual = probabilities_of(engine, plane_tile(engine.model, pixels, None, "mirror"))[0]
        published = file["probabilities"][()]
    assert reference.worst_error(actual, published) < 1e-5
    np.testing.assert_allclose(actual, published, rtol=1e-4, atol=1e-7)


@ENGINES
@pytest.mark.parametrize("step", [2, 5, 40])
def test_a_step_gives_every_such_window(kind, step):
    model = Builder(7).conv(4, 3).add(Activation("tanh")).finish()
    image = image_for(model, 23, 41)
    with kind(model) as engine:
        actual = engine.scores(image[:, None], step)[:, 0]
    assert reference.worst_error(actual, reference.probabilities(model, image, "valid")[:, ::step, ::step]) < 1e-5

"""Synthetic tiles for a model, and their errors against float64."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpuclassify.box import Box, Triple, triple
from gpuclassify.engines.base.agreement import Errors, errors_of, gives_embeddings
from gpuclassify.engines.base.interface import Engine, Pass, Request, Tile
from gpuclassify.engines.base.pixels import activate, measure, prepare, stretch
from gpuclassify.engines.cuda.fp16_probe import probe_image, probe_scalings
from gpuclassify.model.chain import Chain
from gpuclassify.model.graphs import Graphs
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization, between

CHECKED_PIXELS = 256
CHECKED_WINDOWS = 4
CHECKED_INPUT = {2: (1, 128, 128), 3: (16, 32, 32)}
"""The input on which a graph is checked, by its axes: float64 in NumPy is slow."""


def fitting(model: Model, shape: Triple) -> Triple:
    """The nearest size, not smaller, that the model takes: of its results if it is a patch model, else of its input."""
    return shape if model.footprint.tiling == "windows" else model.footprint.fitted(shape)


def sample(model: Model, shape: Triple, count: int = 1) -> Tile:
    """A synthetic tile of a `fitting` shape. An image model's has `count` inputs in a row, with no halo or overlap."""
    footprint = model.footprint
    box = Box((0, 0, 0), (shape[0], shape[1], count * shape[2]))
    pixels = np.tile(probe_image(model.channels, shape), count)
    recipe = model.normalization or Normalization()
    takes_own_recipe = isinstance(model.body, Chain) and recipe.kind != "chains"
    scaling = recipe.fixed if takes_own_recipe else probe_scalings(model)["scaled"]
    if footprint.tiling == "windows":
        return Tile(pixels, box, box, ((Pass(box.grow(footprint.halo), box),),), scaling)
    result_shape = triple(np.subtract(shape, np.sum(footprint.rim, 0)))
    results = Box((0, 0, 0), (result_shape[0], result_shape[1], count * result_shape[2]))
    passes = tuple(map(Pass, box.split(shape), results.split(result_shape)))
    return Tile(pixels, box, results, (passes,), scaling)


def network_input(tile: Tile) -> np.ndarray:
    """The input of a sample's first pass as (channel, z, y, x), stretched and mirrored."""
    image = stretch(tile.pixels, tile.scaling or between(*measure(tile.pixels)))
    return prepare(image, tile.box, tile.pass_groups[0][0])


def chain_errors(chain: Chain, tile: Tile, probabilities: np.ndarray) -> Errors:
    """The errors of a chain's (class, z, y, x) for a sample, over the corners and some seeded pixels."""
    ys, xs = (np.random.default_rng(axis).integers(0, tile.box.shape[axis], CHECKED_PIXELS) for axis in (1, 2))
    ys[:4] = (0, 0, -1, -1)
    xs[:4] = (0, -1, 0, -1)
    windows = sliding_window_view(network_input(tile)[:, 0], chain.window, (1, 2)).transpose(1, 2, 0, 3, 4)
    expected = np.concatenate([chain.reference(part) for part in np.array_split(windows[ys, xs], 16)]).T
    return errors_of(probabilities[:, 0, ys, xs], expected)


def worst_error(chain: Chain, tile: Tile, probabilities: np.ndarray) -> float:
    return chain_errors(chain, tile, probabilities).worst


def _graph_errors(engine: Engine, model: Model, body: Graphs) -> Errors | None:
    from gpuclassify.model.onnx.graph.lower import Unlowerable, lower

    footprint = model.footprint
    is_patch = footprint.tiling == "windows"
    # A norm over a single site would make the smallest maps meaningless.
    two_sites = [2 * step if step > 1 else 1 for step in footprint.alignment]
    wanted = triple(map(max, CHECKED_INPUT[footprint.axes], two_sites))
    tile = sample(model, (1, 1, CHECKED_WINDOWS) if is_patch else fitting(model, wanted))
    actual = engine.run(tile, Request(tuple(range(model.classes)))).probabilities
    image = network_input(tile)
    inputs = [image[..., x : x + footprint.min_input[2]] for x in range(CHECKED_WINDOWS)] if is_patch else [image]
    try:
        shape = triple(inputs[0].shape[1:])
        graphs = [lower(file, footprint, model.channels, shape) for file in body.files.values()]
    except Unlowerable:
        return None

    fold_scores = []
    for graph in graphs:
        fold_scores.append(np.concatenate([graph.reference(window) for window in inputs], 3))
    scores = np.mean(fold_scores, 0)
    return errors_of(actual, activate(scores[: model.head.scores], model.activation), gives_embeddings(model))


def engine_errors(engine: Engine, tile: Tile) -> Errors | None:
    """The errors of a chain on this sample, or of a graph on a small one. None if it has no float64 form."""
    model = engine.model
    if isinstance(model.body, Graphs):
        return _graph_errors(engine, model, model.body)
    assert isinstance(model.body, Chain)
    result = engine.run(tile, Request(tuple(range(model.classes))))
    return chain_errors(model.body, tile, result.probabilities)

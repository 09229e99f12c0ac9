"""Whether a model tolerates fp16, judged on a fixed image so that every worker of a run judges alike."""

import math

import numpy as np

from gpuclassify import __version__
from gpuclassify.box import Box
from gpuclassify.engines.base.interface import Pass, Request, Tile
from gpuclassify.engines.cuda.chain_plans import plan_sgemm
from gpuclassify.engines.cuda.chain_program import Plan
from gpuclassify.engines.cuda.engine import GpuEngine, Overflow
from gpuclassify.gpu.cache import cached
from gpuclassify.model.layers import Pair
from gpuclassify.model.normalization import Stretch, between

TOLERANCE = 2e-3
"""Half of fp16's promised bound, because a large image has a worse worst pixel than the probe."""
SIDE = 192


def probe_image(channels: int, shape: Pair) -> np.ndarray:
    """Uint8 with detail at every scale, as micrographs have, and some saturated areas."""
    noise = np.random.RandomState(0).standard_normal((channels, *shape))  # This generator's output never changes.
    frequencies = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1]))
    image = np.fft.irfft2(np.fft.rfft2(noise) / (frequencies + 0.02) ** 1.3, shape)
    return np.clip(128 + 64 * (image - image.mean()) / image.std(), 0, 255).astype(np.uint8)


def _measure(engine: GpuEngine, unscaled: bool) -> float:
    model = engine.model
    image = probe_image(model.channels, (SIDE + model.window[0] - 1, SIDE + model.window[1] - 1))[:, None]
    results = Box(model.halo.before, (1, SIDE, SIDE))
    box = results.grow(model.halo)
    votes = ((Pass(box, results),),)
    tiles = [Tile(image, box, results, votes, each) for each in [between(0, 255), (Stretch(),)][: 1 + unscaled]]
    request, exact = Request(tuple(range(model.classes))), Plan(model, plan_sgemm(model))
    try:
        pairs = [[engine.run_plan(plan, tile, request) for plan in (engine.plan, exact)] for tile in tiles]
    except Overflow:
        return math.inf
    return max(float(np.abs(fast.probabilities - right.probabilities).max()) for fast, right in pairs)


def fp16_error(engine: GpuEngine) -> float:
    """The worst pixel's difference from fp32 on the probe: infinite after an overflow. It is measured once."""
    model = engine.model
    unscaled = model.normalization is not None and model.normalization.kind == "none"
    key = ["probe", __version__, model.digest, unscaled, SIDE, [step.source for step in engine.plan.steps]]
    return float(cached([*key, engine.driver.card.architecture], lambda: repr(_measure(engine, unscaled)).encode()))

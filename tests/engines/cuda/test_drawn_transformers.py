"""Random transformers on the `graph` engine, against float64."""

import pytest

from tests import graphs, tokens
from tests.engines.cuda.checks import on
from tests.engines.cuda.test_graph import WAYS, check

SEEDS = (4, 7, 11, 15, 17, 18)
"""Between them they have windows, masks, each norm of heads, and learnt queries."""


@pytest.mark.parametrize(
    ("driver", "seed", "way"),
    [on("cupy", seed, "fp16") for seed in SEEDS]
    + [on("cupy", seed, way) for seed, way in zip(SEEDS, list(WAYS)[1:], strict=False)]
    + [on("pycuda", 4, "fp16")],
    indirect=["driver"],
)
def test_a_drawn_transformer(driver, seed, way):
    check(graphs.draw(seed, 2 + seed // 4 % 2, "transformer", levels=1), driver, way, 0, count=3)


@pytest.mark.parametrize(("driver", "way"), [on("cupy", "fp32"), on("emulator", "plain")], indirect=["driver"])
def test_a_norm_of_heads_that_a_team_shares_unevenly(driver, way):
    net = graphs.Net(channels=3)
    net.window = (3, 5)
    tokens.head_norm(net, net.conv("x", 72, 1), heads=3)
    check(net, driver, way, 0)

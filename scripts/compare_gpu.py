"""Time the GPU engines beside PyTorch at its best, in one run.

    python scripts/compare_gpu.py ISBI49.h5 [WORK...]

The other networks have seeded random weights. Both sides are checked against the float64 reference, then timed by
device events for a second, with the image on the card. Our time includes the stretch and the border; PyTorch's does
not. PyTorch is compiled for each batch size, and its best one counts.

The work `long-run` calls `Classifier.predict` on 2048 x 2048 for half a minute, and times the second half by the clock.
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
import torch_peers
from turns import Timing, Turn, in_turns, median_seconds

from gpuclassify import Classifier
from gpuclassify.diagnostics.accuracy import network_input, sample, worst_error
from gpuclassify.diagnostics.benchmark import measure_engine
from gpuclassify.engines.cuda.choose import make_engine
from gpuclassify.gpu.open import find_card, open_driver
from gpuclassify.model.chain import Chain
from gpuclassify.model.load import load_model
from gpuclassify.model.network import Model

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import networks


class Work(NamedTuple):
    network: str
    engine: str
    precision: str
    size: int
    batches: tuple[int, ...]
    """Rows of the image that PyTorch takes at once."""
    imitate: str | None = None


WORKS = {
    "isbi49": Work("isbi49", "fused", "fp16", 1024, (8, 32)),
    "isbi49-mma.sync": Work("isbi49", "fused", "fp16", 1024, (8, 32), "sm_80"),
    "isbi49-turing": Work("isbi49", "fused", "fp16", 1024, (8, 32), "sm_75"),
    "isbi49-fp32": Work("isbi49", "fused", "fp32", 1024, (8, 32)),
    "isbi49-sgemm": Work("isbi49", "sgemm", "fp32", 1024, (8, 32)),
    "tied": Work("tied", "dense", "fp16", 2048, (1024, 2048)),
    "padded": Work("padded", "fused", "fp16", 1024, (8, 32)),
    "connected": Work("connected", "dense", "fp16", 1024, (64, 256)),
}
LONG_RUN = "long-run"
LONG_SIZE = 2048
LONG_SECONDS = 30


def load(network: str, isbi49: str) -> Model:
    if network == "isbi49":
        return load_model(isbi49)
    if network == "tied":
        return networks.maxout_model(untied=False)
    return networks.padded_maxout_model() if network == "padded" else networks.connected_model()


def time_ours(turn: Turn, work: Work, isbi49: str) -> Timing:
    driver = open_driver(find_card("cuda"), "auto")
    with make_engine(load(work.network, isbi49), driver, work.engine, work.precision, work.imitate) as engine:
        turn.take()
        facts = measure_engine(engine, (work.size,))
    return Timing(facts["pixels_per_second"], f"error {facts['max_error']:.1e}")


def time_peer(turn: Turn, work: Work, isbi49: str, rows: int) -> Timing:
    model = load(work.network, isbi49)
    chain = model.body
    assert isinstance(chain, Chain)
    dtype = torch.float16 if work.precision == "fp16" else torch.float32
    if work.network == "connected":
        peer = torch_peers.connected(chain, dtype, turn.compile)
    elif work.network == "tied":
        peer = turn.compile(torch_peers.dilated(chain, dtype))
    else:
        peer = turn.compile(torch_peers.per_window(chain, dtype))

    tile = sample(model, (1, work.size, work.size))
    image = torch.from_numpy(network_input(tile)[0, 0]).cuda()
    strips = [image[y : y + rows + chain.window[0] - 1] for y in range(0, work.size, rows)]
    first = torch.cat([peer(strip) for strip in strips]).view(work.size, work.size).cpu().numpy()
    error = worst_error(chain, tile, np.stack([first, 1 - first])[:, None])
    seconds = median_seconds(lambda: [peer(strip) for strip in strips])
    return Timing(work.size**2 / seconds, f"error {error:.1e}, {rows} rows at once")


def compare(names: Sequence[str], isbi49: str) -> None:
    works = {name: WORKS[name] for name in names}
    peer_works = {(work.network, work.precision): work for work in works.values()}
    with in_turns(len(works) + sum(len(work.batches) for work in peer_works.values())) as start:
        ours = {name: start(time_ours, work, isbi49) for name, work in works.items()}
        peers = {}
        for key, work in peer_works.items():
            peers[key] = [start(time_peer, work, isbi49, rows) for rows in work.batches]

        for name, work in works.items():
            timing = ours[name].result()
            peer = max(future.result() for future in peers[work.network, work.precision])
            click.echo(
                f"{name:16} {timing.rate / 1e6:7.4g} Mpx/s ({timing.note})  "
                f"PyTorch {peer.rate / 1e6:7.4g} Mpx/s ({peer.note})  {timing.rate / peer.rate:.2f} x"
            )


def long_run(model: Model) -> str:
    """The rate that a card holds once it is hot, with the transfers and the host's work."""
    image = sample(model, (1, LONG_SIZE, LONG_SIZE)).pixels[0, 0]
    ends = list[float]()
    with Classifier(model, device="cuda") as classifier:
        while not ends or ends[-1] < ends[0] + LONG_SECONDS:
            classifier.predict(image)
            ends.append(time.perf_counter())
    rate = image.size / np.diff(ends[len(ends) // 2 :]).mean()
    return f"{LONG_RUN:16} {rate / 1e6:7.4g} Mpx/s through Classifier.predict"


@click.command(help=__doc__)
@click.argument("isbi49", type=click.Path(exists=True))
@click.argument("names", metavar="[WORK]...", nargs=-1, type=click.Choice([*WORKS, LONG_RUN]))
def main(isbi49: str, names: tuple[str, ...]) -> None:
    click.echo(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    names = names or (*WORKS, LONG_RUN)
    if works := [name for name in names if name in WORKS]:
        compare(works, isbi49)
    if LONG_RUN in names:
        click.echo(long_run(load_model(isbi49)))


if __name__ == "__main__":
    main()

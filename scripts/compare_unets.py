"""Time the `graph` engine beside PyTorch at its best, in one run, on U-Nets and patch classifiers.

    python scripts/compare_unets.py [NAME...]

The peer is compiled, with channels last, in fp16. Ours has no options, unless `--way` says so. Both sides take an input
that is on the card through the network and its softmax, again and again for a second, timed by device events. Ours also
stretches it, and blends a global network's windows. A classifier's windows lie side by side.

Each side of each network compiles in a process of its own. When all are ready, they have the card in turn.
The name `layers` times single 3 x 3 layers beside cuDNN. The networks on a backbone need timm.
"""

import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
import torch
import torch_unets
from torch import nn
from turns import Timing, Turn, in_turns, median_seconds

from gpuclassify.box import Box, in_depth
from gpuclassify.diagnostics.accuracy import engine_errors, sample
from gpuclassify.diagnostics.benchmark import MAX_WINDOWS, SECONDS, measure_engine
from gpuclassify.engines.base.interface import EngineOptions, Pass, Request, Tile
from gpuclassify.engines.choose import open_engine
from gpuclassify.engines.cuda.choose import make_engine
from gpuclassify.engines.cuda.engine import GpuEngine
from gpuclassify.engines.cuda.graph_plan import usual_items
from gpuclassify.gpu.open import find_card, open_driver
from gpuclassify.model.load import load_model
from gpuclassify.model.network import Model


class Benchmark(NamedTuple):
    shape: tuple[int, ...]
    batch: int
    """The peer's."""
    backbone: str | None = None
    """A name of timm's, or None for one of `torch_unets.py`."""
    is_classifier: bool = False


BENCHMARKS = {
    **{name: Benchmark(design.shape, design.batch) for name, design in torch_unets.DESIGNS.items()},
    "unet-resnet34": Benchmark((4096, 4096), 1, "resnet34"),
    "unet-efficientnet": Benchmark((512, 512), 32, "efficientnet_b0"),
    "resnet50": Benchmark((224, 224), 256, "resnet50", is_classifier=True),
    "efficientnet-b0": Benchmark((224, 224), 256, "efficientnet_b0", is_classifier=True),
    "convnext-tiny": Benchmark((224, 224), 256, "convnext_tiny", is_classifier=True),
    "vit-b16": Benchmark((224, 224), 256, "vit_base_patch16_224", is_classifier=True),
    "vit-l16": Benchmark((224, 224), 256, "vit_large_patch16_224", is_classifier=True),
}
FORCED_WAYS = {"fp16": ("fp16", None), "mma.sync": ("fp16", "sm_80"), "fp32": ("fp32", None)}
"""The precision, and the card to plan for."""
LAYER_SIDES = {128: 2048, 256: 1024, 512: 1024}


def build(name: str) -> tuple[nn.Module, int]:
    """A network, and the channels of its input."""
    benchmark = BENCHMARKS[name]
    if not benchmark.backbone:
        return torch_unets.build(torch_unets.DESIGNS[name]), 1
    import torch_backbones  # It needs timm.

    return torch_backbones.build(benchmark.backbone, not benchmark.is_classifier), torch_backbones.CHANNELS


def as_model(network: nn.Module, axes: int, channels: int = 1, window: tuple[int, ...] | None = None) -> Model:
    with tempfile.TemporaryDirectory() as folder:
        return load_model(torch_unets.export(network, axes, Path(folder, "network.onnx"), channels, window))


def forced_engine(model: Model, way: str) -> GpuEngine:
    return make_engine(model, open_driver(find_card("cuda"), "auto"), "graph", *FORCED_WAYS[way])


def one_batch(engine: GpuEngine, sides: tuple[int, ...]) -> tuple[Tile, int]:
    """A tile of as many inputs as the engine takes at once, in a row, and their number."""
    shape = in_depth(sides, 1)
    model = engine.model
    if model.footprint.tiling != "windows":
        count = engine.plan.schedule(shape, 1, MAX_WINDOWS).passes if model.footprint.tiling == "blended" else 1
        return sample(model, shape, count), count

    count = usual_items(shape)
    image = sample(model, shape, count)
    answers = Box((0, 0, 0), (1, 1, count))
    return Tile(image.pixels, image.box, answers, ((Pass(image.box, answers),),), image.scaling, step=shape[2]), count


def time_ours(turn: Turn, name: str, way: str) -> Timing:
    benchmark = BENCHMARKS[name]
    network, channels = build(name)
    model = as_model(network, len(benchmark.shape), channels, benchmark.shape if benchmark.is_classifier else None)
    with open_engine(model, EngineOptions("cuda")) if way == "default" else forced_engine(model, way) as engine:
        assert isinstance(engine, GpuEngine)
        tile, count = one_batch(engine, benchmark.shape)
        errors = engine_errors(engine, tile)
        assert errors is not None

        turn.take()
        request = Request((0,), "uint8")
        engine.profile(tile, request)
        runs = list[dict[str, float]]()
        end = time.perf_counter() + SECONDS
        while len(runs) < 3 or time.perf_counter() < end:
            runs.append(engine.profile(tile, request))
        precision = engine.info.precision

    median = sorted(runs, key=lambda run: sum(run.values()))[len(runs) // 2]
    results = count if benchmark.is_classifier else count * math.prod(benchmark.shape)
    note = f"{precision}, {count} of {'x'.join(map(str, benchmark.shape))}, error {errors.worst:.1e}"
    return Timing(results / sum(median.values()), note, median)


def time_peer(turn: Turn, name: str) -> Timing:
    benchmark = BENCHMARKS[name]
    network, channels = build(name)
    layout = torch.channels_last if len(benchmark.shape) == 2 else torch.channels_last_3d
    x = torch.rand(benchmark.batch, channels, *benchmark.shape, device="cuda").half().contiguous(memory_format=layout)
    network = network.cuda().half().to(memory_format=layout)  # type: ignore[call-overload]
    peer = turn.compile(lambda x: network(x).float().softmax(1), freezing=True)
    results = benchmark.batch if benchmark.is_classifier else benchmark.batch * math.prod(benchmark.shape)
    return Timing(results / median_seconds(lambda: peer(x)))


def compare_networks(names: Sequence[str], ways: Sequence[str], lists_launches: bool) -> None:
    with in_turns(len(names) * (1 + len(ways))) as start:
        peers = {name: start(time_peer, name) for name in names}
        ours = {(name, way): start(time_ours, name, way) for name in names for way in ways}

        for name in names:
            scale, unit = (1, "windows/s") if BENCHMARKS[name].is_classifier else (1e6, "Mpx/s")
            peer = peers[name].result()
            click.echo(f"{name}: PyTorch {peer.rate / scale:.0f} {unit}")
            for way in ways:
                rate, note, launches = ours[name, way].result()
                click.echo(f"  {way:9}{rate / scale:6.0f} {unit} {rate / peer.rate:5.2f} x  ({note})")
                if lists_launches and launches:
                    click.echo("\n".join(f"    {1e6 * spent:7.0f} us  {step}" for step, spent in launches.items()))


@torch.no_grad()
def compare_layer(channels: int, side: int) -> None:
    """Ours is the middle one of three such layers, with its bias and ReLU. cuDNN's has neither."""
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    layers = [nn.Conv2d(inputs, channels, 3, padding=1) for inputs in (1, channels, channels, channels)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
    network = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())), nn.Conv2d(channels, 2, 1))
    with forced_engine(as_model(network, 2), "fp16") as engine:
        launches = measure_engine(engine, (side, side))["kernels"]
    gflops = [launch["gflops"] for launch in launches if launch["gflops"]][2]

    x = torch.randn(1, channels, side, side, device="cuda").relu().half().contiguous(memory_format=torch.channels_last)
    weights = layers[2].weight.cuda().half().contiguous(memory_format=torch.channels_last)
    seconds = median_seconds(lambda: nn.functional.conv2d(x, weights, padding=1))
    peer = 2 * weights.numel() * side**2 / seconds / 1e9
    rates = f"{gflops / 1e3:.0f} TFLOP/s, cuDNN {peer / 1e3:.0f}"
    click.echo(f"3 x 3, {channels} channels: {rates}: {gflops / peer:.2f} x")


@click.command(help=__doc__)
@click.argument("names", metavar="[NAME]...", nargs=-1, type=click.Choice([*BENCHMARKS, "layers"]))
@click.option(
    "--way",
    "ways",
    multiple=True,
    default=["default"],
    type=click.Choice(["default", *FORCED_WAYS]),
    help="Ours to time.",
)
@click.option("--launches", is_flag=True, help="List the time of each of our launches.")
def main(names: tuple[str, ...], ways: tuple[str, ...], launches: bool) -> None:
    click.echo(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    names = names or (*BENCHMARKS, "layers")
    if networks := [name for name in names if name in BENCHMARKS]:
        compare_networks(networks, ways, launches)
    if "layers" in names:
        for channels, side in LAYER_SIDES.items():
            compare_layer(channels, side)


if __name__ == "__main__":
    main()

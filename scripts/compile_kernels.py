"""Compile every kernel for every kind of card. It needs CuPy and nvcc, but no GPU."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpuclassify.engines.cuda.chain_plans import plan_sgemm, plan_tensor_cores
from gpuclassify.engines.cuda.choose import SHARED_KIB, make_plan
from gpuclassify.engines.cuda.decoders import CARD_DECODERS
from gpuclassify.gpu.cupy_driver import compile_with_nvrtc
from gpuclassify.gpu.nvcc import compile_with_nvcc
from gpuclassify.kernels import pixels
from gpuclassify.kernels.architecture import Architecture

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.engines.cuda.unets import classifier, fused
from tests.networks import maxout_model
from tests.transformers import vit

ARCHITECTURES = {"sm_90a": 227, **SHARED_KIB}
"""With their shared memory."""
WHOLE = ("sm_90a", "sm_75")
"""Hopper, and the oldest card. The others leave out the kernels that are the same on every card."""


def graph_sources(architecture: Architecture) -> Iterator[str]:
    """Each file, with all that it can fuse, and a convolution of split operands."""
    normed = fused(2, True, 32).model()
    backbone = classifier(2, 24).model()
    if architecture.turing:
        yield from make_plan(normed, "fp32", None).sources()[:5]
    yield from make_plan(normed, "fp16", architecture).sources()[:4]
    yield make_plan(fused(2, False, 32).model(), "fp16", architecture).sources()[1]
    yield make_plan(normed, "fp32", architecture).sources()[1]

    sources = make_plan(backbone, "fp16", architecture).sources()
    yield from sources if architecture.wgmma else sources[4:6]  # A residual sum and a depthwise layer.
    sources = make_plan(vit(0, 3, 64, cols=11, blocks=2).model(), "fp16", architecture).sources()
    yield sources[5]  # Attention.
    if architecture.wgmma:
        yield from sources[6:8]  # matmul.cu, with a residual and with a layer norm.


def sources(architecture: str) -> Iterator[str]:
    """Each file at least once: in both layouts where it has two, and with split operands."""
    untied = maxout_model().body
    tied = maxout_model(untied=False).body
    target = Architecture(architecture == "sm_90a", ARCHITECTURES[architecture] << 10, 100, architecture == "sm_75")
    steps = plan_sgemm(untied)[2:5] + plan_tensor_cores(untied, target, "fp16")
    steps += plan_tensor_cores(tied, target, "fp16")[2:3] + plan_tensor_cores(untied, target, "fp32")[1::2]
    yield from dict.fromkeys(graph_sources(target))
    yield from pixels.sources()
    yield from (card_decoder.source(kind()) for kind, card_decoder in CARD_DECODERS.items())
    yield from (step.source for step in steps if step.source)


def main() -> None:
    """nvcc, which shares NVRTC's back end, compiles for Hopper alone."""
    texts = {architecture: set(sources(architecture)) for architecture in ARCHITECTURES}
    common = set.intersection(*texts.values())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for architecture, own in texts.items():
            compilers = {"NVRTC": compile_with_nvrtc}
            if architecture == "sm_90a":
                compilers["nvcc"] = compile_with_nvcc
            wanted = own if architecture in WHOLE else own - common
            jobs = [pool.submit(build, text, architecture) for build in compilers.values() for text in wanted]
            size = sum(len(job.result()) for job in jobs)
            print(f"{architecture}: {len(wanted)} kernels with {' and '.join(compilers)}, {size >> 10} KiB", flush=True)


if __name__ == "__main__":
    main()

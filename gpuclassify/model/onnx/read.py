"""Reads ONNX files: as a chain of our five kinds of layer if their operators fold into one, and else as a graph."""

import logging
from contextlib import suppress
from pathlib import Path

import numpy as np

from gpuclassify.errors import printable
from gpuclassify.model.chain import chain_model
from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.layers import Pair
from gpuclassify.model.network import Model
from gpuclassify.model.onnx.budget import ReadingBudget
from gpuclassify.model.onnx.chain.ends import Input, Reading, output_layers
from gpuclassify.model.onnx.chain.tracer import SUPPORTED, ChainTracer
from gpuclassify.model.onnx.file import File, number_type
from gpuclassify.model.onnx.graph.heads import choose_head
from gpuclassify.model.onnx.structure import needed, only_input, text

log = logging.getLogger(__name__)

RAW_GAIN = 0.05
"""A graph that scales its input by less than this was probably trained on raw pixel values."""


def read(path: Path, window: Pair | None = None, as_graph: bool = False, head: str | None = None) -> Model:
    """The model in an ONNX file. Raises `InvalidModel`.

    `window` serves where the file's own is dynamic. `as_graph` keeps a chain's own values, which end in no softmax.
    `head` chooses among several outputs.
    """
    file = File(Path(path))
    if head is not None:
        choose_head(file.model, head)
    tensor = only_input(file.model).type.tensor_type
    if len(tensor.shape.dim) == 2 and not as_graph:  # Only a chain takes its window flat.
        return read_chain(file, window)
    if not as_graph and SUPPORTED.issuperset(node.op_type for _, node in needed(file.graph)):
        with suppress(InvalidModel):
            return read_chain(file, window)
    from gpuclassify.model.onnx.graph.build import graph_model

    dtype = number_type(tensor.elem_type)
    provenance = _provenance(file, str(dtype), dtype.kind != "f")
    window_3d = (1, *window) if window else None
    return graph_model({"0": file.apart()}, window=window_3d, provenance=provenance)


def read_chain(file: File, window: Pair | None = None) -> Model:
    """Fold the graph into a chain, trying each order of the input's axes. Raises `InvalidModel`."""
    source = Input(file)
    failures: list[tuple[int, str]] = []
    for reading in source.readings(window):
        tracer = ChainTracer(file, ReadingBudget(file.size_bytes), source.batch, source.dtype.kind != "f")
        try:
            model = _follow(tracer, source, reading)
        except InvalidModel as error:
            failures.append((tracer.nodes_done, str(error)))
            continue
        if reading.axes == "flat" and window is None:
            log.info(
                "The model's flat input is taken as a grey window of %d x %d, row by row.",
                *model.footprint.min_input[1:],
            )
        return model

    _, message = max(failures, key=lambda failure: failure[0])  # From the reading that got furthest.
    raise InvalidModel(message)


def _follow(tracer: ChainTracer, source: Input, reading: Reading) -> Model:
    with np.errstate(all="ignore"):  # What is not finite is refused where it appears.
        output = tracer.run(source.name, reading.traced(tracer.budget))
        layers, ending = output_layers(output)
    takes_raw_pixels = source.dtype.kind != "f" or tracer.input_gain < RAW_GAIN
    provenance = _provenance(tracer.file, f"{reading.axes}, {source.dtype}", takes_raw_pixels) | {"onnx_output": ending}
    return chain_model(layers, (reading.shape.rows, reading.shape.cols), reading.shape.channels, provenance=provenance)


def _provenance(file: File, source: str, takes_raw_pixels: bool) -> dict[str, str]:
    producer = f"{text(file.model.producer_name)} {text(file.model.producer_version)}"
    provenance = {"onnx_producer": printable(producer[:200]).strip() or "unknown", "onnx_input": source}
    if takes_raw_pixels:
        provenance["onnx_scaling"] = "the graph seems to take raw pixel values"
    return provenance

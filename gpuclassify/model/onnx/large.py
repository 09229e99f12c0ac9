"""Networks too large for protocol buffers, which copy all that they parse, and take at most 2 GiB.

Their large weights stay where they lie in the file's bytes, and only the rest is parsed. We write such a file as the
rest, followed by one small model for each large tensor. Protocol buffers merge those, so it is still an ONNX file.
"""

import io
import math
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpuclassify.model import limits
from gpuclassify.model.errors import InvalidModel
from gpuclassify.model.onnx.budget import MAX_NODES

if TYPE_CHECKING:
    from onnx import ModelProto, TensorProto

MAX_PLAIN_VALUES = 2**27
"""A network with more weights is large. Smaller ones must be written as ever, because digests hash their bytes."""
MIN_LARGE_VALUES = 2**14
"""A tensor with so many floats is kept apart."""
MAX_FIELDS = 16 * MAX_NODES
ALIGNMENT = 16
FLOAT = 1
# The numbers of the fields ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
GRAPH = 7
INITIALIZER = 5
RAW_DATA = 9
# Protocol buffers' wire types.
VARINT = 0
BYTES = 2
FIXED_SIZES = {1: 8, 5: 4}
DAMAGED = "it is truncated, damaged or not an ONNX file"

Weights = dict[str, np.ndarray]
"""The values of the stored tensors that a parsed model holds without their data, by name."""


class Field(NamedTuple):
    number: int
    whole: memoryview
    """The field as it is written."""
    content: memoryview | None
    """Its bytes or its message, if it holds such."""


class Part(NamedTuple):
    """Some bytes of a file that is being written."""

    content: bytes | memoryview
    tensor: str | None = None
    """The tensor whose data they are."""


def is_large(model: "ModelProto") -> bool:
    return sum(math.prod(tensor.dims) for tensor in model.graph.initializer) > MAX_PLAIN_VALUES


def is_kept_apart(tensor: "TensorProto") -> bool:
    """Whether this tensor of a large network is among its `Weights`."""
    return tensor.data_type == FLOAT and min(tensor.dims, default=0) > 0 and math.prod(tensor.dims) >= MIN_LARGE_VALUES


def split(data: bytes) -> tuple[bytes, Weights]:
    """An ONNX file without the data of its large tensors, and those as views of the file. A small file stays whole."""
    if len(data) <= 4 * MAX_PLAIN_VALUES:
        return data, {}
    weights: dict[str, np.ndarray] = {}
    parts: list[bytes | memoryview] = []
    for field in _fields(memoryview(data)):
        if field.number == GRAPH and field.content is not None:
            graph = b"".join(_without_large_data(inner, weights) for inner in _fields(field.content))
            parts += [_header(GRAPH, len(graph)), graph]
        else:
            parts.append(field.whole)
    return b"".join(parts), weights


def _without_large_data(field: Field, weights: dict[str, np.ndarray]) -> bytes | memoryview:
    """A field of a graph. If it is a large tensor, its data go to `weights`."""
    from google.protobuf.message import DecodeError
    from onnx import TensorProto

    if field.number != INITIALIZER or field.content is None or len(field.content) < 4 * MIN_LARGE_VALUES:
        return field.whole
    parts = list(_fields(field.content))
    contents = [part.content for part in parts if part.number == RAW_DATA and part.content is not None]
    if len(contents) != 1:
        return field.whole

    rest = b"".join(part.whole for part in parts if part.number != RAW_DATA)
    try:
        tensor = TensorProto.FromString(rest)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidModel(DAMAGED) from None
    is_sound = len(tensor.dims) <= limits.MAX_NESTING and len(contents[0]) == 4 * math.prod(tensor.dims)
    if not (is_sound and is_kept_apart(tensor)) or tensor.data_location or tensor.name in weights:
        return field.whole
    weights[tensor.name] = np.frombuffer(contents[0], "<f4").reshape(tuple(tensor.dims))
    return _header(INITIALIZER, len(rest)) + rest


def join(model: "ModelProto", weights: Weights) -> bytes:
    """The ONNX file of a model and its weights. The same network gives the same bytes, however it was split."""
    return b"".join(part.content for part in _parts(model, weights))


def join_in_place(model: "ModelProto", weights: Weights, source: bytes = b"") -> bytes:
    """As `join`, but the weights become views of the file one by one, so that they are never all in memory twice.

    `source` is the file that they came from. If nothing has changed, it is the result.
    """
    if not weights:
        return join(model, weights)
    parts = _parts(model, weights)
    *starts, size = accumulate((len(part.content) for part in parts), initial=0)
    if size == len(source) and all(map(source.startswith, (part.content for part in parts), starts)):
        return source

    places = {}
    stream = io.BytesIO(bytes(size))  # Its pages cost nothing until they are written.
    for start in reversed(starts):  # An allocator gives back most readily what it handed out last.
        content, name = parts.pop()
        stream.seek(start)
        stream.write(content)
        if name in weights:
            places[name] = start, weights.pop(name).shape

    file = stream.getvalue()  # This makes no copy.
    for name, (start, shape) in places.items():
        weights[name] = np.frombuffer(file, "<f4", math.prod(shape), start).reshape(shape)
    return file


def _parts(model: "ModelProto", weights: Weights) -> list[Part]:
    from onnx import ModelProto, TensorProto, numpy_helper

    if not weights and not is_large(model):
        return [Part(model.SerializeToString())]
    rest = ModelProto()
    rest.CopyFrom(model)
    if not is_large(model):  # Its file was large for another reason.
        for tensor in rest.graph.initializer:
            if tensor.name in weights:
                tensor.raw_data = weights[tensor.name].tobytes()
        return [Part(rest.SerializeToString())]

    del rest.graph.initializer[:]
    rest.graph.initializer.extend(tensor for tensor in model.graph.initializer if not is_kept_apart(tensor))
    parts = [Part(rest.SerializeToString())]
    size = len(parts[0].content)
    for tensor in filter(is_kept_apart, model.graph.initializer):
        values = weights[tensor.name] if tensor.name in weights else numpy_helper.to_array(tensor)
        content = values.reshape(-1).view(np.uint8).data
        start = _aligned_start(TensorProto(name=tensor.name, data_type=FLOAT, dims=tensor.dims), len(content), size)
        parts += [Part(start), Part(content, tensor.name)]
        size += len(start) + len(content)
    return parts


def _aligned_start(tensor: "TensorProto", data_bytes: int, position: int) -> bytes:
    """The bytes of a model of this one tensor, up to its data. Spaces in its description align those."""
    while True:
        start = tensor.SerializeToString() + _header(RAW_DATA, data_bytes)
        for number in (INITIALIZER, GRAPH):
            start = _header(number, len(start) + data_bytes) + start
        if (position + len(start)) % ALIGNMENT == 0:
            return start
        tensor.doc_string += " "


def _header(number: int, size: int) -> bytes:
    """What comes before a field's bytes or message: its number and type, and its size in groups of seven bits."""
    header = bytearray([number << 3 | BYTES])
    while size >= 128:
        header.append(size & 127 | 128)
        size >>= 7
    return bytes([*header, size])


def _fields(message: memoryview) -> Iterator[Field]:
    end = 0
    for _ in range(MAX_FIELDS):
        start = end
        if start == len(message):
            return
        key, end = _varint(message, start)
        content = None
        if key & 7 == VARINT:
            _, end = _varint(message, end)
        elif key & 7 == BYTES:
            size, end = _varint(message, end)
            content = message[end : end + size]
            end += size
        elif key & 7 in FIXED_SIZES:
            end += FIXED_SIZES[key & 7]
        else:
            raise InvalidModel(DAMAGED)
        if end > len(message):
            raise InvalidModel(DAMAGED)
        yield Field(key >> 3, message[start:end], content)
    raise InvalidModel(f"it has more than {MAX_FIELDS:,} fields in one message, which is the limit")


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    """A number in groups of seven bits, and the position after it."""
    value = 0
    for count, byte in enumerate(message[start : start + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, start + count + 1
    raise InvalidModel(DAMAGED)

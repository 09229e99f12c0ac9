"""Small graphs in ONNX's own text syntax."""

import numpy as np
import onnx
from onnx import numpy_helper, parser


def save(path, body, window="N,1,6,6", opset=18, dtype="float", outputs="float[N,K] y", **constants):
    """A graph from x to y. A constant given as a tuple is random, of that shape; a list of ints is int64."""
    header = f'<ir_version: 9, opset_import: ["": {opset}]> net ({dtype}[{window}] x) => ({outputs})'
    model = parser.parse_model(f"{header} {{ {body.replace(';', ' ')} }}")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    rng = np.random.default_rng(0)
    for name, value in constants.items():
        if isinstance(value, tuple):
            value = rng.normal(size=value) * (np.prod(value[1:]) if len(value) == 4 else max(value)) ** -0.5
        value = np.asarray(value)
        value = value.astype("f4") if value.dtype.kind == "f" else value
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    onnx.save(model, path)
    return path


def with_head(path, body, channels=4, **options):
    """`body` turns c, a map of 4 x 5 x 5, into d, a map of `channels` channels."""
    body = f"c = Conv(x, w0, b0); {body}; e = Conv(d, w9); g = GlobalMaxPool(e); y = Flatten(g)"
    return save(path, body, **{"w0": (4, 1, 2, 2), "b0": (4,), "w9": (3, channels, 2, 2)} | options)

"""Small bioimage.io packages around one convolution, whose results are worked out here in float64."""

import hashlib
import io
import json
import zipfile

import numpy as np
from onnx import TensorProto, helper, numpy_helper

KINDS = {"b": "batch", "c": "channel", "z": "space", "y": "space", "x": "space"}
SIZES = {"b": 1, "c": 2, "z": 4, "y": 10, "x": 12}
SCORES = 3
ABOUT = {
    "type": "model",
    "name": "Tiny model",
    "description": "Random weights.",
    "authors": [{"name": "The gpuclassify project"}],
    "cite": [{"text": "bioimage.io", "doi": "10.1101/2022.06.07.495102"}],
    "license": "MIT",
    "documentation": "README.md",
    "timestamp": "2024-01-01T00:00:00",
}


def kernel(axes):
    return np.random.default_rng(1).normal(0, 0.3, (SCORES, SIZES["c"], *[3] * (len(axes) - 2))).astype("f4")


def image(axes):
    """As (batch, channel, [z,] y, x), with a brighter second channel."""
    shape = [SIZES[letter] for letter in plain(axes)]
    pixels = np.random.default_rng(2).integers(0, 100, shape).astype(float)
    pixels[:, 1] *= 2.5
    return pixels


def plain(axes):
    return "bczyx" if "z" in axes else "bcyx"


def convolve(values, axes):
    spatial = tuple(range(2, values.ndim))
    padded = np.pad(values, [(0, 0), (0, 0), *[(1, 1)] * len(spatial)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, [3] * len(spatial), spatial)
    sites, taps = plain(axes)[2:], "ijk"[: len(spatial)]
    return np.einsum(f"bc{sites}{taps},oc{taps}->bo{sites}", windows, kernel(axes).astype(float))


def onnx_file(axes, opset=17):
    nodes = [
        helper.make_node("Transpose", ["raw"], ["first"], perm=[axes.index(letter) for letter in plain(axes)]),
        helper.make_node("Conv", ["first", "kernel"], ["map"], pads=[1] * 2 * (len(axes) - 2)),
        helper.make_node("Transpose", ["map"], ["result"], perm=[plain(axes).index(letter) for letter in axes]),
    ]
    first, last = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [count if letter == "c" else letter for letter in axes])
        for name, count in (("raw", SIZES["c"]), ("result", SCORES))
    )
    graph = helper.make_graph(nodes, "tiny", [first], [last], [numpy_helper.from_array(kernel(axes), "kernel")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8).SerializeToString()


def npy(values, axes):
    np.save(stream := io.BytesIO(), np.einsum(f"{plain(axes)}->{axes}", values).astype("f4"))
    return stream.getvalue()


class Package:
    """Steps are (name, arguments). `before` and `after` do to arrays what they should."""

    def __init__(self, version="0.5.3", axes="bcyx", pre=(), post=(), before=np.asarray, after=np.asarray, opset=17):
        self.pixels = image(axes)
        self.expected = after(convolve(before(self.pixels), axes))
        self.files = {"README.md": b"# Validation", "weights.onnx": onnx_file(axes, opset)}
        self.files |= {"in.npy": npy(self.pixels, axes), "out.npy": npy(self.expected, axes)}
        tensors = self._old_tensors if version.startswith("0.4") else self._tensors
        self.description = ABOUT | {"format_version": version} | tensors(axes, pre, post)
        self.description["weights"] = {"onnx": self.entry("weights.onnx") | {"opset_version": opset}}

    def entry(self, name):
        return {"source": name, "sha256": hashlib.sha256(self.files[name]).hexdigest()}

    def _tensors(self, axes, pre, post):
        def described(names, size):
            sizes = {letter: {"id": letter, "size": size(letter)} for letter in "zyx"}
            extra = {"b": {}, "c": {"channel_names": names}} | sizes
            return [{"type": KINDS[letter]} | extra[letter] for letter in axes]

        def steps(pairs):
            return [{"id": name} | ({"kwargs": arguments} if arguments else {}) for name, arguments in pairs]

        first = {"id": "raw", "axes": described(["red", "green"], lambda _: {"min": 2, "step": 2})}
        last = {"id": "result", "axes": described(list("pqr"), lambda letter: {"tensor_id": "raw", "axis_id": letter})}
        return {
            "inputs": [first | {"test_tensor": self.entry("in.npy"), "preprocessing": steps(pre)}],
            "outputs": [last | {"test_tensor": self.entry("out.npy"), "postprocessing": steps(post)}],
        }

    def _old_tensors(self, axes, pre, post):
        def tensor(name, channels, key, pairs):
            shape = [channels if letter == "c" else SIZES[letter] for letter in axes]
            steps = [{"name": step} | ({"kwargs": arguments} if arguments else {}) for step, arguments in pairs]
            return [{"name": name, "axes": axes, "data_type": "float32", "shape": shape, key: steps}]

        return {
            "inputs": tensor("raw", SIZES["c"], "preprocessing", pre),
            "outputs": tensor("result", SCORES, "postprocessing", post),
            "test_inputs": ["in.npy"],
            "test_outputs": ["out.npy"],
        }

    def write(self, path, inside=""):
        """A zip if the name says so, else a folder."""
        files = {"rdf.yaml": json.dumps(self.description).encode()} | self.files
        if path.suffix == ".zip":
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
                for name, content in files.items():
                    archive.writestr(inside + name, content)
        else:
            path.mkdir(exist_ok=True)
            for name, content in files.items():
                (path / name).write_bytes(content)
        return path

"""Seeded ONNX networks over the GPU's whole vocabulary, each with its own float64 evaluation in NumPy.

net = draw(seed, axes=3, kind="valid")
net.save(path), net.model(), net.scores(image), net.size(2)
"""

import itertools
import math

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.special import erf, expit

from tests import tokens

KINDS = ("padded", "valid", "global", "patch", "transformer")
"""The first two are local."""
FUNCTIONS = {
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu": lambda x: np.maximum(x, 0.01 * x),
    "Elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "Tanh": np.tanh,
    "Sigmoid": expit,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "HardSigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


def softmax(x):
    e = np.exp(x - x.max(0))
    return e / e.sum(0)


class Net:
    """A network that is built layer by layer. A map is known by its name; `x` is the input, and the last the output."""

    def __init__(self, seed=0, axes=2, channels=1):
        self.rng, self.axes, self.channels = np.random.default_rng(seed), axes, channels
        self.nodes, self.tensors, self.functions, self.widths = [], [], [], {"x": channels}
        self.least, self.stride, self.rim, self.window, self.ending = (1,) * axes, (1,) * axes, (0,) * axes, None, None
        """Along [z,] y and x. The input is longer than the output by twice the rim."""
        self.opset = 18

    def size(self, more=0):
        """An input's (z, y, x) that the stride fits: `more` strides, a number or one for each axis, above the least."""
        return (1,) * (3 - self.axes) + tuple(map(int, self.window or np.multiply(more, self.stride) + self.least))

    def scores(self, image):
        """Float64 (score, z, y, x), before any ending, for (channel, z, y, x). A patch model takes one window."""
        maps = {"x": np.asarray(image, float) if self.axes == 3 else np.asarray(image, float)[:, 0]}
        for name, function, sources in self.functions:
            maps[name] = function(*(maps[source] for source in sources))
        return maps[name].reshape(len(maps[name]), *[1] * (4 - maps[name].ndim), *maps[name].shape[1:])

    def probabilities(self, image):
        """For every class: one score gives 1 - p and p."""
        scores = self.scores(image)
        if len(scores) == 1:
            return np.concatenate([expit(-scores), expit(scores)])
        return expit(scores) if self.ending == "Sigmoid" else softmax(scores)

    def proto(self):
        nodes, last = [*self.nodes], self.functions[-1][0]
        if self.ending:
            nodes.append(
                helper.make_node(self.ending, [last], ["y"], **({"axis": 1} if self.ending == "Softmax" else {}))
            )
        source = helper.make_tensor_value_info("x", 1, ["n", self.channels, *(self.window or "zyx"[-self.axes :])])
        result = helper.make_tensor_value_info("y" if self.ending else last, 1, None)
        graph = helper.make_graph(nodes, "net", [source], [result], self.tensors)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=9)

    def save(self, path):
        onnx.save(self.proto(), path)
        return path

    def model(self, **description):
        from gpuclassify.model.onnx.graph.build import graph_model

        return graph_model({"0": self.proto()}, **description)

    def node(self, kind, *inputs, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                value = np.asarray(value)
                value = value.astype("f4") if value.dtype.kind == "f" else value
                self.tensors.append(numpy_helper.from_array(value, f"t{len(self.tensors)}"))
            names.append(value if isinstance(value, str) else self.tensors[-1].name)
        self.nodes.append(helper.make_node(kind, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def means(self, name, function, *sources, width=None):
        self.functions.append((name, function, sources))
        self.widths[name] = width or self.widths[sources[0]]
        return name

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def random(self, *shape, scale=1.0, mean=0.0):
        return (self.rng.normal(size=shape) * scale + mean).astype("f4").astype(float)

    def each(self, values):
        return np.reshape(values, (-1, *[1] * self.axes))

    def along(self, value):
        return [int(n) for n in np.broadcast_to(value, self.axes)]

    def boxes(self, x, size, stride, dilation, pads, fill=0.0):
        """For each tap, the values under it."""
        x = np.pad(x, [(0, 0), *zip(*pads, strict=True)], constant_values=fill)
        counts = ((np.array(x.shape[1:]) - (np.array(size) - 1) * dilation - 1) // stride + 1).tolist()
        for tap in itertools.product(*map(range, size)):
            spans = (slice(t * d, t * d + n * s, s) for t, d, s, n in zip(tap, dilation, stride, counts, strict=True))
            yield tap, x[:, *spans]

    def conv(self, x, width, size=3, stride=1, dilation=1, pads=(0, 0), groups=1):
        size, stride, dilation, *pads = map(self.along, (size, stride, dilation, *pads))
        inputs = self.widths[x] // groups
        w, b = (
            self.random(width, inputs, *size, scale=(inputs * math.prod(size)) ** -0.5),
            self.random(width, scale=0.2),
        )

        def function(x):
            total = self.each(b)
            for tap, part in self.boxes(x, size, stride, dilation, pads):
                products = w[:, :, *tap].reshape(groups, -1, inputs) @ part.reshape(groups, inputs, -1)
                total = total + products.reshape(width, *part.shape[1:])
            return total

        name = self.node("Conv", x, w, b, strides=stride, dilations=dilation, pads=pads[0] + pads[1], group=groups)
        return self.means(name, function, x, width=width)

    def transposed(self, x, width, size, stride, pads=0, more=0):
        size, stride, pads, more = map(self.along, (size, stride, pads, more))
        w, b = self.random(self.widths[x], width, *size, scale=self.widths[x] ** -0.5), self.random(width, scale=0.2)

        def function(x):
            full = np.zeros((width, *((np.array(x.shape[1:]) - 1) * stride + size + more)))
            for tap in itertools.product(*map(range, size)):
                places = (slice(t, t + (n - 1) * s + 1, s) for t, n, s in zip(tap, x.shape[1:], stride, strict=True))
                full[:, *places] += np.tensordot(w[:, :, *tap].T, x, 1)
            return full[:, *(slice(p, -p or None) for p in pads)] + self.each(b)

        name = self.node("ConvTranspose", x, w, b, strides=stride, pads=pads * 2, output_padding=more)
        return self.means(name, function, x, width=width)

    def pool(self, x, kind, size, stride, pads=0, counts=False):
        size, stride, pads = map(self.along, (size, stride, pads))

        def under(x, fill):
            return np.stack([part for _, part in self.boxes(x, size, stride, self.along(1), (pads, pads), fill)])

        def function(x):
            return np.nanmax(under(x, np.nan), 0) if kind == "Max" else np.nanmean(under(x, 0 if counts else np.nan), 0)

        options = {"kernel_shape": size, "strides": stride, "pads": pads * 2} | (
            {"count_include_pad": 1} if counts else {}
        )
        return self.means(self.node(f"{kind}Pool", x, **options), function, x)

    def whole_pool(self, x, kind="Average"):
        reduce = np.max if kind == "Max" else np.mean
        return self.means(
            self.node(f"Global{kind}Pool", x), lambda x: reduce(x, (*range(1, x.ndim),), keepdims=True), x
        )

    def resize(self, x, factors, mode="nearest", coordinates="half_pixel"):
        factors = self.along(factors)

        def function(x):
            for axis, (n, factor) in enumerate(zip(x.shape[1:], factors, strict=True), 1):
                i = np.arange(n * factor)
                at = {"half_pixel": (i + 0.5) / factor - 0.5, "asymmetric": i / factor}.get(coordinates)
                at = np.linspace(0, n - 1, len(i)) if at is None else at
                matrix = np.array([np.interp(at, range(n), row) for row in np.eye(n)])
                x = (
                    x.repeat(factor, axis)
                    if mode == "nearest"
                    else np.moveaxis(np.tensordot(x, matrix, (axis, 0)), -1, axis)
                )
            return x

        options = {"mode": mode, "coordinate_transformation_mode": coordinates}
        options |= {"nearest_mode": "floor"} if coordinates == "asymmetric" else {}
        return self.means(self.node("Resize", x, "", np.array([1, 1, *factors], float), **options), function, x)

    def pad(self, x, amount, mode="constant"):
        amount = self.along(amount)
        name = self.node("Pad", x, [0, 0, *amount] * 2, mode=mode)
        return self.means(name, lambda x: np.pad(x, [(0, 0), *((n, n) for n in amount)], mode), x)

    def crop(self, x, amount):
        amount = self.along(amount)
        if self.pick(True, False):
            name = self.node("Pad", x, [0, 0, *(-n for n in amount)] * 2)
        else:
            name = self.node("Slice", x, amount, [-n or 2**31 for n in amount], [*range(2, 2 + self.axes)])
        return self.means(name, lambda x: x[:, *(slice(n, -n or None) for n in amount)], x)

    def combine(self, kind, a, b):
        function = {"Add": np.add, "Mul": np.multiply, "Max": np.maximum, "Sub": np.subtract}[kind]
        return self.means(self.node(kind, a, b), function, a, b, width=max(self.widths[a], self.widths[b]))

    def concat(self, *maps):
        width = sum(map(self.widths.get, maps))
        return self.means(self.node("Concat", *maps, axis=1), lambda *x: np.concatenate(x), *maps, width=width)

    def batch_norm(self, x):
        scale, shift, mean, variance = (self.random(self.widths[x], scale=0.15, mean=m) for m in (1, 0, 0, 1))
        gain = scale / np.sqrt(variance + 1e-5)
        name = self.node("BatchNormalization", x, scale, shift, mean, variance)
        return self.means(name, lambda x: (x - self.each(mean)) * self.each(gain) + self.each(shift), x)

    def norm(self, x, groups=None):
        """Instance norm, or group norm as PyTorch spells it."""
        scale, shift = (self.random(self.widths[x], scale=0.15, mean=mean) for mean in (1, 0))
        if groups:
            rows = self.node(
                "InstanceNormalization", self.node("Reshape", x, [0, groups, -1]), [1.0] * groups, [0.0] * groups
            )
            name = self.node("Reshape", rows, self.node("Shape", x))
            name = self.node("Add", self.node("Mul", name, self.each(scale)), self.each(shift))
        else:
            name = self.node("InstanceNormalization", x, scale, shift)

        def function(x):
            rows = x.reshape(groups or len(x), -1).T
            rows = (rows - rows.mean(0)) / np.sqrt(rows.var(0) + 1e-5)
            return rows.T.reshape(x.shape) * self.each(scale) + self.each(shift)

        return self.means(name, function, x)

    def layer_norm(self, x):
        """Over the channels of each site, as ConvNeXt has it."""
        scale, shift = (self.random(self.widths[x], scale=0.15, mean=mean) for mean in (1, 0))
        order = [0, *range(2, 2 + self.axes), 1]
        name = self.node("LayerNormalization", self.node("Transpose", x, perm=order), scale, shift, epsilon=0.1)
        name = self.node("Transpose", name, perm=np.argsort(order).tolist())

        def function(x):
            return (x - x.mean(0)) / np.sqrt(x.var(0) + 0.1) * self.each(scale) + self.each(shift)

        return self.means(name, function, x)

    def unit_length(self, x):
        """As Cellpose spells it."""
        length = self.node("Pow", self.node("ReduceSum", self.node("Pow", x, 2.0), [1]), 0.5)
        return self.means(self.node("Div", x, length), lambda x: x / np.linalg.norm(x, axis=0), x)

    def response_norm(self, x):
        """The global response norm of ConvNeXt V2 and MedNeXt, without its own scale and shift."""
        sites = tuple(range(1, 1 + self.axes))
        lengths = self.node("ReduceL2", x, np.add(sites, 1))
        shares = self.node("Div", lengths, self.node("Add", self.node("ReduceMean", lengths, [1]), 1e-6))

        def function(x):
            lengths = np.sqrt((x * x).sum(sites, keepdims=True))
            return x * lengths / (lengths.mean() + 1e-6)

        return self.means(self.node("Mul", x, shares), function, x)

    def styled(self, x):
        """Cellpose's: a vector made of the whole map is added to it, before a batch norm and a ReLU."""
        style = self.conv(self.unit_length(self.whole_pool(x)), self.widths[x], 1)
        return self.activate(self.batch_norm(self.combine("Add", x, style)), "Relu")

    def squeeze_and_excite(self, x, kind="Average"):
        factors = self.activate(self.conv(self.whole_pool(x, kind), self.widths[x], 1), "Sigmoid")
        return self.combine("Mul", factors, x)

    def activate(self, x, kind=None):
        kind = kind or self.pick("Relu", "Relu", "PRelu", "silu", "gelu", "mish", "relu6", *FUNCTIONS)
        if kind == "PRelu":
            slopes = self.each(self.random(self.widths[x], scale=0.3))
            return self.means(self.node(kind, x, slopes), lambda x: np.where(x > 0, x, slopes * x), x)
        if kind == "silu":
            return self.combine("Mul", x, self.activate(x, "Sigmoid"))
        if kind == "mish":
            return self.combine("Mul", x, self.activate(self.activate(x, "Softplus"), "Tanh"))
        if kind == "gelu":
            name = self.node("Mul", x, self.node("Add", self.node("Erf", self.node("Div", x, 2**0.5)), 1.0))
            return self.means(self.node("Mul", name, 0.5), lambda x: x * (1 + erf(x / 2**0.5)) / 2, x)
        if kind == "relu6":
            return self.means(self.node("Clip", x, 0.0, 6.0), lambda x: x.clip(0, 6), x)
        if kind == "Softmax":
            return self.means(self.node(kind, x, axis=1), softmax, x)
        return self.means(self.node(kind, x), FUNCTIONS[kind], x)

    def dense(self, x, width, inputs):
        w, b = self.random(width, inputs, scale=inputs**-0.5), self.random(width, scale=0.2)
        name = self.node("Gemm", self.node("Flatten", x), w, b, transB=1)
        return self.means(name, lambda x: w @ x.ravel() + b, x, width=width)


def _block(net, x, width, kind):
    """A convolution and what may follow it. A valid one loses one site on each side, and the others none."""
    way = "valid" if kind == "valid" else net.pick("plain", "plain", "dilated", "uneven", "edge", "reflect", "constant")
    groups = net.pick(1, 1, math.gcd(width, net.widths[x]))
    if way in ("edge", "reflect", "constant"):
        x = net.pad(x, 1, way)
    shapes = {
        "plain": {"pads": (1, 1)},
        "dilated": {"dilation": 2, "pads": (2, 2)},
        "uneven": {"size": 2, "pads": (0, 1)},
    }
    x = net.conv(x, width, groups=groups, **shapes.get(way, {}))
    if kind == "global" and net.pick(True, False):
        x = net.norm(x, net.pick(None, 1 if width % 2 else 2))
    x = net.activate(x if net.pick(True, False) else net.batch_norm(x))
    extras = ["Add", "Max", "gate", "Softmax", "inverted", "inverted", "layer norm"]
    extras += ["squeeze", "style", "response"] if kind in ("global", "patch") else []
    extra = net.pick(None, None, None, *extras)
    if extra in ("Add", "Max"):
        return net.combine(extra, x, net.conv(net.batch_norm(x), width, 1))
    if extra == "gate":
        return net.combine("Mul", x, net.activate(net.conv(x, 1, 1), "Sigmoid"))
    if extra == "squeeze":
        return net.squeeze_and_excite(x, net.pick("Average", "Max"))
    if extra == "inverted":
        return _inverted_residual(net, x, kind)
    if extra == "layer norm":
        return net.layer_norm(x)
    if extra == "style":
        return net.styled(x)
    if extra == "response":
        return net.response_norm(x)
    return net.activate(x, extra) if extra else x


def _inverted_residual(net, x, kind):
    """EfficientNet's block: widen, filter each channel alone, gate, narrow, and add. It loses no sites."""
    width = net.widths[x]
    size = 1 if kind == "valid" else net.pick(3, 5)
    inner = net.activate(net.conv(x, 2 * width, 1))
    inner = net.activate(net.conv(inner, 2 * width, size, pads=(size // 2, size // 2), groups=2 * width))
    if kind in ("global", "patch"):
        inner = net.squeeze_and_excite(inner)
    inner = net.conv(inner, width, 1)
    return net.combine("Add", x, net.pick(net.activate, lambda same: same)(inner))


def _down(net, x, factors, valid):
    way = net.pick("Max", "Average", "Conv")
    size, pads = (factors, 0) if valid or net.pick(True, False) else (2 * factors - 1, factors - 1)
    if way == "Conv":
        return net.conv(x, net.widths[x], size, factors, pads=(pads, pads), groups=net.pick(1, net.widths[x]))
    return net.pool(x, way, size, factors, pads, way == "Average" and net.pick(True, False))


def _up(net, x, width, factors, kind):
    ways = ["cells", "nearest"] + ["overlapping", "linear"] * (kind != "valid") + ["corners"] * (kind == "global")
    if (way := net.pick(*ways)) == "cells":
        return net.transposed(x, width, factors, factors)
    if way == "overlapping":
        return net.transposed(x, width, 2 * factors - 1, factors, factors - 1, factors - 1)
    coordinates = "align_corners" if way == "corners" else net.pick("half_pixel", "asymmetric")
    mode = "nearest" if way == "nearest" else "linear"
    if net.pick(True, False):
        return net.resize(net.conv(x, width, 1), factors, mode, coordinates)
    return net.conv(net.resize(x, factors, mode, coordinates), width, 1)


def draw(seed, axes=2, kind="padded", levels=None, widths=(3, 4, 6, 8), channels=None, scores=None):
    """A small U-Net of one of `KINDS`, a residual classifier or a transformer. It may end in a softmax or sigmoid."""
    net = Net(seed, axes)
    net.channels = net.widths["x"] = channels or net.pick(1, 1, 2, 3)
    steps = [np.array([net.pick(1, 2), 2, 2][-axes:]) for _ in range(levels or net.pick(1, 2))]
    scores, x, skips = scores or net.pick(1, 2, 3), "x", []
    endings = None, "Sigmoid" if scores == 1 else "Softmax"
    if kind == "transformer":
        tokens.transformer(net, len(steps), scores)
        net.ending = net.pick(*endings)
        return net

    has_stem = kind == "patch" and net.pick(True, False)
    if has_stem:
        size = net.pick(2, 3, 7)
        x = net.activate(net.conv(x, net.pick(*widths), size, 2, pads=((size - 1) // 2,) * 2))
    for factors in steps:
        skips.append(_block(net, x, net.pick(*widths), kind))
        x = _down(net, skips[-1], factors, kind == "valid")
    x = _block(net, x, net.pick(*widths), kind)
    stride = np.prod(steps, 0) * (2 if has_stem else 1)
    if kind == "patch":
        sites = np.array([net.pick(2, 3) for _ in range(axes)])
        net.window = tuple(map(int, sites * stride))
        x = net.combine("Add", x, net.conv(x, net.widths[x], pads=(1, 1)))
        pooled = net.pick(True, False)
        net.dense(net.whole_pool(x) if pooled else x, scores, net.widths[x] * (1 if pooled else math.prod(sites)))
    else:
        lost = np.full(axes, int(kind == "valid"))  # On each side, since the last skip.
        for factors in reversed(steps):
            skip, lost = skips.pop(), lost * factors
            skip, x = net.crop(skip, lost) if lost.any() else skip, _up(net, x, net.widths[skip], factors, kind)
            x = net.concat(skip, x) if net.pick(True, True, False) else net.combine(net.pick("Add", "Sub"), skip, x)
            x, lost = _block(net, x, net.pick(*widths), kind), lost + 2 * (kind == "valid")
        net.conv(net.norm(x) if kind == "global" else x, scores, 1)
        least = np.full(axes, 8 if kind == "valid" else 2)
        for factors in reversed(steps):
            least = least * factors + 2 * (kind == "valid")
        net.least, net.stride, net.rim = (tuple(map(int, values)) for values in (least, stride, lost))
    net.ending = net.pick(*endings)
    return net

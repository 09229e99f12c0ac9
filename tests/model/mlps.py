"""Seeded pylearn2 networks, with what pylearn2 would make of some windows, worked out cell by cell."""

import io
import math

import h5py
import numpy as np

from tests.model.pickles import make, shared, value_of

MLP, MAXOUT, B01C, BC01, C01B = (
    "pylearn2.models.mlp.",
    "pylearn2.models.maxout.",
    ("b", 0, 1, "c"),
    ("b", "c", 0, 1),
    ("c", 0, 1, "b"),
)


def activate(kind, z, left_slope):
    if kind.startswith("Rectifi"):
        return np.where(z > 0, z, left_slope * z)
    functions = {"Tanh": np.tanh(z), "Sigmoid": 1 / (1 + np.exp(-z)), "Softplus": np.log1p(np.exp(z))}
    return z if kind in ("Linear", "Identity") else functions[kind]


def cells(starts, cell):
    """(window, channel, row, column), from a function of each cell's top left corner."""
    return np.array([[cell(y, x) for x in starts[1]] for y in starts[0]]).transpose(2, 3, 0, 1)


def pooled(z, kind, size, stride):
    starts = [
        [i * s for i in range(math.ceil((n - p) / s) + 1) if i * s < n]
        for n, p, s in zip(z.shape[2:], size, stride, strict=True)
    ]
    return cells(starts, lambda y, x: getattr(np, kind)(z[:, :, y : y + size[0], x : x + size[1]], (2, 3)))


class Net:
    """`windows` is the input, and `x` what the layers added so far make of it."""

    def __init__(self, window=(9, 9), channels=1, axes=B01C, vector=False, old_flatten=False, dtype="<f4"):
        self.rng, self.dtype, self.axes, self.old_flatten = np.random.default_rng(0), dtype, axes, old_flatten
        self.windows = self.rng.random((6, channels, *window))
        self.x = self.windows.reshape(6, -1) if vector else self.windows
        self.mlp = make(MLP + "MLP", layers=[], input_space=self.space())
        self.mlp.monitor = make("pylearn2.monitor.Monitor", model=self.mlp, seen={1, 2}, by_key={self.mlp: 0.5})

    def space(self):
        if self.x.ndim == 2:
            return make("pylearn2.space.VectorSpace", dim=self.x.shape[1])
        return make("pylearn2.space.Conv2DSpace", shape=self.x.shape[2:], num_channels=self.x.shape[1], axes=self.axes)

    def random(self, *shape):
        return self.rng.normal(0, 0.3, shape).astype(self.dtype)

    def add(self, name, result, axes=None, **attributes):
        layer = make(name, mlp=self.mlp, input_space=self.space(), **attributes)
        self.x, self.axes = result, axes
        layer.output_space = self.space()
        self.mlp.layers.append(layer)
        return self

    def flat(self):
        if self.x.ndim == 2:
            return self.x
        order = [BC01.index(axis) for axis in (self.axes if self.old_flatten else B01C) if axis != "b"]
        return self.x.transpose(0, *order).reshape(len(self.x), -1)

    def affine(self, outputs):
        weights, bias = self.random(self.flat().shape[1], outputs), self.random(outputs)
        transformer = make("pylearn2.linear.matrixmul.MatrixMul", _W=shared(weights))
        return self.flat() @ weights + bias, {"transformer": transformer, "b": shared(bias)}

    def dense(self, kind, outputs=7, **settings):
        z, parameters = self.affine(outputs)
        if not settings.get("use_bias", True):
            z = z - value_of(parameters.pop("b"))
        return self.add(MLP + kind, activate(kind, z, settings.get("left_slope", 0)), **parameters, **settings)

    def maxout(self, size=3, **settings):
        z, parameters = self.affine(9)
        if settings.get("randomize_pools"):
            permute = np.eye(9, dtype=self.dtype)[:, self.rng.integers(9, size=9)]
            z, parameters["permute"] = z @ permute, shared(permute)
        z = np.array([z[:, j : j + size].max(1) for j in range(0, 10 - size, settings.get("pool_stride", size))]).T
        z = np.maximum(z, 0) if settings.get("min_zero") else z
        return self.add(MAXOUT + "Maxout", z, pool_size=size, **parameters, **settings)

    def softmax(self, classes=3, **settings):
        z, parameters = self.flat(), {}
        if not settings.get("no_affine"):
            z, made = self.affine(classes - settings.get("non_redundant", False))
            parameters = {"W": made["transformer"]._W, "b": made["b"]}
        if settings.get("non_redundant"):
            z = np.hstack([np.zeros((len(z), 1)), z])
        return self.add(MLP + "Softmax", np.exp(z) / np.exp(z).sum(1, keepdims=True), **parameters, **settings)

    def correlate(self, padded, kernels, starts, tied):
        rows, cols = kernels.shape[2:]
        z = cells(starts, lambda y, x: np.einsum("ncyx,ocyx->no", padded[:, :, y : y + rows, x : x + cols], kernels))
        bias = self.random(*z.shape[1 : 2 if tied else 4])
        return z + (bias[:, None, None] if tied else bias), shared(bias)

    def conv(self, nonlin="Rectifier", slope=0.1, mode="valid", stride=(1, 1), tied=False, by="Conv2D", **pool):
        """With `nonlin` None, a ConvRectifiedLinear from before it had that attribute."""
        kernels = self.random(3, self.x.shape[1], 3, 2)
        padded = np.pad(self.x, ((0, 0), (0, 0), (2, 2), (1, 1))) if mode == "full" else self.x
        starts = [range(0, padded.shape[2 + i] - kernels.shape[2 + i] + 1, stride[i]) for i in (0, 1)]
        z, bias = self.correlate(padded, np.flip(kernels, (2, 3)), starts, tied)
        z = activate(nonlin or "Rectifier", z, slope)
        pool = {"pool_shape": [2, 2], "pool_stride": [2, 2]} | pool
        if kind := pool.get("pool_type", "max"):
            z = pooled(z, kind, pool["pool_shape"], pool["pool_stride"])
        how = {"nonlin": make(f"{MLP}{nonlin}ConvNonlinearity", left_slope=slope)} if nonlin else {"left_slope": slope}
        transformer = make(
            f"pylearn2.linear.{by.lower()}.{by}", _filters=shared(kernels), _border_mode=mode, _subsample=stride
        )
        name = "ConvRectifiedLinear" if nonlin in (None, "Rectifier") else "ConvElemwise"
        return self.add(MLP + name, z, BC01, transformer=transformer, b=bias, **how, **pool)

    def maxout_conv(self, units=2, size=3, pad=0, stride=1, dummy=0, tied=False, pool=(2, 2), min_zero=False):
        channels = self.x.shape[1]
        kernels = self.random(channels + dummy, size, size, units * 2)
        starts = [[i * stride for i in range(math.ceil((n + 2 * pad - size) / stride) + 1)] for n in self.x.shape[2:]]
        padded = np.pad(self.x, ((0, 0), (0, dummy), (pad, pad + stride), (pad, pad + stride)))
        z, bias = self.correlate(padded, kernels.transpose(3, 0, 1, 2), starts, tied)
        shape, step = [pool[0]] * 2, [pool[1]] * 2
        z = pooled(np.maximum(z[:, ::2], z[:, 1::2]), "max", shape, step)
        transformer = make(
            "pylearn2.linear.conv2d_c01b.Conv2D", _filters=shared(kernels), pad=pad, kernel_stride=(stride, stride)
        )
        settings = {"num_pieces": 2, "pool_shape": shape, "pool_stride": step, "dummy_channels": dummy}
        z = np.maximum(z, 0) if min_zero else z
        name = MAXOUT + "MaxoutConvC01B"
        return self.add(name, z, C01B, transformer=transformer, b=bias, min_zero=min_zero, **settings)


def every_layer(**details):
    net = Net((11, 12), **details).conv().maxout_conv(pad=1).maxout(randomize_pools=True)
    return net.dense("RectifiedLinear", left_slope=0.2).softmax()


def rhoana_datasets(net):
    """What Rhoana's converter keeps of a network of `maxout_conv` layers and a softmax."""
    *convolutions, last = net.mlp.layers
    groups = [
        {
            "type": "MaxoutConvC01B",
            "weights": (weights := value_of(layer.transformer._filters)),
            "bias": value_of(layer.b),
            "kernel_shape": weights.shape[1:3],
            "kernel_stride": layer.transformer.kernel_stride,
            "pool_shape": layer.pool_shape,
            "pool_stride": layer.pool_stride,
            "num_channels": layer.output_space.num_channels,
            "num_pieces": layer.num_pieces,
        }
        for layer in convolutions
    ]
    weights = value_of(last.W)
    groups.append({"type": "Softmax", "weights": weights, "bias": value_of(last.b), "input_dim": len(weights)})
    datasets = {f"layer{index}/{name}": value for index, group in enumerate(groups) for name, value in group.items()}
    return datasets | {"layers": len(groups)}


def hdf5(datasets, **options):
    """The bytes of an HDF5 file. The options go to the datasets that hold arrays."""
    stream = io.BytesIO()
    with h5py.File(stream, "w") as file:
        for name, value in datasets.items():
            if isinstance(value, np.ndarray):
                file.create_dataset(name, data=value, **options)
            else:
                file[name] = value
    return stream.getvalue()


def datasets_of(path):
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}

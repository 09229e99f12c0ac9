"""Rewrites a graph into operations that the kernels take whole, and take well."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpuclassify.box import NO_HALO, Halo, Triple, triple
from gpuclassify.kernels.graph.launch import MAX_SOURCES
from gpuclassify.kernels.operands import round_up
from gpuclassify.model.layers import Activation
from gpuclassify.model.lazy_weights import scaled
from gpuclassify.model.operations import (
    AcrossChannels,
    Activate,
    Affine,
    Combine,
    Concat,
    Conv,
    Graph,
    LayerNorm,
    MapShape,
    Operation,
    Pad,
    Pool,
    Unfold,
)
from gpuclassify.model.token_operations import Attention

MAX_THRICE_CHANNELS = 5
"""The channels of an image whose three parts still fit one product."""
MAX_UNFOLDED_CHANNELS = 48


def rewritten(graph: Graph, shape: Triple) -> Graph:
    """The same function, for this shape of input if it pools whole maps."""
    graph = _without_unread_maps(_with_norm_scales_in_weights(graph))
    graph = _with_class_token_alone(graph, graph.shapes(shape))
    shapes = graph.shapes(shape)
    sums = _sums_of_projections(graph, shapes)
    projections = {source for number in sums for source in graph.operations[number - 1].sources}

    numbers = {0: 0}
    operations = list[Operation]()
    for number, operation in enumerate(graph.operations, 1):
        first = len(operations) + 1
        if number in projections:
            continue
        if number in sums:
            operations += _one_projection([conv.renumbered(numbers) for conv in sums[number]], first)
        else:
            _, source_size = shapes[operation.sources[0]]
            operations += _parts(operation.renumbered(numbers), source_size, first)
        numbers[number] = len(operations)
    return Graph(graph.channels, tuple(operations))


def _with_norm_scales_in_weights(graph: Graph) -> Graph:
    """Moves the affine map after a layer norm into the dense layers that read it."""
    operations = list(graph.operations)
    for index, conv in enumerate(operations):
        if not isinstance(conv, Conv) or conv.groups > 1 or conv.pads or conv.sources == (0,):
            continue
        affine = operations[conv.sources[0] - 1]
        if (
            isinstance(affine, Affine)
            and affine.sources != (0,)
            and isinstance(operations[affine.sources[0] - 1], LayerNorm)
        ):
            weights = scaled(conv.weights, affine.scale[:, None, None, None])
            bias = conv.bias + np.asarray(conv.weights).sum((2, 3, 4), float) @ affine.shift
            operations[index] = replace(conv, sources=affine.sources, weights=weights, bias=bias)
    return Graph(graph.channels, tuple(operations))


def _without_unread_maps(graph: Graph) -> Graph:
    read = {len(graph.operations)}
    for number, operation in reversed(list(enumerate(graph.operations, 1))):
        if number in read:
            read.update(operation.sources)
    numbers = {old: new for new, old in enumerate(sorted(read))}
    return Graph(graph.channels, tuple(graph.operations[old - 1].renumbered(numbers) for old in numbers if old))


def _with_class_token_alone(graph: Graph, shapes: Sequence[MapShape]) -> Graph:
    """Moves a crop to one site as far up as it goes. A transformer's last block then makes its class token alone."""
    crops = _crops_by_map(graph, shapes)
    numbers = {0: 0}
    operations = list[Operation]()
    for number, operation in enumerate(graph.operations, 1):
        if isinstance(operation, Pad) and operation.sources[0] in crops:
            numbers[number] = numbers[operation.sources[0]]
            continue
        sources = [numbers[source] for source in operation.sources]
        if crop := crops.get(number):
            cropped_sources = operation.sources[:1] if isinstance(operation, Attention) else operation.sources
            for index, source in enumerate(cropped_sources):
                if source not in crops:
                    operations.append(Pad((sources[index],), crop))
                    sources[index] = len(operations)
            if isinstance(operation, Attention):
                site = np.ravel_multi_index(np.negative(crop.before), shapes[number][1])
                operation = _for_one_query(operation, int(site))
        operations.append(replace(operation, sources=tuple(sources)))
        numbers[number] = len(operations)
    return Graph(graph.channels, tuple(operations))


def _crops_by_map(graph: Graph, shapes: Sequence[MapShape]) -> dict[int, Halo]:
    """The maps of which one site is all that is needed, and can be made alone, each with the crop that leaves it."""
    wanted: dict[int, set[Halo | None]] = defaultdict(set)  # None stands for the whole map.
    crops = {}
    for number, operation in reversed(list(enumerate(graph.operations, 1))):
        size = shapes[number][1]
        crop = next(iter(wanted[number])) if len(wanted[number]) == 1 else None
        passed_on = None
        match operation:
            case Pad(amounts=amounts) if size == (1, 1, 1) and np.max(amounts) <= 0:
                passed_on = amounts
            case Attention(relative=None) if crop and len(operation.query_sites) == 1:
                crops[number] = crop  # Its queries come with the keys and the values, and so stay whole.
            case Conv(is_pointwise=True) | Affine() | Activate() | Combine() | AcrossChannels() if crop:
                if all(shapes[source][1] == size for source in operation.sources):
                    crops[number] = crop
                    passed_on = crop
        for source in operation.sources:
            wanted[source].add(passed_on)
    return crops


def _for_one_query(attention: Attention, site: int) -> Attention:
    bias = attention.bias
    if bias:
        bias = bias._replace(matrices=bias.matrices[:, attention.query_sites[0] == site])
    return replace(attention, query_sites=np.zeros((1, 1), int), bias=bias)


def _sums_of_projections(graph: Graph, shapes: Sequence[MapShape]) -> dict[int, list[Conv]]:
    """The maps that are sums of two 1 x 1 convolutions with no other readers, as where a ResNet widens, and those."""
    readers = Counter(source for operation in graph.operations for source in operation.sources)
    projections = {}
    sums = {}
    for number, operation in enumerate(graph.operations, 1):
        match operation:
            case Conv(groups=1) if operation.span == (1, 1, 1) and not operation.pads:
                if readers[number] == 1 and operation.sources != (0,):
                    projections[number] = operation
            case Combine(sources=(left, right), kind="add") if shapes[left] == shapes[right]:
                if left in projections and right in projections:
                    sums[number] = [projections[left], projections[right]]
    return sums


def _one_projection(convs: Sequence[Conv], first: int) -> Iterator[Operation]:
    """The sum of 1 x 1 convolutions, as one of all their sources. Neither term is then stored."""
    for conv in convs:
        yield Pool(conv.sources, "max", (1, 1, 1), conv.stride)
    yield Concat(tuple(range(first, first + len(convs))))
    weights = np.concatenate([conv.weights for conv in convs], 1)
    yield Conv((first + len(convs),), weights, np.sum([conv.bias for conv in convs], 0))


def halves_planes(operation: Operation) -> bool:
    """Whether an operation takes the maxima of 2 x 2 sites, whatever it does along z."""
    match operation:
        case Pool(kind="max", size=(_, 2, 2), stride=(_, 2, 2)):
            return operation.padding == NO_HALO
    return False


def _parts(operation: Operation, source_size: Triple, first: int) -> Iterator[Operation]:
    """Operations that together do this one. The first of them makes the map `first`, and each other the next."""
    sources = operation.sources
    match operation:
        case Conv(sources=(0,), groups=1, dilation=(1, 1, 1)):
            yield from _first_layer(operation, first)
        case Pool(kind="max", size=None):  # One axis at a time, for the sake of more threads.
            axes = [axis for axis in (2, 1, 0) if source_size[axis] > 1] or [0]
            for number, axis in enumerate(axes, first):
                yield Pool(sources, "max", triple(np.where(np.arange(3) == axis, source_size, 1)))
                sources = (number,)
        case Pool(size=(depth, _, _), stride=(z_stride, _, _)) if halves_planes(operation):
            yield Pool(sources, "max", (1, 2, 2), (1, 2, 2))
            if (depth, z_stride) != (1, 1):
                yield Pool((first,), "max", (depth, 1, 1), (z_stride, 1, 1))
        case Activate(slopes=np.ndarray() as slopes) if np.ptp(slopes) == 0:
            yield Activate(sources, Activation("relu", float(slopes.flat[0])))
        case Activate(slopes=np.ndarray() as slopes):  # PReLU is slope * x + (1 - slope) * relu(x).
            yield Activate(sources, Activation("relu"))
            yield Affine((first,), 1 - slopes, 0 * slopes)
            yield Affine(sources, slopes, 0 * slopes)
            yield Combine((first + 1, first + 2), "add")
        case Concat():
            while len(sources) > MAX_SOURCES:
                yield Concat(sources[:MAX_SOURCES])
                sources = (first, *sources[MAX_SOURCES:])
                first += 1
            yield Concat(sources)
        case _:
            yield operation


def _unfolding(channels: int, size: np.ndarray, stride: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The box of pixels that become the channels of a site, and the step from one box to the next.

    It is the cell of a stride, or else the planes under the taps along z.
    """
    if np.array_equal(size, stride) and size[2] >= 8:  # A transformer's patches, in rows of whole chunks.
        return np.array([*size[:2], round_up(int(size[2]), 8)]), stride

    box = np.where(stride <= size, stride, 1)
    for side in (4, 2):
        if channels * math.prod(box) > MAX_UNFOLDED_CHANNELS:
            box = np.gcd(box, side)
    step = box.copy()
    if stride.max() == 1 and channels * size[0] <= MAX_THRICE_CHANNELS:
        box[0] = size[0]
    return box, step


def _first_layer(conv: Conv, first: int) -> Iterator[Operation]:
    """A convolution of the image, whose few channels would leave most of each product empty.

    So boxes of its pixels become channels.
    """
    filters, channels, *size = conv.weights.shape
    stride = np.array(conv.stride)
    box, step = _unfolding(channels, np.array(size), stride)
    if channels > MAX_THRICE_CHANNELS or math.prod(box) == 1:
        yield conv
        return

    # Zeros fill the filters up to whole boxes. Along the unfolded axes, the padding is stored with the image.
    taps = -(-np.array(size) // box)
    zeros = taps * box - size
    padding = np.array(conv.padding)
    unfolded_padding = np.where(box > 1, np.add(padding, [0 * zeros, zeros]), 0)
    yield Unfold((0,), triple(box), triple(step), Halo(*map(triple, unfolded_padding)))

    weights = np.pad(np.asarray(conv.weights), [(0, 0), (0, 0), *((0, count) for count in zeros)])
    # (filter, channel, tap z, box z, tap y, box y, tap x, box x) -> (filter, channel, box z, y, x, tap z, y, x)
    weights = weights.reshape(filters, channels, *np.ravel([taps, box], "F")).transpose(0, 1, 3, 5, 7, 2, 4, 6)
    other_padding = Halo(*map(triple, np.where(box > 1, 0, padding)))
    yield Conv((first,), weights.reshape(filters, -1, *taps), conv.bias, triple(stride // step), padding=other_padding)

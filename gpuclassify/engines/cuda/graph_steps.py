"""Turns a graph into launches.

Concatenations, crops, resampling, norms, gates, offsets and activations make no pass over a map where they can help it:
they only change the `Value` that the next kernel reads. A convolution also does the activations, the residual sum, the
pool, the moments or the last layer that follow it, and a wide dense layer the layer norm before it.
"""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from gpuclassify.box import Triple, triple
from gpuclassify.engines.cuda.graph_rewrites import MAX_THRICE_CHANNELS, halves_planes
from gpuclassify.kernels.architecture import Architecture
from gpuclassify.kernels.graph import attention, convolve, matmul, norm, sites
from gpuclassify.kernels.graph.convolve import Batch, Epilogue
from gpuclassify.kernels.graph.filters import Filters, filters_of
from gpuclassify.kernels.graph.launch import MAX_SOURCES, GraphLaunch, MapFormat, Output, OutputKind, Piece, Slot, Value
from gpuclassify.kernels.operands import take_channels
from gpuclassify.model import operations as ops
from gpuclassify.model.layers import Activation
from gpuclassify.model.lazy_weights import stacked
from gpuclassify.model.token_operations import Attention, Rearrange

MIN_FUSED_MOMENT_SITES = 256
"""A smaller map is measured by a launch of its own, so that its convolution's tiles can hold several items."""


class Planner:
    """Plans a rewritten graph for batches of about so many items of about one shape.

    With `is_fixed`, the steps serve that shape alone. The `float` format needs no target.
    """

    def __init__(
        self,
        graph: ops.Graph,
        shape: Triple,
        format: MapFormat,
        target: Architecture | None,
        items: int = 1,
        is_fixed: bool = False,
    ) -> None:
        self._makers = dict(enumerate(graph.operations, 1))
        self._readers: dict[int, list[int]] = defaultdict(list)
        for number, operation in self._makers.items():
            for source in operation.sources:
                self._readers[source].append(number)
        self._last = len(graph.operations)
        self._channels, self._shapes = zip(*graph.shapes(shape), strict=True)
        self._batch = Batch(self._shapes, items, is_fixed)
        self._format = format
        self._target = target

        self._steps: list[GraphLaunch] = []
        self._values: dict[int, Value] = {}
        self._done: set[int] = set()
        """The maps that some step has made, or has passed through."""
        self._moments: dict[int, norm.Moments] = {}
        self._site_moments: dict[int, matmul.SiteMoments] = {}
        self._norms: dict[int, matmul.FusedNorm] = {}
        """Layer norms that dense layers can do on their way. One is launched only for another reader."""
        self._gates: dict[int, Slot] = {}
        """Maps of one site, stored as the scales of an affine map."""
        self._scores: Slot | None = None

    def plan(self) -> tuple[list[GraphLaunch], Slot]:
        """The steps, and where they leave the scores."""
        for number, operation in self._makers.items():
            if number not in self._done:
                self._take(number, operation)
        if not self._scores:
            self._store(self._value(self._last))
        assert self._scores is not None
        return self._steps, self._scores

    def _take(self, number: int, operation: ops.Operation) -> None:
        name = f"{type(operation).__name__.lower()} {number}"
        source = operation.sources[0]
        match operation:
            case ops.Unfold():
                pass  # Its convolution enters the image.
            case ops.Conv() if len(siblings := self._projections_for_attention(source)) > 1 and number in siblings:
                self._project_together(name, siblings)
            case ops.Conv() | ops.ConvTranspose():
                self._convolve(name, filters_of(operation, number))
            case ops.Concat():
                self._values[number] = self._concatenated(number, list(map(self._value, operation.sources)))
            case ops.Pad() if np.max(operation.amounts) <= 0:
                self._values[number] = self._cropped(number, self._value(source), operation.amounts.before)
            case ops.Resize() if operation.repeats and all(math.log2(f).is_integer() for f in operation.factors):
                self._values[number] = self._upsampled(number, self._value(source), operation)
            case ops.Pool(size=(1, 1, 1)) if not operation.pads:
                self._values[number] = self._subsampled(number, self._value(source), operation.stride)
            case ops.Affine():
                self._values[number] = self._scaled(number, self._value(source), operation.scale, operation.shift)
            case ops.Activate():
                self._values[number] = self._activated(number, self._value(source), operation.function)
            case ops.Normalize():
                self._values[number] = self._normalized(name, number, operation)
            case ops.Combine() if self._is_by_channel(operation, "add"):
                self._offset(number, operation)
            case ops.Combine() if self._is_by_channel(operation, "multiply"):
                self._values[number] = self._gated(number, operation)
            case ops.Combine():
                self._combine(name, number, operation)
            case ops.Pool(size=None):
                value = self._gapless(self._value(source))
                self._steps.append(
                    norm.average(name, operation, value, self._measured(name, value), self._output(number))
                )
            case ops.LayerNorm() if source in self._site_moments and self._is_norm_for_layers(number):
                self._norms[number] = matmul.FusedNorm(operation, self._site_moments[source])
            case ops.AcrossChannels():
                self._across_channels(name, operation, self._output(number))
            case Rearrange():
                value = self._gapless(self._value(source))
                self._steps.append(sites.rearrange(name, operation, value, self._output(number)))
            case Attention():
                self._attend(name, number, operation)
            case ops.Pad() | ops.Pool() | ops.Resize():
                value = self._gapless(self._value(source))
                self._steps.append(sites.gather(name, operation, value, self._output(number), self._shapes))
            case _:
                raise TypeError(f"no kernel does the operation {type(operation).__name__}")

    # Steps, and what they make

    def _only_reader(self, number: int) -> ops.Operation | None:
        readers = self._readers[number]
        return self._makers[readers[0]] if len(readers) == 1 else None

    def _through_activations(self, number: int) -> tuple[int, tuple[Activation, ...]]:
        """The map after the activations that alone read this one, and those. The step that makes it takes them on."""
        activations = []
        while isinstance(reader := self._only_reader(number), ops.Activate):
            number = self._readers[number][0]
            activations.append(reader.function)
            self._done.add(number)
        return number, tuple(activations)

    def _output(self, number: int) -> Output:
        return self._make(*self._through_activations(number))

    def _make(self, number: int, activations: tuple[Activation, ...] = (), kind: OutputKind = "map") -> Output:
        """What a step stores of a map. Later readers of the map take that."""
        kind = "scores" if number == self._last else kind
        output = Output(number, self._channels[number], self._format, activations, kind)
        self._done.add(number)
        if kind == "scales":
            self._gates[number] = output.slot
        else:
            self._values[number] = output.value
        if kind == "scores":
            self._scores = output.slot
        return output

    def _value(self, number: int) -> Value:
        if number in self._norms and number not in self._values:
            self._across_channels(f"layernorm {number}", self._norms[number].operation, self._make(number))
        if number not in self._values:
            self._values[number] = self._enter(number, is_thrice=False)
        return self._values[number]

    def _is_image(self, number: int) -> bool:
        return number == 0 or isinstance(self._makers[number], ops.Unfold)

    def _enter(self, number: int, is_thrice: bool) -> Value:
        """Stores the image, or an `Unfold` of it."""
        unfold = self._makers[number] if number else ops.Unfold((0,), (1, 1, 1), (1, 1, 1))
        assert isinstance(unfold, ops.Unfold)
        output = Output(number, self._channels[number] * (3 if is_thrice else 1), self._format)
        self._steps.append(sites.enter("input", unfold, self._channels[0], is_thrice, output))
        return output.value

    # Storing a value, for a reader that cannot take it as it is

    def _store(self, value: Value) -> Value:
        """The value as one piece that lacks nothing. A convolution closes any gaps between its channels."""
        name = f"store {value.map}"
        if value.has_gaps:
            identity = np.eye(value.channels, dtype=np.float32)[:, :, None, None, None]
            filters = Filters(identity, np.zeros(value.channels, np.float32), value.map, value.map, 0)
            source = value if self._format == "half" else self._completed(value)
            self._launch_convolution(name, filters, source, self._make(value.map), Epilogue())
        else:
            self._steps.append(sites.copy(name, value, self._make(value.map)))
        return self._values[value.map]

    def _completed(self, value: Value) -> Value:
        """The value with nothing pending. Its gaps stay."""
        pieces = []
        for piece in value.pieces:
            if piece.affine is not None:
                output = Output(value.map, piece.channels, self._format)
                self._steps.append(sites.copy(f"store {value.map}", replace(value, pieces=(piece,)), output))
                (piece,) = output.value.pieces
            pieces.append(piece)
        self._values[value.map] = Value(value.map, tuple(pieces))
        return self._values[value.map]

    def _gapless(self, value: Value) -> Value:
        return self._store(value) if value.has_gaps else value

    # Operations that only change a value

    def _concatenated(self, number: int, values: list[Value]) -> Value:
        while sum(len(value.pieces) for value in values) > MAX_SOURCES:
            longest = int(np.argmax([len(value.pieces) for value in values]))
            values[longest] = self._store(values[longest])
        activations = next((value.activations for value in values if value.pending), ())
        values = [value if value.activations == activations else self._completed(value) for value in values]
        return Value(number, tuple(piece for value in values for piece in value.pieces), activations)

    def _cropped(self, number: int, value: Value, amounts: Triple) -> Value:
        if value.resampled and any(amounts):
            value = self._store(value)
        pieces = [replace(piece, corner=triple(np.subtract(piece.corner, amounts))) for piece in value.pieces]
        return replace(value, map=number, pieces=tuple(pieces))

    def _subsampled(self, number: int, value: Value, stride: Triple) -> Value:
        if stride != (1, 1, 1) and any(any(piece.doublings) for piece in value.pieces):
            value = self._store(value)
        pieces = [replace(piece, stride=triple(np.multiply(piece.stride, stride))) for piece in value.pieces]
        return replace(value, map=number, pieces=tuple(pieces))

    def _upsampled(self, number: int, value: Value, resize: ops.Resize) -> Value:
        doublings = np.log2(resize.factors).round().astype(int)
        pieces = [replace(piece, doublings=triple(doublings + piece.doublings)) for piece in value.pieces]
        return replace(value, map=number, pieces=tuple(pieces))

    def _with_affine(self, number: int, value: Value, affine: Slot | np.ndarray) -> Value:
        pieces = []
        first_chunk = 0
        for piece in value.pieces:
            pieces.append(replace(piece, affine=affine, affine_chunks=(first_chunk, value.chunks)))
            first_chunk += piece.chunks
        return Value(number, tuple(pieces))

    def _scaled(self, number: int, value: Value, scale: np.ndarray, shift: np.ndarray) -> Value:
        value = self._completed(value)
        affine = take_channels(np.stack([scale, shift]).astype(np.float32), value.order(), 1)
        return self._with_affine(number, value, affine.reshape(2, -1, 8).swapaxes(0, 1))

    def _activated(self, number: int, value: Value, function: Activation) -> Value:
        if any(piece.affine is None for piece in value.pieces):
            value = self._scaled(number, value, np.ones(value.channels), np.zeros(value.channels))
        return Value(number, value.pieces, (*value.activations, function))

    def _measured(self, name: str, value: Value) -> norm.Moments:
        if value.map not in self._moments:
            step, self._moments[value.map] = norm.measure(f"{name} (moments)", value, self._format)
            self._steps.append(step)
        return self._moments[value.map]

    def _normalized(self, name: str, number: int, operation: ops.Normalize) -> Value:
        value = self._completed(self._gapless(self._value(operation.sources[0])))
        step, affine = norm.normalize(name, operation, value, self._measured(name, value), self._format)
        self._steps.append(step)
        return self._with_affine(number, value, affine)

    def _is_by_channel(self, operation: ops.Operation | None, kind: str) -> bool:
        """Whether an operation combines a map with one value for each of its channels, in this way."""
        if not isinstance(operation, ops.Combine) or operation.kind != kind:
            return False
        large, small = operation.sources
        return self._shapes[small] != self._shapes[large] and self._channels[small] == self._channels[large]

    def _offset(self, number: int, operation: ops.Combine) -> None:
        """A sum with a value for each channel, such as Cellpose's style, and any affine map after it."""
        value, offsets = (self._gapless(self._value(source)) for source in operation.sources)
        scale = np.ones(value.channels)
        if isinstance(affine := self._only_reader(number), ops.Affine):
            number = self._readers[number][0]
            self._done.add(number)
            scale = affine.scale
            offsets = self._scaled(offsets.map, offsets, scale, affine.shift)
        output = Output(offsets.map, offsets.channels, self._format, kind="shifts")
        self._steps.append(sites.shifts(f"offset {number}", offsets, scale, output))
        self._values[number] = self._with_affine(number, self._completed(value), output.slot)

    def _gated(self, number: int, operation: ops.Combine) -> Value:
        """A product with a value for each channel, as in squeeze-and-excite."""
        gated, factors = operation.sources
        if factors not in self._gates:
            source = self._gapless(self._value(factors))
            self._steps.append(sites.copy(f"gate {factors}", source, self._make(factors, kind="scales")))
        value = self._completed(self._gapless(self._value(gated)))
        return self._with_affine(number, value, self._gates[factors])

    # Operations that launch

    def _combine(self, name: str, number: int, operation: ops.Combine) -> None:
        value, other = (self._gapless(self._value(source)) for source in operation.sources)
        one_site = self._shapes[other.map] != self._shapes[value.map]
        if other.pending and not one_site and other.channels == value.channels:
            value, other = other, value
        if not other.is_one_complete_piece:
            other = self._store(other)
        self._steps.append(sites.combine(name, operation.kind, value, other, one_site, self._output(number)))

    def _across_channels(self, name: str, operation: ops.AcrossChannels, output: Output) -> None:
        value = self._gapless(self._value(operation.sources[0]))
        self._steps.append(sites.across_channels(name, operation, value, output))

    def _attend(self, name: str, number: int, operation: Attention) -> None:
        pieces = list[Piece]()
        for source in operation.sources:
            value = self._value(source)
            if not value.is_whole_map:  # The tables number a whole map's sites.
                value = self._store(value)
            pieces += value.pieces
        output = Output(number, self._channels[number], self._format)
        self._values[number] = output.value
        self._steps.append(attention.attend(name, operation, Value(number, tuple(pieces)), output, self._target))

    def _projections_for_attention(self, source: int) -> dict[int, ops.Conv]:
        """The dense layers of whole chunks that read a map, if one of them makes queries, keys or values."""
        layers = {}
        for number in self._readers[source]:
            layer = self._makers[number]
            if isinstance(layer, ops.Conv) and layer.is_pointwise and len(layer.bias) % 8 == 0 and number != self._last:
                layers[number] = layer
        readers = [self._makers[reader] for number in layers for reader in self._readers[number]]
        return layers if any(isinstance(reader, Attention) for reader in readers) else {}

    def _project_together(self, name: str, layers: dict[int, ops.Conv]) -> None:
        """One launch for several dense layers of one map. Their results are the pieces of one slot."""
        first = min(layers)
        weights = stacked([layer.weights for layer in layers.values()])
        bias = np.concatenate([layer.bias for layer in layers.values()])
        filters = filters_of(replace(layers[first], weights=weights, bias=bias), first)
        output = Output(first, len(bias), self._format)
        self._multiply(name, filters, output, Epilogue())

        first_part = 0
        for number, layer in layers.items():
            piece = Piece(output.slot, number, len(layer.bias), first_part)
            self._values[number] = Value(number, (piece,))
            self._done.add(number)
            first_part += piece.chunks * (1 if self._format == "half" else 2)

    def _convolve(self, name: str, filters: Filters) -> None:
        if convolve.is_depthwise(filters):
            self._depthwise(name, filters)
            return

        number, activations = self._through_activations(filters.result)
        epilogue = Epilogue()
        is_half = self._format == "half"
        can_fuse = self._target is not None and not filters.is_transposed
        if can_fuse and (residual := self._residual(number)):
            name += " + sum"
            epilogue = Epilogue(residual, before_sum=activations)
            self._done.add(self._readers[number][0])
            number, activations = self._through_activations(self._readers[number][0])

        if can_fuse and is_half and (head := self._head(number)):
            name += " + head"
            epilogue.head = head
            number = self._last
        elif can_fuse and is_half:
            readers = [reader for reader in self._readers[number] if reader != self._last]
            if pools := [reader for reader in readers if halves_planes(self._makers[reader])]:
                name += " + pool"
                epilogue.pooled = self._make(pools[0])
            is_large = math.prod(self._shapes[number]) >= MIN_FUSED_MOMENT_SITES
            epilogue.moments = is_large and self._needs_moments(number)
            epilogue.site_moments = any(map(self._is_norm_for_layers, self._readers[number]))

        reader = self._only_reader(number)
        only_gates = reader is not None and self._is_by_channel(reader, "multiply") and reader.sources[1] == number
        output = self._make(number, activations, "scales" if only_gates else "map")
        self._multiply(name, filters, output, epilogue)

    def _residual(self, number: int) -> Value | None:
        """The map that is added to this one, if that is its only use and a convolution's epilogue can do it."""
        reader = self._only_reader(number)
        if not isinstance(reader, ops.Combine) or reader.kind != "add":
            return None
        (other,) = set(reader.sources) - {number}
        if (self._channels[other], self._shapes[other]) != (self._channels[number], self._shapes[number]):
            return None
        value = self._values.get(other)  # If it comes later, its own convolution may take the sum.
        return value if value and value.is_one_complete_piece else None

    def _head(self, number: int) -> ops.Conv | None:
        """The last layer, if it alone reads this map and a convolution's epilogue can do it."""
        layer = self._makers[self._last]
        if self._readers[number] != [self._last] or not isinstance(layer, ops.Conv) or not layer.is_pointwise:
            return None
        scores, channels = layer.weights.shape[:2]
        return layer if scores <= convolve.HEAD_SCORES and channels <= convolve.HEAD_CHANNELS else None

    def _needs_moments(self, number: int) -> bool:
        readers = [self._makers[reader] for reader in self._readers[number]]
        return any(isinstance(r, ops.Normalize) or (isinstance(r, ops.Pool) and r.size is None) for r in readers)

    def _is_norm_for_layers(self, number: int) -> bool:
        """Whether a map is a layer norm that convolutions alone read."""
        readers = {type(self._makers[reader]) for reader in self._readers[number]}
        return isinstance(self._makers[number], ops.LayerNorm) and readers == {ops.Conv}

    def _multiply(self, name: str, filters: Filters, output: Output, epilogue: Epilogue) -> None:
        """Finds the filters' source, and the kernel that suits both."""
        is_half = self._format == "half"
        has_few_channels = self._channels[0] <= MAX_THRICE_CHANNELS
        source = None
        if is_half and self._is_image(filters.source) and has_few_channels and filters.groups == 1:
            filters = filters.thrice()
            source = self._enter(filters.source, is_thrice=True)

        if self._target and matmul.suits(filters, output, epilogue, self._batch, self._target):
            fused_norm = None if epilogue.residual else self._norms.get(filters.source)
            source = source or self._value(fused_norm.operation.sources[0] if fused_norm else filters.source)
            if source.is_whole_map:
                name += " + layernorm" if fused_norm else ""
                step, moments = matmul.matmul(
                    name, filters, source, output, epilogue, fused_norm, self._batch, self._target
                )
                self._steps.append(step)
                if moments:
                    self._site_moments[output.map] = moments
                return

        source = source or self._value(filters.source)
        if filters.groups > 1 and len(source.pieces) > 1:
            source = self._store(source)
        if not is_half:
            source = self._completed(source)
        self._launch_convolution(name, filters, source, output, epilogue)

    def _launch_convolution(
        self, name: str, filters: Filters, source: Value, output: Output, epilogue: Epilogue
    ) -> None:
        if not self._target:
            self._steps.append(convolve.direct(name, filters, source, output))
            return
        step, moments = convolve.convolve(name, filters, source, output, epilogue, self._batch, self._target)
        self._steps.append(step)
        if moments:
            self._moments[output.map] = moments

    def _depthwise(self, name: str, filters: Filters) -> None:
        source = self._completed(self._gapless(self._value(filters.source)))
        output = self._output(filters.result)
        wants_moments = self._needs_moments(output.map)
        step, moments = convolve.depthwise(f"{name} (depthwise)", filters, source, output, wants_moments, self._batch)
        self._steps.append(step)
        if moments:
            self._moments[output.map] = moments

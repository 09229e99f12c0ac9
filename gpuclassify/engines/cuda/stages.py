"""A tile's launches: prepare, network, accumulate and encode. `engines/base/pixels.py` is their twin on the CPU."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from operator import sub

import numpy as np

from gpuclassify.box import Box, Triple
from gpuclassify.engines.base.drawing import DEVIATIONS, first_result, shown_scaling
from gpuclassify.engines.base.interface import Drawing, Pass, Request, Taps, Tile
from gpuclassify.engines.base.ranks import label_type
from gpuclassify.engines.cuda.decoders import CARD_DECODERS, scratch_pixels
from gpuclassify.engines.cuda.passes import Launcher, Passes
from gpuclassify.engines.cuda.plan import Plan, Scores
from gpuclassify.images.base.stored import is_interleaved
from gpuclassify.images.writers.tint import OPACITY, palette
from gpuclassify.kernels import pixels
from gpuclassify.kernels.decoders.structs import OUTCOME
from gpuclassify.kernels.operands import struct
from gpuclassify.model.normalization import PERCENTILES, Scaling, Stretch

OWN_BUFFERS = ("totals", "sums", "resampled", "spare", "other spare", "scratch")
"""The buffers of the stages around the network. Resampling goes back and forth between the two spare ones.

The scratch is the decoder's.
"""
RESULTS = ("probabilities", "labels", "top_classes", "top_probabilities", "sampled")
Outputs = dict[str, tuple[tuple[int, ...], np.dtype]]


class Stages:
    """What one tile sends to the card, launches there and brings back. Making one needs no lock."""

    def __init__(self, plan: Plan, tile: Tile, request: Request, gives_maps: bool = False) -> None:
        """`gives_maps` brings back what the decoder reads in place of objects, for the host to decode."""
        self._plan = plan
        self._tile = tile
        self._request = request
        self._gives_maps = gives_maps
        self._search = None if gives_maps else request.search
        self._is_interleaved = is_interleaved(tile.pixels)
        resampling = tile.resampling
        self._image = resampling.image if resampling else tile.box
        """The box that passes are cut from."""
        self._scored = resampling.scores if resampling else tile.results
        """The box that their scores go into."""
        has_overlaps = any(len(pass_group) > 1 for pass_group in tile.pass_groups)
        has_shape_maps = plan.model.maps > plan.model.head.scores  # The decoder reads them from the sums.
        self._blends = bool(resampling) or plan.folds > 1 or has_overlaps or has_shape_maps
        self._decoder_reads = request.search.decoder.reads if request.search else None
        self._has_totals = len(tile.pass_groups) > 1 or self._decoder_reads == "probabilities"
        self._passes = Passes(plan, tile, self._scored)

    @cached_property
    def inputs(self) -> dict[str, np.ndarray]:
        """The arrays that are uploaded, by name."""
        tile = self._tile
        model = self._plan.model
        request = self._request
        views = [pixels.placed(tile.box, tile.box)]
        for network_pass in self._passes.all:
            views.append(pixels.placed(network_pass.source, self._image, *network_pass.view))
        arrays = {
            "raw": np.moveaxis(tile.pixels, 0, -1) if self._is_interleaved else tile.pixels,
            "wanted": np.array(request.classes, np.int32),
            "regions": np.array(model.region_labels, np.int32),
            "views": np.array(views, pixels.VIEW),
        }

        if self._blends:
            targets = [self._target(network_pass, self._scored) for network_pass in self._passes.all]
            arrays["targets"] = np.array(targets, pixels.TARGET)
        if search := self._search:
            arrays |= CARD_DECODERS[type(search.decoder)].inputs(search)
        if request.draw:
            arrays["keys"] = np.array(request.draw.keys, np.uint64)
        if request.overlay:
            arrays["palette"] = palette(request.overlay.classes)
        if tile.scaling:
            arrays["stretches"] = self._for_each_channel(tile.scaling)
        if tile.scaling and request.overlay:
            arrays["shown stretches"] = self._for_each_channel(shown_scaling(tile.scaling, tile.pixels.dtype))
        for axis, weights in enumerate(tile.weights or ()):
            arrays[f"weights {axis}"] = weights.astype(np.float32)

        if resampling := tile.resampling:
            arrays["identity stretches"] = np.array([Stretch()] * model.channels, np.float64)
            for direction, axes in (("inward", self._inward), ("outward", resampling.outward)):
                for axis, taps in enumerate(axes):
                    if taps:
                        arrays[f"{direction} {axis} indices"] = taps.indices.astype(np.int32)
                        arrays[f"{direction} {axis} weights"] = taps.weights.astype(np.float32)
            if resampling.limits is not None:
                arrays["limits"] = resampling.limits.astype(np.float32)
        return arrays

    def _target(self, network_pass: Pass, box: Box) -> tuple[object, object, object]:
        """The `TARGET` of a pass, in an array that holds `box`."""
        view = pixels.placed(network_pass.target, box, *network_pass.view)
        kept = pixels.ends(box.intersect(network_pass.kept or network_pass.target), box)
        corner, _ = pixels.ends(network_pass.target, box)
        return view, kept, corner

    def _for_each_channel(self, scaling: Scaling) -> np.ndarray:
        return np.broadcast_to(np.array(scaling, np.float64), (self._plan.model.channels, 4))

    @property
    def _inward(self) -> tuple[Taps | None, ...]:
        """The taps from the tile to the image. The last axis always has some, as the limits are applied with them."""
        assert self._tile.resampling is not None
        *others, last = self._tile.resampling.inward
        same = np.arange(self._tile.box.shape[2])[:, None]
        return *others, last or Taps(same, np.ones(same.shape))

    @cached_property
    def outputs(self) -> Outputs:
        """The shapes and types of the arrays that are downloaded, by name."""
        model = self._plan.model
        request = self._request
        shape = self._tile.results.shape
        probability_type = np.dtype(request.dtype)
        class_type = label_type(model.classes)

        outputs: Outputs = {}
        if request.labels:
            if model.region_labels:
                outputs["labels"] = (1, *shape), label_type(max(model.region_labels) + 1)
            elif model.is_multilabel:
                outputs["labels"] = (model.classes, *shape), label_type(2)
            else:
                outputs["labels"] = (1, *shape), class_type
        if request.ranks:
            outputs["top_classes"] = (request.ranks, *shape), class_type
            outputs["top_probabilities"] = (request.ranks, *shape), probability_type
        outputs["probabilities"] = (len(request.classes), *shape), probability_type
        if request.draw:
            outputs["sampled"] = (1, *shape), class_type
        if self._search:
            outputs["seeds"] = (1, *shape), np.dtype(np.uint32)
            outputs["outcome"] = (), OUTCOME
        if self._gives_maps and request.search:
            count = model.classes if self._decoder_reads == "probabilities" else model.maps
            outputs["maps"] = (count, *request.search.in_maps.shape), np.dtype(np.float32)
        if overlay := request.overlay:
            outputs["tints"] = overlay.cells.shape(*shape[1:]), overlay.cells.dtype
            outputs["counts"] = (overlay.classes,), np.dtype(np.uint32)
        return outputs

    @property
    def _labelling(self) -> str:
        """How labels follow from probabilities: one of `pixels.LABELLINGS`."""
        if self._plan.model.region_labels:
            return "regions"
        if self._plan.model.is_multilabel:
            return "each"
        return "likeliest" if self._request.threshold is None else "threshold"

    @cached_property
    def signature(self) -> Hashable | None:
        """All that its launches depend on, but for addresses: not its pixels, nor its place in the image.

        None where they are not to be recorded.
        """
        plan = self._plan
        tile = self._tile
        if not all(map(plan.can_record, self._passes.schedules)):
            return None

        boxes = [tile.box, tile.results, tile.inside, self._image, self._scored]
        for network_pass in self._passes.all:
            boxes += network_pass.source, network_pass.target, network_pass.kept
        origin = tile.box.start
        places = tuple((*map(sub, box.start, origin), *box.shape) if box else None for box in boxes)
        views = tuple(tuple(network_pass.view for network_pass in group) for group in tile.pass_groups)
        arrays = tuple((name, array.shape, array.dtype) for name, array in self.inputs.items())
        schedules = self._passes.schedules
        return plan, self._request, self._gives_maps, self._is_interleaved, places, views, schedules, arrays

    def sizes(self) -> list[int]:
        """The bytes of `OWN_BUFFERS`, then of the plan's."""
        tile = self._tile
        model = self._plan.model
        totals = model.classes * tile.results.pixels if self._has_totals else 0
        sums = (model.maps + 1) * self._scored.pixels if self._blends else 0
        resampled = spare = 0
        if tile.resampling:
            resampled = model.channels * self._image.pixels
            inward_floats = model.channels * math.prod(map(max, tile.box.shape, self._image.shape))
            outward_floats = model.maps * math.prod(map(max, tile.results.shape, self._scored.shape))
            spare = max(inward_floats, outward_floats)
        stage_sizes = [4 * floats for floats in (totals, sums, resampled, spare, spare)]
        search = self._search
        stage_sizes.append(CARD_DECODERS[type(search.decoder)].scratch_bytes(scratch_pixels(search)) if search else 0)

        schedule_sizes = [schedule.sizes for schedule in self._passes.schedules]
        plan_sizes = [max(sizes) for sizes in zip(*schedule_sizes, strict=True)]
        return stage_sizes + plan_sizes

    def launch(
        self,
        launcher: Launcher,
        addresses: dict[str, int],
        buffers: Sequence[int],
        prepared: Callable[[], None] = lambda: None,
    ) -> None:
        """Queue all the tile's kernels.

        `addresses` are those of `inputs` and `outputs`. `prepared` is called before the network first runs.
        """
        self._kernels = launcher.kernels
        self._mark = launcher.mark
        self._decoder = launcher.decoder
        self._addresses = addresses | dict(zip(OWN_BUFFERS, buffers, strict=False))
        output = self._output()
        pass_views = addresses["views"] + pixels.VIEW.itemsize  # The first view is the tile's own.
        plan_buffers = buffers[len(OWN_BUFFERS) :]
        self._passes.begin(launcher, self._source(), pass_views, plan_buffers, prepared)

        for pass_group in range(len(self._tile.pass_groups)):
            output["pass_group"] = pass_group
            if self._blends:
                self._blend(pass_group)
                self._encode_sums(output)
            else:
                for number, scores in self._passes.scores(pass_group, "softmax"):
                    self._encode(output, scores, self._passes.all[number])

        if self._decoder_reads == "probabilities":
            self._decode(self._addresses["totals"])
        if self._request.overlay:
            self._tint(self._request.overlay)

    def _raw(self, stretches: str) -> np.ndarray:
        """The `INPUT` of the tile's own pixels."""
        tile = self._tile
        addresses = self._addresses
        return struct(
            pixels.INPUT,
            raw=addresses["raw"],
            stretches=addresses.get(stretches, 0),
            state=addresses["state"],
            shape=tile.box.shape,
            type=pixels.TYPES.index(tile.pixels.dtype),
            channels=len(tile.pixels),
            is_interleaved=self._is_interleaved,
            inside=[[-(2**31)], [2**31 - 1]],  # Everywhere.
        )

    def _source(self) -> np.ndarray:
        """The `INPUT` that passes are cut from: the raw pixels, or those resampled."""
        tile = self._tile
        addresses = self._addresses
        source = self._raw("stretches")
        if not tile.scaling:
            source["shares"] = PERCENTILES
            self._kernels.measure(source)
        if tile.resampling:
            source["views"] = addresses["views"]
            source["image"] = addresses["spare"]
            source["pitch"] = tile.box.shape[2]
            source["rows"] = tile.box.shape[1]
            source["count"] = tile.box.pixels
            self._kernels.prepare(source)
            source["raw"] = self._resample("inward", self._inward, addresses["spare"], len(tile.pixels), tile.box.shape)
            source["is_interleaved"] = False
            source["shape"] = self._image.shape
            source["stretches"] = addresses["identity stretches"]
            source["type"] = pixels.TYPES.index(np.float32)
        if tile.inside:
            source["inside"] = pixels.ends(tile.inside, self._image)
        return source

    def _resample(self, name: str, axes: Sequence[Taps | None], address: int, channels: int, shape: Triple) -> int:
        """Resample the floats at `address`, axis by axis, with the taps of this name. Returns the result's address."""
        addresses = self._addresses
        limits = self._tile.resampling.limits if self._tile.resampling else None
        sides = list(shape)
        for axis, taps in enumerate(axes):
            if not taps:
                continue
            makes_image = (name, axis) == ("inward", 2)
            if makes_image:
                result = addresses["resampled"]
            elif address == addresses["spare"]:
                result = addresses["other spare"]
            else:
                result = addresses["spare"]

            size = sides[axis]
            sides[axis], count = taps.indices.shape
            argument = struct(
                pixels.AXIS,
                out=result,
                indices=addresses[f"{name} {axis} indices"],
                weights=addresses[f"{name} {axis} weights"],
                size=size,
                outputs=sides[axis],
                taps=count,
                inner=math.prod(sides[axis + 1 :]),
                count=channels * math.prod(sides),
                **{"in": address},
            )
            if makes_image and limits is not None:
                along = int(np.argmax(limits.shape[1:4]))
                argument["limits"] = addresses["limits"]
                argument["slices"] = limits.shape[1 + along]
                argument["volume"] = math.prod(sides)
                argument["limited"] = math.prod(sides[along + 1 :])
            self._kernels.launch("resample", int(argument["count"]), argument)
            address = result
        return address

    def _output(self) -> np.ndarray:
        """The `OUTPUT`, with the fields that are the same for all the tile's passes."""
        model = self._plan.model
        request = self._request
        addresses = self._addresses
        outputs = self.outputs
        arrays = "wanted", "regions", "keys", "state", *RESULTS
        return struct(
            pixels.OUTPUT,
            **{name: addresses.get(name, 0) for name in arrays},
            totals=addresses["totals"] if self._has_totals else 0,
            shape=self._tile.results.shape,
            channels=model.head.scores,
            activation=pixels.ACTIVATIONS.index(model.activation),
            classes=model.classes,
            pass_groups=len(self._tile.pass_groups),
            bands=len(request.classes),
            bytes=np.dtype(request.dtype).itemsize,
            labelling=pixels.LABELLINGS.index(self._labelling),
            label_bytes=outputs["labels"][1].itemsize if request.labels else 0,
            region_count=len(model.region_labels),
            ranks=request.ranks,
            drawn_at=request.draw[1:] if request.draw else 0,
            threshold=0.5 if request.threshold is None else request.threshold,
        )

    def _blend(self, pass_group: int) -> None:
        """Put the weighted mean of a pass group's scores into the sums."""
        addresses = self._addresses
        job = struct(
            pixels.BLEND,
            weights=[addresses.get(f"weights {axis}", 0) for axis in range(3)],
            sums=addresses["sums"],
            state=addresses["state"],
            channels=self._plan.model.maps,
            shape=self._scored.shape,
            box=pixels.ends(self._scored, self._scored),  # The first launch sets all the sums.
            is_first=True,
        )
        for number, scores in self._passes.scores(pass_group, "blend"):
            if not job["is_first"]:
                kept = self.inputs["targets"]["kept"][number : number + scores.passes]
                job["box"] = np.clip([kept[:, 0].min(0), kept[:, 1].max(0)], 0, self._scored.shape)
            job["layout"] = scores.layout
            job["targets"] = addresses["targets"] + number * pixels.TARGET.itemsize
            job["passes"] = scores.passes
            job["pass_step"] = scores.pass_step
            self._kernels.blend(job)
            job["is_first"] = False
        self._kernels.launch("divide", self._scored.pixels, job)

    def _encode(self, output: np.ndarray, scores: Scores, network_pass: Pass) -> None:
        """Turn the scores of one pass into its share of the results."""
        output["layout"] = scores.layout
        output["view"], output["kept"], _ = self._target(network_pass, self._tile.results)
        self._kernels.launch("encode", scores.sites, output)

    def _encode_sums(self, output: np.ndarray) -> None:
        """Turn a pass group's blended scores into its share of the results."""
        results = self._tile.results
        address = self._addresses["sums"]
        if self._decoder_reads == "network maps":
            self._decode(address)
        if resampling := self._tile.resampling:
            model = self._plan.model
            channels = model.maps if self._decoder_reads == "resampled maps" else model.head.scores
            address = self._resample("outward", resampling.outward, address, channels, self._scored.shape)
        if self._decoder_reads == "resampled maps":
            self._decode(address)

        _, rows, cols = results.shape
        scores = Scores(address, first=0, sites=results.pixels, across=cols, rows=rows, score_step=results.pixels)
        self._encode(output, scores, Pass(results, results))
        self._mark("softmax")

    def _decode(self, maps: int) -> None:
        """Find the objects in the finished maps at this address, or copy the maps out for the host."""
        addresses = self._addresses
        if self._search and self._decoder:
            self._decoder.launch(self._search, maps, addresses)
            self._mark("objects")
        if self._gives_maps:
            self._kernels.keep(maps, addresses["maps"], math.prod(self.outputs["maps"][0]), addresses["state"])

    def _tint(self, drawing: Drawing) -> None:
        """Draw the tile's share of an overlay, from its labels and its raw pixels."""
        tile = self._tile
        addresses = self._addresses
        cells = drawing.cells
        (bands, _, rows, cols), labels = self.outputs["labels"]
        z, y, x = first_result(tile)
        z_step, *steps = drawing.steps
        cell_rows, across, _ = cells.shape(rows, cols)
        picture = struct(
            pixels.PICTURE,
            **{"in": self._raw("shown stretches")},
            palette=addresses["palette"],
            sums=addresses["tints"],
            counts=addresses["counts"],
            labels=addresses["labels"] + drawing.plane * rows * cols * labels.itemsize,
            rows=rows,
            cols=cols,
            bands=bands,
            band_step=tile.results.pixels,
            label_bytes=labels.itemsize,
            classes=drawing.classes,
            first=np.ravel_multi_index((z + drawing.plane * z_step, y, x), tile.box.shape),
            steps=steps,
            **cells._asdict(),
            across=across,
            cells=cell_rows * across,
            opacity=OPACITY,
            span=2 * DEVIATIONS * drawing.is_centred,
        )
        self._kernels.tint(picture)
        self._mark("tint")

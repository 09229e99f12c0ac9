"""Writes objects into a store, under their names.

Blocks need no talk while they are written. But where their maps differ in the last bits, two may name one object
differently. So each leaves its view of its faces in the journal, and whoever completes the store compares those, and
rewrites the few blocks that hold a second name.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from gpuclassify.box import Box, triple
from gpuclassify.errors import OutputError
from gpuclassify.pipeline.products.objects import ObjectRuns, Renaming, Seams, seam_layers
from gpuclassify.pipeline.run.outputs.open_image import OpenImage
from gpuclassify.pipeline.run.outputs.target import Target
from gpuclassify.pipeline.run.outputs.writers import StoreWriter

VERSION = 1
"""Of the records in the journal."""
READING_THREADS = 8
RECORDS_AT_ONCE = 64


class BlockSeams(NamedTuple):
    """What a block knows of the objects that cross a cut."""

    faces: list[tuple[Box, ObjectRuns]]
    """Its view of each layer of the input that another block sees too, if an object is in it."""
    synonyms: list[tuple[int, int]]
    """The pairs of names of one object, between its own tiles."""

    def stored(self) -> dict[str, Any]:
        """JSON data."""
        faces = [[*face.start, *face.shape, runs.names.tolist(), runs.lengths.tolist()] for face, runs in self.faces]
        return {"version": VERSION, "faces": faces, "synonyms": self.synonyms}

    @classmethod
    def of_stored(cls, stored: dict[str, Any], index: tuple[int, ...]) -> "BlockSeams":
        faces = []
        for *numbers, names, lengths in stored["faces"]:
            face = Box(triple(numbers[:3]), triple(numbers[3:]), index)
            faces.append((face, ObjectRuns(np.array(names, np.uint64), np.array(lengths), face.shape)))
        return cls(faces, [(first, second) for first, second in stored["synonyms"]])

    def names(self) -> set[int]:
        in_faces = (name for _, runs in self.faces for name in runs.names.tolist())
        return {*in_faces, *(name for pair in self.synonyms for name in pair)}


class _GatheredSeams:
    """The seams of a block whose tiles are still coming. `place` is the block in the input."""

    def __init__(self, place: Box, image: Box) -> None:
        self.missing_pixels = place.pixels
        self._faces = {face: np.zeros(face.shape, np.uint64) for face in seam_layers(place, image)}
        self._between_tiles = Seams()

    def add(self, tile: Box, runs: ObjectRuns | None) -> None:
        self.missing_pixels -= tile.pixels
        seams = runs.seams if runs else ()
        self._between_tiles.add(seams)
        for layer, view in seams:
            for face, names in self._faces.items():
                if face.intersect(layer) == layer:
                    names[layer.within(face)] = view.expand()[0]

    def finished(self) -> BlockSeams:
        faces = [(face, ObjectRuns.of(names)) for face, names in self._faces.items() if names.any()]
        return BlockSeams(faces, self._between_tiles.synonyms)


class NamedWriter(StoreWriter):
    """A store of objects' names, in which each object has one name when it is complete."""

    def __init__(self, image: OpenImage, target: Target) -> None:
        super().__init__(image, target)
        self._lock = threading.Lock()
        self._gathered: dict[int, _GatheredSeams] = {}

    def write(self, block: int, box: Box, array: Any) -> None:
        runs: ObjectRuns | None = array
        if not self.left[block]:
            return
        if seams := self._gather(block, box, runs):
            with self._writing():  # Before the block is listed as done.
                self.journal.save_seams(block, seams.stored())
        super().write(block, box, runs.expand(self._target.layout.dtype) if runs else None)

    def _gather(self, block: int, box: Box, runs: ObjectRuns | None) -> BlockSeams | None:
        """Take a tile's seams. After a block's last tile, return all of them, unless it has none."""
        geometry = self._image.geometry
        with self._lock:
            if block not in self._gathered:
                self._gathered[block] = _GatheredSeams(geometry.locate(self._blocks[block]), geometry.input.extent)
            self._gathered[block].add(box, runs)
            if self._gathered[block].missing_pixels:
                return None
            seams = self._gathered.pop(block).finished()
        return seams if seams.faces or seams.synonyms else None

    def _complete(self) -> None:
        between_blocks = Seams()
        for _, seams in self._stored_seams():
            between_blocks.add(seams.faces)
            between_blocks.synonyms += seams.synonyms

        renaming = Renaming(between_blocks.synonyms)
        if second_names := set(renaming.second_names.tolist()):
            self.journal.open()
            for block, seams in self._stored_seams():
                if second_names & seams.names():
                    self._write_block(block, renaming.apply(self._sink.read(self._blocks[block])))
            self.journal.close()
        super()._complete()

    def _stored_seams(self) -> Iterator[tuple[int, BlockSeams]]:
        """The blocks that have seams, in their order, so that few faces wait for their neighbours."""
        blocks = iter(range(len(self._blocks)))
        with ThreadPoolExecutor(READING_THREADS) as threads:
            while batch := list(islice(blocks, RECORDS_AT_ONCE)):
                for block, stored in zip(batch, threads.map(self.journal.load_seams, batch), strict=True):
                    if stored and stored["version"] > VERSION:
                        raise OutputError(self._path, "a newer gpuclassify has worked on it: finish it with that")
                    if stored:
                        yield block, BlockSeams.of_stored(stored, self._blocks[block].index)

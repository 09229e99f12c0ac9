"""A look at a TIFF's directories that takes microseconds, for what tifffile does too slowly or too leniently."""

import struct

from gpuclassify.images.base.raw import RawFile
from gpuclassify.images.base.stored import Unreadable

DESCRIPTION_TAG = 270


class Directories:
    """The chain of a TIFF's image file directories, of which each describes one page."""

    def __init__(self, file: RawFile) -> None:
        start = file.read(0, 16)
        order = "<" if start[:2] == b"II" else ">"
        is_bigtiff = b"+" in start[2:4]
        self._file = file
        self._count_format = struct.Struct(order + ("Q" if is_bigtiff else "H"))
        self._offset_format = struct.Struct(order + ("Q" if is_bigtiff else "I"))
        self._entry_format = struct.Struct(order + ("HHQQ" if is_bigtiff else "HHII"))
        self._first: int = self._offset_format.unpack_from(start, self._offset_format.size)[0]

    def _number(self, number_format: struct.Struct, position: int) -> int:
        return number_format.unpack(self._file.read(position, number_format.size))[0]

    def _entries(self, directory: int) -> tuple[int, int]:
        """The position and the length in bytes of a directory's entries."""
        count = self._number(self._count_format, directory)
        return directory + self._count_format.size, count * self._entry_format.size

    def count(self) -> int:
        """The number of pages. It refuses a chain that breaks off, whose first pages tifffile would take for all."""
        seen = set[int]()
        directory = self._first
        while directory:
            if directory in seen:
                raise Unreadable("its pages form a loop: the file is damaged")
            try:
                start, length = self._entries(directory)
                following = self._number(self._offset_format, start + length)
            except Unreadable:
                raise Unreadable(f"the file is cut off or damaged: page {len(seen) + 1} lies past its end") from None
            seen.add(directory)
            directory = following
        return len(seen)

    def description(self) -> bytes:
        """The first page's description, unless it has only a few characters."""
        entries = self._file.read(*self._entries(self._first))
        for tag, _, length, position in self._entry_format.iter_unpack(entries):
            if tag == DESCRIPTION_TAG and length > self._offset_format.size:
                return bytes(self._file.read(position, length)).rstrip(b"\0 \r\n")
        return b""

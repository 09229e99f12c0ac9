"""Reads `--pixel-size`: one size, or a table with a size for each input."""

import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from gpuclassify.errors import FileError, UsageError
from gpuclassify.images.base.spacing import calibration
from gpuclassify.storage.location import Location

MAX_TABLE_BYTES = 16 * 2**20
MIN_MICROMETRES = 1e-6
MAX_MICROMETRES = 1e9
_NUMBER = r"(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:e[-+]?[0-9]+)?"
_UNIT = r"(?:[uμnm]m|microns?|(?:micro|nano|milli)met(?:er|re)s?|å|angstroms?)"
_SIZE = re.compile(rf"({_NUMBER}(?:[x×]{_NUMBER}){{0,2}})({_UNIT})?(?:/(?:px|pixel))?")  # noqa: RUF001
_SIZE_TITLE = r"pixel|px|spacing|resolution|mpp|\b[uμn]m\b|_[un]m"

Spacing = dict[str, float]


def parse_size(text: str, unit: str = "um") -> Spacing | None:
    """Micrometres by axis, from N, YxX or ZxYxX. None if it is no size, and `UsageError` if it is a wrong one."""
    compact = "".join(_plain(text).split())
    match = _SIZE.fullmatch(compact)
    if not match:
        return None

    numbers = re.split("[x×]", match[1])  # noqa: RUF001
    for number in numbers:
        if re.fullmatch("[1-9][0-9]{0,2},[0-9]{3}", number):
            meanings = f"{number.replace(',', '.')} or {number.replace(',', '')}"
            raise UsageError(f"{number!r} could be {meanings}: write one of those")

    sides = [number.replace(",", ".") for number in numbers]
    if len(sides) == 1:
        sides *= 2
    unit = match[2] or unit
    spacing = calibration((axis, side, unit) for axis, side in zip("XYZ", reversed(sides), strict=False))
    if len(spacing) < len(sides):
        raise UsageError(f"{text.strip()!r} is not a finite size above 0")
    if not all(MIN_MICROMETRES <= side <= MAX_MICROMETRES for side in spacing.values()):
        raise UsageError(f"{text.strip()!r} is not from {MIN_MICROMETRES:g} to {MAX_MICROMETRES:g} micrometres")
    return spacing


def size_option(flag: str, value: object) -> tuple[float | None, float, float]:
    """The micrometres along z, y and x that an option gives. Raises `UsageError`."""
    spacing = _parse_option(flag, value)
    if not spacing:
        raise UsageError(f"{flag} {size_text(value)!r} is not micrometres, as N, YxX or ZxYxX")
    return spacing.get("Z"), spacing["Y"], spacing["X"]


def _parse_option(flag: str, value: object) -> Spacing | None:
    try:
        return parse_size(size_text(value))
    except UsageError as error:
        raise UsageError(f"{flag} {error}") from None


def size_text(value: object) -> str:
    """A size as it would be typed. Python may also give one as a number or a sequence."""
    return "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().lower()


@dataclass(frozen=True)
class PixelSizes:
    """Micrometres that replace those of the inputs."""

    every: Spacing
    """The size of every input, where there is no table."""
    table: Path | None = None
    by_name: Mapping[str, Spacing] | None = None
    """The table's rows."""

    @classmethod
    def parse(cls, value: object) -> "PixelSizes":
        """Read the option's value."""
        every = {} if value is None else _parse_option("--pixel-size", value)
        if every is not None:
            return cls(every)
        text = size_text(value)
        try:
            return cls({}, Path(text), _read_table(Path(text)))
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UsageError(
                f"--pixel-size {text!r} is neither micrometres, as N, YxX or ZxYxX, nor a readable table ({cause})"
            ) from None

    def of(self, image: Location) -> Spacing:
        """An input's size: by the longest end of its path in the table, with or without the suffix."""
        if self.by_name is None:
            return self.every

        *folders, _ = Path(image.absolute()).parts
        names = (image.name, image.stem, image.stem.removesuffix(".ome"))
        for first, name in product(range(len(folders) + 1), names):
            path_end = Path(*folders[first:], name).as_posix()
            if spacing := self.by_name.get(unicodedata.normalize("NFKC", path_end)):
                return spacing
        raise UsageError(f"the table {self.table} has no row for {image.name!r}: add one, with its pixel size")


def _read_table(path: Path) -> dict[str, Spacing]:
    import clevercsv

    if path.stat().st_size > MAX_TABLE_BYTES:
        raise FileError(path, f"a table of pixel sizes may have up to {MAX_TABLE_BYTES >> 20} MiB")
    try:
        with warnings.catch_warnings(action="ignore"):
            rows = clevercsv.read_table(path, num_chars=2**14)
    except (clevercsv.Error, clevercsv.exceptions.NoDetectionResult, UnicodeError, LookupError):
        raise FileError(path, "this is no table of names and pixel sizes: save it as CSV in UTF-8") from None

    entries: dict[str, tuple[int, Spacing]] = {}
    for number, name, size in _entries(path, rows):
        key = unicodedata.normalize("NFKC", name.replace("\\", "/"))
        first_number, first_size = entries.setdefault(key, (number, size))
        if first_size != size:
            raise FileError(path, f"rows {first_number} and {number} give {name!r} two sizes")
    if not entries:
        raise FileError(path, "no row has a name and a pixel size, such as: slice.tif,0.25")
    return {name.removeprefix("./"): size for name, (_, size) in entries.items()}


@dataclass(frozen=True)
class _Columns:
    """Which columns of a table hold the name and the size, the size's unit, and how many columns there are."""

    name: int = 0
    size: int = 1
    unit: str = "um"
    count: int = 2

    @classmethod
    def of(cls, header: list[str]) -> "_Columns":
        titles = {column: _plain(cell) for column, cell in enumerate(header) if cell}
        size_columns = [column for column, title in titles.items() if re.search(_SIZE_TITLE, title)]
        if not size_columns:
            size_columns = [column for column, title in titles.items() if "size" in title]
        if len(titles) == 2 and len(size_columns) != 1:
            size_columns = [max(titles)]
        if len(size_columns) != 1:
            raise UsageError("keep one column of names, and one whose title says `pixel size`, as N, YxX or ZxYxX")
        (size_column,) = size_columns

        unit = re.search(rf"(?<![a-z]){_UNIT}(?![a-z])", titles[size_column])
        if re.search(rf"(px|pixels?) ?(/|per) ?{_UNIT}", titles[size_column]):
            raise UsageError(f"{header[size_column]!r} counts pixels in a length: give the length of one pixel")

        other_columns = [column for column in titles if column != size_column]
        name_columns = [column for column in other_columns if re.search("name|file|image|path", titles[column])]
        name_column = (name_columns or other_columns)[0]
        return cls(name_column, size_column, unit[0] if unit else "um", len(header))


def _entries(path: Path, rows: list[list[str]]) -> Iterator[tuple[int, str, Spacing]]:
    """Each row's number, name and size. Titles, and a header, may stand above the first."""
    columns = _Columns()
    has_begun = False
    for number, row in enumerate(rows, 1):
        cells = [cell.strip("\N{ZERO WIDTH NO-BREAK SPACE}").strip() for cell in row]
        filled = [cell for cell in cells if cell]
        try:
            if not filled or (not has_begun and len(filled) == 1):
                continue
            if has_begun or any(map(parse_size, filled)):
                has_begun = True
                yield number, *_entry(cells, columns)
            else:
                columns = _Columns.of(cells)
                has_begun = bool(re.search(f"size|{_SIZE_TITLE}", _plain(cells[columns.size])))
        except UsageError as error:
            raise FileError(path, f"row {number}: {error}") from None


def _entry(cells: list[str], columns: _Columns) -> tuple[str, Spacing]:
    if any(cells[columns.count :]):
        raise UsageError("it has more cells than a name and a size: write decimals with a point, and sides as YxX")

    padded = cells + [""] * columns.count
    name = padded[columns.name]
    text = padded[columns.size]
    size = parse_size(text, columns.unit) if name else None
    if not size:
        raise UsageError(f"{name!r} and {text!r} are not a name and a size in micrometres, as N, YxX or ZxYxX")
    return name, size

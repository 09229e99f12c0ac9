"""The record that each output stores of how it was made, by which a later run knows finished work."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from gpuclassify import __version__
from gpuclassify.errors import ImageError
from gpuclassify.model.adaptation import AnyModel

VERSION = 1
"""Of the record, and of the list of finished blocks that an incomplete Zarr output holds."""

WHOLLY_HASHED_BYTES = 32 * 2**20
SAMPLES, SAMPLE_BYTES = 16, 2**16
LISTED_ENTRIES = 20_000

Record = dict[str, Any]


def identify(paths: Sequence[Path]) -> Record:
    """Tell one input from another, quickly whatever its size. Where it lies does not count."""
    digest, size = hashlib.sha256(), 0
    for path in paths:
        try:
            if path.is_dir():
                digest.update(json.dumps(list(islice(_listing(path), LISTED_ENTRIES))).encode())
            else:
                size += _hash_file(path, digest)
        except OSError as error:
            raise ImageError(path, error.strerror or str(error)) from None
    return {"name": paths[0].name, "bytes": size, "fingerprint": digest.hexdigest()}


def _hash_file(path: Path, digest: "hashlib._Hash") -> int:
    """A small file counts by its content alone, so a copy is the same input. A large one needs its date too."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size <= WHOLLY_HASHED_BYTES:
            digest.update(file.read())
            return status.st_size
        digest.update(str(status.st_mtime_ns).encode())
        for sample in range(SAMPLES):
            file.seek((status.st_size - SAMPLE_BYTES) * sample // (SAMPLES - 1))
            digest.update(file.read(SAMPLE_BYTES))
    return status.st_size


def _listing(root: Path) -> Iterator[tuple[str, int, int]]:
    """Names, sizes and dates in a store, from the top down. A folder's date stands in for what is never reached."""
    folders = deque([Path()])
    while folders:
        folder = folders.popleft()
        with os.scandir(root / folder) as entries:
            names = [entry.name for entry in islice(entries, LISTED_ENTRIES + 1)]
        if len(names) > LISTED_ENTRIES:  # There may be millions, in no fixed order.
            yield folder.as_posix(), 0, (root / folder).stat().st_mtime_ns
            continue
        for name in sorted(names):
            path = root / folder / name
            status, is_folder = path.stat(), path.is_dir()
            if is_folder:
                folders.append(folder / name)
            yield (folder / name).as_posix(), 0 if is_folder else status.st_size, status.st_mtime_ns


def make_record(identity: Record, mask: Record | None, model: AnyModel, settings: Record) -> Record:
    record = {
        "version": VERSION,
        "software": f"gpuclassify {__version__}",
        "input": identity,
        "mask": mask,
        "model": {"sha256": model.digest, "class_names": model.names},
        "settings": settings,
    }
    return json.loads(json.dumps(record))  # As it will be read back: with lists for tuples.


def difference(stored: Record | None, wanted: Record) -> str | None:
    """Why a stored result is not the wanted one, or None if it is."""
    if not isinstance(stored, dict) or not isinstance(stored.get("version"), int):
        return "holds no record of how it was made"
    if stored["version"] > VERSION:
        return f"was made by a newer gpuclassify (record version {stored['version']})"
    found = []
    for part, key in (("input", "fingerprint"), ("mask", "fingerprint"), ("model", "sha256")):
        old, new = _part(stored, part).get(key), _part(wanted, part).get(key)
        if old != new:
            found.append(_describe_part(part, _part(stored, part), _part(wanted, part)))
    if not found and _part(stored, "model").get("class_names") != wanted["model"]["class_names"]:
        found.append("other class names")
    old_settings, new_settings = _part(stored, "settings"), wanted["settings"]
    for name in sorted({*old_settings, *new_settings}):
        old, new = old_settings.get(name), new_settings.get(name)
        if old != new:
            option = f"--{name.replace('_', '-')}"
            if old is True or new is True:
                found.append(option if old else f"no {option}")
            else:
                found.append(f"another {option} (then {_spell(old)}, now {_spell(new)})")
    return "was made with " + " and ".join(found) if found else None


def _part(record: Record, name: str) -> Record:
    part = record.get(name)
    return part if isinstance(part, dict) else {}


def _describe_part(part: str, old: Record, new: Record) -> str:
    if part == "model":
        return f"another model (then {str(old.get('sha256'))[:12]}, now {new['sha256'][:12]})"
    label = "input" if part == "input" else "--mask"
    if old.get("name") == new.get("name"):
        return f"another {label} ({new['name']} has changed since)"
    return f"another {label} (then {_spell(old.get('name'))}, now {_spell(new.get('name'))})"


def _spell(value: object) -> str:
    if value is None:
        return "not given"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)

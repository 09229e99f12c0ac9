"""The report of a run as JSON data, what a stored one must hold, and the merging of several shards' reports."""

import json
import platform
import sys
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from gpuclassify import __version__
from gpuclassify.errors import FileError, printable
from gpuclassify.images.base.sink import writing
from gpuclassify.pipeline.run.pools.worker_count import BUSY_SHARE
from gpuclassify.pipeline.run.progress import INTERRUPTED, Tally
from gpuclassify.storage.atomic import write_whole

FORMAT = "gpuclassify-report"
VERSION = 1
IMAGE_KEYS = ("status", "pixels", "seconds", "stages", "notices", "error")
MAX_NUMBER = 2**63
MAX_DEPTH = 8
STATUSES = ("done", "skipped", "failed", "unfinished", "shared")
"""How an input can end. Where shards differ, the first of these holds."""

Report = dict[str, Any]
Schema = dict[str, "Schema"] | list["Schema"] | Callable[[Any], bool]
"""An object with at least these keys, where `*` stands for all others; a list of one kind; or a test of a value."""


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < MAX_NUMBER


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < MAX_NUMBER


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_text_or_null(value: Any) -> bool:
    return value is None or _is_text(value)


def _is_shallow(value: Any, depth: int = MAX_DEPTH) -> bool:
    """Whether a value of any kind is nested less than so deeply."""
    if depth <= 0:
        return False
    if isinstance(value, dict):
        value = list(value.values())
    return not isinstance(value, list) or all(_is_shallow(part, depth - 1) for part in value)


_IMAGE: Schema = {
    "number": _is_count,
    "input": _is_text,
    "status": STATUSES.__contains__,
    "pixels": _is_count,
    "seconds": _is_number,
    "stages": {"*": _is_number},
    "notices": [_is_text],
    "error": _is_text_or_null,
}
REPORT: Schema = {
    "model": {"sha256": _is_text},
    "settings": {},
    "versions": {},
    "plan": {"inputs": _is_count},
    "shard": {"index": _is_count, "count": lambda value: _is_count(value) and 0 < value < 10**6},
    "ended": _is_number,
    "error": _is_text_or_null,
    "workers": [dict.fromkeys(("device", "engine", "precision", "driver"), _is_text_or_null)],
    "seconds": dict.fromkeys(("total", "startup", "work", "*"), _is_number),
    "images": [_IMAGE],
}


def find_mismatch(value: Any, schema: Schema = REPORT, place: str = "") -> str | None:
    """The first place where a value departs from its schema, such as `.images[3].stages`."""
    if isinstance(schema, dict) and isinstance(value, dict):
        missing_keys = schema.keys() - value.keys() - {"*"}
        if missing_keys:
            return f"{place}.{min(missing_keys)}"
        default = schema.get("*", _is_shallow)
        mismatches = (find_mismatch(part, schema.get(key, default), f"{place}.{key}") for key, part in value.items())
    elif isinstance(schema, list) and isinstance(value, list):
        mismatches = (find_mismatch(part, schema[0], f"{place}[{index}]") for index, part in enumerate(value))
    else:
        return None if callable(schema) and schema(value) else place
    return next(filter(None, mismatches), None)


def make_report(tally: Tally, about: Report, interrupted: bool) -> Report:
    """The report of a run that has ended. `about` has the model, the settings, the plan and the shard."""
    images = [
        {
            "number": number,
            "input": str(item.path),
            "outputs": [str(path) for path in item.outputs],
            **{key: getattr(tally.outcomes[number], key) for key in IMAGE_KEYS},
        }
        for number, item in tally.items.items()
    ]
    seconds = {
        "total": time.perf_counter() - tally.began,
        "startup": tally.ready - tally.began,
        "work": tally.last_work - tally.ready,
    }
    versions = {"gpuclassify": __version__, "python": platform.python_version()}
    for name in ("numpy", "tifffile", "h5py", "PIL", "distributed"):
        version = getattr(sys.modules.get(name), "__version__", None)  # A module that is being imported has none.
        if version:
            versions[name] = version
    for info in tally.workers.values():
        versions |= info.versions

    workers = [{"name": name, **info.recorded()} for name, info in tally.workers.items()]
    error = str(tally.error) if tally.error else None
    if interrupted:
        error = INTERRUPTED
    return _assemble({**about, "versions": versions, "error": error}, workers, seconds, images)


def _assemble(about: Report, workers: list[Report], seconds: dict[str, float], images: list[Report]) -> Report:
    pixels = sum(image["pixels"] for image in images)
    counts = Counter(image["status"] for image in images)
    used = {key: _join_distinct(workers, key, ", ") for key in ("device", "engine", "precision", "driver")}
    return {
        "format": FORMAT,
        "version": VERSION,
        **about,
        **used,
        "workers": workers,
        "counts": {status: counts[status] for status in STATUSES},
        "pixels": pixels,
        "pixels_per_second": pixels / seconds["work"] if seconds["work"] > 1e-9 else 0.0,
        "seconds": seconds,
        "stages": _summed_stages(images),
        "images": images,
    }


def _join_distinct(entries: Sequence[Report], key: str, separator: str) -> str | None:
    """The different texts that the entries have under a key, as one. None if they have none."""
    texts = {entry[key] for entry in entries} - {None}
    return separator.join(sorted(texts)) or None


def _summed_stages(images: Sequence[Report]) -> dict[str, float]:
    stages: Counter[str] = Counter()
    for image in images:
        stages.update(image["stages"])
    return dict(stages)


def limiting_stage(report: Report) -> tuple[str, float | None]:
    """What held a run up (`card`, `cpu`, `reading`, `deriving` or `writing`), and how busy the GPUs were."""
    stages = Counter[str](report["stages"])
    spent = {
        "reading": stages["open"] + stages["read"] + stages["normalise"],
        "deriving": stages["derive"],
        "writing": stages["write"],
    }

    cards = set()
    for worker in report["workers"]:
        if worker["driver"]:
            host = str(worker.get("name")).rpartition(":")[0]
            cards.add((host, worker["device"]))
    if not cards:
        processor = "card" if "cuda" in str(report["device"]) else "cpu"
        spent[processor] = stages["classify"]
        return max(spent, key=spent.__getitem__), None

    card_seconds = max(len(cards) * report["seconds"]["work"], 1e-9)
    busy_share = min(_kernel_seconds(report["images"]) / card_seconds, 1)
    if busy_share >= BUSY_SHARE:
        return "card", busy_share
    return max(spent, key=spent.__getitem__), busy_share


def _kernel_seconds(images: Sequence[Report]) -> float:
    """The cards' time, at the pace of the quickest tenth of the pixels. The others' times include waits for a card."""
    classified = [image for image in images if image["pixels"]]
    if not classified:
        return 0

    paces = sorted((image["stages"].get("classify", 0) / image["pixels"], image["pixels"]) for image in classified)
    pixels_so_far = list(accumulate(pixels for _, pixels in paces))
    total_pixels = pixels_so_far[-1]
    seconds_per_pixel, _ = paces[bisect_left(pixels_so_far, total_pixels / 10)]
    return seconds_per_pixel * total_pixels


def succeeded(report: Report) -> bool:
    return not (report["error"] or report["counts"]["failed"] or report["counts"]["unfinished"])


def write_report(report: Report, path: Path) -> None:
    text = json.dumps(report, indent=1) + "\n"
    with writing(path):
        if path.is_symlink() or (path.exists() and not path.is_file()):  # Such as /dev/stdout.
            path.write_text(text)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, text.encode())


def read_report(path: Path) -> Report:
    try:
        report = json.loads(path.read_bytes())
    except OSError as error:
        raise FileError(path, f"cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise FileError(path, f"is not a report of gpuclassify: it is not JSON ({error})") from None
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise FileError(path, "is not a report of gpuclassify")
    if not _is_count(report.get("version")):
        raise FileError(path, "is a damaged report: .version is missing or wrong")
    if report["version"] != VERSION:
        raise FileError(path, f"is a report of version {report['version']}, not {VERSION}: update gpuclassify")
    if place := find_mismatch(report):
        raise FileError(path, printable(f"is a damaged report: {place} is missing or wrong"))
    return report


def merge_reports(paths: Sequence[Path]) -> Report:
    """One report for the shards of a run. Its `missing` says what the run still lacks."""
    reports = [read_report(path) for path in paths]
    shards: dict[int, Report] = {}
    for path, report in zip(paths, reports, strict=True):
        if differing := _differences(reports[0], report):
            raise FileError(path, printable(f"is of another run than {paths[0]}, with other {' and '.join(differing)}"))
        index = report["shard"]["index"]
        if index not in shards or report["ended"] > shards[index]["ended"]:
            shards[index] = report
    return _merge([shards[index] for index in sorted(shards)])


def _differences(first: Report, second: Report) -> list[str]:
    """The names of what differs between two reports, and would be the same for shards of one run."""

    def traits(report: Report) -> Report:
        return {
            "weights": report["model"]["sha256"],
            "settings": report["settings"],
            "inputs": report["plan"],
            "numbers of shards": report["shard"]["count"],
        }

    differing = [name for name, value in traits(first).items() if value != traits(second)[name]]
    if "mask" in first and "mask" in second and first["mask"] != second["mask"]:
        differing.append("masks")
    return differing


def _merge(reports: Sequence[Report]) -> Report:
    parts = dict[int, list[Report]]()
    for report in reports:
        for image in report["images"]:
            parts.setdefault(image["number"], []).append(image)
    images = [_merge_image(parts[number]) for number in sorted(parts)]

    first = reports[0]
    present = {report["shard"]["index"] for report in reports}
    about: Report = {name: first[name] for name in ("model", "settings", "mask", "plan", "versions") if name in first}
    about["shard"] = {"index": 0, "count": 1}
    about["missing"] = {
        "shards": [index for index in range(first["shard"]["count"]) if index not in present],
        "inputs": [image["input"] for image in images if image["status"] not in ("done", "skipped")],
        "unreported_inputs": first["plan"]["inputs"] - len(images),
    }
    about["ended"] = max(report["ended"] for report in reports)
    about["error"] = _join_distinct(reports, "error", "; ")

    workers = [worker for report in reports for worker in report["workers"]]
    seconds = {}
    for name in ("total", "startup", "work"):
        seconds[name] = max(report["seconds"][name] for report in reports)
    return _assemble(about, workers, seconds, images)


def _merge_image(parts: Sequence[Report]) -> Report:
    return {
        **min(parts, key=lambda part: STATUSES.index(part["status"])),
        "pixels": sum(part["pixels"] for part in parts),
        "seconds": sum(part["seconds"] for part in parts),
        "stages": _summed_stages(parts),
        "notices": sorted({notice for part in parts for notice in part["notices"]}),
    }

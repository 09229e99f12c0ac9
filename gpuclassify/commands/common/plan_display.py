"""What a dry run has found, as text."""

import logging
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from gpuclassify.commands.common.run_display import amount
from gpuclassify.errors import printable
from gpuclassify.notices import FailureCounter, NoticeCounter

if TYPE_CHECKING:
    from gpuclassify.pipeline.run.cost.dry_run import Preview

log = logging.getLogger(__name__)


def gather(previews: Iterable["Preview"], check: Callable[[], None], prints: bool) -> list["Preview"]:
    """Tell each input's notices and errors as they come, and if it `prints`, a line for each."""
    notices = NoticeCounter()
    failures = FailureCounter()
    gathered = []
    for preview in previews:
        check()
        gathered.append(preview)
        notices.tell(preview.unit.item.path, *preview.notices)
        if preview.error:
            failures.tell_failure(preview.unit.item.path, preview.error)
        elif prints:
            shape = " x ".join(map(str, preview.shape))
            path = printable(str(preview.unit.item.path))
            click.echo(f"{_state(preview):<9} {shape:>22} {amount(preview.pixels, 'px'):>9}  {path}")
    notices.tell_the_rest()
    failures.tell_the_rest()
    return gathered


def _state(preview: "Preview") -> str:
    if not preview.pixels_left:
        return "done"
    done = preview.pixels - preview.pixels_left
    return f"{100 * done // preview.pixels}% done" if done else "to do"


def totals(account: dict[str, Any]) -> str:
    images = account["images"]
    failed = sum(bool(image["error"]) for image in images)
    done = sum(not image["pixels_left"] for image in images) - failed
    trouble = f", {failed} cannot be done" if failed else ""
    has_stores = account["files"] > sum(len(image["outputs"]) for image in images)
    lines = [
        f"Inputs: {len(images)}, of which {done} already done{trouble}.",
        f"Pixels: {account['pixels']:,}, of which {account['pixels_left']:,} to do.",
        f"Output: {amount(account['bytes'], 'B')} before compression.",
        f"Files: {'at most ' if has_stores else ''}{account['files']:,}.",
    ]
    estimate = account["estimate"]
    if estimate:
        sample = amount(estimate["sample_pixels"], "px")
        rate = amount(estimate["pixels_per_second"], "px/s")
        workers = f", with {estimate['workers']} workers" if estimate["workers"] > 1 else ""
        lines.append(f"Sample: {sample} at {rate} on {printable(estimate['device'])}{workers}.")

        duration = timedelta(seconds=round(estimate["seconds"]))
        size = amount(estimate["bytes"], "B")
        lines.append(f"Estimate: {duration} after {estimate['startup_seconds']:.1f} s of start-up, and {size} on disk.")
    return "\n".join(lines)


def warn_of_full_disk(account: dict[str, Any]) -> None:
    disk = account["disk"]
    if not disk:
        return

    if disk["needed_bytes"] > disk["free_bytes"]:
        needed = amount(disk["needed_bytes"], "B")
        free = amount(disk["free_bytes"], "B")
        is_bound = account["compressed"] and not account["estimate"]
        what = f"up to {needed}; --estimate gives the compressed size" if is_bound else needed
        verb = "may be" if is_bound else "is"
        log.warning("%s: the disk %s too small: %s are free, and the run needs %s", disk["folder"], verb, free, what)
    if disk["free_inodes"] is not None and disk["needed_inodes"] > disk["free_inodes"]:
        counts = f"{disk['free_inodes']:,} more files and folders, and the run makes up to {disk['needed_inodes']:,}"
        log.warning("%s: the disk has inodes for %s", disk["folder"], counts)

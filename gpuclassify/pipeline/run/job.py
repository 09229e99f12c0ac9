"""One run over files: checks the options, hands the work to a pool, and follows it to the end."""

import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuclassify.engines.base.interface import EngineOptions
from gpuclassify.errors import GpuClassifyError, OutputError, UsageError, require, system_cause
from gpuclassify.images.base.sink import writing
from gpuclassify.model.load import bundled_models, load_model, locate
from gpuclassify.model.network import Model
from gpuclassify.options.keywords import Options
from gpuclassify.pipeline.products.wanted import reported
from gpuclassify.pipeline.run.cost.disk import sample_folder
from gpuclassify.pipeline.run.cost.dry_run import Preview, preview_units
from gpuclassify.pipeline.run.cost.estimate import Estimate, Estimator
from gpuclassify.pipeline.run.events import TICK_SECONDS, Advance, Inbox, failure
from gpuclassify.pipeline.run.outputs import store_parts
from gpuclassify.pipeline.run.outputs.target import probe
from gpuclassify.pipeline.run.plan import names
from gpuclassify.pipeline.run.plan.identity import identify
from gpuclassify.pipeline.run.plan.masks import masks_for_each
from gpuclassify.pipeline.run.plan.names import Template
from gpuclassify.pipeline.run.plan.shards import ALONE, parse_shard
from gpuclassify.pipeline.run.plan.work import Item, Unit
from gpuclassify.pipeline.run.pools.pool import WorkerPool, WorkerSetup
from gpuclassify.pipeline.run.pools.process_pool import ProcessPool
from gpuclassify.pipeline.run.pools.worker_count import (
    WorkerCount,
    choose_devices,
    count_workers,
    parse_workers,
    process_bytes,
)
from gpuclassify.pipeline.run.progress import Progress, Tally
from gpuclassify.pipeline.run.report import Report, make_report, write_report
from gpuclassify.pipeline.settings import make_settings
from gpuclassify.pipeline.tiles.mask import mask_files
from gpuclassify.storage.atomic import clear_leftovers
from gpuclassify.storage.location import Location, Url
from gpuclassify.storage.outputs import removed_if_empty

log = logging.getLogger(__name__)


class Run:
    """A run over files. Make one, give it a plan, and then preview, estimate or execute that."""

    def __init__(self, model_name: str | os.PathLike[str], given: Mapping[str, Any]) -> None:
        self._began = time.perf_counter()
        options = Options(given)
        self._model: Model = load_model(model_name, options["head"])
        self._model_path = locate(model_name).absolute()

        self._engine = options.group(EngineOptions)
        self._settings = make_settings(options, self._model)
        self._model = self._settings.adaptation.apply(self._model)
        self._format = options["format"]
        self._template = Template(options["name"])
        self._recursive = options["recursive"]
        self._dask = options["dask"]

        workers = options["workers"]
        self._memory_bytes = 1e9 * options["memory"]
        # No process is spawned unasked, since the calling script would need a main guard for that.
        self._workers = 1 if given.get("workers") is None else parse_workers(workers)

        shard = options["shard"]
        self._shard = ALONE if shard is None else parse_shard(str(shard), os.environ)
        self._report_path: Path | None = None
        if report := options["report"]:
            self._report_path = Path(str(report.absolute()).replace("{shard}", str(self._shard.number)))

        if math.isnan(self._memory_bytes):
            raise UsageError("--memory nan is not a number of gigabytes")
        if self._dask and self._engine.device == "all":
            raise UsageError("--device all is for one machine's GPUs; with --dask, start a worker for each GPU")
        if self._dask and (self._workers or 1) > 1:
            raise UsageError("--workers is for this machine's processes; with --dask, start more Dask workers")
        self._events = Inbox()

    def plan_folder(self, inputs: Sequence[Location], output: Location) -> None:
        """Plan for the images among some files and folders, with the results in one folder."""
        self._adopt(names.into_folder(inputs, output, self._template, self._format, self._recursive, self._settings))

    def plan_names(self, images: Sequence[Location], outputs: Sequence[Location]) -> None:
        """Plan for images that each have a name for their result."""
        if not self._template.is_default:
            raise UsageError("name is for results in a folder, but these have names of their own: give one folder")
        self._adopt(names.to_names(images, outputs, self._format, self._settings.products))

    def _adopt(self, items: Sequence[Item]) -> None:
        """Check a plan's names, and make the units of this shard."""
        if any(item.format == "zarr" for item in items):
            if self._settings.covering.patches:
                raise UsageError("--patches writes single files: leave out --format zarr, and give a local OUTPUT")
            require("tensorstore", "zarr", "--format zarr")  # Once, not for every input.

        for format in {item.format for item in items}:
            self._settings.packing.check(format, self._model.footprint.axes == 3)

        settings = self._settings
        own_masks = settings.mask and masks_for_each(settings.mask, [item.path for item in items], self._recursive)
        mask = mask_files(settings.mask, settings.read.mask_dataset) if settings.mask and not own_masks else []
        size_table = self._settings.pixel_sizes.table
        also_read = [self._model_path, *(own_masks or mask), *([size_table] if size_table else [])]
        names.check_names(items, also_read, self._report_path)

        self._plan = {"inputs": len(items), "fingerprint": names.fingerprint(items)}
        self._mask = identify(mask) if mask else None
        self._units = [Unit(item, self._settings, self._mask) for item in store_parts.share(items, self._shard)]
        if own_masks:
            self._units = [Unit(unit.item, replace(settings, mask=own_masks[unit.item.number])) for unit in self._units]
        if self._shard.total > 1:
            log.info("Shard %s works on %d of the %d inputs.", self._shard, len(self._units), len(items))
        self._planned = time.perf_counter()

    def preview(self) -> Iterator[Preview]:
        return preview_units(self._units, self._model)

    def estimate(self, previews: Sequence[Preview], output: Location, check: Callable[[], None]) -> Estimate | None:
        """Classify a sample of what is left to do, if anything is. Its results are removed."""
        if self._dask:
            raise UsageError("--estimate times this machine's devices: leave out --dask, and run it on a worker's node")

        left = [preview for preview in previews if preview.pixels_left]
        if not left:
            return None
        if isinstance(output, Url):
            log.warning("The sample is written to this machine, so the estimate leaves out the time to upload.")
        log.info("Classifying a sample, for the estimate.")
        began = time.perf_counter()
        with sample_folder(output) as folder, closing(self._open_pool()) as pool:
            assert isinstance(pool, ProcessPool)
            startup = self._planned - self._began + time.perf_counter() - began
            return Estimator(pool, self._events, folder, check).estimate(left, self._model, startup)

    def execute(
        self, show: Callable[[Progress], None] = lambda _: None, check: Callable[[], None] = lambda: None
    ) -> Report:
        """Do the work, and write the report however that ends.

        `check` is called often, and may raise `KeyboardInterrupt`. That ends the run like an error, in the report.
        """
        tally = Tally([unit.item for unit in self._units], self._began)
        interrupted = False
        try:
            with removed_if_empty(*self._own_folders()):
                self._work(tally, show, check)
        except KeyboardInterrupt:
            interrupted = True
        except Exception as error:
            tally.error = GpuClassifyError(system_cause(error) or str(error))
            raise
        finally:
            for event in self._events.drain():
                tally.take(event)
            tally.notices.tell_the_rest()
            tally.failures.tell_the_rest()
            report = make_report(tally, self._describe(), interrupted)
            if self._report_path:
                self._write(report, self._report_path)
        return report

    def _folders(self) -> set[Location]:
        return {unit.item.outputs[0].parent for unit in self._units}

    def _own_folders(self) -> set[Path]:
        """The local folders of the results, unless other shards may be about to write there."""
        if self._shard.total > 1:
            return set()
        return {folder for folder in self._folders() if isinstance(folder, Path)}

    def _work(self, tally: Tally, show: Callable[[Progress], None], check: Callable[[], None]) -> None:
        check()
        pool = self._open_pool()
        folders = self._folders()
        try:
            self._prepare(folders)
            for units in self._divide(pool, tally):
                check()
                if units and not tally.error:
                    pool.submit(units)
                    self._follow(pool, len(units), tally, show, check)
            show(tally.progress())
        finally:
            pool.close()
            if not pool.is_local:  # Workers in other processes may have died, and left temporary files.
                for folder in folders:
                    clear_leftovers(folder)

    def _open_pool(self) -> WorkerPool:
        count = WorkerCount(self._memory_bytes, process_bytes(self._model))
        if self._dask:
            from gpuclassify.pipeline.run.pools.dask_pool import DaskPool

            return DaskPool(str(self._dask), self._worker_setup(count), self._events.put)

        devices = choose_devices(self._engine.device, self._shard.local_rank)
        count = count_workers(self._units, self._model, self._engine, devices, self._workers, self._memory_bytes)
        return ProcessPool(self._model, self._worker_setup(count), devices, count, self._events.put)

    def _worker_setup(self, count: WorkerCount) -> WorkerSetup:
        # A bundled model goes by its name, since a worker's installation may lie elsewhere.
        is_bundled = self._model_path == bundled_models().get(self._model_path.stem)
        name = self._model_path.stem if is_bundled else str(self._model_path)
        adaptation = self._settings.adaptation
        setup = WorkerSetup(name, self._model.digest, adaptation, self._engine, count.pixel_bytes(1), count.cache_bytes)
        return replace(setup, head=self._settings.options["head"])

    def _prepare(self, folders: set[Location]) -> None:
        """Find out before the work whether its results can be kept."""
        if report := self._report_path:
            with writing(report):
                if report.is_dir():
                    raise OutputError(report, "is a folder, but --report names a file")
                if report.is_file() or not report.exists():
                    probe(report.parent)
                    clear_leftovers(report.parent)
        if self._units:
            now = probe(self._trial_folder())
            if self._settings.overwrite:
                self._units = [replace(unit, began=now) for unit in self._units]
        for folder in folders:
            clear_leftovers(folder)

    def _trial_folder(self) -> Location:
        """Where to try writing. A shard may not remove a folder, so it makes none until it has something to write."""
        folder = self._units[0].item.outputs[0].parent
        if self._shard.total == 1 or isinstance(folder, Url):
            return folder
        return next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))

    def _divide(self, pool: WorkerPool, tally: Tally) -> tuple[list[Unit], ...]:
        """The units in three rounds: those that measure a shared store's input, most, and those that complete one."""
        shared = set[int]()
        if not pool.is_local:
            shared = store_parts.large_stores([unit.item for unit in self._units], pool.width)

        first_round = list[Unit]()
        main_round = list[Unit]()
        last_round = list[Unit]()
        for unit in self._units:
            if unit.item.number not in shared:
                main_round.append(unit)
                continue

            try:
                split = store_parts.split_store(unit, self._model, pool.width)
            except Exception as error:
                tally.take(failure(unit, error))
                continue

            tally.expect(unit.item.number, len(split.leading) + len(split.others))
            tally.take(Advance(unit.item.number, 0, split.part_done))
            first_round += split.leading
            main_round += split.others
            last_round.append(split.completing)
        return first_round, main_round, last_round

    def _follow(
        self, pool: WorkerPool, units: int, tally: Tally, show: Callable[[Progress], None], check: Callable[[], None]
    ) -> None:
        """Take the workers' events until so many units have ended, or an error stops the run."""
        shown = 0.0
        for event in self._events.until_done(units):
            if event:
                tally.take(event)
            if time.monotonic() - shown > TICK_SECONDS:
                progress = tally.progress()
                show(progress)
                pool.review(progress.seconds_left)
                shown = time.monotonic()
            if tally.error:
                return
            check()

    def _describe(self) -> Report:
        """The part of the report that tells this run from others."""
        settings = self._settings
        products = reported(settings.options, self._model)
        mask_name = settings.options["mask"] and (settings.mask or settings.options["mask"]).name
        described = {**settings.recorded(), **products, "mask": mask_name}

        about: Report = {
            "model": {"path": str(self._model_path), "sha256": self._model.digest},
            "settings": json.loads(json.dumps(described)),
        }
        if self._mask:
            about["mask"] = self._mask.fingerprint
        about["plan"] = self._plan
        about["shard"] = {"index": self._shard.number, "count": self._shard.total}
        about["ended"] = time.time()
        return about

    @staticmethod
    def _write(report: Report, path: Path) -> None:
        try:
            write_report(report, path)
        except OutputError as error:  # On a full disk, this must not hide what else went wrong.
            report["error"] = "; ".join(filter(None, (report["error"], str(error))))

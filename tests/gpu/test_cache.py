import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from gpuclassify.gpu import cache
from tests.gpu.emulator import Emulator


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCLASSIFY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "cache"


def test_the_key_covers_source_card_and_compiler(folder):
    driver, compiled = Emulator(), []
    driver.compile = lambda source: compiled.append(source) or source.encode()
    assert cache.compile_all(driver, ["a", "b"]) == cache.compile_all(driver, ["a", "b"]) == [b"a", b"b"]
    driver.card = replace(driver.card, capability=80)
    cache.compile_all(driver, ["a"])
    driver.versions = {"emulator": "newer"}
    cache.compile_all(driver, ["a"])
    assert sorted(compiled) == ["a", "a", "a", "b"]


def test_a_damaged_entry_is_made_again(folder):
    cache.cached("key", lambda: b"whole")
    [entry] = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.cached("key", lambda: b"again") == cache.cached("key", lambda: b"unused") == b"again"


def test_concurrent_jobs_see_whole_entries_and_leave_nothing_else(folder):
    def content(number):
        return bytes([number % 5]) * 300_000

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda number: cache.cached(number % 5, lambda: content(number)), range(40)))
    assert found == list(map(content, range(40)))
    assert len(list(folder.iterdir())) == 5


def test_an_unwritable_folder_is_told_and_a_private_one_serves(folder, caplog):
    folder.write_text("A file stops even root from making the folder.")
    assert cache.cached("key", lambda: b"made") == cache.cached("key", lambda: b"unused") == b"made"
    assert str(folder) in caplog.text and "GPUCLASSIFY_CACHE" in caplog.text


def test_a_temporary_folder_that_others_can_write_is_not_used(folder):
    spare = folder.with_name(f"gpuclassify-cache-{os.getuid()}")
    spare.mkdir()
    spare.chmod(0o777)
    assert list(cache.folders()) == [folder]

"""Notices about inputs, told once a run however many inputs share them."""

import logging
import os
import re
from dataclasses import dataclass, field
from typing import Self

from gpuclassify.errors import printable

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


@dataclass
class _Told:
    """The first notice of a kind, its input, and the other inputs that have had one."""

    notice: str
    path: str
    other_paths: set[str] = field(default_factory=set)


class NoticeCounter:
    """Logs a notice for the first input that has it, and at the end of a `with` block how many more had it.

    Notices that differ only in their numbers count as the same.
    """

    def __init__(self, level: int = logging.WARNING) -> None:
        self._level = level
        self._by_kind: dict[str, _Told] = {}

    def tell(self, path: str | os.PathLike[str], *notices: str) -> None:
        name = os.fspath(path)
        for notice in notices:
            first = self._by_kind.setdefault(_NUMBER.sub("N", notice), _Told(notice, name))
            if name == first.path:
                log.log(self._level, "%s: %s", name, notice)
            else:
                first.other_paths.add(name)

    def tell_the_rest(self) -> None:
        noun = "a notice" if self._level == logging.WARNING else "an error"
        for first in self._by_kind.values():
            if count := len(first.other_paths):
                gist, _, _ = first.notice.partition(": ")
                log.log(self._level, "%d more of the inputs had %s like this: %s", count, noun, gist)
        self._by_kind.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.tell_the_rest()


class FailureCounter(NoticeCounter):
    """Logs each input's failure, but counts those that one and the same option would fix."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)

    def tell_failure(self, path: str | os.PathLike[str], message: str) -> None:
        cause = message.removeprefix(f"{printable(os.fspath(path))}: ")
        names_option = " --" in f" {cause}"
        if cause != message and names_option:
            self.tell(path, cause)
        else:
            log.error("%s", message)

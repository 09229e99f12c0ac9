"""Hands a model's graphs to `graph_model` one at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Folds(Mapping[str, Any]):
    """Graphs by name, each read when it is asked for and not kept: together they can take gigabytes."""

    names: tuple[str, ...]
    read: Callable[[str], Any]

    def __getitem__(self, name: str) -> Any:
        return self.read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

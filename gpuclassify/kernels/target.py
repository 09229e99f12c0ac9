"""The card that kernels are planned for."""

from dataclasses import dataclass


class Unsupported(Exception):
    """An engine cannot run a model, for the reason in the message."""


@dataclass(frozen=True)
class Target:
    """What the choice of shapes depends on."""

    wgmma: bool
    shared_bytes: int
    multiprocessors: int

    @property
    def instructions(self) -> str:
        return "wgmma" if self.wgmma else "mma.sync"

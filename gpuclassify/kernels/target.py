"""The card that kernels are planned for."""

from dataclasses import dataclass

from gpuclassify.kernels.source import wgmma_operands


class Unsupported(Exception):
    """An engine cannot run a model, for the reason in the message."""


@dataclass(frozen=True)
class Target:
    """What the choice of shapes depends on."""

    wgmma: bool
    shared_bytes: int
    multiprocessors: int
    turing: bool = False

    @property
    def instructions(self) -> str:
        return "wgmma" if self.wgmma else "mma.sync.m16n8k8" if self.turing else "mma.sync"

    def definitions(self, cells: int) -> str:
        """What selects its instructions in ptx.cuh, for products of these many cells."""
        return wgmma_operands(cells) if self.wgmma else "#define TURING\n" * self.turing

"""How raw pixel values become the network's input."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal, NamedTuple

from gpuclassify.errors import UsageError

PERCENTILES = (0.0025, 0.9975)
"""The quantiles that `percentile` maps to 0 and 1."""
MIN_SPREAD = 1e-8
"""A measured step with no epsilon divides by at least this, as nnU-Net does."""
MEASURED = ("percentile", "zscore", "minmax", "percentiles")
"""The steps that need statistics of the pixels."""
FORMS = "percentile, none or LO:HI, nor zscore, minmax, imagenet or percentiles such as 1%:99.8%"
IMAGENET_MEANS = (0.485, 0.456, 0.406)
IMAGENET_DEVIATIONS = (0.229, 0.224, 0.225)
"""Of red, green and blue, as shares of 255."""


def percentile_ranks(count: int) -> tuple[int, int]:
    """Where, among `count` values in ascending order, the two that `percentile` maps to 0 and 1 stand."""
    return int(PERCENTILES[0] * count), int(PERCENTILES[1] * count)


class Stretch(NamedTuple):
    """What is done to one channel: (pixel - offset) / scale, clipped to the limits. What is not finite then is 0."""

    offset: float = 0.0
    scale: float = 1.0
    low: float = -math.inf
    high: float = math.inf

    def then(self, other: "Stretch") -> "Stretch":
        """The one stretch that does this and then the other."""
        if self == Stretch():
            return other
        lower, upper = sorted((bound - other.offset) / other.scale for bound in (self.low, self.high))
        low = min(max(lower, other.low), other.high)
        high = min(max(upper, other.low), other.high)
        return Stretch(self.offset + other.offset * self.scale, self.scale * other.scale, low, high)


Scaling = tuple[Stretch, ...]
"""A normalisation once its statistics are measured: a stretch for each channel, or one for all."""


def between(low: float, high: float) -> Scaling:
    """Maps low to 0 and high to 1, and clips. If they are equal, it is a step."""
    return (Stretch(float(low), float(high) - float(low), 0.0, 1.0),)


def _spell(*numbers: float, unit: str = "") -> str:
    return ":".join(repr(float(number)).removesuffix(".0") + unit for number in numbers)


@dataclass(frozen=True)
class NormalizationStep:
    """One operation on a channel. docs/normalisation.md lists them. Raises `UsageError` if it makes no sense."""

    name: str
    numbers: tuple[float, ...] = ()
    """The two parameters of `range`, `percentiles`, `clip`, `linear` (gain, offset) or `moments` (mean, deviation)."""
    joint: bool = False
    """Whether the statistics are those of all channels together."""
    nonzero: bool = False
    """Whether the background, where every channel is 0, is left out of the statistics, and stays 0."""
    epsilon: float = 0.0
    """Added to the measured spread."""

    def __post_init__(self) -> None:
        requirement = self._unmet_requirement()
        if requirement:
            raise UsageError(f"the normalisation {str(self)!r} needs {requirement}")

    def _unmet_requirement(self) -> str | None:
        has_options = self.joint or self.nonzero or self.epsilon
        if has_options and self.name not in ("zscore", "minmax", "percentiles"):
            return "no joint, nonzero or eps: they are for zscore, minmax and LO%:HI%"
        if not 0 <= self.epsilon < math.inf:
            return "a finite eps of 0 or more"

        first, second = self.numbers or (0.0, 1.0)
        is_finite = math.isfinite(second - first)
        match self.name:
            case "range" if not (is_finite and first < second):
                return "finite numbers, with LO below HI"
            case "percentiles" if not 0 <= first < second <= 100:
                return "two rising percentiles from 0% to 100%"
            case "clip" if not (first <= second and first < math.inf and second > -math.inf):
                return "LO at or below HI"
            case "linear" if not is_finite:
                return "finite numbers"
            case "moments" if not (is_finite and second > 0):
                return "finite numbers, with a deviation above 0"
        return None

    @classmethod
    def parse(cls, text: str) -> "NormalizationStep":
        """Read one step, such as `1%:99% joint`. Raises `ValueError` if the text is no step."""
        single_spaced = " ".join(text.split())
        # Drop the spaces around punctuation, but not the one before `joint`, `nonzero` or `eps`.
        head, *words = re.sub(r" ?([:=%]) ?(?![jne])", r"\1", single_spaced).split(" ")

        numbers: tuple[float, ...] = ()
        if head in ("percentile", "none", "zscore", "minmax"):
            name = head
        elif matched := re.fullmatch("(clip|linear|moments)=(.+):(.+)", head):
            name = matched[1]
            numbers = (float(matched[2]), float(matched[3]))
        elif matched := re.fullmatch("(.+)%:(.+)%", head):
            name = "percentiles"
            numbers = (float(matched[1]), float(matched[2]))
        else:
            low, high = map(float, head.split(":"))
            name = "range"
            numbers = (low, high)

        joint = "joint" in words
        nonzero = "nonzero" in words
        epsilons = [float(word.removeprefix("eps=")) for word in words if word.startswith("eps=")]
        if len(words) != joint + nonzero + bool(epsilons):  # A word is unknown or repeated.
            raise ValueError(text)
        return cls(name, numbers, joint, nonzero, sum(epsilons))

    def __str__(self) -> str:
        if self.name == "range":
            head = _spell(*self.numbers)
        elif self.name == "percentiles":
            head = _spell(*self.numbers, unit="%")
        elif self.numbers:
            head = f"{self.name}={_spell(*self.numbers)}"
        else:
            head = self.name
        words = {"joint": self.joint, "nonzero": self.nonzero, f"eps={_spell(self.epsilon)}": self.epsilon}
        return " ".join([head, *(word for word, is_set in words.items() if is_set)])

    def stretch(self, origin: float = 0.0, spread: float = 1.0) -> Stretch:
        """The step as a stretch. A measured step is given the value that becomes 0, and how far above it 1 lies."""
        first, second = self.numbers or (0.0, 1.0)
        match self.name:
            case "none":
                return Stretch()
            case "range":
                return between(first, second)[0]
            case "clip":
                return Stretch(low=first, high=second)
            case "linear":
                return Stretch(-second / first, 1 / first) if first else Stretch(low=second, high=second)
            case "moments":
                return Stretch(first, second)
            case "percentile":
                return Stretch(origin, spread, 0.0, 1.0)
        if self.epsilon:
            return Stretch(origin, spread + self.epsilon)
        return Stretch(origin, max(spread or 1.0, MIN_SPREAD))


ChannelSteps = tuple[NormalizationStep, ...]
"""What is done to a channel, in order."""


def _without_no_ops(steps: Iterable[NormalizationStep]) -> ChannelSteps:
    """The steps other than `none`, or a single `none` if there are no others."""
    effective = tuple(step for step in steps if step.name != "none")
    return effective or (NormalizationStep("none"),)


@dataclass(frozen=True)
class Normalization:
    """A recipe: one step for all channels, named by `kind`, or else `chains`. Build it with `of` or `parse`."""

    kind: Literal["percentile", "none", "range", "chains"] = "percentile"
    low: float = 0.0
    high: float = 1.0
    chains: tuple[ChannelSteps, ...] = ()
    """The steps for each channel, or one sequence of steps for all."""
    over: str | None = None
    """Which pixels are measured: `plane`, `volume` or `mask`. None is a 2-D model's plane and a 3-D model's volume."""

    @classmethod
    def of(cls, *channels: Iterable[NormalizationStep], over: str | None = None) -> "Normalization":
        """The recipe with these steps for each channel, or for all. Equal recipes get one spelling."""
        chains = tuple(_without_no_ops(steps) for steps in channels)
        if len(set(chains)) == 1:
            chains = chains[:1]
        names = [step.name for chain in chains for step in chain]
        if not any(name in MEASURED for name in names):
            over = None

        if names == ["none"]:
            return cls("none")
        if names == ["range"]:
            low, high = chains[0][0].numbers
            return cls("range", low, high)
        if names == ["percentile"]:
            return cls("percentile", over=over)
        if "percentile" in names:
            raise UsageError("the normalisation percentile stands alone: among other steps, write 0.25%:99.75%")
        return cls("chains", chains=chains, over=over)

    @classmethod
    def standardizing(cls, means: Iterable[float], deviations: Iterable[float], full_scale: float) -> "Normalization":
        """(pixel / full_scale - mean) / deviation, with a mean and a deviation for each channel, or one for all."""
        channels = []
        for moments in zip(means, deviations, strict=True):
            numbers = tuple(float(f"{moment * full_scale:.12g}") for moment in moments)  # Not 58.395000000000003.
            channels.append([NormalizationStep("moments", numbers)])
        return cls.of(*channels)

    @classmethod
    def parse(cls, text: str) -> "Normalization":
        """Read steps with `,` between, channels with `;` between, and a closing `over plane` or the like."""
        if text.strip() == "imagenet":
            return cls.standardizing(IMAGENET_MEANS, IMAGENET_DEVIATIONS, full_scale=255)
        steps, _, over = " ".join(text.split()).partition(" over ")
        try:
            if over not in ("", "plane", "volume", "mask"):
                raise ValueError(over)
            chains = []
            for chain in steps.split(";"):
                chains.append([NormalizationStep.parse(step) for step in chain.split(",")])
        except UsageError:
            raise
        except ValueError:
            raise UsageError(f"the normalisation {text!r} is not {FORMS}") from None
        return cls.of(*chains, over=over or None)

    @property
    def steps(self) -> tuple[ChannelSteps, ...]:
        """The chains of a recipe of any kind."""
        if self.chains:
            return self.chains
        numbers = (self.low, self.high) if self.kind == "range" else ()
        return ((NormalizationStep(self.kind, numbers),),)

    @property
    def fixed(self) -> Scaling | None:
        """The recipe's scaling, or None if that depends on the pixels."""
        if self.kind == "range":
            return between(self.low, self.high)
        if any(step.name in MEASURED for chain in self.steps for step in chain):
            return None
        return tuple(reduce(Stretch.then, (step.stretch() for step in chain)) for chain in self.steps)

    def for_model(self, channels: int, is_3d: bool, over: str | None = None) -> "Normalization":
        """The recipe as a run of such a model records it, with `--normalize-over` if given. Raises `UsageError`."""
        if len(self.steps) not in (1, channels):
            raise UsageError(
                f"the normalisation {str(self)!r} is for {len(self.steps)} channels, but the model takes {channels}"
            )
        over = over or self.over
        default_over = "volume" if is_3d else "plane"
        if self.fixed or over == default_over:
            over = None
        return replace(self, over=over)

    def __str__(self) -> str:
        steps = "; ".join(", ".join(map(str, chain)) for chain in self.steps)
        return f"{steps} over {self.over}" if self.over else steps

"""The demo's samples: real nuclei, a synthetic nerve, and a synthetic slide with a toy model for it."""

import io
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from gpuclassify.errors import OutputError
from gpuclassify.model.chain import chain_model
from gpuclassify.model.formats import native
from gpuclassify.model.layers import ConvLayer, PoolLayer, SoftmaxLayer
from gpuclassify.model.network import Model
from gpuclassify.model.normalization import Normalization
from gpuclassify.storage.atomic import write_whole

NERVE_IMAGE = "images/synthetic.png"
NUCLEI_IMAGES = "nuclei/field1.png", "nuclei/field2.png"

SIGNATURE = "gpuclassify demo"
"""Each sample says this near its start, which tells it from a user's own file."""
SIGNATURE_BYTES = 2**16
SYNTHETIC = f"Synthetic: drawn by {SIGNATURE}. It shows no real specimen."
NUCLEI_CREDIT = f"From the 2018 Data Science Bowl (BBBC038, CC0), copied by {SIGNATURE}."

SLIDE_SHAPE = (2048, 3072)
SLIDE_PIXEL_MICROMETRES = 0.5
PATCH_HALVINGS = 5
GLASS, PALE, BLUE, BROWN = (243, 243, 245), (214, 208, 222), (96, 104, 168), (164, 112, 70)

BACKGROUND, MYELIN, AXON = range(3)
NERVE_SHAPE = (384, 768)
TRIES = 9000
"""How many fibres are tried. Most find no room."""
RADII = (27, 6)
"""Fibres are placed from the largest to the smallest, wherever they fit."""


def nerve_section(seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Pixels and classes, both uint8 (y, x). As under a scanning electron microscope, myelin is bright."""
    rng = np.random.default_rng(seed)
    margin = 2 * RADII[0]
    shape = NERVE_SHAPE[0] + 2 * margin, NERVE_SHAPE[1] + 2 * margin
    classes = np.full(shape, BACKGROUND, np.uint8)
    brightness = 0.36 + 0.05 * _texture(rng, shape, 4) + 0.04 * _texture(rng, shape, 20)
    for radius in RADII[1] + (RADII[0] - RADII[1]) * np.linspace(1, 0, TRIES) ** 3:
        reach = int(1.5 * radius) + 1
        y, x = (rng.integers(reach, side - reach) for side in shape)
        if classes[y, x] != BACKGROUND:
            continue
        box = np.s_[y - reach : y + reach + 1, x - reach : x + reach + 1]
        distance = _distance(rng, reach) / radius
        if classes[box][distance < 1 + 0.7 / radius].any():
            continue
        inner = rng.uniform(0.56, 0.7)
        classes[box][distance < 1] = MYELIN
        classes[box][distance < inner] = AXON
        brightness[box] += (rng.uniform(0.68, 0.88) - brightness[box]) * _edge((1 - distance) * radius)
        brightness[box] += (rng.uniform(0.1, 0.22) - brightness[box]) * _edge((inner - distance) * radius)
    brightness *= 1 + 0.07 * _texture(rng, shape, 3) + 0.06 * _texture(rng, shape, 120)
    brightness += rng.normal(0, 0.025, shape)
    inside = np.s_[margin:-margin, margin:-margin]
    return np.rint(255 * brightness[inside].clip(0, 1)).astype(np.uint8), classes[inside]


def _distance(rng: np.random.Generator, reach: int) -> np.ndarray:
    """The distance from the middle of a square, stretched by direction so that its contours are uneven ovals."""
    y, x = np.ogrid[-reach : reach + 1, -reach : reach + 1]
    angle = np.arctan2(y, x)
    phases = rng.uniform(0, 2 * np.pi, 2)
    outline = 1 + rng.uniform(0.03, 0.16) * np.cos(2 * angle + phases[0]) + 0.05 * np.cos(3 * angle + phases[1])
    return np.hypot(y, x) / outline


def _edge(depth: np.ndarray) -> np.ndarray:
    """A smooth step from 0 outside a contour to 1 inside it, over about two pixels."""
    return (1 + np.tanh(depth)) / 2


def _texture(rng: np.random.Generator, shape: tuple[int, int], grain: int) -> np.ndarray:
    """Smooth noise with features about `grain` pixels wide."""
    coarse = rng.standard_normal((shape[0] // grain + 2, shape[1] // grain + 2), np.float32)
    return np.asarray(Image.fromarray(coarse).resize(shape[::-1], Image.Resampling.BICUBIC))


def stained_section() -> Image.Image:
    """A piece of tissue on glass. Its nuclei are blue, and some regions are stained brown, as by DAB."""
    rng = np.random.default_rng(3)
    size = SLIDE_SHAPE[::-1]
    coarse_shape = SLIDE_SHAPE[0] // 8, SLIDE_SHAPE[1] // 8

    def opacity(values: np.ndarray) -> Image.Image:
        levels = (255 * values.clip(0, 1)).astype(np.uint8)
        return Image.fromarray(levels).resize(size, Image.Resampling.BILINEAR)

    y, x = np.ogrid[-1 : 1 : coarse_shape[0] * 1j, -1 : 1 : coarse_shape[1] * 1j]
    depth = 0.78 + 0.06 * _texture(rng, coarse_shape, 48) - np.hypot(y, x)
    stain = _texture(rng, coarse_shape, 64) + 0.3 * _texture(rng, coarse_shape, 10)
    nuclei = _texture(rng, (SLIDE_SHAPE[0] // 2, SLIDE_SHAPE[1] // 2), 5)

    picture = Image.new("RGB", size, PALE)
    picture.paste(BROWN, mask=opacity(stain - 0.1))
    picture.paste(BLUE, mask=opacity(2 * (nuclei - 0.7)))
    picture.paste(GLASS, mask=opacity(-100 * depth))
    return picture


def stain_model() -> Model:
    """A toy patch model, with weights that are set and not trained: a patch is stained if it has more red than blue."""
    red_minus_blue = np.array([[0, 0, 0], [1, 0, -1]]).reshape(2, 3, 1, 1)
    scores = ConvLayer(40 * red_minus_blue, bias=np.array([0, -2]))
    halving = PoolLayer("mean", size=(2, 2), stride=(2, 2))
    return chain_model(
        (scores, *[halving] * PATCH_HALVINGS, SoftmaxLayer()),
        window=(2**PATCH_HALVINGS, 2**PATCH_HALVINGS),
        channels=3,
        class_names=("unstained", "stained"),
        normalization=Normalization.parse("0:255"),
        provenance={"made by": SIGNATURE},
    )


def save_samples(folder: Path) -> None:
    """Write the samples that the folder lacks. No file is replaced."""
    nerve = cache(nerve_section)
    writers: dict[str, Callable[[Path], None]] = {
        NERVE_IMAGE: lambda path: _save_png(path, nerve()[0], SYNTHETIC),
        "labels/synthetic.png": lambda path: _save_png(path, nerve()[1], SYNTHETIC),
        NUCLEI_IMAGES[0]: lambda path: _save_half(path, "nuclei.png", 0),
        NUCLEI_IMAGES[1]: lambda path: _save_half(path, "nuclei.png", 1),
        "nuclei-labels/field1.png": lambda path: _save_half(path, "nuclei-ids.png", 0),
        "nuclei-labels/field2.png": lambda path: _save_half(path, "nuclei-ids.png", 1),
        "slides/section.tif": _save_slide,
        "stain.h5": lambda path: native.write(stain_model(), path),
    }
    for name, write in writers.items():
        path = folder / name
        try:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write(path)
            elif not _is_sample(path):
                raise OutputError(path, "it exists and is not the demo's sample; give the demo another folder")
        except OSError as error:
            raise OutputError(path, f"cannot write it ({error.strerror}); give the demo another folder") from None


def _is_sample(path: Path) -> bool:
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(SIGNATURE_BYTES)


def _save_png(path: Path, pixels: np.ndarray, description: str) -> None:
    text = PngInfo()
    text.add_text("Description", description)
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG", pnginfo=text)
    write_whole(path, content.getvalue())


def _save_half(path: Path, shipped_name: str, half: int) -> None:
    """The upper or lower half of a picture that comes with the package."""
    with Image.open(Path(__file__).with_name("samples") / shipped_name) as picture:
        _save_png(path, np.split(np.array(picture), 2)[half], NUCLEI_CREDIT)


def _save_slide(path: Path) -> None:
    """A pyramid of JPEG tiles, as scanners write."""
    picture = stained_section()
    content = io.BytesIO()
    with tifffile.TiffWriter(content) as tiff:
        for factor in (1, 4):
            pixels_per_centimetre = 1e4 / (SLIDE_PIXEL_MICROMETRES * factor)
            tiff.write(
                np.array(picture.reduce(factor)),
                tile=(256, 256),
                compression="jpeg",
                resolution=(pixels_per_centimetre, pixels_per_centimetre),
                resolutionunit="centimeter",
                subfiletype=tifffile.FILETYPE.REDUCEDIMAGE if factor > 1 else 0,
                description=SYNTHETIC,
                metadata=None,
            )
    write_whole(path, content.getvalue())

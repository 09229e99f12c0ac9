"""Every option that the command line and Python share, each declared once.

A declaration gives the option's name, its Python type, its help, and how it shows in a result's record.
In Python, None stands for the default.
"""

from typing import Annotated, Any, Literal, TypedDict, get_args

import click

from gpuclassify.options.option import (
    DEVICE,
    PATH,
    SIZE,
    WINDOW,
    DataType,
    Listed,
    Name,
    Numbers,
    Option,
    Recorded,
    Size,
)

ALWAYS = Recorded.ALWAYS
UNLESS_DEFAULT = Recorded.UNLESS_DEFAULT
BY_OUTPUT = Recorded.BY_OUTPUT
INDIRECTLY = Recorded.INDIRECTLY
NEVER = Recorded.NEVER

DEFAULT_NAME = "{stem}_classified"
PRODUCT_SUFFIXES = {
    "probabilities": "",
    "labels": "_labels",
    "top_classes": "_top_classes",
    "top_probabilities": "_top_probabilities",
    "sampled": "_sampled",
    "instances": "_instances",
    "patches": "_patches",
    "overlay": "_overlay",
}
"""The products in their order, and what each adds to a result's name. `pipeline.products.catalogue` has the classes."""
FORMATS = {
    "tif": "tiff",
    "png": "png",
    "h5": "hdf5",
    "zarr": "zarr",
    "ome-tiff": "ome_tiff",
    "mrc": "mrc",
    "nifti": "nifti",
}
"""The formats of results, the default first, each with its module in `images.writers`."""


class ThresholdOption(TypedDict, total=False):
    """The threshold, which serves both labels and objects."""

    threshold: Annotated[
        float | None,
        Option(
            "The probability from which a pixel belongs to class 1 of two, to a sigmoid's class, or to an object. "
            "[default: the model's own]",
            BY_OUTPUT,
            click.FloatRange(0, 1),
            metavar="P",
        ),
    ]


class ProductOptions(TypedDict, total=False):
    """What to make of each image."""

    classes: Annotated[
        Listed | None,
        Option(
            "The classes to write: `all`, or numbers or names with commas between. [default: class 0 of two, "
            "or class 1 of one sigmoid, else all]",
            BY_OUTPUT,
            metavar="LIST",
        ),
    ]
    dtype: Annotated[
        Literal["uint8", "uint16", "float32"] | type | DataType | None,
        Option("How probabilities are stored: 1 is 255 in uint8, and 65535 in uint16. [default: uint8]", BY_OUTPUT),
    ]
    labels: Annotated[
        bool | None, Option("Also write each pixel's most probable class. --threshold implies it.", NEVER)
    ]
    top_k: Annotated[
        int | None,
        Option(
            "Also write the K most probable classes, and their probabilities.",
            BY_OUTPUT,
            click.IntRange(1),
            metavar="K",
        ),
    ]
    sample: Annotated[
        int | None,
        Option(
            "Also write labels drawn at random from the probabilities.", BY_OUTPUT, click.IntRange(0), metavar="SEED"
        ),
    ]
    patches: Annotated[
        bool | None,
        Option(
            "For a patch model: classify whole windows, side by side or --stride apart, and also write a table of "
            "them: CSV, or for embeddings HDF5 alone.",
            UNLESS_DEFAULT,
        ),
    ]
    overlay: Annotated[bool | None, Option("Also draw the labels in colour over the image, as a PNG.", NEVER)]
    no_probabilities: Annotated[bool | None, Option("Do not write the probabilities.", NEVER)]


class InstanceOptions(TypedDict, total=False):
    """How objects are told apart."""

    instances: Annotated[
        bool | None,
        Option(
            "Also write an id for each object. It is implied for Cellpose, StarDist and models from train --instances.",
            NEVER,
        ),
    ]
    objects: Annotated[
        int | str | None,
        Option(
            "The class to split into objects. [default: the model's, or class 1 of two]", BY_OUTPUT, metavar="CLASS"
        ),
    ]
    boundary: Annotated[
        int | str | None,
        Option(
            "The class of the boundaries between objects. Without one, touching objects are split by their shape. "
            "[default: the model's]",
            BY_OUTPUT,
            metavar="CLASS",
        ),
    ]
    min_size: Annotated[
        int | None,
        Option(
            "Drop objects of fewer pixels. [default: 16; Cellpose 15; StarDist 0]",
            BY_OUTPUT,
            click.IntRange(0),
            metavar="PIXELS",
        ),
    ]
    diameter: Annotated[
        float | None,
        Option(
            "For Cellpose: the objects' diameter in the input. [default: that of the model's training labels]",
            BY_OUTPUT,
            click.FloatRange(1, 4096),
            metavar="PIXELS",
        ),
    ]
    flow_threshold: Annotated[
        float | None,
        Option(
            "For Cellpose: drop objects with a larger flow error. 0 keeps all. [default: 0.4]",
            BY_OUTPUT,
            click.FloatRange(0, 1000),
            metavar="ERROR",
        ),
    ]
    nms_threshold: Annotated[
        float | None,
        Option(
            "For StarDist: the most that two objects may overlap, as a share of the smaller. "
            "[default: the model's, or 0.4]",
            BY_OUTPUT,
            click.FloatRange(0, 1),
            metavar="P",
        ),
    ]


class FileOptions(TypedDict, total=False):
    """How a run's files are written."""

    format: Annotated[
        Literal["tif", "png", "h5", "zarr", "ome-tiff", "mrc", "nifti"] | None,
        Option("The results' file format. [default: tif]", BY_OUTPUT),
    ]
    name: Annotated[
        str | None,
        Option(
            "The result's name inside OUTPUT, where {stem} is the input's without its suffix. A suffix sets the "
            "format. Other results add to it, as in NAME_labels.tif.",
            NEVER,
            click.STRING,
            metavar="TEMPLATE",
            default=DEFAULT_NAME,
        ),
    ]
    overwrite: Annotated[bool | None, Option("Replace existing results. Without it, finished ones are skipped.", NEVER)]
    report: Annotated[
        Name | None,
        Option("Write the run's report as JSON. {shard} in the name becomes the shard's number.", NEVER, PATH),
    ]
    compress: Annotated[bool | None, Option("Compress TIFF and HDF5, without loss.", BY_OUTPUT)]
    chunks: Annotated[
        Size | None, Option("The chunks of Zarr and HDF5, or the tiles of OME-TIFF, in powers of two.", BY_OUTPUT, SIZE)
    ]
    zarr_version: Annotated[
        Literal[2, 3] | None, Option("3 is OME-Zarr 0.5, in far fewer files.", BY_OUTPUT, default=2)
    ]


class ReadingOptions(TypedDict, total=False):
    """What to read."""

    recursive: Annotated[bool | None, Option("Also take the images in subfolders, under the same subfolders.", NEVER)]
    stack: Annotated[bool | None, Option("Take a folder of slices as one volume, under the folder's name.", INDIRECTLY)]
    dataset: Annotated[
        str | None,
        Option("The array to read in an HDF5, MATLAB, Zarr or N5 file with several.", ALWAYS, metavar="NAME"),
    ]
    series: Annotated[
        int | None, Option("The image to read in a file with several, from 0.", ALWAYS, click.IntRange(0), metavar="N")
    ]
    axes: Annotated[
        str | None,
        Option(
            "The stored axes, such as ZYX or YXC, where the file does not name them or names them wrongly.",
            ALWAYS,
            metavar="LETTERS",
        ),
    ]
    invert: Annotated[bool | None, Option("Swap dark and bright before normalising.", ALWAYS)]


class ChannelOption(TypedDict, total=False):
    """What to read, of an array too."""

    channel: Annotated[
        Listed | None,
        Option(
            "The channel to classify: a number from 0, or a name such as `green`. Several, with commas between, for "
            "a model that takes several. [default: the one that the model was trained on]",
            ALWAYS,
            metavar="LIST",
        ),
    ]


class CoveringOptions(TypedDict, total=False):
    """How the network sees an image."""

    normalize: Annotated[
        str | Numbers | None,
        Option(
            "How pixel values are scaled, which must be as in training: percentile, none, LO:HI, zscore, minmax, "
            "imagenet, or percentiles such as 1%:99.8%. [default: the model's own. ONNX has none.]",
            ALWAYS,
            metavar="METHOD",
        ),
    ]
    normalize_over: Annotated[
        Literal["plane", "volume", "mask"] | None,
        Option(
            "Which pixels are normalised together. [default: the model's own, else plane, or volume for a 3-D model]",
            INDIRECTLY,
        ),
    ]
    no_invert: Annotated[
        bool | None, Option("Do not invert the image, though the model was trained with --invert.", INDIRECTLY)
    ]
    pixel_size: Annotated[
        float | Name | Numbers | None,
        Option(
            "In micrometres, as N, YxX or ZxYxX, or a CSV table of names and sizes. [default: the input's]",
            UNLESS_DEFAULT,
            metavar="SIZE|TABLE",
        ),
    ]
    working_size: Annotated[
        float | str | Numbers | None,
        Option(
            "The micrometres a pixel that the model works at. The coarsest level of a slide that is fine enough is "
            "read. [default: the model's own]",
            UNLESS_DEFAULT,
            metavar="SIZE",
        ),
    ]
    rescale: Annotated[
        float | str | Numbers | None,
        Option(
            "Resize images for the network, and its results back. auto matches the model's pixel size.",
            UNLESS_DEFAULT,
            metavar="auto|off|FACTOR",
            default="auto",
        ),
    ]
    border: Annotated[
        Literal["mirror", "valid"] | None,
        Option("mirror pads the image by reflection; valid crops the result instead.", ALWAYS, default="mirror"),
    ]
    symmetries: Annotated[
        Literal[1, 4, 8, "flips"] | None,
        Option(
            "Test-time augmentation: average over 4 rotations, 8 rotations and reflections, or all flips. Each takes "
            "a pass. [default: the model's own, else 1]",
            ALWAYS,
        ),
    ]
    stride: Annotated[
        int | None,
        Option(
            "For a patch model: classify every Nth pixel along each axis. [default: 1]",
            UNLESS_DEFAULT,
            click.IntRange(1, 2**20),
            metavar="N",
        ),
    ]
    activation: Annotated[
        Literal["auto", "softmax", "sigmoid", "none"] | None,
        Option(
            "What turns the network's values into probabilities. auto adds softmax, or sigmoid for one channel, "
            "unless it ends in one. none writes its own values.",
            UNLESS_DEFAULT,
            default="auto",
        ),
    ]
    head: Annotated[
        int | str | None,
        Option("Which of a network's outputs to use. [default: the first]", INDIRECTLY, metavar="NAME|N"),
    ]
    window: Annotated[
        Size | None,
        Option(
            "The sliding window of a network such as nnU-Net: the size of its training patches, or the whole image. "
            "[default: the model's]",
            UNLESS_DEFAULT,
            WINDOW,
        ),
    ]
    overlap: Annotated[
        float | None,
        Option(
            "How far sliding windows overlap, from 0 to 0.95. [default: 0.5]",
            UNLESS_DEFAULT,
            click.FloatRange(0, 0.95),
            metavar="P",
        ),
    ]
    folds: Annotated[
        Listed | None,
        Option("The nnU-Net folds to average, with commas between. [default: all]", UNLESS_DEFAULT, metavar="LIST"),
    ]
    tile: Annotated[Size | None, Option("Work in tiles of at most this size. [default: sized to memory]", NEVER, SIZE)]


class PartOptions(TypedDict, total=False):
    """Which part of an image gets results."""

    region: Annotated[
        str | None, Option("Classify only this part. Ends are exclusive.", ALWAYS, metavar="[Z0:Z1,]Y0:Y1,X0:X1")
    ]
    mask: Annotated[
        Name | None,
        Option(
            "Work only where this image is not 0. It shows the same field, at any size. Or a folder of masks, named as "
            "the inputs are; or `tissue`, to find that on a slide.",
            INDIRECTLY,
            PATH,
        ),
    ]
    mask_dataset: Annotated[
        str | None, Option("The array to read in a --mask file with several.", UNLESS_DEFAULT, metavar="NAME")
    ]


class DeviceOptions(TypedDict, total=False):
    """Where and how the network runs."""

    device: Annotated[
        str | None,
        Option(
            "auto takes a GPU if there is one, and says why not otherwise. With all, classify uses each visible GPU.",
            NEVER,
            DEVICE,
            metavar="[auto|cpu|cuda|all|cuda:N]",
            default="auto",
        ),
    ]
    engine: Annotated[
        Literal["auto", "sgemm", "fused", "dense", "graph", "onnxruntime"] | None,
        Option(
            "auto takes the fastest. sgemm, fused and dense run only plain patch classifiers.",
            NEVER,
            default="auto",
        ),
    ]
    precision: Annotated[
        Literal["auto", "fp16", "fp32"] | None,
        Option("auto takes fp16 on a GPU, if it is accurate enough for the model.", ALWAYS, default="auto"),
    ]
    driver: Annotated[
        Literal["auto", "pycuda", "cupy"] | None, Option("The library that talks to the GPU.", NEVER, default="auto")
    ]


class SharingOptions(TypedDict, total=False):
    """Who does the work."""

    workers: Annotated[
        int | str | None,
        Option(
            "Processes for each device. auto takes as many as keep it busy.", NEVER, metavar="N|auto", default="auto"
        ),
    ]
    memory: Annotated[
        float | None,
        Option(
            "The RAM for all workers of a device together.",
            NEVER,
            click.FloatRange(0.5, 1e6),
            metavar="GB",
            default=4,
        ),
    ]
    shard: Annotated[str | None, Option("Do part I of N, from 0. auto asks Slurm or MPI.", NEVER, metavar="I/N|auto")]
    dask: Annotated[
        Name | None, Option("Run on the workers of this Dask scheduler, or scheduler file.", NEVER, metavar="ADDRESS")
    ]


class CleaningOptions(TypedDict, total=False):
    """Which components of a class count as objects. They are options of `measure` and `evaluate`."""

    min_size: Annotated[
        int | None,
        Option(
            "Drop objects of fewer pixels, after their holes are filled.",
            BY_OUTPUT,
            click.IntRange(0),
            metavar="PIXELS",
            default=16,
        ),
    ]
    keep_holes: Annotated[bool | None, Option("Do not fill the holes in objects.", BY_OUTPUT)]


class ClassifierOptions(DeviceOptions, ChannelOption, CoveringOptions, InstanceOptions, ThresholdOption, total=False):
    """The keywords of `Classifier`."""


class ClassifyOptions(
    ClassifierOptions, ProductOptions, FileOptions, ReadingOptions, PartOptions, SharingOptions, total=False
):
    """The keywords of `classify`."""


def declared_in(*groups: Any) -> tuple[Option, ...]:
    """The options that some of these classes declare."""
    declarations = [
        (name, *get_args(annotated)) for group in groups for name, annotated in group.__annotations__.items()
    ]
    return tuple(option.declared(name, python_type) for name, python_type, option in declarations)


PRODUCTS = declared_in(ProductOptions, ThresholdOption)
INSTANCES = declared_in(InstanceOptions)
READING = declared_in(ReadingOptions, ChannelOption)
COVERING = declared_in(CoveringOptions, PartOptions)
ENGINE = declared_in(DeviceOptions)
CLEANING = declared_in(CleaningOptions)
GROUPS = {
    "What to make": PRODUCTS,
    "Objects": INSTANCES,
    "Files": declared_in(FileOptions),
    "What to read": READING,
    "How the network sees the image": COVERING,
    "Where it runs": ENGINE,
    "Sharing the work": declared_in(SharingOptions),
}
"""The options of `classify`, under the titles of its `--help`."""
TABLE = {option.name: option for group in GROUPS.values() for option in group}

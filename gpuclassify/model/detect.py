"""Tells the format of a model file by its content."""

import re
from enum import Enum
from pathlib import Path
from typing import BinaryIO

from gpuclassify.model.layers import InvalidModel


class Container(Enum):
    HDF5 = "HDF5"
    PICKLE = "pylearn2 pickle"
    ZIP = "Theano zip dump"
    ONNX = "ONNX"


HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
IMAGE = rb"II[*+]\0|MM\0[*+]|\x89PNG|\xff\xd8\xff|GIF8|\x93NUMPY|.{208}MAP "
MISTAKES = {
    IMAGE: "it is an image, not a model; check the order of the arguments",
    rb"\x1f\x8b|BZh|\xfd7zXZ": "it is compressed; unpack it first",
    rb"version https://git-lfs": "it is a Git LFS pointer; fetch the model with `git lfs pull`",
    rb"\Z": "the file is empty",
}
SIGNATURES = {
    rb"PK(\x03\x04|\x05\x06)": Container.ZIP,
    # Protocols 0 and 1 have no signature. They begin with a class, an old-style instance, a dict or a list.
    rb"\x80[\x02-\x05]|(c|\([ci])[\w.]+\r?\n|\([dl]p\d|[]}]q": Container.PICKLE,
    rb"\x08": Container.ONNX,  # Writers begin with the field `ir_version`.
}


def detect(path: Path) -> Container:
    with path.open("rb") as stream:
        start = stream.read(256)
        if start.startswith(HDF5_SIGNATURE):
            return Container.HDF5
        for pattern, complaint in MISTAKES.items():
            if re.match(pattern, start, re.DOTALL):
                raise InvalidModel(complaint)
        for pattern, container in SIGNATURES.items():
            if re.match(pattern, start):
                return container
        if _has_user_block(stream):
            return Container.HDF5
    if path.suffix.lower() == ".onnx":  # Protocol buffers allow their fields in any order.
        return Container.ONNX
    raise InvalidModel("it is not a model in a known format (ONNX, pylearn2, Theano zip, Rhoana or gpuclassify HDF5)")


def _has_user_block(stream: BinaryIO) -> bool:
    """Whether HDF5 follows other content, which it may at a power of two from 512."""
    for power in range(9, 31):
        stream.seek(2**power)
        if stream.read(len(HDF5_SIGNATURE)) == HDF5_SIGNATURE:
            return True
    return False

"""Calls NVIDIA's own library, for what needs neither driver or what one of them lacks."""

import ctypes
import os
import sys
from functools import cache

from gpuclassify.errors import DeviceError

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@cache
def library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError:
        raise DeviceError(f"no NVIDIA driver is installed ({_LIBRARY} cannot be loaded)") from None


def call(function: str, *arguments: object) -> None:
    if status := getattr(library(), function)(*arguments):
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(text))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
        raise DeviceError(f"the NVIDIA driver says: {(text.value or b'error %d' % status).decode()}{hint}")

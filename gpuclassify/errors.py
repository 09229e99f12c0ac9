"""Errors that a user can cause and fix. The command line prints them without a traceback."""

import importlib
import os
import re
from contextlib import suppress
from types import ModuleType


class GpuClassifyError(Exception):
    """Something failed for a reason that the message gives."""


class UsageError(GpuClassifyError, ValueError):
    """An option's value is wrong, or contradicts another's."""


class DeviceError(GpuClassifyError):
    """A GPU cannot be used, or failed."""


class FileError(GpuClassifyError):
    """A failure that belongs to one file."""

    def __init__(self, path: str | os.PathLike[str], cause: str, errno: int | None = None) -> None:
        super().__init__(os.fspath(path), cause)  # Both in args, so that it survives pickling.
        self.path = os.fspath(path)
        self.cause = cause
        self.errno = errno

    def __str__(self) -> str:
        return f"{printable(self.path)}: {self.cause}"


class ModelError(FileError):
    """A model file cannot be read or is not supported."""


class ImageError(FileError):
    """An input image cannot be read or classified."""


class OutputError(FileError):
    """A result cannot be written."""


def printable(text: str) -> str:
    """Text with control characters spelled out, and without a URL's user part and query, which may be secret."""
    text = re.sub(r"(?i)(\b(?:https?|s3|gs)://?)(?:[^\s/]*@)?([^\s?]*)\S*", r"\1\2", text)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def with_file_name(error: GpuClassifyError, path: str | os.PathLike[str]) -> str:
    """The message of an error that came up in the work on a file. It names that file, unless it names another."""
    return str(error) if isinstance(error, FileError) else f"{printable(os.fspath(path))}: {error}"


def system_cause(error: BaseException) -> str | None:
    """One line for an error that comes from the machine and not from our code, or None for any other."""
    if isinstance(error, OSError):
        if error.filename:
            return printable(f"{error.filename}: {error.strerror}")
        return printable(error.strerror or str(error))
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, ImportError):
        return printable(f"a library cannot be loaded: {error.__cause__ or error}")
    if isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        return "no further thread can be started: raise the limits on memory (ulimit -v) and processes (ulimit -u)"
    return None


def install_command(extra: str) -> str:
    """The command that adds an optional part. It names the part's libraries: on PyPI our name may be a stranger's."""
    if libraries := _libraries(extra):
        return "pip install " + " ".join(f'"{library}"' for library in libraries)
    return f'pip install ".[{extra}]" (in the gpuclassify checkout)'


def _libraries(extra: str) -> list[str]:
    """An extra's requirements, with those of the extras that it takes in. A checkout that is not installed has none."""
    from importlib import metadata  # It is slow to import.

    libraries: list[str] = []
    with suppress(metadata.PackageNotFoundError):
        for requirement in metadata.requires("gpuclassify") or ():
            library, _, marker = map(str.strip, requirement.partition(";"))
            if not re.fullmatch(f"extra == ['\"]{extra}['\"]", marker):
                continue
            if included := re.fullmatch(r"gpuclassify\[(.*)\]", library):
                for other_extra in included[1].split(","):
                    libraries += _libraries(other_extra)
            else:
                libraries.append(library)
    return libraries


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise GpuClassifyError(f"{purpose} needs {module} ({error}). Run: {install_command(extra)}") from None

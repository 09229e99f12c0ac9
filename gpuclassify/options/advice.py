"""Keeps a message from advising an option that the command at hand lacks.

Readers, models and the pipeline serve several commands, and word their advice for `classify`. A message gives its
cause first and its advice last, so advice that does not apply can be cut off.
"""

import re
from collections.abc import Collection

from gpuclassify.options.table import TABLE

_FLAG = re.compile(r"(?<= )--[a-z-]+(?=[,;:.]?(?:\s|$))")
_CLAUSE_BREAK = re.compile(r"[;:.] |, or ")
_COMMAND_LINE = re.compile(r"gpuclassify |`")
"""The start of a command that a message spells out. The options after it are that command's."""


def flags_lacking(flags: Collection[str]) -> set[str]:
    """The options of `classify` that are not among a command's `flags`."""
    return {option.flag for option in TABLE.values()}.difference(flags)


def without_advice(message: str, flags: Collection[str]) -> str:
    """The message up to the first clause that names one of the `flags`. Its first clause always stays."""
    own_words = _COMMAND_LINE.split(message)[0]
    for flag in _FLAG.finditer(own_words):
        earlier_breaks = list(_CLAUSE_BREAK.finditer(message, 0, flag.start()))
        if flag[0] in flags and earlier_breaks:
            return message[: earlier_breaks[-1].start()]
    return message

"""Writes pickles and zip dumps that name pylearn2's and Theano's classes, without those libraries."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from functools import cache

import numpy as np


@cache
def named(name):
    """An empty class that a pickle will call `name`."""
    module, _, bare = name.rpartition(".")
    return type(bare, (), {"__module__": module})


def make(name, **attributes):
    instance = named(name)()
    vars(instance).update(attributes)
    return instance


class Call:
    """Pickles as a call of the function `name`."""

    def __init__(self, name, *arguments):
        self.name, self.arguments = name, arguments

    def __reduce__(self):
        return named(self.name), self.arguments


def shared(array):
    container = make("theano.gof.link.Container", storage=[array])
    return make("theano.tensor.sharedvar.TensorSharedVariable", container=container)


def value_of(variable):
    return variable.container.storage[0]


class Python3(pickle._Pickler):
    dispatch = pickle._Pickler.dispatch.copy()

    def save_global(self, obj, name=None):
        if obj.__module__.startswith(("pylearn2", "theano", "user")):
            self.write(pickle.GLOBAL + f"{obj.__module__}\n{obj.__name__}\n".encode())
            self.memoize(obj)
        else:
            super().save_global(obj, name)

    def save_reduce(self, func, args, state=None, *others, obj=None):
        if type(obj).__module__.startswith("pylearn2.models") and state:
            state = OrderedDict(state)
        super().save_reduce(func, args, state, *others, obj=obj)


class Python2(Python3):
    """Text and bytes are one type, and an OrderedDict is made from a list of pairs."""

    dispatch = Python3.dispatch.copy()

    def save_string(self, value):
        raw = value if isinstance(value, bytes) else value.encode()
        if not self.bin:
            self.write(pickle.STRING + repr(raw)[1:].encode() + b"\n")
        elif len(raw) < 256:
            self.write(pickle.SHORT_BINSTRING + bytes([len(raw)]) + raw)
        else:
            self.write(pickle.BINSTRING + struct.pack("<i", len(raw)) + raw)
        self.memoize(value)

    dispatch[str] = dispatch[bytes] = save_string

    def reducer_override(self, obj):
        if isinstance(obj, OrderedDict):
            return OrderedDict, ([list(pair) for pair in obj.items()],)
        return NotImplemented


def dumps(root, protocol=2, writer=Python2, persistent_id=None):
    stream = io.BytesIO()
    pickler = writer(stream, protocol)
    if persistent_id:
        pickler.persistent_id = persistent_id
    pickler.dump(root)
    return stream.getvalue()


def zip_members(root, kind="ndarray", protocol=2, writer=Python2):
    """The members of a Theano dump, by name. The names have dots, as those of variables may."""
    members = {}

    def store(value):
        if not isinstance(value, np.ndarray):
            return None
        name, stream = f"h.array_{len(members)}", io.BytesIO()
        if kind == "gpuarray":
            pickle.dump("dev0", stream, 2)
        np.save(stream, value)
        members[name] = stream.getvalue()
        return f"{kind}.{name}"

    members["pkl"] = dumps(root, protocol, writer, store)
    return members


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return stream.getvalue()

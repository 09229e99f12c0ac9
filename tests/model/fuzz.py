"""Damages model files at random. Each must load or be refused, without another exception, a crash or a hang.

    python -m tests.model.fuzz FIRST_SEED CASES [KIND...]

It prints the count of each outcome and the growth of peak memory as JSON. A failure's file is left in the temporary
folder, under a name with its kind and seed.
"""

import faulthandler
import json
import logging
import pickle
import random
import resource
import sys
import tempfile
import warnings
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np

from gpuclassify.errors import ModelError
from gpuclassify.model.load import load_model
from gpuclassify.model.summary import summarise
from tests.model.mlps import Net, datasets_of, every_layer, hdf5, rhoana_datasets
from tests.model.pickles import Call, Python2, Python3, dumps, make, shared, zip_members, zipped

VERSION_1 = Path(__file__).with_name("version1.h5")
VERSION_2 = VERSION_1.with_name("version2.h5")
NUMBERS = [0, 1, -1, 2, 3, 5, 500, 2**20, 2**31 - 1, 2**62, 0.5, 1e39, float("nan"), float("inf"), True]
PAIRS = [[a, b] for a in NUMBERS[:9] for b in (a, 1)]
PLAIN = [*NUMBERS, *PAIRS, 10**400, None, "", "max", "mean", "full", "pool", "\x1b", [], {}, [[]], [0, 9, 0, 9]]
ARRAYS = [np.ones(shape, "f4") for shape in ((), (0,), (2,), (4,), (0, 3), (3, 3), (4, 1, 1), (1, 3, 3, 4), (0,) * 4)]
ARRAYS += [np.full((4, 7, 7), 1e300), np.array([b"text"]), np.array([1j]), np.array([2**63, 1], "u8")]
OBJECTS = [*ARRAYS, *map(shared, ARRAYS), np.array([None]), make("user.Thing"), Call("theano.scalar"), np.float32(2)]


def damage(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 4, 16))):
        at, length = rng.randrange(len(content) + 1), rng.choice((1, 1, 2, 4, 8))
        match rng.randrange(12):
            case 0:
                del content[at : at + rng.choice((1, 8, len(content)))]
            case 1:
                content[at:at] = content[(start := rng.randrange(len(content) + 1)) : start + rng.randrange(64)]
            case 2 | 3 | 4 | 5:
                content[at : at + length] = rng.choice((b"\0", b"\xff", b"\x7f", b"\x01", b"9")) * length
            case _:
                content[at : at + length] = rng.randbytes(length)
    return bytes(content)


def spoil(root, junk, rng):
    """Replace or remove a few values somewhere in nested objects, dicts and lists."""
    holders, seen, pending = [], set(), [root]
    while pending:
        holder = getattr(node := pending.pop(), "__dict__", node)
        if isinstance(holder, dict | list) and id(holder) not in seen:
            seen.add(id(holder))
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            holders += [(holder, key) for key in keys]
            pending += [holder[key] for key in keys]
    for holder, key in rng.sample(holders, rng.choice((1, 1, 2))):
        holder[key] = rng.choice(junk)
        if isinstance(holder, dict) and rng.random() < 0.15:
            del holder[key]
    return root


@cache
def sample_pickle(protocol):
    return dumps(every_layer().mlp, protocol, Python2 if protocol < 3 else Python3)


@cache
def sample_members(kind):
    return zip_members(every_layer().mlp, kind)


@cache
def sample_rhoana(tied):
    return pickle.dumps(rhoana_datasets(Net().maxout_conv(tied=tied).maxout_conv(size=2, tied=tied).softmax()))


@cache
def sample_rhoana_file(compression):
    return hdf5(pickle.loads(sample_rhoana(False)), compression=compression)


def zip_member(rng):
    members = sample_members(rng.choice(("ndarray", "gpuarray")))
    name = rng.choice(list(members))
    return zipped(members | {name: damage(members[name][:140], rng) + members[name][140:]})


def native_values(rng):
    datasets = datasets_of(VERSION_1)
    if rng.random() < 0.2:
        return hdf5(spoil(datasets, [*NUMBERS, *ARRAYS, "{}"], rng))
    return hdf5(datasets | {"description": json.dumps(spoil(json.loads(datasets["description"][0]), PLAIN, rng))})


def rhoana_values(rng):
    datasets = pickle.loads(sample_rhoana(rng.random() < 0.5)) | {"downsample_factor": 1}
    datasets = {name: tuple(value) if isinstance(value, list) else value for name, value in datasets.items()}
    return hdf5(spoil(datasets, [*NUMBERS, *PAIRS, *ARRAYS, "Softmax"], rng))


KINDS = {
    "pickle-bytes": lambda rng: damage(sample_pickle(rng.randrange(6)), rng),
    "pickle-values": lambda rng: dumps(spoil(every_layer().mlp, PLAIN + OBJECTS, rng)),
    "zip-bytes": lambda rng: damage(zipped(sample_members("ndarray"), rng.choice((0, 8))), rng),
    "zip-member": zip_member,
    "rhoana-bytes": lambda rng: damage(sample_rhoana_file(rng.choice((None, "gzip"))), rng),
    "rhoana-values": rhoana_values,
    "native-bytes": lambda rng: damage(VERSION_1.read_bytes(), rng),
    "native-values": native_values,
}


def attempt(kind, seed, folder):
    path = folder / f"{kind}-{seed}"
    path.write_bytes(KINDS[kind](random.Random(seed)))
    faulthandler.dump_traceback_later(60, exit=True)
    try:
        model = load_model(path)
        json.dumps(summarise(model), allow_nan=False)
        # Our own format has checksums throughout, so damage that is not refused must have changed nothing.
        assert kind != "native-bytes" or summarise(model) == summarise(load_model(VERSION_1))
        outcome = "loaded"
    except ModelError as error:
        assert error.cause.isprintable() and len(error.cause) < 1000, error.cause
        outcome = "refused"
    path.unlink()
    return outcome


def main(first, cases, *kinds):
    faulthandler.enable()
    logging.disable()
    warnings.simplefilter("error")
    folder, before = Path(tempfile.mkdtemp(prefix="fuzz-")), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seeds = range(int(first), int(first) + int(cases))
    outcomes = {kind: Counter(attempt(kind, seed, folder) for seed in seeds) for kind in kinds or KINDS}
    folder.rmdir()
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(json.dumps({"outcomes": outcomes, "growth_mb": growth // (2**20 if sys.platform == "darwin" else 2**10)}))


if __name__ == "__main__":
    main(*sys.argv[1:])

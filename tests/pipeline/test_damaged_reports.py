"""Mutated reports are merged, or refused by name."""

import json
import os
import random
from pathlib import Path

from tests.pipeline.runs import write_images

ODD = [
    None,
    True,
    -1,
    0,
    10**30,
    10**400,
    1e308,
    5e-324,
    float("nan"),
    float("inf"),
    "",
    "done",
    "\x1b[2J\ud800",
    [],
    {},
]
ODD += [[None], [[]], {"a": None}, json.loads("[" * 400 + "]" * 400)]


def places(value):
    for key in list(value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()):
        yield value, key
        yield from places(value[key])


def mutated(text, chance):
    if chance.random() < 0.2:
        at = chance.randrange(len(text))
        return text[:at] + chance.randbytes(chance.randrange(3)) + text[at + chance.choice([0, 1, 20, len(text)]) :]
    report = json.loads(text)
    for holder, key in chance.sample(list(places(report)), chance.randint(1, 2)):
        if isinstance(holder, dict) and chance.random() < 0.2:
            del holder[key]
        else:
            holder[key] = chance.choice(ODD)
    return json.dumps(report).encode()


def test_no_damage_gives_a_traceback(classify, cli, tmp_path):
    write_images(tmp_path / "in", 3)
    for shard in range(2):
        classify(f"--shard={shard}/2", "--report", tmp_path / "{shard}.json")
    text, bad, refused = (tmp_path / "0.json").read_bytes(), tmp_path / "bad.json", 0
    count = int(os.environ.get("GPUCLASSIFY_MUTATIONS", "200"))
    for seed in range(count):
        chance = random.Random(seed)
        bad.write_bytes(mutated(text, chance))
        reports = chance.sample([bad, tmp_path / "1.json"], 2) if seed % 2 else [bad]
        result = cli("merge-reports", *reports, *chance.choice([[], ["--json"]]))
        assert result.exit_code in (0, 1)
        assert "\x1b" not in result.output
        refused += f"{bad}: is " in result.stderr
    assert count / 5 < refused < count


def test_shards_with_different_masks_of_one_name_are_no_run(classify, cli, tmp_path):
    write_images(tmp_path / "in", 2)
    for shard in range(2):
        write_images(tmp_path / "masks", 2)
        mask = Path(tmp_path, f"masks/{shard}.tif").replace(tmp_path / "mask.tif")
        classify(f"--shard={shard}/2", "--mask", mask, "--report", tmp_path / "{shard}.json")
    result = cli("merge-reports", tmp_path / "0.json", tmp_path / "1.json")
    assert result.exit_code == 1
    assert "with other masks" in result.stderr

"""What a release stored must open in every later one. Add to `frozen/`, and never change what is there.

Each folder has a recording of simulated nodes and the snapshots that it held. Some have the JSON Schema of that time.
"""

import json
from pathlib import Path

import jsonschema
import pytest

from mltop.model.codec import encode
from mltop.recording.zstd import zstd
from tests.recordings import played, read
from tools.reference import build_schema

FROZEN = Path(__file__).with_name("frozen")


def without_additions(now, then):
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: without_additions(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        return list(map(without_additions, now, then))
    return now


@pytest.mark.parametrize("folder", sorted(FROZEN.iterdir()), ids=lambda path: path.name)
@pytest.mark.parametrize("stored", ["recording", "snapshots.jsonl.zst"])
def test_it_opens_whole(folder, stored):
    then = [json.loads(line) for line in zstd.decompress((folder / "snapshots.jsonl.zst").read_bytes()).splitlines()]
    snapshots, losses = read(folder / stored)
    assert (without_additions(json.loads(encode(snapshots)), then), losses) == (then, [])
    assert any(each.details_age_s for each in snapshots)


@pytest.mark.parametrize("path", sorted(FROZEN.glob("*/snapshot.schema.json")), ids=lambda path: path.parent.name)
def test_programs_written_for_its_schema_find_every_field(path):
    then, now = json.loads(path.read_bytes()), build_schema()
    for name, record in then["$defs"].items():
        for key, field in record["properties"].items():
            assert now["$defs"][name]["properties"][key] | {"description": ""} == field | {"description": ""}
    jsonschema.validate(json.loads(encode(played(count=1, pids=(48214,))[0])), then)

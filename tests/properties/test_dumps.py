"""The dumps of PyTorch's flight recorder."""

import contextlib
import json
import pickle
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mltop.collectors.flight_dumps.plain_pickle import load_plain
from mltop.recording.limits import RecordingError
from tests.hangs.stored import DUMPS, judge, load
from tests.properties.generators import altered, damaged

_scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64) | st.floats(allow_nan=False) | st.text()
_values = st.recursive(_scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)
_FIRST, _SECOND = sorted((DUMPS / "absent").iterdir())
_SHORT = json.loads(json.dumps(load("absent")[0]))
_SHORT["entries"] = _SHORT["entries"][-2:]


@given(_values, st.integers(2, 5))
def test_plain_data_is_loaded_as_it_was(value, protocol):
    assert load_plain(pickle.dumps(json.loads(json.dumps(value)), protocol)) == value


@pytest.mark.parametrize(
    "contents", [altered(_SHORT).map(pickle.dumps), damaged(_FIRST.read_bytes())], ids=["edited", "bytes"]
)
@given(data=st.data())
def test_a_damaged_dump_is_left_out_or_judged(contents, data):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(RecordingError):
        Path(folder, "rank_0").write_bytes(data.draw(contents))
        assert judge(Path(folder), _SECOND)[1]["state"] in ("problem", "unknown", "clear")

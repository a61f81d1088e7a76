import json

from hypothesis import given
from hypothesis import strategies as st

from mltop.model.codec import encode
from mltop.model.text import printable
from tests.recordings import decode, played


def test_a_snapshot_survives_json_with_fields_and_values_from_the_future():
    (snapshot,) = played(count=1)
    assert decode(encode(snapshot)) == snapshot

    later = json.loads(encode(snapshot)) | {"weather": 1}
    later["gpus"][0] |= {"state": "melting", "flux": [1]}
    assert decode(json.dumps(later)).gpus[0].state == "melting"


@given(st.text())
def test_no_text_reaches_a_terminal_as_a_control(text):
    encoded = encode(text).decode()
    assert json.loads(encoded) == text
    assert not any(char < " " or "\x7f" <= char <= "\x9f" for char in encoded)
    assert printable(text).isprintable()

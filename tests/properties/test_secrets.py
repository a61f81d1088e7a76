import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mltop.model.secrets.commands import mask_command
from mltop.model.secrets.source import mask_source, mask_source_lines
from mltop.model.secrets.text import mask_text, mask_variable
from tests.properties.generators import foreign_text, pieces

names = st.sampled_from(["token", "HF_TOKEN", "api-key", "wandbApiKey", "db.password", "AWS_SECRET_ACCESS_KEY", "pwd"])
# Q marks each end, so that any part that is left shows.
bare = pieces(*"a7_-+/=.:@é", most=6).map("Q{}Q".format)
spaced = pieces(*"a ,;&}'\"\\", most=6).map("Q{}Q".format)
around = st.sampled_from(["", "python train.py --lr 1 ", 'echo "it\'s" && ', "f(x, "])


@given(names, spaced | bare, st.sampled_from([("--{}", "{1}"), ("-{}", "{1}"), ("--{}={}",), ("{}={}",)]))
def test_a_secret_argument_is_masked_whole_and_its_neighbours_are_kept(name, value, form):
    masked = mask_command(["train.py", *(each.format(name, value) for each in form), "--lr", "1"])
    assert masked == ("train.py", *(each.format(name, "***") for each in form), "--lr", "1")


@given(around, names, bare, st.sampled_from(["{}={}", "--{} {}", "{}:   {}", "{}\t= {}", "http://h/?a=1&{}={}&b=2"]))
def test_a_bare_secret_in_a_text_is_masked(before, name, value, form):
    assert mask_text(f"{before}{form.format(name, value)} -v") == f"{before}{form.format(name, '***')} -v"


@given(
    around,
    names,
    spaced,
    st.sampled_from(["{{'{}': {!r}}}", "{}={!r}", "environ['{}'] = {!r}", "{} = b{!r}"]),
    st.data(),
)
def test_a_quoted_secret_is_masked_wherever_the_line_is_cut(before, name, value, form, data):
    text = before + form.format(name, value)
    assert "Q" not in mask_text(text)
    assert "Q" not in mask_text(text[: data.draw(st.integers(text.index("Q"), len(text)))])


@given(names, bare, st.booleans())
def test_a_secret_in_json_is_masked_also_inside_a_quoted_string(name, value, nested):
    text = json.dumps({"lr": 1, name: value, "steps": 2})
    masked = mask_text(json.dumps(text) if nested else text)
    assert "Q" not in masked and "steps" in masked


@given(pieces(*"a7_-+=.:@%", "x" * 1500).map("Q{}Q".format))
def test_the_password_of_a_url_is_masked_at_any_length(password):
    assert mask_variable("PIP_INDEX_URL", f"https://aws:{password}@host/simple") == "https://aws:***@host/simple"


@given(st.lists(foreign_text | pieces("--token", "=", "'", '"', "\\", " ", "://", ":", "@", "a"), max_size=4))
def test_masking_keeps_the_arguments_apart_and_changes_only_what_it_marks(arguments):
    assert all(new == old or "***" in new for old, new in zip(arguments, mask_command(arguments), strict=True))


@pytest.mark.parametrize("code", ['input("Password: ")', 'print("token: ", count)', "tokens = batch['input_ids']"])
def test_everyday_code_is_left_alone(code):
    assert mask_text(code) == code


@given(
    st.sampled_from(["", "b", "r", "f", "Rf"]),
    st.sampled_from(["'''", '"""']),
    st.sampled_from(["", "x = '#'  # \"\n", "f('\\'', [\n", "y = f'{a:#x}{{'\n"]),
    pieces("Q", " ", "\n", "#", "(", "\\\\", "'Q", '"Q', "{{", "}}", most=8),
)
def test_no_line_of_a_string_of_several_lines_is_shown(prefix, quotes, before, text):
    source = f"{before}{prefix}{quotes}Q\n{text}{quotes}, after()"
    *lines, last = (mask_source_lines(source, [number])[number] for number in range(1, source.count("\n") + 2))
    assert "Q" not in "".join([*lines, last]) and last.endswith(", after()")


@given(foreign_text | pieces(*"'\"{}:#\\\n()f a", '"""', most=12))
def test_any_text_passes_for_source_and_changes_only_where_it_is_marked(code):
    masked = mask_source(code)
    assert all(new == old or "***" in new for old, new in zip(code.split("\n"), masked.split("\n"), strict=True))

"""Lines of the job's source."""

import ast

from hypothesis import given
from hypothesis import strategies as st

from mltop.analysis.profile.op_names import guess_op
from mltop.analysis.profile.ruleset import load_ruleset
from mltop.model.source_code import without_comment
from tests.properties.generators import foreign_text, pieces

strings = pieces("a", "#", "fake(", " ", "'", '"', "\\", most=4).map(repr)
expressions = st.recursive(
    st.sampled_from(["x", "1"]) | strings,
    lambda inner: st.builds(
        str.format, st.sampled_from(["F.linear({}, {})", "({}).item({})", "run({}, k={})", "[{}, {}]"]), inner, inner
    ),
    max_leaves=4,
)
comments = st.sampled_from(["", "# fake()", "#'", '# it\'s "fake("'])


@given(expressions, comments)
def test_a_comment_ends_where_python_says(code, comment):
    assert without_comment(f"y = {code} {comment}") == f"y = {code} "


@given(expressions, comments)
def test_the_op_of_a_line_is_one_of_the_calls_that_python_sees(code, comment):
    called = [node.func for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)]
    names = {each.attr if isinstance(each, ast.Attribute) else each.id for each in called}
    assert guess_op(f"y = {code} {comment}", load_ruleset(), tensors=True) in (names or {None})


def test_an_escaped_quote_ends_no_string():
    line = r'log("say \"fake(\" # twice") # why'
    assert (without_comment(line), guess_op(line, load_ruleset(), tensors=False)) == (line[:-5], "log")


@given(foreign_text | pieces(*"'\"\\#(). a@*", "self.", "def "))
def test_any_line_keeps_its_start_and_has_a_plain_name_or_none(line):
    line = line.replace("\n", "")
    assert line.startswith(without_comment(line))
    assert (guess_op(line, load_ruleset(), tensors=True) or "").isprintable()

"""Each built-in rule has a stack in stacks/: `captured` from the framework running, or `derived` from its source."""

import json

import pytest

from mltop.analysis.profile.attribution import Attributor
from mltop.analysis.profile.ruleset import load_ruleset
from tools.capture_stacks import STACKS, read_stack

CASES = {
    f"{path.stem}/{rule}": case for path in STACKS.glob("*.json") for rule, case in json.loads(path.read_text()).items()
}
RULES = [rule.name for rule in load_ruleset().rules]
ATTRIBUTOR = Attributor(load_ruleset())


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_decides_its_stack(rule):
    case = CASES[rule]
    found = ATTRIBUTOR.attribute(*read_stack(case["frames"]), case["loaded"])
    assert (found.rule, found.phase, found.op, found.module) == (rule, case["phase"], case["op"], case["module"])
    assert ("captured" in case) != ("derived" in case)


def test_rules_and_stacks_pair_off():
    assert sorted(RULES) == sorted(CASES)


def test_rules_refer_only_to_ids_and_phases_that_exist():
    rules = [rule.entry for rule in load_ruleset().rules]
    known = {name for rule in rules for name in (rule.id, rule.phase)}
    assert [name for rule in rules for name in (*rule.only_in, *rule.unless_in) if name not in known] == []

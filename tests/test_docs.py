import re
from pathlib import Path

import click
import pytest

from mltop.cli.top import top
from mltop.model.finding import KINDS
from tools.reference import generate

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_schema_and_the_field_reference_are_current():
    for path, text in generate().items():
        assert path.read_text(encoding="utf-8") == text, "run: make docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_option_is_in_the_manual():
    manual = (ROOT / "docs/reference/commands.md").read_text(encoding="utf-8")
    commands = [top.get_command(None, name) for name in top.list_commands(None)]
    options = [option for command in (top, *commands) for option in command.params if isinstance(option, click.Option)]
    assert [name for option in options for name in option.opts if f"`{name}" not in manual] == []


def test_every_kind_of_finding_is_explained():
    manual = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    assert [kind for kind in KINDS if f"| `{kind}` |" not in manual.partition("## How often")[0]] == []

import argparse
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from tools.gpu_kit.build import requires
from tools.gpu_kit.cases.table import CASES
from tools.gpu_kit.command import select_cases

pytestmark = pytest.mark.live

ROOT = Path(__file__).parents[2]


def test_every_case_runs_whatever_happened_to_the_one_before(tmp_path):
    ran = json.loads(subprocess.check_output([sys.executable, "-m", "tests.gpu_kit.misbehaving", tmp_path], cwd=ROOT))
    cases = ran["cases"]
    assert {name: case["state"] for name, case in cases.items()} == {
        "raises": "failed",
        "hangs": "timed out",
        "job_dies": "failed",
        "fails": "failed",
        "skips": "skipped",
        "passes": "passed",
    }
    assert [each["claim"] for each in cases["raises"]["checks"]] == ["before"]
    assert b"KeyError" in zipfile.ZipFile(tmp_path / "archive.zip").read("raises/traceback.log")
    assert cases["job_dies"]["detail"].startswith("The job ended with status 2")
    assert cases["hangs"]["seconds"] < 30
    assert not psutil.pid_exists(int(cases["hangs"]["checks"][0]["seen"]))
    assert ran["inherited_lives"]


def test_only_takes_names_and_globs_and_keeps_the_order():
    assert [case.name for case in select_cases("sync,hang*,hang")] == ["hang", "hang-twin", "sync"]
    with pytest.raises(argparse.ArgumentTypeError, match="'hnag'"):
        select_cases("sync,hnag")


def test_the_manual_names_every_case():
    manual = (ROOT / "docs/reference/gpu-kit.md").read_text(encoding="utf-8")
    assert [case.name for case in CASES if f"`{case.name}`" not in manual] == []


@pytest.mark.parametrize(("python", "expected"), [("3.10", ["click>=8", "tomli"]), ("3.12", ["click>=8"])])
def test_dependencies_are_those_of_the_target_python(tmp_path, python, expected):
    needed = "click>=8", "tomli; python_version < '3.11'", "pytest; extra == 'dev'"
    with zipfile.ZipFile(wheel := tmp_path / "some.whl", "w") as files:
        files.writestr("some-1.dist-info/METADATA", "".join(f"Requires-Dist: {each}\n" for each in needed))
    assert requires(wheel, python) == expected

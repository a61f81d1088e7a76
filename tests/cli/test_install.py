import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_all_that_the_three_forms_need(tmp_path, terminal):
    """Built from the source distribution, and run outside the checkout."""
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True, capture_output=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "-t", site, wheel], check=True
    )
    env = {"PYTHONPATH": str(site)}

    def output(*arguments):
        return subprocess.run(
            [sys.executable, *arguments], env=env, cwd=tmp_path, check=True, capture_output=True
        ).stdout

    assert output("-c", "import mltop; print(mltop.__file__)").decode().startswith(str(site))
    assert (
        json.loads(output(site / "bin/mltop", "--demo", "--json"))["processes"][1]["profile"]["phases"]["forward"] > 0
    )
    assert b"SIMULATED" in output(site / "bin/mltop", "--demo", "--once")
    assets = "mltop/outputs/html/assets/*"
    assert {each.name for each in site.glob(assets)} == {each.name for each in ROOT.glob(assets)} != set()
    tmux = terminal(env=env)
    tmux.run(site / "bin/mltop", "--demo")
    tmux.wait_for("2 Processes")

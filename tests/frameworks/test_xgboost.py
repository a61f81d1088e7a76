import sys

import pytest

from tests import needs
from tests.frameworks.stopped import read_stopped
from tests.jobs.timers import read_steps
from tests.jobs.truth import marked_site, shares_during, tolerance
from tests.running import eventually, snapshot, timestamp

pytestmark = pytest.mark.live

PREDICT = """
import numpy, xgboost
rows = numpy.random.rand(20000, 20)
booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(rows, rows[:, 0]), 20)
print(flush=True)
while True:
    booster.inplace_predict(rows)
"""


def test_rounds_and_evaluation_agree_with_its_own_timers(programs, tmp_path):
    needs.package("xgboost")
    timers = tmp_path / "timers"
    child = programs.job("xgboost_job.py", timers)
    found = snapshot("--pid", child.pid, "--duration", 8)
    eventually(lambda: read_steps(timers)[-1][-1][2] > timestamp(found), 120)
    (job,) = found["processes"]
    profile = job["profile"]
    true = shares_during(timers, found, profile)

    assert job["framework"] == "xgboost"
    for phase in ("data", "compute", "evaluation", "other"):
        assert profile["phases"][phase] == pytest.approx(true[phase], abs=tolerance(true[phase], profile["samples"]))
    assert profile["phases"]["other"] < 5
    site = marked_site("xgboost_job.py", "train")
    assert ("Booster.update", "compute", site) in {(op["name"], op["phase"], op["site"]) for op in profile["ops"]}
    values, rounds = read_stopped(child, timers)
    assert values == {"source": "xgboost", "step": rounds % 40, "total_steps": 40}


def test_a_prediction_loop_is_forward(programs):
    needs.package("xgboost")
    job = programs.ready(sys.executable, "-c", PREDICT, env={"OMP_NUM_THREADS": "1"})
    top = snapshot("--pid", job.pid, "--duration", 2)["processes"][0]["profile"]["ops"][0]
    assert (top["name"], top["phase"]) == ("Booster.inplace_predict", "forward")

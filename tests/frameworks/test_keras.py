import pytest

from tests import needs
from tests.frameworks.stopped import read_stopped
from tests.jobs.timers import read_steps
from tests.jobs.truth import marked_site, shares_during, tolerance
from tests.running import eventually, snapshot, timestamp

pytestmark = pytest.mark.live


def measure(programs, name, timers, backend):
    needs.package("keras")
    needs.package(backend)
    child = programs.job(name, timers, env={"KERAS_BACKEND": backend})
    found = snapshot("--pid", child.pid, "--duration", 6)
    eventually(lambda: read_steps(timers)[-1][-1][2] > timestamp(found), 120)
    (job,) = found["processes"]
    assert job["framework"] == "keras"
    assert job["profile"]["phases"]["other"] < 5
    return child, job["profile"], shares_during(timers, found, job["profile"])


def agrees(true_pct, profile):
    return pytest.approx(true_pct, abs=tolerance(true_pct, profile["samples"]))


def ops(profile):
    return {(op["name"], op["phase"], op["site"]) for op in profile["ops"]}


@pytest.mark.parametrize(
    ("backend", "step_phases", "op", "phase"),
    [
        ("tensorflow", ["compute"], "train_function", "compute"),
        # JAX returns from the step at once, and Keras waits for the loss before it calls the callbacks.
        ("jax", ["compute", "sync"], "pythonify_logs", "sync"),
        ("torch", ["forward", "backward", "optimizer"], "conv2d", "forward"),
    ],
)
def test_fit_agrees_with_its_own_timers(programs, tmp_path, backend, step_phases, op, phase):
    job, profile, true = measure(programs, "keras_job.py", tmp_path / "timers", backend)
    assert sum(profile["phases"][each] for each in step_phases) == agrees(true["compute"], profile)
    for each in ("data", "evaluation", "checkpoint"):
        assert profile["phases"][each] == agrees(true[each], profile)
    assert (op, phase, marked_site("keras_job.py", "fit")) in ops(profile)
    values, steps = read_stopped(job, tmp_path / "timers")
    assert 0 < values.pop("loss") < 3
    progress = {"source": "keras", "step": steps, "total_steps": 16 * 10**9, "epoch": steps // 16 + 1}
    assert values == progress | {"batch_size": 64, "gradient_accumulation": 1, "precision": "fp32"}


def test_an_eager_tensorflow_loop_agrees_with_its_own_timers(programs, tmp_path):
    job = "tensorflow_eager_job.py"
    _, profile, true = measure(programs, job, tmp_path / "timers", "tensorflow")
    for phase in ("data", "forward", "backward", "optimizer"):
        assert profile["phases"][phase] == agrees(true[phase], profile)
    assert ops(profile) >= {
        ("conv2d", "forward", marked_site(job, "conv")),
        ("conv2d_backprop_filter", "backward", marked_site(job, "backward")),
    }

import pytest

from tests import needs
from tests.frameworks.stopped import LOADER, read_stopped
from tests.frameworks.test_pytorch import ops, watch
from tests.jobs.truth import marked_site

pytestmark = pytest.mark.live


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_fit_is_divided_although_it_runs_inside_the_optimizers_step(programs, tmp_path, package):
    needs.package(package.partition(".")[0])
    job = programs.job("lightning_job.py", tmp_path / "timers", "--package", package)
    process = watch(job, tmp_path / "timers")
    assert process["framework"] == "lightning"
    assert ops(process) >= {
        ("conv2d", "forward", marked_site("lightning_job.py", "features")),
        ("sleep", "data", marked_site("lightning_job.py", "storage")),
    }
    values, steps = read_stopped(job, tmp_path / "timers")
    assert 0 < values.pop("loss") < 20
    assert values == LOADER | {
        "source": "lightning",
        "step": steps,
        "total_steps": 8 * 10**5,
        "epoch": steps // 8,
        "learning_rate": 1e-3,
        "batch_size": 64,
        "gradient_accumulation": 1,
        "precision": "fp32",
        "gradient_scaler": False,
        "logging_steps": 4,
    }

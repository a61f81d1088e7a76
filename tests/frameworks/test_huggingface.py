import json

import pytest

from tests import needs
from tests.frameworks.stopped import LOADER, read_stopped
from tests.frameworks.test_pytorch import ops, watch
from tests.jobs.truth import marked_site

pytestmark = pytest.mark.live


@pytest.fixture
def run(programs, tmp_path):
    needs.package("transformers")
    needs.package("accelerate")

    def watched(loop, seconds):
        job = programs.job("huggingface_job.py", tmp_path / "timers", "--loop", loop, env={"HF_HUB_OFFLINE": "1"})
        process = watch(job, tmp_path / "timers", seconds)
        assert process["framework"] == "transformers"
        return job, process

    return watched


def test_the_trainer_is_divided_and_its_state_is_read(run, tmp_path):
    job, process = run("trainer", seconds=7)
    values, steps = read_stopped(job, tmp_path / "timers")
    assert ("tokenizer", "data", marked_site("huggingface_job.py", "tokenize")) in ops(process)
    assert process["progress"].items() >= {"source": "transformers", "total_steps": 10**6}.items()
    assert 0 < process["progress"]["step"] <= steps
    assert process["settings"].items() >= {"save_steps": 6, "num_workers": 0}.items()
    (saved,) = tmp_path.glob("timers.out/checkpoint-*/trainer_state.json")
    logged = [each for each in json.loads(saved.read_text())["log_history"] if "loss" in each][-1]
    assert values == LOADER | dict.fromkeys(("save_steps", "eval_steps", "logging_steps"), 6) | {
        "source": "transformers",
        "step": steps,
        "total_steps": 10**6,
        "epoch": pytest.approx(steps / 12_500),
        "loss": logged["loss"],
        "gradient_norm": logged["grad_norm"],
        "learning_rate": pytest.approx(5e-5 * (1 - steps / 10**6), rel=1e-9, abs=0),
        "batch_size": 4,
        "gradient_accumulation": 2,
        "gradient_scaler": False,
        "gradient_checkpointing": False,
    }


def test_a_loop_with_accelerate_is_divided_and_its_wrappers_are_seen_through(run, tmp_path):
    job, process = run("accelerate", seconds=7)
    values, _ = read_stopped(job, tmp_path / "timers")
    assert ("tokenizer", "data", marked_site("huggingface_job.py", "tokenize")) in ops(process)
    assert values == LOADER | {"source": "pytorch", "step": None, "learning_rate": 1e-3, "batch_size": 8}


def test_generate_is_forward_with_the_models_ops(run):
    assert ("linear", "forward", marked_site("huggingface_job.py", "generate")) in ops(run("generate", seconds=4)[1])

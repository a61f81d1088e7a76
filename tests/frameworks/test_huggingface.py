import pytest

from tests import needs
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
        return process

    return watched


@pytest.mark.parametrize("loop", ["trainer", "accelerate"])
def test_training_is_divided_and_data_leads_to_the_tokenizer(run, loop):
    assert ("tokenizer", "data", marked_site("huggingface_job.py", "tokenize")) in ops(run(loop, seconds=7))


def test_generate_is_forward_with_the_models_ops(run):
    assert ("linear", "forward", marked_site("huggingface_job.py", "generate")) in ops(run("generate", seconds=4))

import pytest

from tests.recordings import played, record


@pytest.fixture(scope="session")
def recording(tmp_path_factory):
    return record(tmp_path_factory.mktemp("exports") / "run", played(count=6))

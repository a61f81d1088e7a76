import pytest

from tests.standin.nccl_node import Node


@pytest.fixture
def node(programs, tmp_path):
    return Node(programs, tmp_path)

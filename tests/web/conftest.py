import pytest

from tests.web.browser import Browser


@pytest.fixture(scope="package")
def browser():
    with Browser() as opened:
        yield opened

import pytest

from tests.server.kserve.calls import connect


@pytest.fixture
def triton(server):
    with connect(server) as client:
        yield client

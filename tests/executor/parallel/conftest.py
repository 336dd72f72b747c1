from functools import cache

import pytest

from tests.executor.parallel.models import make_case


@pytest.fixture(scope="session")
def case_of(tmp_path_factory):
    return cache(lambda family: make_case(tmp_path_factory.mktemp(family), family))

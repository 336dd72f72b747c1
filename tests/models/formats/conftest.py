from functools import cache

import pytest


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    """Takes a key of `CASES`, and returns the plain model's folder and its `Quantised` copy."""
    from tests.models.formats.cases import CASES
    from tests.support.quantised import make_quantised
    from tests.support.tiny import make_model

    @cache
    def checkpoint_of(case):
        folder, (family, config, writer, *_) = tmp_path_factory.mktemp(case), CASES[case]
        model = make_model(folder / "model", family, **config)
        return model, make_quantised(folder, model, writer)

    return checkpoint_of

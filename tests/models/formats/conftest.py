from functools import cache

import pytest


@pytest.fixture(scope="package")
def checkpoint_of(tmp_path_factory, other_process):
    """Takes a key of `CASES`, and returns the plain model's folder and its `Quantised` copy."""
    from tests.models.formats.cases import CASES
    from tests.support.quantised import make_quantised
    from tests.support.tiny import make_model

    @cache
    def checkpoint_of(case):
        folder, (family, config, writer, *_) = tmp_path_factory.mktemp(case), CASES[case]
        model = make_model(folder / "model", family, **config)
        if case.startswith(("gptq", "awq")):
            return model, other_process.submit(make_quantised, folder, model, writer).result()
        return model, make_quantised(folder, model, writer)

    return checkpoint_of

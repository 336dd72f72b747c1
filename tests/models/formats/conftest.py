import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import pytest


@pytest.fixture(scope="package")
def checkpoint_of(tmp_path_factory):
    """Takes a key of `CASES`, and returns the plain model's folder and its `Quantised` copy."""
    from tests.models.formats.cases import CASES
    from tests.support.quantised import make_quantised
    from tests.support.tiny import make_model

    @cache
    def checkpoint_of(case):
        folder, (family, config, writer, *_) = tmp_path_factory.mktemp(case), CASES[case]
        model = make_model(folder / "model", family, **config)
        if case.startswith(("gptq", "awq")):  # Importing AutoRound patches transformers, which is every test's oracle.
            return model, other_process.submit(make_quantised, folder, model, writer).result()
        return model, make_quantised(folder, model, writer)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other_process:
        yield checkpoint_of

"""What the store's tests share."""

import shutil
from contextlib import closing

import pytest

from lora_cache import Engine
from lora_cache.store.store import Store
from tests.support.parity import TOLERANCE
from tests.support.serving import exactly
from tests.support.tiny import peft_greedy

PROMPT, TOKENS = [5, 80, 33, 190, 7], 3
ADAPTER_BYTES = 4 * 8 * (2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 96))  # float32, rank 8, one layer


def open_engine(model, folder, *, ram_for=8, **settings):
    sizes = {"device_cache": "8MiB", "host_cache": int(ram_for * ADAPTER_BYTES), "max_batch_tokens": 64}
    defaults = {"device": "cpu", "dtype": "float32", "kernels": "reference"} | sizes
    return Engine(model, adapter_store=folder, **defaults | settings)


def outputs_of(model, adapters):
    """PEFT's, with the tolerance of the parity tests."""
    greedy = [peft_greedy(model, adapter, PROMPT, TOKENS) for adapter in adapters]
    outputs = [(token_ids, pytest.approx(logprobs, abs=TOLERANCE)) for token_ids, logprobs in greedy]
    assert all(outputs.count(each) == 1 for each in greedy), "the adapters cannot be told apart"
    return outputs


def ask(engine, lora_task_id, **options):
    return engine.submit(PROMPT, lora_task_id=lora_task_id, sampling=exactly(TOKENS), **options)


def output(completion):
    return completion.token_ids, completion.logprobs


def answer(engine_or_client, lora_task_id, **options):
    return output(engine_or_client.generate(PROMPT, lora_task_id=lora_task_id, sampling=exactly(TOKENS), **options))


def served(engine):
    return {each.lora_task_id: (each.name, each.pinned_in or "", each.digest) for each in engine.list_adapters()}


def stored(folder):
    """As `served`, from the files. It opens the store, so give it one that no engine has."""
    with closing(Store(folder)) as store:
        assert not store.damaged, "a record is damaged"
        for record in store.records.values():
            store.files(record)
        return {key: (each.name, each.pinned_in, each.digests["float32"]) for key, each in store.records.items()}


def with_histories(engine):
    """As `served`, but each adapter has the digests of all its versions."""
    return {
        key: (name, pinned_in, tuple(each.digest for each in engine.adapter_history(key)))
        for key, (name, pinned_in, _) in served(engine).items()
    }


def stored_now(folder):
    copy = folder.with_name("copy")
    shutil.rmtree(copy, ignore_errors=True)
    return stored(shutil.copytree(folder, copy))


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def weights_folders(folder):
    return list((folder / "weights").iterdir())

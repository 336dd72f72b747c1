"""Ways in which multi-LoRA servers have failed their users, each through a real server and client."""

import shutil
import subprocess
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from lora_cache import (
    Bottleneck,
    DeadlineExceededError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    Tier,
)
from tests.support.serving import ENDLESS, assert_drains, exactly, left_clean, serving, wait_for_requests, wait_until
from tests.support.tiny import load_model, make_adapter, make_model, peft_greedy

RANK_BYTES = 2 * (128 + 96 + 96 + 128 + 3 * 160) * 4  # of an all-linear adapter of the tiny model, for each rank
SIZE = 8 * RANK_BYTES
BLOCK_BYTES = 16 * 512
LARGE_RANK, ROOM_TOKENS = 512, 6400


def prompt(seed, tokens=70):
    return torch.randint(3, 259, [tokens], generator=torch.Generator().manual_seed(seed)).tolist()


def assert_equals_peft(answer, model, adapter, prompt_ids):
    token_ids, logprobs = peft_greedy(model, adapter, prompt_ids, len(answer.token_ids))
    assert answer.token_ids == token_ids
    assert answer.logprobs == pytest.approx(logprobs, abs=1e-3)


def held_ids(client):
    return [adapter.lora_task_id for adapter in client.list_adapters()]


@pytest.fixture(scope="module")
def large_adapters(long_model, tmp_path_factory):
    folders = (tmp_path_factory.mktemp("large") for _ in range(2))
    return [make_adapter(each, long_model, seed, r=LARGE_RANK, lora_alpha=512) for seed, each in enumerate(folders)]


@pytest.fixture(scope="module")
def shared_room_for_one(long_model):
    kv_bytes = ROOM_TOKENS // 16 * BLOCK_BYTES
    assert kv_bytes < LARGE_RANK * RANK_BYTES
    with serving(long_model, device_cache=LARGE_RANK * RANK_BYTES + kv_bytes, max_model_len=ROOM_TOKENS) as server:
        yield server


@pytest.fixture
def room_for_one(shared_room_for_one, large_adapters):
    """A client of a server whose device tier holds task 0 or task 1, but not both."""
    for task_id, folder in enumerate(large_adapters):
        shared_room_for_one.client.upload_adapter(folder, lora_task_id=task_id)
    with left_clean(shared_room_for_one):
        yield shared_room_for_one.client


# Capacity


@pytest.mark.parametrize(("host_bytes", "capacity"), [(SIZE, 1), (3 * SIZE - 1, 2), (3 * SIZE, 3)])
def test_a_host_tier_holds_exactly_what_fits_however_much_kv_passes(long_model, adapter_folders, host_bytes, capacity):
    with serving(long_model, host_cache=host_bytes, device_cache=SIZE + 16 * BLOCK_BYTES) as server:
        client = server.client
        for task_id, folder in enumerate(adapter_folders):
            client.upload_adapter(folder, lora_task_id=task_id)
            for seed in range(4):
                client.generate(prompt(seed, 200), lora_task_id=task_id, sampling=exactly(2))
            assert held_ids(client) == list(range(task_id + 1))[-capacity:]
        stats = client.stats()
        assert stats.device.kv_blocks.evictions * BLOCK_BYTES > host_bytes
        assert (stats.host.capacity_bytes, stats.host.adapter_bytes) == (host_bytes, capacity * SIZE)
        assert (0, Tier.HOST) in [(each.lora_task_id, each.tier) for each in stats.adapter_evictions]
        with pytest.raises(NotFoundError, match=r"evicted.* ago"):
            client.generate("Hello", lora_task_id=0)

        for task_id in held_ids(client):
            client.pin_adapter(task_id, Tier.HOST)
        with pytest.raises(ResourceExhaustedError, match="unpin an adapter"):
            client.upload_adapter(adapter_folders[0], lora_task_id=9)
        assert len(held_ids(client)) == capacity


# Stale KV


def test_kv_is_shared_only_under_the_same_weights_and_salt(client, long_model, adapter_folders):
    ids = prompt(1)
    first = client.upload_adapter(adapter_folders[0], lora_task_id=0, name="first")
    client.upload_adapter(adapter_folders[1], lora_task_id=1)

    def cached_tokens(folder, **options):
        answer = client.generate(ids, sampling=exactly(4), **options)
        assert_equals_peft(answer, long_model, folder, ids)
        return answer.usage.cached_prompt_tokens

    assert cached_tokens(adapter_folders[0], lora_task_id=0) == 0
    assert cached_tokens(adapter_folders[0], lora_task_id=0) == 64
    assert cached_tokens(adapter_folders[1], lora_task_id=1) == 0
    assert cached_tokens(None) == 0
    for salt in ("first", "0", first.digest):
        assert cached_tokens(None, cache_salt=salt) == 0
    client.upload_adapter(adapter_folders[2], lora_task_id=0, replace=True)
    assert cached_tokens(adapter_folders[2], lora_task_id=0) == 0


# Wrong weights


def test_uploads_evictions_replacement_and_deletion_change_no_running_request(long_model, adapter_folders):
    with serving(long_model, host_cache=4 * SIZE) as server:
        client, running = server.client, []
        for task_id in (0, 1):
            client.upload_adapter(adapter_folders[task_id], lora_task_id=task_id)
            running.append(server.engine.submit(prompt(2), lora_task_id=task_id, sampling=exactly(10**9)))
        wait_for_requests(client, running=2)
        client.upload_adapter(adapter_folders[2], lora_task_id=0, replace=True)
        client.delete_adapter(1)
        for task_id in range(2, 8):
            client.upload_adapter(adapter_folders[2 + task_id % 2], lora_task_id=task_id)
            client.generate("Hello", lora_task_id=task_id, sampling=exactly(2))
        assert client.stats().running_requests == 2
        assert client.stats().host.adapters.evictions >= 4
        answers = [next(iter(generation)) for generation in running]  # all that they have made so far
    for answer, folder in zip(answers, adapter_folders, strict=False):
        oracle = PeftModel.from_pretrained(load_model(long_model), str(folder))
        logits = oracle(input_ids=torch.tensor([prompt(2) + answer.token_ids[:-1]])).logits[0, len(prompt(2)) - 1 :]
        assert answer.logprobs == pytest.approx(logits.log_softmax(-1).max(-1).values.tolist(), abs=1e-3)


def test_nothing_of_an_evicted_adapter_remains(room_for_one, long_model, tmp_path):
    smaller = make_adapter(tmp_path, long_model, r=500, lora_alpha=500, exclude_modules=["k_proj"])
    room_for_one.upload_adapter(smaller, lora_task_id=2)
    room_for_one.generate(prompt(3), lora_task_id=0, sampling=exactly(4))
    answer = room_for_one.generate(prompt(3), lora_task_id=2, sampling=exactly(8))
    assert room_for_one.get_adapter(0).tiers == (Tier.HOST,)
    assert_equals_peft(answer, long_model, smaller, prompt(3))


def test_odd_ranks_and_rslora_share_a_batch(client, long_model, tmp_path):
    configs = [{"r": 1, "lora_alpha": 2}, {"r": 7}, {"r": 32, "use_rslora": True}, {"r": 200, "lora_alpha": 200}]
    folders = [make_adapter(tmp_path / str(seed), long_model, seed, **config) for seed, config in enumerate(configs)]
    ids = [client.upload_adapter(folder).lora_task_id for folder in folders]
    company = [client.submit("Hello", lora_task_id=task_id, sampling=ENDLESS) for task_id in ids]
    wait_for_requests(client, running=len(ids))
    generations = [client.submit(prompt(4), lora_task_id=task_id, sampling=exactly(8)) for task_id in ids]
    answers = [generation.result() for generation in generations]
    for generation in company:
        generation.cancel()
    for answer, folder in zip(answers, folders, strict=True):
        assert_equals_peft(answer, long_model, folder, prompt(4))


def test_a_float16_adapter_serves_on_a_bfloat16_model(tmp_path):
    model = make_model(tmp_path / "model", dtype="bfloat16")
    weights = make_adapter(tmp_path / "adapter", model) / "adapter_model.safetensors"
    save_file({name: tensor.bfloat16().half() for name, tensor in load_file(weights).items()}, weights)
    with serving(model) as server:
        adapter = server.client.upload_adapter(weights.parent)
        answer = server.client.generate(prompt(5), lora_task_id=adapter.lora_task_id, sampling=exactly(4))
    token_ids, logprobs = peft_greedy(model, weights.parent, prompt(5), 4)
    assert (answer.token_ids, adapter.size_bytes) == (token_ids, SIZE // 2)
    assert answer.logprobs == pytest.approx(logprobs, abs=0.03)  # the KV is kept in bfloat16
    assert token_ids != peft_greedy(model, None, prompt(5), 4)[0]


# Leaks


def test_cancelling_in_any_state_frees_everything(long_model, adapter_folders):
    with serving(long_model, max_batch_size=3, max_batch_tokens=4) as server:
        client = server.client
        client.upload_adapter(adapter_folders[0], lora_task_id=0)

        prefilling = client.submit(prompt(6, 90_000), lora_task_id=0, sampling=ENDLESS)
        wait_for_requests(client, running=1)
        prefilling.cancel()
        assert_drains(client)

        samples = [client.submit(prompt(6, 40), lora_task_id=0, sampling=ENDLESS) for _ in range(3)]
        streams = [iter(sample) for sample in samples]
        assert all(next(stream).token_ids for stream in streams)
        waiting = client.submit("Hello", lora_task_id=0)
        wait_for_requests(client, running=3, waiting=1)
        waiting.cancel()
        wait_for_requests(client, running=3)
        for sample in samples:
            sample.cancel()
        assert_drains(client)


@pytest.mark.parametrize("tokens", [10, 30_000])
def test_a_deadline_at_any_moment_of_tokenising_or_loading_frees_everything(client, adapter_folders, tokens):
    for step in range(20):
        client.upload_adapter(adapter_folders[step % 4], lora_task_id=0, replace=True)  # so that it must load
        with pytest.raises(DeadlineExceededError):
            client.generate("a" * tokens, lora_task_id=0, sampling=ENDLESS, timeout=step * 0.0005)
    assert_drains(client)


def test_a_client_that_dies_frees_everything(server):
    code = "import sys, lora_cache as l; l.Client(sys.argv[1]).generate('a', sampling=l.Sampling(min_tokens=90_000))"
    with subprocess.Popen([sys.executable, "-c", code, server.address]) as process:
        try:
            wait_for_requests(server.client, running=1)
        finally:
            process.kill()
    assert_drains(server.client)


# Hangs


def test_an_endless_run_of_one_adapter_does_not_starve_another(room_for_one):
    def submit_first():
        return room_for_one.submit("Hello", lora_task_id=0, sampling=exactly(40))

    overlapping = deque(submit_first() for _ in range(8))
    wait_until(lambda: Tier.DEVICE in room_for_one.get_adapter(0).tiers)
    with ThreadPoolExecutor() as threads:
        other = threads.submit(room_for_one.generate, "Hello", lora_task_id=1, sampling=exactly(2))
        for _ in range(500):
            if other.done():
                break
            overlapping.append(submit_first())
            overlapping.popleft().result()
        assert other.done()
    assert len(other.result().token_ids) == 2
    assert all(len(generation.result().token_ids) == 40 for generation in overlapping)


def test_a_request_that_waits_for_its_adapter_does_not_hold_up_the_base_model(room_for_one):
    holder = room_for_one.submit("Hello", lora_task_id=0, sampling=ENDLESS)
    wait_for_requests(room_for_one, running=1)
    blocked = room_for_one.submit("Hello", lora_task_id=1, sampling=exactly(2))
    wait_for_requests(room_for_one, running=1, waiting=1)
    assert len(room_for_one.generate("Hello", sampling=exactly(2)).token_ids) == 2
    assert room_for_one.stats().waiting_requests == 1
    holder.cancel()
    assert blocked.result().usage.adapter_found_in == Tier.HOST


def test_a_waiting_adapter_runs_after_another_is_preempted(long_model, tmp_path):
    folders = [make_adapter(tmp_path / str(seed), long_model, seed, r=128, lora_alpha=128) for seed in range(2)]
    with serving(long_model, device_cache=128 * RANK_BYTES + 64 * BLOCK_BYTES, max_model_len=1024) as server:
        client = server.client
        for task_id, folder in enumerate(folders):
            client.upload_adapter(folder, lora_task_id=task_id)
        growing = [client.submit(prompt(seed), lora_task_id=0, sampling=exactly(600)) for seed in range(3)]
        other = client.submit(prompt(7), lora_task_id=1, sampling=exactly(4))
        assert [len(generation.result().token_ids) for generation in growing] == [600] * 3
        assert_equals_peft(other.result(), long_model, folders[1], prompt(7))
        assert client.stats().preemptions > 0
        assert_drains(client)


def test_a_prompt_that_can_never_fit_is_refused_with_both_figures(long_model):
    with serving(long_model, device_cache=49 * BLOCK_BYTES) as server, pytest.raises(InvalidArgumentError) as caught:
        server.client.generate(prompt(8, 63 * 16))
    assert caught.match(r"1,008 tokens.* 784")


# Crashes


def test_one_unusable_adapter_costs_the_others_nothing(long_model, adapter_folders, tmp_path):
    broken = shutil.copytree(adapter_folders[1], tmp_path / "broken") / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(broken).items()}
    tensors[max(tensors)][-1, -1] = float("nan")
    save_file(tensors, broken)
    with serving(long_model, host_cache=SIZE) as server:
        good = server.client.upload_adapter(adapter_folders[0], lora_task_id=0)
        for options in ({"lora_task_id": 1}, {"lora_task_id": 0, "replace": True}):
            with pytest.raises(InvalidArgumentError, match="NaN"):
                server.client.upload_adapter(broken.parent, **options)
        assert server.client.list_adapters() == [good]
        answer = server.client.generate(prompt(9), lora_task_id=0, sampling=exactly(4))
    assert_equals_peft(answer, long_model, adapter_folders[0], prompt(9))


# Confusion


def test_stats_say_that_one_request_is_low_concurrency(long_model):
    with serving(long_model) as server:
        deltas, tokens = server.client.stream("Hello " * 20, sampling=ENDLESS), 0
        while tokens < 200:
            tokens += len(next(deltas).token_ids)
        stats = server.client.stats()
    assert stats.bottleneck == Bottleneck.LOW_CONCURRENCY
    assert "cache would not help" in stats.advice

"""The embedded engine, on a tiny model."""

import asyncio
import gc
import os
import shutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

from lora_cache import (
    Bottleneck,
    DeadlineExceededError,
    Engine,
    FinishReason,
    InvalidArgumentError,
    LoraCacheError,
    NotFoundError,
    RequestCancelledError,
    Sampling,
    UnavailableError,
)
from lora_cache.adapters.prepare import PreparedAdapter
from lora_cache.engine.loop import Loop
from lora_cache.executor.local import LocalExecutor
from tests.support.tiny import EOS, VOCABULARY, peft_greedy

SMALL = {"device_cache": "64MiB", "host_cache": "8MiB"}
ENDLESS = Sampling(max_tokens=90_000, ignore_eos=True)
PROMPT = list(range(40, 75))


def exactly(tokens, **settings):
    return Sampling(max_tokens=tokens, ignore_eos=True, **settings)


@pytest.fixture(scope="module")
def engine(long_model, adapter_folders):
    with Engine(long_model, **SMALL) as engine:
        for task_id, folder in enumerate(adapter_folders):
            engine.upload_adapter(folder, lora_task_id=task_id)
        yield engine
        assert engine.stats().device.pinned_bytes == engine.stats().host.pinned_bytes == 0


def test_chat_text_and_ids_agree_with_transformers(engine, long_model, adapter_folders):
    tokenizer, chat = AutoTokenizer.from_pretrained(long_model), [{"role": "user", "content": "héllo"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    expected, _ = peft_greedy(long_model, adapter_folders[0], ids, 20)
    for prompt in (chat, ids, np.array(ids), tokenizer.decode(ids)):
        answer = engine.generate(prompt, lora_task_id=0, sampling=exactly(20))
        assert (answer.token_ids, answer.usage.prompt_tokens) == (expected, len(ids))
        assert answer.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_a_stream_adds_up_to_the_whole_answer(engine):
    sampling = exactly(50, logprobs=True, top_logprobs=2)
    whole, deltas = engine.generate(PROMPT, sampling=sampling), list(engine.stream(PROMPT, sampling=sampling))
    assert "".join(delta.text for delta in deltas) == whole.text
    assert [logprob for delta in deltas for logprob in delta.logprobs] == whole.logprobs
    assert len(whole.logprobs) == len(whole.top_logprobs) == whole.usage.output_tokens == 50
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [FinishReason.LENGTH]


def test_async_readers(engine):
    async def read():
        whole = await engine.submit(PROMPT, sampling=exactly(9)).result_async()
        return whole, [delta async for delta in engine.submit(PROMPT, sampling=exactly(9))]

    whole, deltas = asyncio.run(read())
    assert [token for delta in deltas for token in delta.token_ids] == whole.token_ids


def test_a_seed_gives_the_same_answer_in_any_company(engine):
    def start(seed):
        return engine.submit(PROMPT, lora_task_id=seed % 4, sampling=exactly(30, temperature=1, top_p=0.9, seed=seed))

    alone = [start(seed).result().token_ids for seed in range(8)]
    assert [each.result().token_ids for each in [start(seed) for seed in range(8)]] == alone
    assert len(set(map(tuple, alone))) == 8


def test_stops(engine):
    letters = dict.fromkeys(range(67, 93), 100)
    free = engine.generate(PROMPT, sampling=exactly(40, logit_bias=letters, temperature=1, seed=1))

    def answer(**settings):
        return engine.generate(PROMPT, sampling=exactly(40, logit_bias=letters, temperature=1, seed=1, **settings))

    stop = free.text[20:24]
    assert (answer(stop=stop).text, answer(stop=stop).finish_reason) == (free.text[:20], FinishReason.STOP)
    assert answer(stop=stop, min_tokens=25).text == free.text
    assert answer(stop=free.text[-2:] + "!").text == free.text
    first = free.token_ids.index(free.token_ids[10])
    stopped = answer(stop_token_ids=[free.token_ids[10]])
    assert (stopped.token_ids, stopped.text) == (free.token_ids[: first + 1], free.text[:first])


def test_end_of_sequence_waits_for_min_tokens(engine):
    def answer(**settings):
        return engine.generate(PROMPT, sampling=Sampling(logit_bias={EOS: 100}, **settings))

    assert (answer().token_ids, answer().finish_reason) == ([EOS], FinishReason.STOP)
    assert answer(min_tokens=3).token_ids.index(EOS) == 3
    assert answer(ignore_eos=True).token_ids == [EOS] * 256


def test_an_answer_ends_at_the_model_length(long_model):
    with Engine(long_model, max_model_len=40, **SMALL) as engine:
        answer = engine.generate(PROMPT, sampling=ENDLESS)
        assert (answer.usage.output_tokens, answer.finish_reason) == (5, FinishReason.LENGTH)
        with pytest.raises(InvalidArgumentError, match=r"has 40 tokens.*40 together"):
            engine.generate([5] * 40)


@pytest.mark.parametrize(
    "prompt, options, cause",
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (None, {}, "not NoneType"),
        (b"text", {}, "not bytes"),
        ([VOCABULARY], {}, f"0 to {VOCABULARY - 1}"),
        ([-1], {}, "not -1"),
        (["a", "b"], {}, "token id"),
        ("\ud800", {}, "surrogate"),
        ([{"role": "user"}], {}, "content"),
        ([{"role": "user", "content": None}], {}, "content must be text"),
        ("a", {"lora_task_id": -1}, "lora_task_id"),
        ("a", {"lora_task_id": "0"}, "lora_task_id"),
        ("a", {"sampling": Sampling(temperature=float("nan"))}, "temperature"),
        ("a", {"timeout": "3"}, "timeout"),
        ("a", {"timeout": float("nan")}, "timeout"),
        ("a", {"sampling": {"max_tokens": 1}}, "must be a Sampling"),
        ("a", {"sampling": Sampling(temperature=10**400)}, "temperature"),
        ("a", {"sampling": Sampling(top_p=1.5)}, "top_p"),
        ("a", {"sampling": Sampling(min_p=1.5)}, "min_p"),
        ("a", {"sampling": Sampling(allowed_token_ids=[VOCABULARY])}, "allowed_token_ids"),
        ("a", {"sampling": Sampling(allowed_token_ids=[EOS], min_tokens=1)}, "every token in allowed_token_ids"),
        ("a", {"sampling": Sampling(repetition_penalty=1e-40)}, "repetition_penalty"),
        ("a", {"sampling": Sampling(max_tokens=2, min_tokens=3)}, "min_tokens"),
        ("a", {"sampling": Sampling(max_tokens=2.5)}, "max_tokens"),
        ("a", {"sampling": Sampling(stop=[""])}, "stop string"),
        ("a", {"sampling": Sampling(stop_token_ids=[VOCABULARY])}, "stop_token_ids"),
        ("a", {"sampling": Sampling(stop_token_ids=range(VOCABULARY), min_tokens=1)}, "every token"),
        ("a", {"sampling": Sampling(logit_bias={1: 1e9})}, "logit_bias"),
    ],
)
def test_bad_requests_name_their_cause(engine, prompt, options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        engine.generate(prompt, **options)


def test_every_way_of_giving_up_frees_the_request(engine):
    cancelled = engine.submit(PROMPT, lora_task_id=1, sampling=ENDLESS)
    cancelled.cancel()
    with pytest.raises(RequestCancelledError):
        cancelled.result()
    with pytest.raises(DeadlineExceededError):
        engine.generate(PROMPT, lora_task_id=1, sampling=ENDLESS, timeout=0.05)
    for _ in engine.stream(PROMPT, lora_task_id=1, sampling=ENDLESS):
        break
    stats = engine.stats()
    assert (stats.running_requests, stats.waiting_requests, stats.device.pinned_bytes) == (0, 0, 0)


def test_an_adapter_that_overflows_fails_its_own_requests(engine, adapter_folders):
    tensors = load_file(adapter_folders[0] / "adapter_model.safetensors")
    huge = ({"peft_type": "LORA", "r": 8}, {name: tensor * 1e30 for name, tensor in tensors.items()})
    task_id = engine.upload_adapter(huge).lora_task_id
    expected = engine.generate(PROMPT, lora_task_id=1, sampling=exactly(30)).token_ids
    good, bad = (engine.submit(PROMPT, lora_task_id=each, sampling=exactly(30)) for each in (1, task_id))
    with pytest.raises(InvalidArgumentError, match=f"task {task_id} gave logits that are not finite"):
        bad.result()
    assert good.result().token_ids == expected


def test_requests_wait_for_weights_that_are_being_replaced(long_model, adapter_folders, engine, monkeypatch):
    writing, proceed, write_to = threading.Event(), threading.Event(), PreparedAdapter.write_to

    def slow_write(self, extents):
        writing.set()
        proceed.wait()
        write_to(self, extents)

    size = engine.get_adapter(0).size_bytes
    with Engine(long_model, device_cache="8MiB", host_cache=size) as tight, ThreadPoolExecutor() as threads:
        tight.upload_adapter(adapter_folders[0], lora_task_id=7)
        monkeypatch.setattr(PreparedAdapter, "write_to", slow_write)
        upload = threads.submit(tight.upload_adapter, adapter_folders[1], lora_task_id=7, replace=True)
        writing.wait()
        held, dropped = (tight.submit(PROMPT, lora_task_id=7, sampling=exactly(9)) for _ in range(2))
        dropped.cancel()
        tight.generate(PROMPT, sampling=exactly(2))  # others are not held up
        proceed.set()
        answer = held.result()
        assert answer.adapter_digest == upload.result().digest
    assert answer.token_ids == engine.generate(PROMPT, lora_task_id=1, sampling=exactly(9)).token_ids


def test_closing_answers_every_caller_and_frees_the_memory(long_model):
    engine = Engine(long_model, **SMALL)
    running, arena = engine.submit(PROMPT, sampling=ENDLESS), weakref.ref(engine._loop._executor.tiers.device)
    engine.close()
    for call in (running.result, engine.stats, lambda: engine.generate("a")):
        with pytest.raises(UnavailableError, match="closed"):
            call()
    gc.collect()
    assert arena() is None


def test_a_fault_in_a_step_reaches_every_caller(long_model, monkeypatch):
    with Engine(long_model, **SMALL) as engine:
        running = engine.submit(PROMPT, sampling=ENDLESS)
        monkeypatch.setattr(LocalExecutor, "launch", lambda *_: 1 / 0)
        for call in (running.result, engine.stats, lambda: engine.generate("a")):
            with pytest.raises(LoraCacheError, match="ZeroDivisionError"):
                call()


def test_another_model_is_not_found(engine):
    with pytest.raises(NotFoundError, match="'other' is not served"):
        engine.generate("a", model="other")


def test_numpy_numbers_and_none_mean_what_plain_ones_do(engine):
    plain = exactly(100, top_k=5, temperature=1.0, seed=3, logit_bias={5: 1.0, 6: 1.0})
    odd = exactly(
        np.int16(100), top_k=np.uint32(5), temperature=np.float16(1), seed=np.uint8(3), stop=None,
        logit_bias={np.uint64(5): 1, 6: np.float64(1)},
    )  # fmt: skip
    assert engine.generate(PROMPT, sampling=odd).token_ids == engine.generate(PROMPT, sampling=plain).token_ids
    with pytest.raises(InvalidArgumentError, match="stop_token_ids must be"):
        Sampling(stop_token_ids=5)


@pytest.mark.parametrize("stored", [False, True])
def test_ctrl_c_never_leaves_half_a_change(long_model, adapter_folders, monkeypatch, tmp_path, stored):
    call = Loop.call

    def interrupted(loop, function):
        result = call(loop, function)
        signal.raise_signal(signal.SIGINT)
        return result

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with Engine(long_model, adapter_store=tmp_path if stored else None, **SMALL) as engine:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Loop, "call", interrupted)
            engine.upload_adapter(adapter_folders[0], lora_task_id=1)
        assert engine.generate(PROMPT, lora_task_id=1, sampling=exactly(1), timeout=60).adapter_digest
        assert engine.stats().host.pinned_bytes == 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_forked_engine_refuses_instead_of_hanging(engine, monkeypatch):
    monkeypatch.setattr(os, "getpid", os.getppid)
    with pytest.raises(UnavailableError, match="fork"):
        engine.generate("a")


def test_a_busy_cpu_is_not_called_short_of_requests(long_model):
    with Engine(long_model, device="cpu", **SMALL) as engine:
        for generation in [engine.submit([9], sampling=exactly(400)) for _ in range(40)]:
            generation.result()
        assert engine.stats().bottleneck is Bottleneck.COMPUTE


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_model_whose_files_have_byte_order_marks(engine, long_model, tmp_path, encoding):
    folder, chat = shutil.copytree(long_model, tmp_path / "model"), [{"role": "user", "content": "é"}]
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        path.write_text(path.read_text("utf-8"), encoding)
    with Engine(folder, **SMALL) as marked:
        assert (
            marked.generate(chat, sampling=exactly(9)).token_ids == engine.generate(chat, sampling=exactly(9)).token_ids
        )

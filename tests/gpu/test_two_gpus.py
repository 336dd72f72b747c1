"""Tensor parallelism on NCCL, with the collectives inside CUDA graphs."""

import psutil
import pytest
import torch

from lora_cache import LoraCacheError, Sampling
from tests.executor.parallel.models import Case, make_case
from tests.support.parity import PROMPT, small_engine
from tests.support.tiny import make_adapter, make_model, on_experts

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def test_two_gpus_equal_peft_and_stay_on_loopback(tmp_path):
    cases = [make_case(tmp_path / family, family) for family in ("llama", "gemma2", "gpt2", "olmo2")]
    models = [case.model for case in cases]
    # The device tier holds only some of the adapters, so copies run beside the steps on both GPUs.
    with small_engine(models, "triton", tensor_parallel=2, device_cache="192KiB", max_model_len=64) as engine:
        for case in cases:
            case.assert_equal_to_peft(engine)
        (worker,) = psutil.Process().children()
        listening = [each for each in worker.net_connections() if each.status == psutil.CONN_LISTEN]
        assert {each.laddr.ip for each in listening} <= {"127.0.0.1", "::1"}
    assert not worker.is_running()


def test_a_mixture_of_experts_on_two_gpus_equals_peft(tmp_path):
    model = make_model(tmp_path / "model", "qwen3_moe")
    case = Case(model, [make_adapter(tmp_path / "adapter", model, r=3, **on_experts("qwen3_moe"))])
    with small_engine(model, "triton", tensor_parallel=2) as engine:
        case.assert_equal_to_peft(engine)


def test_a_dead_rank_ends_the_step_that_waits_for_it(long_model):
    with small_engine(long_model, "triton", tensor_parallel=2) as engine:
        (worker,) = psutil.Process().children()
        answer = engine.stream(PROMPT, sampling=Sampling(max_tokens=10**9, ignore_eos=True))
        next(answer)
        worker.kill()
        with pytest.raises(LoraCacheError, match="rank 1"):
            list(answer)

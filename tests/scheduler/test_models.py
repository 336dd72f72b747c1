"""Several base models in one pool: who gets the bytes, the places and the time."""

import pytest

from lora_cache.errors import AlreadyExistsError, InvalidArgumentError, ResourceExhaustedError
from tests.support.simulator.rig import BLOCK, Rig

SMALL, LARGE = BLOCK, 48


def two_models(device_bytes=64 * BLOCK, **options):
    return Rig(device_bytes, block_bytes=(SMALL, LARGE), **options)


def test_an_idle_model_gives_the_whole_tier_to_a_busy_one_and_takes_it_back():
    rig = two_models(12 * SMALL)  # which is 8 large blocks
    rig.upload(1, [20, 20], model=0)
    rig.generate([1] * 100, 1)
    first, _ = rig.stats().models
    assert (first.device_adapter_bytes, first.device_kv_bytes) == (40, 6 * SMALL)

    rig.generate([2] * 8 * 16, model=1)
    first, second = rig.stats().models
    assert (first.device_adapter_bytes, first.device_kv_bytes, second.device_kv_bytes) == (0, 0, 8 * LARGE)
    assert (first.host_adapter_bytes, first.host_kv_bytes) == (40, 6 * SMALL)

    assert rig.generate([1] * 100, 1).num_cached_prompt_tokens == 96
    rig.generate([3] * 12 * 16, model=0)
    assert [model.device_kv_bytes for model in rig.stats().models] == [12 * SMALL, 0]


def test_models_share_no_kv_even_with_blocks_of_one_size():
    rig = Rig(block_bytes=(BLOCK, BLOCK))
    assert [rig.generate([1] * 40, model=model).num_cached_prompt_tokens for model in (0, 1, 1)] == [0, 0, 32]


def test_busy_models_get_equal_time_whatever_a_step_costs():
    rig = two_models()
    rig.step_seconds = [0.05, 0.01]
    for model in (0, 0, 0, 0, 1):
        rig.submit([1], max_tokens=200, model=model)
    turns = [rig.step().model.index for _ in range(60)]
    assert (turns.count(0), turns.count(1)) == (10, 50)
    assert [model.step_seconds for model in rig.stats().models] == pytest.approx([0.5, 0.5])


def test_a_model_saves_up_no_time_while_it_is_idle():
    rig = two_models()
    rig.submit([1], max_tokens=200, model=0)
    for _ in range(50):
        rig.step()
    rig.submit([1], max_tokens=200, model=1)
    assert [rig.step().model.index for _ in range(20)].count(0) in (9, 10)


@pytest.mark.parametrize("limit", [{"max_batch_size": 2}, {"device_bytes": 2 * LARGE}], ids=["batch", "bytes"])
def test_one_models_flood_neither_refuses_nor_holds_up_another(limit):
    rig = two_models(max_waiting=40, **limit)
    flood = [rig.submit([1, 2, 3], max_tokens=10, model=1) for _ in range(40)]
    with pytest.raises(ResourceExhaustedError, match="the queue is full"):
        rig.submit([1], model=1)
    rig.step()
    other = rig.submit([1], max_tokens=5, model=0)
    assert [(model.running_requests, model.waiting_requests) for model in rig.stats().models] == [(0, 1), (2, 38)]
    while not other.ended:
        rig.step()
    assert sum(client.ended for client in flood) <= 2


def test_a_task_id_belongs_to_one_model_until_it_is_deleted():
    rig = two_models()
    assert rig.upload(7, model=1).model == "model 1"
    for replace in (False, True):
        with pytest.raises(AlreadyExistsError, match="belongs to the model 'model 1', not 'model 0'"):
            rig.upload(7, model=0, replace=replace)
    with pytest.raises(InvalidArgumentError, match="belongs to the model 'model 1', not 'model 0'"):
        rig.submit([1], 7, model=0)
    with pytest.raises(InvalidArgumentError, match="names the base model"):
        rig.upload(8, name="model 1")
    rig.delete(7)
    assert rig.upload(7, model=0).model == "model 0"


def test_a_prompt_is_measured_in_its_own_models_blocks():
    rig = two_models(3 * SMALL)
    rig.generate([1] * 48, model=0)
    with pytest.raises(InvalidArgumentError, match="needs 3 KV blocks, but the device tier holds 2"):
        rig.submit([1] * 48, model=1)

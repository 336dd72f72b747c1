"""What a worker does: the same copies and steps as rank 0, at the same offsets, on its own shard."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch

from kv.transfers import Copy
from lora_cache.device import on_device
from lora_cache.executor.local import Executor
from lora_cache.executor.parallel.group import Group, group_for
from lora_cache.kernels.collectives import AllReduce
from lora_cache.memory_plan import MemoryPlan
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.sharding import shard_spec
from lora_cache.step.batch import Batch


class Order(Enum):
    TRANSFER = auto()  # the transfers, and a number for each copy
    REPORT = auto()  # answered with the number of each copy that has ended since
    STEP = auto()  # the model's index and the batch


def follow(
    rank: int,
    connection: "Connection[Any, Any]",
    host_file: int,
    folder: Path,
    checkpoints: Sequence[Checkpoint],
    memory: MemoryPlan,
) -> NoReturn:
    memory = _plan_of_rank(rank, checkpoints, memory)
    group = group_for(rank, memory.tensor_parallel, memory.device)

    def connect() -> AllReduce:
        connection.send("loaded")
        connection.recv()  # so have all the others, however long they took
        group.connect(folder)
        return group.all_reduce

    executor = Executor(checkpoints, memory, host_file=host_file, connect=connect)
    connection.send("ready")
    numbers: dict[Copy, int] = {}
    with on_device(memory.device):
        while True:
            match connection.recv():
                case Order.TRANSFER, transfers, copy_numbers:
                    numbers |= dict(zip(transfers.copies, copy_numbers, strict=True))
                    executor.tiers.start(transfers)
                case (Order.REPORT,):
                    ended = executor.tiers.finished_copies()
                    connection.send([numbers.pop(copy) for copy in ended])
                case Order.STEP, model_index, batch:
                    run_step(executor, group, model_index, batch)


def run_step(executor: Executor, group: Group, model_index: int, batch: Batch) -> torch.Tensor:
    """On rank 0, gives the logits of the whole vocabulary."""
    kernels = executor.kernels[model_index]
    assert kernels.spec.shard is not None
    return group.gather_logits(kernels.run(batch), kernels.spec.shard)


def _plan_of_rank(rank: int, checkpoints: Sequence[Checkpoint], memory: MemoryPlan) -> MemoryPlan:
    models = []
    for checkpoint, model in zip(checkpoints, memory.models, strict=True):
        shard = shard_spec(checkpoint.spec, memory.tensor_parallel, rank)
        models.append(replace(model, spec=replace(shard, alignment_limit=model.spec.alignment_limit)))
    return replace(memory, device=memory.devices[rank], models=tuple(models))

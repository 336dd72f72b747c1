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
from lora_cache.executor.local import LocalExecutor
from lora_cache.executor.parallel.group import Group, group_for
from lora_cache.kernels.collectives import AllReduce
from lora_cache.memory_plan import MemoryPlan
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.sharding import shard_spec
from lora_cache.step.batch import Batch


class Command(Enum):
    """The first part of a message from rank 0. Each comment says what follows it."""

    TRANSFER = auto()  # the transfers, and a number for each copy
    REPORT = auto()  # nothing; it is answered with the number of each copy that has ended since
    STEP = auto()  # the model's index, the batch, and how many tokens of the last step it takes, or None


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

    executor = LocalExecutor(checkpoints, memory, host_file=host_file, connect=connect)
    connection.send("ready")
    numbers: dict[Copy, int] = {}
    with on_device(memory.device):
        while True:
            match connection.recv():
                case Command.TRANSFER, transfers, copy_numbers:
                    numbers |= dict(zip(transfers.copies, copy_numbers, strict=True))
                    executor.tiers.start(transfers)
                case (Command.REPORT,):
                    ended = executor.tiers.finished_copies()
                    connection.send([numbers.pop(copy) for copy in ended])
                case Command.STEP, model_index, batch, count:
                    zeros = None if count is None else torch.zeros(count, device=memory.device)
                    run_step(executor, group, model_index, batch, zeros)


def run_step(
    executor: LocalExecutor, group: Group, model_index: int, batch: Batch, last_tokens: torch.Tensor | None
) -> torch.Tensor:
    """Runs one rank's part of a step. On rank 0 it gives the logits of the whole vocabulary.

    Only rank 0 samples. The others pass zeros for the last step's tokens, and a sum over the ranks fills them in.
    """
    if last_tokens is not None:
        column = last_tokens.float()[:, None]  # float32 holds every token id exactly
        group.all_reduce(column)
        last_tokens = column.long().flatten()
    kernels = executor.kernels[model_index]
    shard = kernels.spec.shard
    assert shard is not None
    logits = group.gather_logits(kernels.run(batch, last_tokens), shard)
    return logits if shard.rank else kernels.with_saved_heads(logits, batch)


def _plan_of_rank(rank: int, checkpoints: Sequence[Checkpoint], memory: MemoryPlan) -> MemoryPlan:
    models = []
    for checkpoint, model in zip(checkpoints, memory.models, strict=True):
        shard = shard_spec(checkpoint.spec, memory.tensor_parallel, rank)
        shard = replace(shard, activations=model.spec.activations, int8_kv=model.spec.int8_kv)
        models.append(replace(model, spec=replace(shard, alignment_limit=model.spec.alignment_limit)))
    return replace(memory, device=memory.devices[rank], models=tuple(models))

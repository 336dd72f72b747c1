"""Chooses the executor for a memory plan."""

from collections.abc import Sequence

from lora_cache.executor.interface import Executor
from lora_cache.executor.local import LocalExecutor
from lora_cache.memory_plan import MemoryPlan
from lora_cache.models.checkpoint import Checkpoint


def start_executor(checkpoints: Sequence[Checkpoint], memory: MemoryPlan) -> Executor:
    if memory.tensor_parallel == 1:
        return LocalExecutor(checkpoints, memory)
    from lora_cache.executor.parallel.leader import Leader

    return Leader(checkpoints, memory)

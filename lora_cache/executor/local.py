"""The part of the engine that touches real memory: the weights, the tiers and the kernels."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from lora_cache.device import explain_out_of_memory, on_device
from lora_cache.errors import LoraCacheError
from lora_cache.executor.decoder import Decoder
from lora_cache.executor.tiers import RamTiers, Tiers
from lora_cache.kernels.backends import backend_class
from lora_cache.kernels.collectives import AllReduce
from lora_cache.kernels.interface import Kernels
from lora_cache.memory_plan import MemoryPlan
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.sampling.host import sample_on_host
from lora_cache.sampling.state import SamplingState
from lora_cache.step.batch import Batch
from lora_cache.step.result import Choice


class Executor:
    """One device. For a rank, `connect` is called after the weights have loaded and before the first collective."""

    def __init__(
        self,
        checkpoints: Sequence[Checkpoint],
        memory: MemoryPlan,
        *,
        host_file: int | None = None,
        connect: Callable[[], AllReduce] | None = None,
    ) -> None:
        self._device = device = memory.device
        self.tiers: Tiers
        self.failure: Future[LoraCacheError] = Future()  # for a fault that comes while no call is under way
        with self.on_device(), contextlib.ExitStack() as undo:
            if device.type == "cuda":
                from lora_cache.executor import cuda_tiers
                from lora_cache.sampling import device as device_sampling

                self.tiers = cuda_tiers.CudaTiers(memory.device_cache_bytes, memory.host_cache_bytes, device, host_file)
                self._sample = device_sampling.sample_on_device
            else:
                self.tiers = RamTiers(memory.device_cache_bytes, memory.host_cache_bytes, host_file)
                self._sample = sample_on_host
            undo.callback(self.tiers.close)
            self.kernels: list[Kernels[Any]] = []
            decoders = []
            for checkpoint, model in zip(checkpoints, memory.models, strict=True):
                kernels = backend_class(memory.kernels)(model.spec, model.dtype, model.limits, self.tiers.device)
                undo.callback(kernels.close)
                with (
                    checkpoint.reader(model.dtype, model.spec, progress=host_file is None) as read,
                    explain_out_of_memory(device, "the weights", memory.weight_bytes),
                ):
                    decoders.append(Decoder(kernels, read))
                self.kernels.append(kernels)
            if connect:
                all_reduce = connect()
                for kernels in self.kernels:
                    kernels.all_reduce = all_reduce
            for kernels, decoder in zip(self.kernels, decoders, strict=True):
                kernels.prepare(decoder.forward)
            self._undo = undo.pop_all()

    def close(self) -> None:
        with self.on_device():
            self._undo.close()
            del self.kernels, self.tiers
            if self._device.type == "cuda":
                torch.cuda.empty_cache()  # or torch would keep the weights' and the tier's memory from other processes

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        return on_device(self._device)

    def host_views(self, extents: Iterable[tuple[int, int]]) -> list[memoryview]:
        host = self.tiers.host.numpy().data
        return [host[offset : offset + size_bytes] for offset, size_bytes in extents]

    def execute(self, model_index: int, batch: Batch, states: Sequence[SamplingState]) -> list[Choice | None]:
        """A choice for each of the batch's sampled rows, or None where the logits are not finite."""
        return self._sample(self.kernels[model_index].run(batch), states)

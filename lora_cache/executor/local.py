"""The executor of one device: its weights, its tiers and its kernels."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from lora_cache.adapters.layout import MAX_ADDED_TOKENS
from lora_cache.device import explain_out_of_memory, on_device
from lora_cache.errors import LoraCacheError
from lora_cache.executor.decoder import Decoder
from lora_cache.executor.interface import Tiers
from lora_cache.executor.step import LaunchedStep, Sampler
from lora_cache.executor.tiers import RamTiers
from lora_cache.kernels.backends import backend_class
from lora_cache.kernels.collectives import AllReduce
from lora_cache.kernels.interface import Kernels
from lora_cache.memory_plan import MemoryPlan, ModelMemory
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.sampling.host import HostChoices
from lora_cache.step.batch import Batch
from lora_cache.step.plan import StepPlan


class LocalExecutor:
    """Runs steps on one device.

    If the device is one rank of several, `connect` is called after the weights load and before the first collective.
    """

    def __init__(
        self,
        checkpoints: Sequence[Checkpoint],
        memory: MemoryPlan,
        *,
        host_file: int | None = None,
        connect: Callable[[], AllReduce] | None = None,
    ) -> None:
        self._device = device = memory.device
        # On a CPU the kernels take every core, so overlap would gain nothing, and new requests would start a step late.
        self.overlaps = device.type == "cuda"
        self.tiers: Tiers
        self._last_step: LaunchedStep | None = None
        self.failure: Future[LoraCacheError] = Future()
        with self.on_device(), contextlib.ExitStack() as undo:
            sizes = memory.device_cache_bytes, memory.host_cache_bytes
            if device.type == "cuda":
                from lora_cache.executor.cuda_tiers import CudaTiers  # it imports Triton

                tiers: CudaTiers | RamTiers = CudaTiers(*sizes, device, host_file)
            else:
                tiers = RamTiers(*sizes, host_file)
            self.tiers = tiers
            undo.callback(self.tiers.close)
            self.kernels: list[Kernels[Any]] = []
            decoders = []
            for checkpoint, model in zip(checkpoints, memory.models, strict=True):
                kernels = backend_class(memory.kernels)(model.spec, model.dtype, model.limits, tiers.device)
                undo.callback(kernels.close)
                with (
                    checkpoint.reader(model.dtype, model.spec, progress=host_file is None) as read,
                    explain_out_of_memory(device, "the weights", memory.weight_bytes),
                ):
                    decoders.append(Decoder(kernels, read, read.packed))
                self.kernels.append(kernels)
            self.samplers = [_sampler_for(model, memory) for model in memory.models]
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
            del self.kernels, self.samplers, self.tiers, self._last_step
            if self._device.type == "cuda":
                torch.cuda.empty_cache()  # or torch would keep the weights' and the tier's memory from other processes

    def on_device(self) -> contextlib.AbstractContextManager[object]:
        return on_device(self._device)

    def launch(self, plan: StepPlan) -> LaunchedStep:
        self._last_step = LaunchedStep(plan, self._last_step, self.forward, self.samplers[plan.model.index])
        return self._last_step

    def forward(self, model_index: int, batch: Batch, last_tokens: torch.Tensor | None) -> torch.Tensor:
        kernels = self.kernels[model_index]
        return kernels.with_saved_heads(kernels.run(batch, last_tokens), batch)


def _sampler_for(model: ModelMemory, memory: MemoryPlan) -> Sampler:
    """Each model has its own, or on a GPU their requests would take each other's slots at every turn."""
    if memory.device.type == "cuda":
        from lora_cache.kernels.triton.sampler import DeviceSampler  # it imports Triton

        columns = model.spec.whole_vocab_size + MAX_ADDED_TOKENS
        return DeviceSampler(memory.device, model.limits.max_output_rows, columns)
    if memory.kernels == "cpu":
        from lora_cache.kernels.cpu.draw import compiled_draw  # it imports Numba

        return partial(HostChoices, draw=compiled_draw())
    return HostChoices

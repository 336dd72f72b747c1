"""One base model of an engine: its files, its tokenizer, and how its adapters become bytes."""

from collections.abc import Sequence
from functools import cached_property

from lora_cache.adapters.files import AdapterFiles
from lora_cache.adapters.layout import AdapterDescription, Layout
from lora_cache.adapters.prepare import PreparedAdapter, prepare_adapter, read_adapter
from lora_cache.adapters.shards import values_by_devices
from lora_cache.engine.outputs.classification import read_pad_token_id
from lora_cache.memory_plan import MemoryPlan
from lora_cache.messages import ModelStats
from lora_cache.models.checkpoint import CONFIG, Checkpoint
from lora_cache.models.tokenizer import Tokenizer
from lora_cache.step.limits import BLOCK_TOKENS
from lora_cache.step.plan import ScheduledModel
from lora_cache.store.fingerprint import model_fingerprint


class ServedModel(ScheduledModel):
    """A base model with all that the engine needs of it, beyond the little that the scheduler knows."""

    def __init__(self, index: int, checkpoint: Checkpoint, plan: MemoryPlan) -> None:
        self.memory = memory = plan.models[index]
        super().__init__(index, checkpoint.name, memory.kv_bytes(BLOCK_TOKENS), memory.limits)
        self.checkpoint = checkpoint
        self.dtype = memory.dtype
        self.pad_token_id = read_pad_token_id(checkpoint.folder / CONFIG)
        self.tokenizer = Tokenizer(checkpoint.folder)
        self.stats = ModelStats(
            name=checkpoint.name,
            dtype=memory.dtype_name,
            weight_bytes=memory.weight_bytes,
            kv_bytes_per_token=memory.kv_bytes_per_token,
            kv_block_tokens=BLOCK_TOKENS,
            max_model_len=memory.limits.max_model_len,
        )

    @cached_property
    def fingerprint(self) -> str:
        """The hash by which a store's records name this model."""
        return model_fingerprint(self.checkpoint)

    def values_by_devices(self, layout: Layout) -> dict[int, int]:
        return values_by_devices(self.checkpoint.spec, layout)

    def prepare_adapter(self, files: AdapterFiles) -> PreparedAdapter:
        return prepare_adapter(files, self.checkpoint, self.dtype, self.memory.spec.devices)

    def read_adapter(self, files: AdapterFiles, views: Sequence[memoryview]) -> AdapterDescription:
        return read_adapter(files, self.checkpoint, self.dtype, views, self.memory.spec.devices)

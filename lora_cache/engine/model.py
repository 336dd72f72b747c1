"""One base model of an engine: its files, its tokenizer, and how its adapters become bytes."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from lora_cache.adapters.files import AdapterFiles
from lora_cache.adapters.layout import AdapterDescription, Layout
from lora_cache.adapters.prepare import PreparedAdapter, prepare_adapter, read_adapter
from lora_cache.adapters.shards import values_by_devices
from lora_cache.adapters.text import TextReader, with_text
from lora_cache.adapters.text_files import STORED_SETTINGS
from lora_cache.chat.formats import MARKERS
from lora_cache.engine.outputs.classification import read_pad_token_id
from lora_cache.errors import InvalidArgumentError
from lora_cache.memory_plan import MemoryPlan
from lora_cache.messages import ModelStats
from lora_cache.models.checkpoint import CONFIG, Checkpoint
from lora_cache.models.json_file import decode_text, quoted
from lora_cache.models.rope import switch_length
from lora_cache.models.sandbox import check_template
from lora_cache.models.text_settings import TextSettings
from lora_cache.models.tokenizer import Tokenizer
from lora_cache.step.limits import BLOCK_TOKENS
from lora_cache.step.plan import ScheduledModel
from lora_cache.store.fingerprint import model_fingerprint
from lora_cache.validation import MAX_NAME_LENGTH, check_text, is_printable, parse_task_id

if TYPE_CHECKING:
    from lora_cache.grammars.compiler import GrammarCompiler

_WIDEST_VALUE_BYTES = 8
_LARGEST_SAFETENSORS_HEADER_BYTES = 100_000_000


class ServedModel(ScheduledModel):
    """A base model with all that the engine needs of it, beyond the little that the scheduler knows."""

    system_fingerprint: str  # It is set by `identify`.

    def __init__(self, index: int, name: str, checkpoint: Checkpoint, plan: MemoryPlan, chat_template: str) -> None:
        self.memory = memory = plan.models[index]
        super().__init__(index, name, memory.kv_bytes(BLOCK_TOKENS), memory.limits, switch_length(memory.spec))
        self.checkpoint = checkpoint
        self.dtype = memory.dtype
        self._pad_token_id = read_pad_token_id(checkpoint.folder / CONFIG)
        self.tokenizer = Tokenizer(checkpoint.folder, chat_template)
        self._text_reader = TextReader(checkpoint, self.tokenizer)
        # A file can be larger than its adapter: its values may be wider, and PEFT may add copies of the embeddings.
        values = (plan.host_cache_bytes + 2 * memory.weight_bytes) * plan.tensor_parallel // self.dtype.itemsize
        self.max_weights_file_bytes = values * _WIDEST_VALUE_BYTES + _LARGEST_SAFETENSORS_HEADER_BYTES
        self.stats = ModelStats(
            name=name,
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

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        from lora_cache.grammars.compiler import GrammarCompiler

        return GrammarCompiler(self.tokenizer, MARKERS)

    def identify(self) -> None:
        """Names the weights and their precision for the answers. It reads the files, so it follows their loading."""
        spec = self.memory.spec
        parts = [self.fingerprint[:12], self.memory.dtype_name, self.checkpoint.quantize]
        parts += ["a8"] * (spec.activations == "int8") + ["kv8"] * spec.int8_kv
        self.system_fingerprint = "-".join(filter(None, parts))

    def digest_key(self, has_dora: bool) -> str:
        """Names what an adapter's digest depends on. DoRA's gains are computed from the rounded weights."""
        quantize = self.checkpoint.quantize
        return f"{self.stats.dtype}-{quantize}" if has_dora and quantize else self.stats.dtype

    def tokenizer_for(self, adapter: AdapterDescription | None) -> Tokenizer:
        return self.tokenizer.for_adapter(adapter.text) if adapter and adapter.text else self.tokenizer

    def vocab_size_for(self, adapter: AdapterDescription | None) -> int:
        return (adapter and adapter.vocab_size) or self.checkpoint.spec.vocab_size

    def pad_token_id_for(self, adapter: AdapterDescription | None) -> int | None:
        """Returns the token that a classifier's head skips. Trainers put their tokenizer's into the model's config."""
        own = dict(adapter.text.named_tokens).get("pad_token") if adapter and adapter.text else None
        return self.tokenizer_for(adapter).id_of(own) if own else self._pad_token_id

    def values_by_devices(self, layout: Layout) -> dict[int, int]:
        return values_by_devices(self.checkpoint.spec, layout)

    def prepare_adapter(self, files: AdapterFiles) -> PreparedAdapter:
        with ExitStack() as on_failure:
            prepared = prepare_adapter(files, self.checkpoint, self.dtype, self.memory.spec.devices)
            on_failure.enter_context(prepared)
            prepared.description = self._text_reader.describe(prepared.description, files.text)
            on_failure.pop_all()
        return prepared

    def read_adapter(self, files: AdapterFiles, views: Sequence[memoryview]) -> AdapterDescription:
        """Reads a stored adapter, whose text settings were checked when it was uploaded."""
        description = read_adapter(files, self.checkpoint, self.dtype, views, self.memory.spec.devices)
        stored = files.text.get(STORED_SETTINGS)
        return with_text(description, TextSettings.from_json(stored.decode()) if stored else None)


def served_names(given: str | Sequence[str] | None, checkpoints: Sequence[Checkpoint]) -> list[str]:
    """Returns the names by which requests call the models: those of --served-model-name, or else their own."""
    names = [given] if isinstance(given, str) else list(given or ())
    if not names:
        return [checkpoint.name for checkpoint in checkpoints]
    for name in names:
        if not 0 < len(check_text("--served-model-name", name).strip()) <= MAX_NAME_LENGTH or not is_printable(name):
            raise InvalidArgumentError(f"--served-model-name must have 1 to {MAX_NAME_LENGTH} printable characters")
        if parse_task_id(name) is not None:
            raise InvalidArgumentError(f"--served-model-name {name} would be taken for a task id: add a letter")
    if len(names) != len(checkpoints) or len(set(names)) < len(names):
        raise InvalidArgumentError(
            f"--served-model-name must give one name for each model, all different: "
            f"it gives {', '.join(map(repr, names))} for {', '.join(each.name for each in checkpoints)}"
        )
    return names


def read_chat_template(path: str | None, models: int) -> str:
    """Reads and checks the file that --chat-template names."""
    if path is None:
        return ""
    if models > 1:
        raise InvalidArgumentError("--chat-template is for one model: give each of several its own chat_template.jinja")
    what = f"--chat-template {quoted(str(path))}"
    try:
        template = decode_text(Path(path).expanduser().read_bytes(), what)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {what}: {error.strerror}") from None
    if not template.strip():
        raise InvalidArgumentError(f"{what} is empty")
    check_template(template, what)
    return template

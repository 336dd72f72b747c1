"""Runs llama.cpp's `llama-server` for comparison, on the same model and adapters as GGUF files."""

import json
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.numpy import load_file
from servers import HOST, free_port, server_process

from lora_cache.errors import LoraCacheError
from lora_cache.machine import usable_cores
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.spec import ModelSpec
from server.bench.targets import OpenAiTarget
from server.bench.workloads import Request

_SLOT_GRAIN_TOKENS = 256


def convert(checkpoint: Checkpoint, adapter_folders: Sequence[Path], folder: Path) -> list[Path]:
    """Writes the GGUF files that `folder` lacks, and returns the paths of the model's file and then the adapters'."""
    paths = [folder / f"{name}.gguf" for name in ("model", *(each.name for each in adapter_folders))]
    for path, adapter_folder in zip(paths, (None, *adapter_folders), strict=True):
        if path.exists():
            continue
        unfinished = path.with_suffix(".unfinished")
        writer = gguf.GGUFWriter(unfinished, "llama")
        if adapter_folder is None:
            _add_model(writer, checkpoint)
        else:
            _add_adapter(writer, checkpoint.spec, adapter_folder)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        unfinished.rename(path)
    return paths


def quantised(server_program: Path, model: Path, name: str) -> Path:
    """Returns the float16 `model` in a format such as Q4_0, as the llama-quantize beside the server writes it."""
    path = model.with_stem(f"model-{name}")
    if not path.exists():
        unfinished = path.with_suffix(".unfinished")
        run_tool(server_program, "llama-quantize", model, unfinished, name)
        unfinished.rename(path)
    return path


def run_tool(server_program: Path, name: str, *arguments: object) -> None:
    """Runs another of llama.cpp's programs, from the server's folder."""
    if not (program := server_program.with_name(name)).is_file():
        raise SystemExit(f"There is no {program}: build that target of llama.cpp too.")
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SystemExit(f"{name} failed:\n{result.stderr[-3000:]}")


@contextmanager
def llama_server(
    program: Path, files: Sequence[Path], *, slots: int, slot_tokens: int, flags: Sequence[str]
) -> Iterator[OpenAiTarget]:
    """Starts a server whose slots and context are sized for one workload, which shows llama.cpp at its best."""

    def is_ready(address: str) -> bool:
        try:
            OpenAiTarget(address)
        except LoraCacheError:
            return False
        return True

    port, (model, *adapters) = free_port(), files
    context_tokens = slots * (slot_tokens // _SLOT_GRAIN_TOKENS + 1) * _SLOT_GRAIN_TOKENS
    command = [program, "--offline", "--model", model, "--threads", usable_cores()]
    # No prompt comes twice, so saving prompts would only cost it time.
    command += ["--parallel", slots, "--ctx-size", context_tokens, "--cache-ram", 0]
    command += ["--lora", ",".join(map(str, adapters)), "--lora-init-without-apply"]
    with server_process([*command, *flags, "--host", HOST, "--port", port], port, is_ready, {}) as server:
        yield OpenAiTarget(server.address)


def check_same_work(
    target: OpenAiTarget, prompt: list[int], ours: Mapping[int | None, Mapping[int, float]]
) -> dict[str, float]:
    """Exits unless llama.cpp computes the same thing as this server, and returns the gaps in log-probability.

    `ours` has this server's likeliest next tokens for each adapter, and for none. llama.cpp's must be close to those of
    the same adapter, and over twice as far from every other's.
    """
    gaps = {}
    for adapter in ours:
        with target.post(Request(adapter, prompt, 1), None if adapter is None else str(adapter), n_probs=3) as response:
            theirs = json.load(response)["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        gap_to = {
            other: max(abs(each["logprob"] - logprobs.get(each["id"], -np.inf)) for each in theirs)
            for other, logprobs in ours.items()
        }
        name, gap = "no adapter" if adapter is None else f"adapter {adapter}", gap_to.pop(adapter)
        if not 2 * gap < min(1.0, *gap_to.values()):
            raise SystemExit(f"With {name}, llama.cpp's log-probabilities are {gap} from ours (others: {gap_to}).")
        gaps[name] = gap
    return gaps


def _add_model(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    spec, config = checkpoint.spec, json.loads((checkpoint.folder / "config.json").read_text())
    tokenizer = json.loads((checkpoint.folder / "tokenizer.json").read_text())
    if spec.family != "llama" or config.get("rope_scaling") or tokenizer["decoder"]["type"] != "ByteLevel":
        raise SystemExit("Only plain Llama models with a byte-level tokenizer are converted for llama.cpp.")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(len(spec.layers))
    writer.add_embedding_length(spec.hidden_size)
    writer.add_feed_forward_length(spec.layers[0].mlps[0].down.inputs)
    writer.add_head_count(spec.query_heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_context_length(spec.max_positions)
    writer.add_layer_norm_rms_eps(spec.final_norm.epsilon)
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])

    # The prompts are token ids, so the tokenizer only has to decode the output.
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    spellings = {token_id: text for text, token_id in tokenizer["model"]["vocab"].items()} | added
    token_ids = range(spec.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([spellings.get(token_id, f"<unused{token_id}>") for token_id in token_ids])
    writer.add_token_types([gguf.TokenType.CONTROL if each in added else gguf.TokenType.NORMAL for each in token_ids])
    gguf.SpecialVocab(checkpoint.folder, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(spec.layers))
    with checkpoint.tensors() as tensors:
        for name, stored in tensors.items():
            path = name.removesuffix(".weight")
            if not (spec.tied_head and path == spec.head.path):
                values = stored.read(torch.float16 if len(stored.shape) == 2 else torch.float32).numpy()
                writer.add_tensor(f"{names.get_name(path)}.weight", _in_llama_order(spec, path, values))


def _add_adapter(writer: gguf.GGUFWriter, spec: ModelSpec, folder: Path) -> None:
    config = json.loads((folder / "adapter_config.json").read_text())
    tensors = load_file(folder / "adapter_model.safetensors")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, config["lora_alpha"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(spec.layers))
    for path in (module.path for layer in spec.layers for module in layer.modules):
        a, b = (tensors[f"base_model.model.{path}.lora_{side}.weight"] for side in "AB")
        writer.add_tensor(f"{names.get_name(path)}.weight.lora_a", a)
        writer.add_tensor(f"{names.get_name(path)}.weight.lora_b", _in_llama_order(spec, path, b))


def _in_llama_order(spec: ModelSpec, path: str, rows: np.ndarray) -> np.ndarray:
    """Reorders the rows of q and k for llama.cpp.

    Its RoPE rotates values 2i and 2i + 1 of a head together, while the checkpoint's rotates i and i + head_size / 2.
    """
    if not path.endswith(("q_proj", "k_proj")):
        return rows
    head, place = np.divmod(np.arange(len(rows)), spec.head_size)
    return rows[head * spec.head_size + place // 2 + place % 2 * (spec.head_size // 2)]

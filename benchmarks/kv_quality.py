"""What `--kv-dtype int8` gains in tokens, and how far it moves the model's predictions of real text.

The weights are the same in both runs, so the KL divergence is that of the KV alone. The default text is English prose
from the Python language reference, which comes with Python.
"""

import argparse
from array import array
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

from lora_cache.device import allocate_ram
from lora_cache.executor.decoder import Decoder
from lora_cache.kernels.cpu.backend import CpuKernels
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.spec import ModelSpec
from lora_cache.step.batch import build_batch
from lora_cache.step.limits import BLOCK_TOKENS, BatchLimits
from lora_cache.step.plan import Span

DTYPE, STEP_TOKENS = torch.bfloat16, 128
TOPICS = ("execmodel", "objects", "exceptions", "import", "types")


def default_text() -> str:
    return " ".join(" ".join(topics[name] for name in TOPICS).split())


def logprobs(checkpoint: Checkpoint, spec: ModelSpec, passages: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields each step's predictions, as [tokens, vocabulary]."""
    length, block_bytes = passages.shape[1], BLOCK_TOKENS * spec.kv_bytes_per_token(DTYPE.itemsize)
    limits = BatchLimits(max_batch_size=STEP_TOKENS, max_batch_tokens=STEP_TOKENS, max_model_len=length)
    arena = allocate_ram(length // BLOCK_TOKENS * block_bytes)
    kernels, blocks = CpuKernels(spec, DTYPE, limits, arena), array("q", range(0, len(arena), block_bytes))
    with checkpoint.reader(DTYPE, spec) as read:
        kernels.prepare(Decoder(kernels, read, read.packed).forward)
    for passage in passages.tolist():
        for first in range(0, length, STEP_TOKENS):
            span = Span(0, passage[first : first + STEP_TOKENS], first, blocks, None, STEP_TOKENS)
            yield kernels.run(build_batch([span])).log_softmax(-1)
    kernels.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to use instead")
    parser.add_argument("--passages", type=int, default=2)
    parser.add_argument("--length", type=int, default=1024, choices=[STEP_TOKENS << shift for shift in range(7)])
    options = parser.parse_args()
    text = options.text.read_text() if options.text else default_text()
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    if len(tokens) < (count := options.passages * options.length):
        parser.error(f"the text has {len(tokens):,} tokens, and the passages need {count:,}")
    passages = torch.tensor(tokens[:count]).view(options.passages, -1)

    checkpoint = Checkpoint(options.model)
    plain, packed = checkpoint.spec, replace(checkpoint.spec, int8_kv=True)
    divergences, agreements = [], []
    for expected, got in zip(
        list(logprobs(checkpoint, plain, passages)), logprobs(checkpoint, packed, passages), strict=True
    ):
        divergences.append((expected.exp() * (expected - got)).sum(-1))
        agreements.append(expected.argmax(-1) == got.argmax(-1))
    divergence = torch.cat(divergences)
    gain = plain.kv_bytes_per_token(DTYPE.itemsize) / packed.kv_bytes_per_token(DTYPE.itemsize)
    print(f"{options.model}: {gain:.2f} times the tokens of bfloat16 in a tier")
    print(f"KL over {count:,} tokens: mean {divergence.mean():.5f}, 99th percentile {divergence.quantile(0.99):.5f}")
    print(f"The likeliest token is the same for {torch.cat(agreements).float().mean():.1%}")


if __name__ == "__main__":
    main()

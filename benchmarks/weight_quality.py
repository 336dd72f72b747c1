"""How far `--quantize` moves a model's predictions of real text, and how many bytes it keeps, against llama.cpp.

    python benchmarks/weight_quality.py --llama-server PATH

llama-quantize and llama-perplexity must be beside the server. The KL divergence is from transformers in float32, over
the second half of each passage, which is what llama-perplexity saves. Each side runs as it serves: it rounds its
activations to 8 bits, and holds its KV in 16. The machine need not be idle.
"""

import argparse
from pathlib import Path

import gguf
import numpy as np
import torch
from kv_quality import DTYPE, STEP_TOKENS, default_text, logprobs
from llama_peer import convert, quantised, run_tool
from scorecard import LLAMA_FORMATS
from servers import DEFAULT_MODEL
from transformers import AutoModelForCausalLM

from lora_cache.machine import usable_cores
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.formats import with_precision

LENGTH = 512
SCORED = slice(LENGTH // 2, LENGTH - 1)
# llama-perplexity saves no log-probability that is 16 below the best, so tokens less likely than this are left out.
LEAST_LOGPROB = -14


def llama_logprobs(program: Path, model: Path, text: Path, passages: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the passages' tokens as llama.cpp cut them, and its predictions as [positions, vocabulary]."""
    path = model.with_suffix(f".{passages}.logits")
    if not path.exists():
        unfinished = path.with_suffix(".unfinished")
        flags = "--ctx-size", LENGTH, "--batch-size", LENGTH, "--chunks", passages, "--threads", usable_cores()
        run_tool(program, "llama-perplexity", "--model", model, "--file", text, "--save-all-logits", unfinished, *flags)
        unfinished.rename(path)
    with path.open("rb") as file:
        _, vocabulary, count = np.fromfile(file, np.int32, 3, offset=len("_logits_"))
        tokens = np.fromfile(file, np.int32, count * LENGTH).reshape(count, LENGTH)
        rows = np.fromfile(file, [("step", "f4"), ("lowest", "f4"), ("levels", "u2", vocabulary + vocabulary % 2)])
    values = rows["lowest"][:, None] + rows["step"][:, None] * rows["levels"][:, :vocabulary]
    return torch.from_numpy(tokens).long(), torch.from_numpy(values)


@torch.no_grad()
def float32_logprobs(checkpoint: Checkpoint, tokens: torch.Tensor, folder: Path) -> torch.Tensor:
    """Widens one module at a time, so that the model takes only the memory of its checkpoint."""
    path = folder / f"float32.{len(tokens)}.logits"
    if not path.exists():
        model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype="auto")
        stored = model.dtype
        for module in (each for each in model.modules() if hasattr(each, "weight")):
            module.register_forward_pre_hook(lambda module, _: module.float() and None)
            module.register_forward_hook(lambda module, *_: module.to(stored) and None)
        logits = model(tokens, use_cache=False, logits_to_keep=torch.arange(LENGTH)[SCORED]).logits
        torch.save(logits.flatten(0, 1).log_softmax(-1), path)
    return torch.load(path, mmap=True)


def divergences(expected: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
    """Returns each position's KL, in the form whose terms are never negative, so that a few can be left out."""
    rows = zip(expected, got, strict=True)
    return torch.stack([(p.exp() * (p - q - 1) + q.exp())[p > LEAST_LOGPROB].sum() for p, q in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--quantize", nargs="+", choices=("int4", "int8"), default=("int4", "int8"))
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="where files are kept for reuse")
    options = parser.parse_args()
    checkpoint, folder = Checkpoint(options.model), options.work / options.model.strip("/.").replace("/", "--")
    folder.mkdir(parents=True, exist_ok=True)
    (model,), text = convert(checkpoint, [], folder), folder / "text.txt"
    text.write_text(default_text())

    for quantize in options.quantize:
        peer = quantised(options.llama_server, model, LLAMA_FORMATS[quantize])
        tokens, predictions = llama_logprobs(options.llama_server, peer, text, options.passages)
        expected = float32_logprobs(checkpoint, tokens, folder)
        theirs = divergences(expected, predictions)
        rounded = Checkpoint(options.model, quantize)
        (spec,) = with_precision({"": rounded.spec}, quantize, "auto", "cpu").values()
        steps = logprobs(rounded, spec, tokens)
        passages = zip(*[steps] * (LENGTH // STEP_TOKENS), strict=True)
        ours = divergences(expected, torch.cat([torch.cat(passage)[SCORED] for passage in passages]))
        ratio = ours.mean() / theirs.mean()
        error = (ours - ratio * theirs).std() / len(ours) ** 0.5 / theirs.mean()
        sizes = spec.weight_bytes(DTYPE.itemsize), sum(each.n_bytes for each in gguf.GGUFReader(peer).tensors)
        print(f"{quantize} against {LLAMA_FORMATS[quantize]}, at {len(ours):,} positions")
        print(f"  KL: {ours.mean():.5f} against {theirs.mean():.5f}, {ratio:.2f}x (standard error {error:.2f})")
        print(f"  weights: {sizes[0] / 1e6:,.1f} MB against {sizes[1] / 1e6:,.1f} MB, {sizes[0] / sizes[1]:.3f}x")


if __name__ == "__main__":
    main()

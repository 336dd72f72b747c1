"""Coverage-guided fuzzing of the parsers: each input must be accepted, or refused with InvalidArgumentError.

    pip install atheris
    python -m tests.support.fuzz --seconds 120

Other flags go to libFuzzer, which saves a failing input in the current folder. Give that file to replay it.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path

import atheris
import numpy as np
import torch

with atheris.instrument_imports(include=["lora_cache"]):
    from lora_cache.adapters.files import AdapterFiles, tensorrt_files
    from lora_cache.adapters.prepare import prepare_adapter
    from lora_cache.errors import InvalidArgumentError
    from lora_cache.models.checkpoint import Checkpoint
    from lora_cache.models.families import FAMILIES
    from lora_cache.models.formats import read_config
    from lora_cache.models.json_file import parse_object
    from lora_cache.units import parse_size

from tests.support.tiny import FAMILY_CONFIGS, make_adapter, make_model

ODD_VALUES = 'null true false 0 -1 1 3 0.5 1e308 1e-320 1e999 NaN 4294967296 [] {} [0] [[]] [null] "" "\\ud800"'
TOKENS = re.compile(rb'"[^"]*"|[-\w.]+')
ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 1e4}


class Parsers:
    """An input's first byte chooses a parser, and the rest is what that parser reads."""

    def __init__(self, folder: Path) -> None:
        model = make_model(folder / "model", num_hidden_layers=1)
        adapter = make_adapter(folder / "adapter", model, r=1, use_dora=True, target_modules=["q_proj", "down_proj"])
        self._checkpoint, self._scratch = Checkpoint(str(model)), folder / "scratch.safetensors"
        self._files = AdapterFiles(
            (adapter / "adapter_config.json").read_bytes(), adapter / "adapter_model.safetensors"
        )
        weights = self._files.weights.read_bytes()
        header_end = 8 + int.from_bytes(weights[:8], "little")
        self._values = weights[header_end:]
        patterns = {"r": 1, "use_dora": True, "rank_pattern": {"^m.*(q|k)_proj": 1}, "alpha_pattern": {r"\d{1,2}": 2}}
        models = [FAMILIES[name][1] | config | {"model_type": name} for name, config in FAMILY_CONFIGS.items()]
        models.append(models[0] | {"rope_scaling": ROPE | {"original_max_position_embeddings": 64}})
        self.seeds: dict[Callable[[bytes], object], list[bytes]] = {
            self.size: [b"39976960", b"1.5 GB", b"10000tokens", b"45%"],
            self.model_config: [json.dumps(config).encode() for config in models],
            self.adapter_config: [self._files.config, json.dumps(patterns).encode()],
            self.weights_header: [weights[8:header_end]],
            self.weights_file: [weights],
            self.tensorrt_table: [bytes([1, 0, 1, 0]), bytes([1, 0, 1, 0, 4, 0, 1, 0])],
        }
        self._parsers = list(self.seeds)
        self._words = ODD_VALUES.encode().split()
        self._words += sorted(
            {word for seed in (*models, patterns) for word in TOKENS.findall(json.dumps(seed).encode())}
        )

    def run(self, data: bytes) -> None:
        try:
            if data:
                self._parsers[data[0] % len(self._parsers)](data[1:])
        except InvalidArgumentError as refusal:
            assert str(refusal).isprintable(), "a refusal must be one line of text"

    def mutate(self, data: bytes, max_size: int, seed: int) -> bytes:
        """Random bytes seldom leave JSON valid, so half of the changes swap a whole value."""
        if seed % 2 or not (tokens := list(TOKENS.finditer(data, 1))):
            return bytes(atheris.Mutate(data, max_size))
        random = np.random.default_rng(seed)
        start, end = tokens[random.integers(len(tokens))].span()
        words = self._words if seed % 4 else ODD_VALUES.encode().split()
        return (data[:start] + words[random.integers(len(words))] + data[end:])[:max_size]

    def size(self, data: bytes) -> None:
        assert parse_size(data.decode(errors="surrogateescape"), token_bytes=512, whole_bytes=lambda: 2**30) >= 0

    def model_config(self, data: bytes) -> None:
        assert read_config(parse_object(data, "config.json"))[0].weight_values > 0

    def adapter_config(self, data: bytes) -> None:
        self._prepare(AdapterFiles(data, self._files.weights))

    def weights_header(self, data: bytes) -> None:
        self.weights_file(len(data).to_bytes(8, "little") + data + self._values)

    def weights_file(self, data: bytes) -> None:
        self._scratch.write_bytes(data)
        self._prepare(AdapterFiles(self._files.config, self._scratch))

    def tensorrt_table(self, data: bytes) -> None:
        table = np.frombuffer(data[: len(data) // 4 * 4], np.int8).astype(np.int32).reshape(1, -1, 4)
        with tensorrt_files(np.ones((*table.shape[:2], 128), np.float16), table) as files:
            self._prepare(files)

    def _prepare(self, files: AdapterFiles) -> None:
        with prepare_adapter(files, self._checkpoint, torch.float16) as prepared:
            image = bytearray(prepared.description.size_bytes)
            prepared.write_to([memoryview(image)])
        assert np.isfinite(np.frombuffer(image, np.float16)).all()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--work", type=Path, default=Path("build/fuzz"), help="where the corpus grows")
    arguments, others = parser.parse_known_args()
    folder = arguments.work  # kept, so that the next run goes on from this one
    parsers, corpus = Parsers(folder), folder / "corpus"
    corpus.mkdir(exist_ok=True)
    for index, (parse, seeds) in enumerate(parsers.seeds.items()):
        for number, seed in enumerate(seeds):
            parse(seed)  # a seed that is refused would lead nowhere deep
            (corpus / f"seed-{index}-{number}").write_bytes(bytes([index]) + seed)
    inputs = [] if any(not other.startswith("-") for other in others) else [str(corpus)]
    flags = [f"-max_total_time={arguments.seconds}", "-timeout=20", "-max_len=8192", *others, *inputs]
    atheris.Setup([sys.argv[0], *flags], parsers.run, custom_mutator=parsers.mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()

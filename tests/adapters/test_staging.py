"""A large adapter is converted block by block, through a file, to the image that a small one would give."""

import json
import math
import shutil
import subprocess
import sys
import tempfile

import pytest
import torch

from lora_cache.adapters import image as image_module
from lora_cache.adapters import prepare
from lora_cache.adapters.sources import open_source
from lora_cache.errors import ResourceExhaustedError
from lora_cache.models import tensor_file
from lora_cache.models.checkpoint import Checkpoint
from tests.adapters.forms import CONFIG, WEIGHTS, describe, digest, image, load
from tests.support.tiny import make_adapter


def test_block_sizes_change_nothing(base, checkpoint, dora, tmp_path, monkeypatch):
    mixed = make_adapter(tmp_path, base, lora_bias=True, rank_pattern={"q_proj": 21, "up_proj": 1})
    whole = digest(mixed, checkpoint, torch.bfloat16), image(dora, checkpoint, torch.float32)
    monkeypatch.setattr(tensor_file, "BLOCK_VALUES", 300)
    monkeypatch.setattr(tensor_file, "SERIAL_VALUES", 70)
    monkeypatch.setattr(image_module, "TILE_VALUES", 700)
    monkeypatch.setattr(prepare, "MAX_IN_MEMORY_BYTES", 0)
    assert digest(mixed, checkpoint, torch.bfloat16) == whole[0]
    # DoRA's gains are sums, whose last bit depends on the blocks.
    torch.testing.assert_close(image(dora, checkpoint, torch.float32), whole[1], rtol=0, atol=1e-6)


def test_sizing_a_lora_alone_needs_no_base_weights(base, checkpoint, dora, tmp_path):
    shutil.copy(base / "config.json", tmp_path)
    config, tensors = load(dora)
    with open_source((config, {name: tensor for name, tensor in tensors.items() if "lora_" in name})) as files:
        layout = prepare.read_layout(files, Checkpoint(str(tmp_path)))
    assert layout.piece_values == describe(dora, checkpoint).layout.piece_values


def test_no_room_for_the_file(checkpoint, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(ResourceExhaustedError, match="temporary file"):
        digest(plain, checkpoint)


MEASURE_PEAK = """
import re, sys, torch
from lora_cache.adapters.prepare import prepare_adapter
from lora_cache.adapters.sources import open_source
from lora_cache.models.checkpoint import Checkpoint

def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

before = peak_bytes()
with open_source(sys.argv[1]) as files, prepare_adapter(files, Checkpoint(sys.argv[1]), torch.bfloat16) as prepared:
    print(prepared.description.size_bytes, peak_bytes() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_adapter_over_2_gb_takes_little_memory(tmp_path):
    """One module holds it all. The file is sparse, so it is all zeros and costs no disk."""
    rank, vocabulary, hidden = 1024, 270_000, 4096
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": vocabulary}))
    (tmp_path / CONFIG).write_text(json.dumps({"r": rank}))
    header, end = {}, 0
    for name, shape in (("lm_head.lora_B.weight", [vocabulary, rank]), ("lm_head.lora_A.weight", [rank, hidden])):
        header[name] = {"dtype": "F64", "shape": shape, "data_offsets": [end, end := end + 8 * math.prod(shape)]}
    with (tmp_path / WEIGHTS).open("wb") as file:
        encoded = json.dumps(header).encode()
        file.truncate(file.write(len(encoded).to_bytes(8, "little") + encoded) + end)
    assert end > 2**31
    output = subprocess.check_output([sys.executable, "-c", MEASURE_PEAK, tmp_path])
    size_bytes, growth_bytes = map(int, output.split())
    assert size_bytes == 2 * rank * (vocabulary + hidden)
    assert growth_bytes < 150 << 20

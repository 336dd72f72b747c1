"""Whatever is done to an adapter, it is accepted or refused with InvalidArgumentError."""

import json

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_cache.adapters.config import READ_FIELDS
from lora_cache.adapters.files import tensorrt_files
from lora_cache.adapters.sources import AdapterFiles
from lora_cache.errors import InvalidArgumentError
from tests.adapters.forms import CONFIG, WEIGHTS, image, load
from tests.support.json_values import JSON_VALUES

seeded = settings(max_examples=200, deadline=None, derandomize=True, database=None)


def assert_accepted_or_refused(source, checkpoint):
    try:
        values = image(source, checkpoint, torch.float16)
    except InvalidArgumentError as error:
        assert str(error).isprintable() and len(str(error)) < 2000
    else:
        assert values.isfinite().all()


@seeded
@given(changes=st.dictionaries(st.sampled_from(sorted(READ_FIELDS)) | st.text(), JSON_VALUES, max_size=3))
def test_config_fields(checkpoint, dora, changes):
    config = json.dumps(json.loads((dora / CONFIG).read_text()) | changes)
    assert_accepted_or_refused(AdapterFiles(config.encode(), dora / WEIGHTS), checkpoint)


@seeded
@given(pieces=st.lists(st.sampled_from([*"()[]{}|*+?^$\\.,1<>=!#:-", "(?", "(?P<a>", "(?i", "q_proj", "\\N", "\\p"])))
def test_patterns(checkpoint, plain, pieces):
    config = json.dumps({"alpha_pattern": {"".join(pieces): 3}})
    assert_accepted_or_refused(AdapterFiles(config.encode(), plain / WEIGHTS), checkpoint)


@seeded
@given(data=st.data())
def test_file_bytes(checkpoint, dora, tmp_path_factory, data):
    files = {name: bytearray((dora / name).read_bytes()) for name in (CONFIG, WEIGHTS)}
    victim = files[data.draw(st.sampled_from([CONFIG, WEIGHTS]))]
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, 3000) | st.integers(0, len(victim)))
        replacement = data.draw(st.binary(max_size=4) | st.text('0129-.e"[]{},', max_size=4).map(str.encode))
        victim[start : start + data.draw(st.just(len(replacement)) | st.integers(0, 4))] = replacement
    path = tmp_path_factory.getbasetemp() / "mutated.safetensors"
    path.write_bytes(files[WEIGHTS])
    assert_accepted_or_refused(AdapterFiles(bytes(files[CONFIG]), path), checkpoint)


@seeded
@given(data=st.data())
def test_tensor_names_shapes_and_dtypes(checkpoint, dora, data):
    config, tensors = load(dora)
    name = data.draw(st.sampled_from(sorted(tensors)))
    tensor = tensors.pop(name) if data.draw(st.booleans()) else tensors[name]
    parts = name.split(".")
    words = st.sampled_from(["default", "base_layer", "weight", "bias", "lora_A", "lora_", "1", "", "\n"])
    position = data.draw(st.integers(0, len(parts)))
    parts[position : position + data.draw(st.integers(0, 1))] = data.draw(st.lists(words, max_size=1))
    shape = data.draw(st.just(tensor.shape) | st.lists(st.sampled_from([0, 1, 8, 64]), max_size=3))
    dtype = data.draw(st.sampled_from([torch.float32, torch.float8_e5m2, torch.int64, torch.bool]))
    tensors[".".join(parts)] = torch.full(shape, data.draw(st.sampled_from([0.0, 1.0, 1e30]))).to(dtype)
    assert_accepted_or_refused((config, tensors), checkpoint)


@seeded
@given(
    table=st.lists(st.lists(st.integers(-1, 19) | st.integers(0, 1), min_size=4, max_size=4), max_size=3),
    columns=st.integers(2, 4),
    width=st.sampled_from([0, 128, 192, 5000]),
    value=st.sampled_from([0.0, 1.0, np.nan]),
)
def test_tensorrt_tables(checkpoint, table, columns, width, value):
    config = np.array(table, np.int32).reshape(1, -1, 4)[..., :columns]
    with tensorrt_files(np.full((1, len(table), width), value), config) as files:
        assert_accepted_or_refused(files, checkpoint)

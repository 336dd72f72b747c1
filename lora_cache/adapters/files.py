"""The single form in which an adapter is uploaded: a config, a safetensors file, and any tokenizer's files.

Tensors that are in memory are wrapped in the same form.
"""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from lora_cache.errors import InvalidArgumentError
from lora_cache.models.json_file import quoted

# This config marks a file that holds TensorRT-LLM's two arrays. Only the server can split them into matrices, because
# that needs the model's shapes.
TENSORRT_CONFIG = {"format": "tensorrt_llm"}

# The keys are the names that torch and numpy give their dtypes. Numpy lacks bfloat16, so TensorRT-LLM saves it as two
# raw bytes, which numpy calls void16.
SAFETENSORS_DTYPES = {
    **{f"float{size}": f"F{size}" for size in (16, 32, 64)},
    **{f"int{size}": f"I{size}" for size in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "void16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "uint8": "U8",
    "bool": "BOOL",
}

Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class AdapterFiles:
    config: bytes
    weights: Path
    text: Mapping[str, bytes] = field(default_factory=dict)  # These are the tokenizer's files, by name.

    def stamp(self) -> Stamp:
        """Returns a value that changes when the weights file does, as when a trainer saves over it."""
        try:
            status = self.weights.stat()
        except OSError:  # The code that opens the file reports the cause.
            return (0, 0, 0)
        return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def tensorrt_files(lora_weights: Any, lora_config: Any) -> Iterator[AdapterFiles]:
    """Wraps TensorRT-LLM's two numpy arrays as an adapter's files."""
    arrays = {"lora_weights": lora_weights, "lora_config": lora_config}
    with tensor_files(json.dumps(TENSORRT_CONFIG).encode(), arrays) as files:
        yield files


@contextmanager
def tensor_files(
    config: bytes, tensors: Mapping[str, Any], text: Mapping[str, bytes] | None = None
) -> Iterator[AdapterFiles]:
    """Wraps torch tensors or numpy arrays as an adapter's files.

    This writes the format itself. The safetensors library would hold a second copy of every tensor, and it accepts
    neither tensors that share memory nor bfloat16 from numpy.
    """
    header, end = {}, 0
    for name, tensor in tensors.items():
        dtype = getattr(tensor, "dtype", type(tensor))
        dtype_name = getattr(dtype, "name", str(dtype).removeprefix("torch."))
        if not isinstance(name, str) or dtype_name not in SAFETENSORS_DTYPES or getattr(tensor, "is_meta", False):
            raise InvalidArgumentError(f"{quoted(name)} must be a tensor that holds floats, not {quoted(dtype)}")
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": SAFETENSORS_DTYPES[dtype_name], "shape": list(tensor.shape), "data_offsets": offsets}
    encoded = json.dumps(header).encode()
    with _file_in_memory() as (file, path):
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for tensor in tensors.values():
            file.write(_little_endian_bytes(tensor))
        file.flush()
        yield AdapterFiles(config, path, text or {})


def _little_endian_bytes(tensor: Any) -> Any:
    if not tensor.nbytes:
        return b""
    if hasattr(tensor, "detach"):
        import torch

        return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return tensor.astype(tensor.dtype.newbyteorder("<"), order="C", copy=False).reshape(-1).view("uint8")


@contextmanager
def _file_in_memory() -> Iterator[tuple[IO[bytes], Path]]:
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        with open(os.memfd_create("adapter"), "wb") as file:
            yield file, Path(f"/proc/self/fd/{file.fileno()}")
    else:
        with tempfile.NamedTemporaryFile() as named:
            yield named, Path(named.name)

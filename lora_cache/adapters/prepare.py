"""Checks a whole upload and converts it to the serving dtype, outside the tiers and in bounded memory."""

import hashlib
import io
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch

from lora_cache.adapters.activation import with_invocation
from lora_cache.adapters.config import PeftConfig, parse_config
from lora_cache.adapters.files import TENSORRT_CONFIG, AdapterFiles, Stamp
from lora_cache.adapters.image import write_image
from lora_cache.adapters.layout import AdapterDescription, Layout, lay_out
from lora_cache.adapters.peft_format import read_peft
from lora_cache.adapters.shards import ShardWriter
from lora_cache.adapters.tensorrt_format import read_tensorrt
from lora_cache.adapters.weights import AdapterWeights
from lora_cache.errors import ResourceExhaustedError
from lora_cache.models.checkpoint import Checkpoint
from lora_cache.models.sharding import shard_spec
from lora_cache.models.spec import ModelSpec
from lora_cache.models.tensor_file import open_tensors

MAX_IN_MEMORY_BYTES = 128 << 20  # A larger image is staged in a temporary file.


class PreparedAdapter:
    """An adapter that is ready to be copied into a tier. `description` describes one device's shard."""

    def __init__(
        self, description: AdapterDescription, image: io.BufferedIOBase, source_stamp: Stamp, devices: int
    ) -> None:
        self.description = description
        self.source_stamp = source_stamp  # The files had this stamp before they were checked.
        self._image, self._image_bytes = image, devices * description.size_bytes

    def write_to(self, extents: Sequence[memoryview]) -> None:
        """Fills the extents with the adapter's pieces end to end, one device's shard after another."""
        self._image.seek(0)
        written = sum(self._image.readinto(extent) for extent in extents)
        if not written == sum(extent.nbytes for extent in extents) == self._image_bytes:
            raise ValueError(f"wrote {written} bytes of an adapter of {self._image_bytes}")

    def close(self) -> None:
        self._image.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def prepare_adapter(
    files: AdapterFiles, checkpoint: Checkpoint, dtype: torch.dtype, devices: int = 1
) -> PreparedAdapter:
    """Checks and converts an adapter, or raises InvalidArgumentError if it cannot be served exactly.

    The files are not needed after this returns.
    """
    stamp = files.stamp()
    with _open(files, checkpoint) as (weights, layout, warnings):
        try:
            with ExitStack() as on_failure:
                size_bytes = _image_bytes(weights, checkpoint.spec, dtype, devices)
                image = (
                    _Extents([np.empty(size_bytes, np.uint8).data])
                    if size_bytes <= MAX_IN_MEMORY_BYTES
                    else on_failure.enter_context(tempfile.TemporaryFile())
                )
                description = _write(image, layout, weights, warnings, checkpoint, dtype, devices)
                description = with_invocation(description, parse_config(files.config), checkpoint.spec)
                on_failure.pop_all()
        except OSError as error:
            raise ResourceExhaustedError(f"cannot stage the adapter in a temporary file: {error.strerror}") from None
    return PreparedAdapter(description, image, stamp, devices)


def read_adapter(
    files: AdapterFiles, checkpoint: Checkpoint, dtype: torch.dtype, extents: Sequence[memoryview], devices: int = 1
) -> AdapterDescription:
    """Converts an adapter straight into extents of its size. No temporary file is used, so it works on a full disk."""
    with _open(files, checkpoint) as (weights, layout, warnings):
        size_bytes = _image_bytes(weights, checkpoint.spec, dtype, devices)
        given_bytes = sum(each.nbytes for each in extents)
        if size_bytes != given_bytes:
            raise ValueError(f"it takes {size_bytes} bytes, not the {given_bytes} expected")
        description = _write(_Extents(extents), layout, weights, warnings, checkpoint, dtype, devices)
        return with_invocation(description, parse_config(files.config), checkpoint.spec)


class _Extents(io.BufferedIOBase):
    """Presents several ranges of memory as one file."""

    def __init__(self, extents: Sequence[memoryview]) -> None:
        self._extents, self._position = extents, 0
        self._starts = list(accumulate((extent.nbytes for extent in extents), initial=0))

    def seek(self, position: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = position
        return position

    def write(self, data: Any, /) -> int:
        for own, given in self._pairs(data):
            own[:] = given
        return memoryview(data).nbytes

    def readinto(self, buffer: Any, /) -> int:
        for own, given in self._pairs(buffer):
            np.copyto(np.asarray(given), np.asarray(own))  # The copy may be large, and numpy releases the GIL.
        return memoryview(buffer).nbytes

    def close(self) -> None:
        self._extents = ()

    def _pairs(self, buffer: Any) -> Iterator[tuple[memoryview, memoryview]]:
        """Yields the matching parts of the extents and of the buffer, and advances the position past them."""
        rest = memoryview(buffer).cast("B")
        while rest:
            index = bisect_right(self._starts, self._position) - 1
            own = self._extents[index][self._position - self._starts[index] :][: len(rest)]
            yield own, rest[: len(own)]
            rest, self._position = rest[len(own) :], self._position + len(own)


def _shard_layout(weights: AdapterWeights, spec: ModelSpec, devices: int) -> Layout:
    return lay_out(
        shard_spec(spec, devices), {each.module.path: each.shape for each in weights.modules}, weights.saved_layout
    )


def _image_bytes(weights: AdapterWeights, spec: ModelSpec, dtype: torch.dtype, devices: int) -> int:
    return devices * sum(_shard_layout(weights, spec, devices).piece_values) * dtype.itemsize


def _write(
    image: io.BufferedIOBase,
    layout: Layout,
    weights: AdapterWeights,
    warnings: tuple[str, ...],
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    devices: int,
) -> AdapterDescription:
    """Writes each device's image, end to end. `layout` describes the whole adapter, not a shard."""
    whole, shard_layout = image, layout
    if devices > 1:
        whole = ShardWriter(image, layout, checkpoint.spec, devices, dtype.itemsize)
        shard_layout = _shard_layout(weights, checkpoint.spec, devices)
    hashes = write_image(whole, layout, weights, checkpoint, dtype)
    image.flush()
    # The digest covers only what decides the output, so it does not depend on how the adapter was saved or on the
    # number of devices.
    digest = hashlib.sha256(str(dtype).encode() + layout.modules.tobytes() + layout.scales.tobytes() + hashes)
    if saved := layout.saved:
        digest.update(repr(astuple(saved)).encode())
    adapted = (each.module.path for each in weights.modules if each.shape.rank)
    return AdapterDescription(
        digest=digest.hexdigest(),
        layout=shard_layout,
        piece_bytes=tuple(values * dtype.itemsize for values in shard_layout.piece_values),
        target_modules=tuple(sorted({path.rpartition(".")[2] for path in adapted})),
        saved_modules=weights.saved_names,
        vocab_size=saved.vocab_size if saved and saved.vocab_size != checkpoint.spec.vocab_size else None,
        labels=saved.labels if saved else 0,
        warnings=warnings,
    )


def read_layout(files: AdapterFiles, checkpoint: Checkpoint) -> Layout:
    """Reads an adapter's shapes, for sizing. It converts no values, so the upload may still be refused."""
    with _open(files, checkpoint) as (_, layout, _):
        return layout


@contextmanager
def _open(files: AdapterFiles, checkpoint: Checkpoint) -> Iterator[tuple[AdapterWeights, Layout, tuple[str, ...]]]:
    fields = parse_config(files.config)
    config = None if fields.values == TENSORRT_CONFIG else PeftConfig(fields)
    opened = open_tensors(files.weights, "the adapter's weights file", len(checkpoint.spec.targets))
    with opened as tensors, ExitStack() as base_files:
        if config:
            weights = base_files.enter_context(read_peft(config, tensors, checkpoint))
        else:
            weights = AdapterWeights(read_tensorrt(tensors, checkpoint.spec))
        layout = _shard_layout(weights, checkpoint.spec, devices=1)
        is_classifier = bool(layout.saved and layout.saved.labels)
        warnings = config.warnings(checkpoint.name, is_classifier=is_classifier) if config else []
        if all(each.product_is_zero() for each in weights.modules):
            warnings.append("A, B or the scale is zero in every module, as before training: the LoRA changes nothing")
        yield weights, layout, (*warnings, *weights.warnings)

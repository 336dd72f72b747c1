"""Converts KServe's tensors to and from numpy arrays."""

import io
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from lora_cache.errors import InvalidArgumentError
from lora_cache.units import format_bytes
from lora_cache.wire import MAX_REQUEST_BYTES
from server.kserve import kserve_pb2 as pb

Array = NDArray[Any]

TOO_LARGE = f"a request may take {format_bytes(MAX_REQUEST_BYTES)} beside the raw contents of its lora_weights"

_RAW_CONTENTS_TAG = pb.InferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | 2
_MAX_FIELDS = 1024
MAX_INPUTS = 128
_MAX_DIMENSIONS = 8
_MAX_STRINGS = 4096
_MAX_VALUES = 2_000_000  # The limit is on all the inputs but lora_weights together.


class Datatype(NamedTuple):
    number: int  # This is the datatype's number in a model's config.
    numpy: str
    field: str | None  # This is the field of a tensor's typed contents that holds such values.


DATATYPES = {
    "BOOL": Datatype(1, "?", "bools"),
    "UINT8": Datatype(2, "u1", "uints"),
    "UINT16": Datatype(3, "<u2", "uints"),
    "UINT32": Datatype(4, "<u4", "uints"),
    "UINT64": Datatype(5, "<u8", "uint64s"),
    "INT8": Datatype(6, "i1", "ints"),
    "INT16": Datatype(7, "<i2", "ints"),
    "INT32": Datatype(8, "<i4", "ints"),
    "INT64": Datatype(9, "<i8", "int64s"),
    "FP16": Datatype(10, "<f2", None),
    "FP32": Datatype(11, "<f4", "floats"),
    "FP64": Datatype(12, "<f8", "doubles"),
    "BYTES": Datatype(13, "O", "strings"),
    "BF16": Datatype(14, "V2", None),
}


def parse_request(message: bytes) -> tuple[pb.InferRequest, list[memoryview]]:
    """Returns the request and its raw contents.

    The raw contents of a large request bypass protobuf, whose copies would hold the GIL and so hold up every step.
    """
    try:
        if len(message) <= MAX_REQUEST_BYTES:
            request = pb.InferRequest.FromString(message)
            return request, [memoryview(raw) for raw in request.raw_input_contents[: MAX_INPUTS + 1]]
        reader, view = io.BytesIO(message), memoryview(message)
        raw_contents: list[memoryview] = []
        others: list[memoryview] = []
        # Each of a request's fields is a tag, a length and that many bytes.
        while (start := reader.tell()) < len(message) and len(others) + len(raw_contents) < _MAX_FIELDS:
            tag, size_bytes = _varint(reader), _varint(reader)
            if (end := reader.tell() + size_bytes) > len(message):
                raise DecodeError
            if tag == _RAW_CONTENTS_TAG:
                raw_contents.append(view[end - size_bytes : end])
            else:
                others.append(view[start:end])
            reader.seek(end)
        if start < len(message) or sum(map(len, others)) > MAX_REQUEST_BYTES:
            raise InvalidArgumentError(TOO_LARGE)
        return pb.InferRequest.FromString(b"".join(others)), raw_contents
    except DecodeError:
        raise InvalidArgumentError("the message is not a ModelInferRequest") from None


def read_inputs(tensors: Sequence[pb.Tensor], raw: Sequence[memoryview]) -> dict[str, Array]:
    if len(tensors) > MAX_INPUTS:
        raise InvalidArgumentError(f"the request has {len(tensors):,} inputs; the limit is {MAX_INPUTS}")
    if len(raw) not in (0, len(tensors)):
        raise InvalidArgumentError(f"raw_input_contents must have one entry for each of the {len(tensors)} inputs")
    if (
        sum(abs(math.prod(each.shape[:_MAX_DIMENSIONS])) for each in tensors if each.name != "lora_weights")
        > _MAX_VALUES
    ):
        raise InvalidArgumentError(f"{TOO_LARGE}, and its other inputs may have {_MAX_VALUES:,} values together")
    inputs = {}
    for index, tensor in enumerate(tensors):
        try:
            if tensor.name in inputs:
                raise ValueError("it is given twice")
            inputs[tensor.name] = _read(tensor, raw[index] if raw else None)
        except (ValueError, OverflowError) as error:
            raise InvalidArgumentError(f"cannot read the input {tensor.name!r:.80}: {error}") from None
    return inputs


def add_output(response: pb.InferResponse, name: str, datatype: str, values: Any) -> None:
    """Adds an output tensor to a response. `values` is nested lists of numbers or, for BYTES, one string."""
    if datatype == "BYTES":
        text = values.encode()
        shape, raw = (1,), len(text).to_bytes(4, "little") + text
    else:
        array = np.array(values, DATATYPES[datatype].numpy)
        shape, raw = array.shape, array.tobytes()
    response.outputs.add(name=name, datatype=datatype, shape=shape)
    response.raw_output_contents.append(raw)


def _varint(reader: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 35, 7):
        if not (byte := reader.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError


def _read(tensor: pb.Tensor, raw: memoryview | None) -> Array:
    if "shared_memory_region" in tensor.parameters:
        raise ValueError("shared memory is not supported")
    if (datatype := DATATYPES.get(tensor.datatype)) is None:
        raise ValueError(f"there is no datatype {tensor.datatype!r:.40}")
    if len(tensor.shape) > _MAX_DIMENSIONS or min(tensor.shape, default=0) < 0:
        raise ValueError(f"{tensor.shape[: _MAX_DIMENSIONS + 1]} is not a shape")
    if raw is None:
        if datatype.field is None:
            raise ValueError(f"{tensor.datatype} can only be sent in raw_input_contents")
        typed = getattr(tensor.contents, datatype.field)
        _check_count(len(typed), tensor)
        values = np.fromiter((value for value in typed), datatype.numpy, len(typed))  # A generator lets go of the GIL.
    elif tensor.contents.ByteSize():
        raise ValueError("it has both typed and raw contents")
    else:
        values = np.array(_strings(raw), object) if datatype.numpy == "O" else np.frombuffer(raw, datatype.numpy)
    _check_count(values.size, tensor)
    return values.reshape(tensor.shape)


def _check_count(values: int, tensor: pb.Tensor) -> None:
    if values != math.prod(tensor.shape):
        raise ValueError(f"it has {values:,} values, which do not make the shape {list(tensor.shape)}")


def _strings(raw: memoryview) -> list[bytes]:
    """Splits raw BYTES contents into strings. Each string follows four bytes that give its length."""
    strings: list[bytes] = []
    end = 0
    while end < len(raw):
        start = end + 4
        end = start + int.from_bytes(raw[end:start], "little")
        if end > len(raw):
            raise ValueError("its last string is cut short")
        if len(strings) == _MAX_STRINGS:
            raise ValueError(f"it has more than {_MAX_STRINGS:,} strings")
        strings.append(bytes(raw[start:end]))
    return strings

"""The two ways in which an adapter arrives over HTTP: as a form, and as a path under --adapter-root."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from pydantic import field_validator
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from lora_cache.adapters.config import CONFIG_FILE, MAX_CONFIG_BYTES
from lora_cache.adapters.sources import SAFETENSORS_FILE, AdapterFiles
from lora_cache.adapters.text_files import TEXT_FILES, abridge, max_bytes_of, read_text_files
from lora_cache.engine import handle_of
from lora_cache.errors import (
    AlreadyExistsError,
    DeadlineExceededError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
)
from lora_cache.messages import Adapter
from lora_cache.validation import parse_task_id
from server.context import ServerContext
from server.http.parameters import NeutralValues, Parameters
from server.http.replies import BadRequestError
from server.limits import BODY_SECONDS
from server.staging import UploadHeader

logger = logging.getLogger("lora_cache")


class LoadRequest(Parameters):
    """vLLM's request to load an adapter from a path."""

    lora_name: str
    lora_path: str
    load_inplace: bool = False
    base_model_name: str = ""

    def neutral_values(self) -> NeutralValues:
        return {"is_3d_lora_weight": (False,)}


class _FormFields(Parameters):
    """The text fields of an upload's form. Each goes to the field of the same name in `UploadHeader`."""

    lora_task_id: int | None = None
    replace: bool = False
    name: str = ""
    model: str = ""

    @field_validator("lora_task_id", mode="before")
    @classmethod
    def _parse_task_id(cls, text: str) -> int | None:
        if (task_id := parse_task_id(text)) is None and text:
            raise BadRequestError(f"lora_task_id must be a whole number, not {text!r:.80}", "lora_task_id")
        return task_id

    @field_validator("replace", mode="before")
    @classmethod
    def _parse_replace(cls, text: str) -> bool:
        if (word := text.lower()) not in ("", "true", "false"):
            raise BadRequestError(f"replace must be true or false, not {word!r:.80}", "replace")
        return word == "true"


_FIELDS_BEFORE_WEIGHTS = ("config", *TEXT_FILES, *_FormFields.model_fields)


class _Form:
    """Reads a multipart body as it arrives. Starlette's own reader would spool it to disk, outside every limit."""

    def __init__(self, request: Request) -> None:
        kind, options = parse_options_header(request.headers.get("content-type"))
        if kind != b"multipart/form-data" or b"boundary" not in options:
            raise BadRequestError("an upload is a multipart/form-data body, with a config and then weights", http=415)
        self._chunks = request.stream()
        # This holds each field's name and then its bytes in pieces. None marks the end of the form.
        self._parsed: deque[str | bytes | None] = deque()
        self._header_name = self._header_value = self._field = b""
        callbacks: Any = {
            "on_header_field": self._on_header_name,
            "on_header_value": self._on_header_value,
            "on_header_end": self._on_header_end,
            "on_headers_finished": self._on_field,
            "on_part_data": lambda chunk, start, end: self._parsed.append(bytes(chunk[start:end])),
            "on_end": lambda: self._parsed.append(None),
        }
        self._parser = MultipartParser(options[b"boundary"], callbacks)

    async def next(self) -> str | bytes | None:
        while not self._parsed:
            if (chunk := await anext(self._chunks, None)) is None:
                raise BadRequestError("the form ends before its closing boundary")
            self._parser.write(chunk)
        return self._parsed.popleft()

    def _on_header_name(self, chunk: bytes, start: int, end: int) -> None:
        self._header_name += chunk[start:end]

    def _on_header_value(self, chunk: bytes, start: int, end: int) -> None:
        self._header_value += chunk[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._field = parse_options_header(self._header_value)[1].get(b"name", b"")
        self._header_name = self._header_value = b""

    def _on_field(self) -> None:
        self._parsed.append(self._field.decode(errors="replace"))
        self._field = b""


class _TextRoom:
    """Counts the bytes of text files that one form holds in memory, against a limit for all forms together."""

    _LIMIT_BYTES = 256 << 20
    _all_bytes = 0

    def __enter__(self) -> "_TextRoom":
        self._own_bytes = 0
        return self

    def take(self, size_bytes: int) -> None:
        if _TextRoom._all_bytes + size_bytes > self._LIMIT_BYTES:
            raise ResourceExhaustedError("too many uploads are sending their tokenizers at once: retry later")
        _TextRoom._all_bytes += size_bytes
        self._own_bytes += size_bytes

    def __exit__(self, *_: object) -> None:
        _TextRoom._all_bytes -= self._own_bytes


async def upload_form(context: ServerContext, request: Request) -> Adapter:
    if "content-length" not in request.headers:
        raise BadRequestError("an upload needs a Content-Length", http=411)
    try:
        form = _Form(request)
        with _TextRoom() as room:
            fields = await _leading_fields(form, room)
            header = await context.run_codec(lambda: _header(fields, int(request.headers["content-length"])))
        return await context.receive_upload(header, _weights(form))
    except FormParserError as error:
        raise BadRequestError(f"the form is malformed: {error}") from None


async def _leading_fields(form: _Form, room: _TextRoom) -> dict[str, bytearray]:
    fields: dict[str, bytearray] = {}
    name = ""
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while (piece := await form.next()) != "weights":
                if piece is None:
                    raise BadRequestError("the form has no weights", "weights")
                if isinstance(piece, bytes):
                    fields[name] += piece
                    room.take(len(piece) * (name in TEXT_FILES))
                    if len(fields[name]) > (limit := max_bytes_of(name) if name in TEXT_FILES else MAX_CONFIG_BYTES):
                        raise BadRequestError(f"{name} has more than {limit:,} bytes", name, http=413)
                elif (name := piece[:80]) in fields or name not in _FIELDS_BEFORE_WEIGHTS:
                    problem = "is given twice" if name in fields else "is not supported"
                    raise BadRequestError(f"the field {name!r} {problem}", name)
                else:
                    fields[name] = bytearray()
    except TimeoutError:
        raise DeadlineExceededError(f"the weights did not begin within {BODY_SECONDS} seconds") from None
    return fields


def _header(sent: dict[str, bytearray], body_bytes: int) -> UploadHeader:
    if "config" not in sent:
        raise BadRequestError(f"the form needs a config, which is {CONFIG_FILE}, before its weights", "config")
    config = bytes(sent.pop("config"))
    text = {name: abridge(name, bytes(sent.pop(name))) for name in TEXT_FILES if name in sent}
    fields = _FormFields.parse({name: _text(name, value) for name, value in sent.items()})
    return UploadHeader(config=config, text=text, weights_bytes=body_bytes, size_is_exact=False, **fields.model_dump())


def _text(name: str, value: bytearray) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise BadRequestError(f"{name} is not UTF-8", name) from None


async def _weights(form: _Form) -> AsyncIterator[bytes]:
    while isinstance(piece := await form.next(), bytes):
        yield piece
    if piece is not None:
        raise BadRequestError(f"the field {piece!r:.80} must come before the weights", piece[:80])


async def upload_path(context: ServerContext, body: LoadRequest) -> None:
    label, path, replace = body.lora_name, body.lora_path, body.load_inplace
    if not label:
        raise BadRequestError("lora_name is empty", "lora_name")
    if (root := context.adapter_root) is None:
        raise PermissionDeniedError("this server reads no adapters by path: start it with --adapter-root, or upload")
    task_id, engine = parse_task_id(label), context.engine
    root /= handle_of(engine).tenant  # A tenant reads only from the sub-folder that has its name.
    name, model = label if task_id is None else "", _served_name(context, body.base_model_name)
    try:
        await context.run_upload(
            lambda: engine.upload_adapter(
                _files(root, path), lora_task_id=task_id, name=name, replace=replace, model=model
            )
        )
    except AlreadyExistsError as error:  # This route calls `replace` by vLLM's name for it.
        raise AlreadyExistsError(str(error).replace("set replace (--replace)", "set load_inplace")) from None


def _served_name(context: ServerContext, base_model_name: str) -> str:
    """Returns the base model that a load names, either as it is served or by its hub name or folder."""
    models = handle_of(context.engine).models
    names = {model.checkpoint.name: model.name for model in models} | {model.name: model.name for model in models}
    if base_model_name and base_model_name not in names and len(models) == 1:
        # For vLLM this is only a label, and one model has many spellings. The adapter's shapes are still checked.
        logger.warning("base_model_name is %.200r, but the adapter is loaded for %r", base_model_name, models[0].name)
        return ""
    return names.get(base_model_name, base_model_name)


def _files(root: Path, folder: str) -> AdapterFiles:
    """Opens an adapter under the root. Its weights must be a safetensors file, so nothing is unpickled.

    Every failure gets the same refusal, so that a caller learns nothing about what lies outside the root.
    """

    def under_root(path: Path) -> Path:
        real = Path(os.path.realpath(path, strict=True))
        real.relative_to(real_root)  # This raises ValueError if a link leads outside.
        return real

    try:
        real_root, asked = Path(os.path.realpath(root)), Path(os.path.normpath(root / folder))
        paths = (asked, asked / CONFIG_FILE, asked / SAFETENSORS_FILE)
        _, config, weights = real = [Path(os.path.realpath(path, strict=True)) for path in paths]
        if all(path.is_relative_to(real_root) for path in real) and config.is_file() and weights.is_file():
            with config.open("rb") as file:
                return AdapterFiles(file.read(MAX_CONFIG_BYTES + 1), weights, read_text_files(asked, under_root))
    except InvalidArgumentError:
        raise
    except (OSError, ValueError):
        pass
    raise NotFoundError(
        f"{folder!r:.200} is not a readable folder under --adapter-root with {CONFIG_FILE} and {SAFETENSORS_FILE}"
    )

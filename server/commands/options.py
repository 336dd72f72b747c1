"""The flags that several commands share. `cli.py` gives every flag its LORA_CACHE_* variable."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import CallbackParam, Option

import lora_cache
from lora_cache.errors import InvalidArgumentError, NotFoundError
from lora_cache.security import Tls, check_key
from lora_cache.settings import Settings
from lora_cache.validation import parse_task_id

if TYPE_CHECKING:
    from lora_cache import Client

T = TypeVar("T")

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 50051
DEFAULT_SERVER = f"{DEFAULT_HOST}:{DEFAULT_PORT}"

Command = Callable[..., None]
Connect = Callable[[], "Client"]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
AdapterDigest = Annotated[
    str, Option("--digest", metavar="DIGEST", help="One of the adapter's kept versions.", show_default=False)
]
BaseModel = Annotated[
    str, Option("--model", metavar="MODEL", help="The base model, if the server has several.", show_default=False)
]

# For each field of Settings, this gives the placeholder of its flag's value, and its help.
_SETTING_FLAGS = {
    "device": ("auto|cpu|cuda[:N]", "Where the model runs."),
    "dtype": ("auto|float32|bfloat16|float16", "How weights, adapters and KV are stored. auto: as the checkpoint is."),
    "quantize": ("int8|int4|nf4", "Quantise the weights as they load. nf4 gives the base that QLoRA trains on."),
    "activations": ("auto|exact|int8", "The arithmetic. auto: int8 with --quantize int8|int4 on a CPU."),
    "kv_dtype": ("auto|int8", "How KV is stored. auto: as --dtype. int8 fits nearly twice the tokens of 16 bits."),
    "kernels": ("auto|cpu|triton|reference", "Which kernels compute."),
    "tensor_parallel": ("N", "Split each model over N devices. Sizes are for each of them."),
    "device_cache": ("SIZE", "The device tier, which adapters and KV share: 100MiB, 10000tokens or 45%."),
    "device_memory": ("SIZE", "Instead of --device-cache: weights, workspace and device tier together."),
    "host_cache": ("SIZE", "The host tier."),
    "watermark": ("SIZE", "The part of the device tier that new requests must leave reclaimable."),
    "max_model_len": ("N", "The most tokens in one request, prompt and output together."),
    "max_batch_size": ("N", "The most requests in one step."),
    "max_batch_tokens": ("N", "The most tokens in one step."),
    "speculate": ("N", "Verify up to N guessed tokens of a request in a step, if it has room. The output is the same."),
    "max_waiting_requests": ("N", "The length of the queue. Requests beyond it get RESOURCE_EXHAUSTED."),
    "chat_template": (
        "FILE",
        "A Jinja chat template in place of the base model's. An adapter's own still comes first.",
    ),
    "served_model_name": ("NAME", "The name by which requests call the base model. Repeat it for several models."),
}


def flags_of(**builders: Callable[..., object]) -> Callable[[Command], Command]:
    """Replaces a command's parameter with the flags of the function that builds its value."""
    ((name, build),) = builders.items()
    flags = inspect.signature(build).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            value = build(**{flag: arguments.pop(flag) for flag in flags})
            command(**arguments, **{name: value})

        own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != name]
        return _with_parameters(run, [*own, *flags.values()])

    return decorate


def _with_parameters(function: Callable[..., T], parameters: Sequence[inspect.Parameter]) -> Callable[..., T]:
    by_keyword = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    function.__signature__ = inspect.Signature(by_keyword)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function


def key_option(help_text: str) -> Any:
    return Option(metavar="KEY", help=help_text, callback=_check_key)


def keys_option(help_text: str) -> Any:
    return Option(metavar="KEY", help=f"{help_text} Repeatable.", callback=_check_keys)


def pem_option(help_text: str) -> Any:
    return Option(metavar="FILE", help=help_text, callback=_refuse_empty_variable)


def folder_option(help_text: str) -> Any:
    return Option(metavar="DIR", help=help_text, callback=_check_folder)


def _check_folder(option: CallbackParam, folder: str | None) -> str | None:
    """Refuses an empty folder name. An unset shell variable gives one, and no guess at its meaning is safe."""
    if folder == "":
        raise InvalidArgumentError(f"{option.opts[0]} is empty: give it a folder, or leave it out")
    return folder or _refuse_empty_variable(option, None)


def _check_key(option: CallbackParam, key: str | None) -> str | None:
    return _refuse_empty_variable(option, None) if key is None else check_key(option.opts[0], key)


def _check_keys(option: CallbackParam, keys: list[str] | None) -> list[str]:
    """Checks a repeated flag's keys. A variable holds one key, although Typer has split it at its spaces."""
    if (variable := os.environ.get(str(option.envvar))) and variable.split() == [*(keys or ())]:
        keys = [variable]
    return [check_key(option.opts[0], key) for key in _refuse_empty_variable(option, keys or None) or ()]


def _refuse_empty_variable(option: CallbackParam, value: Any) -> Any:
    """Refuses an empty variable. Typer would take it for an absent one, and a missing secret would open the server."""
    if value is None and os.environ.get(str(option.envvar)) == "":
        raise InvalidArgumentError(f"{option.envvar} is empty: give it a value, or unset it")
    return value


def _connect(
    server: Annotated[str, Option("--server", metavar="HOST:PORT", help="The server to talk to.")] = DEFAULT_SERVER,
    api_key: Annotated[str | None, key_option("The server's API key.")] = None,
    admin_key: Annotated[str | None, key_option("The server's admin key, sent instead of the API key.")] = None,
    tls: Annotated[bool, Option("--tls", help="Use TLS. The other --tls flags imply it.")] = False,
    tls_ca: Annotated[Path | None, pem_option("Trust this authority, not the public ones.")] = None,
    tls_client_cert: Annotated[Path | None, pem_option("A certificate, for mutual TLS.")] = None,
    tls_client_key: Annotated[Path | None, pem_option("Its private key.")] = None,
) -> Connect:
    files = Tls(cert=tls_client_cert, key=tls_client_key, ca=tls_ca)
    return lambda: lora_cache.Client(server, api_key=admin_key or api_key, tls=files if tls or files != Tls() else None)


def _flag_for(field: dataclasses.Field[Any]) -> inspect.Parameter:
    metavar, help_text = _SETTING_FLAGS[field.name]
    option = Option("--" + field.name.replace("_", "-"), metavar=metavar, help=help_text)
    kind: Any = {"N": int, "NAME": list[str]}.get(metavar, str)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)


with_client = flags_of(connect=_connect)
with_settings = flags_of(
    settings=_with_parameters(lambda **flags: Settings(**flags), list(map(_flag_for, dataclasses.fields(Settings))))
)


def adapter_for_request(client: "Client", id_or_name: str) -> int | str:
    """Returns the task id, which servers of every release take, or else the name.

    A server that is sent a name which it lacks says when and why the adapter left, and counts the miss.
    """
    try:
        return find_task_id(client, id_or_name)
    except NotFoundError:
        return id_or_name


def find_task_id(client: "Client", id_or_name: str) -> int:
    if (lora_task_id := parse_task_id(id_or_name)) is not None:
        return lora_task_id
    if id_or_name and (named := client.list_adapters(name=id_or_name, limit=1)):
        return named[0].lora_task_id
    raise NotFoundError(f"no adapter is named {id_or_name!r}: see `lora-cache adapters list`")

"""`lora-cache serve`."""

import contextlib
import logging
import resource
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from typer import Argument, BadParameter, Exit, Option

from lora_cache.engine import handle_of
from lora_cache.errors import AlreadyExistsError, InvalidArgumentError, LoraCacheError
from lora_cache.security import Tls
from lora_cache.settings import DEFAULT_REFRESH_SECONDS, DEFAULT_TIMEOUT_SECONDS, Settings
from lora_cache.tenants import TenantsFile
from lora_cache.units import parse_size
from lora_cache.validation import parse_task_id
from server.access import Access
from server.commands.options import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    flags_of,
    folder_option,
    keys_option,
    pem_option,
    with_settings,
)
from server.gc_tuning import tune_gc_for_serving, tune_gc_for_startup
from server.logs import log_to_stderr, logging_in_background
from server.terminal import one_line

if TYPE_CHECKING:
    from lora_cache import Engine
    from server.fronts import Fronts

logger = logging.getLogger("lora_cache")

_FAILURE_GRACE_SECONDS = 2  # This leaves time to send every caller the engine's error.


class _StartingAdapter(NamedTuple):
    label: str
    source: str
    lora_task_id: int | None


def build_fronts(
    host: Annotated[str, Option("--host", metavar="HOST", help="The address to listen on.")] = DEFAULT_HOST,
    port: Annotated[
        int, Option("--port", metavar="PORT", min=0, max=65535, help="The gRPC port. 0 picks a free one.")
    ] = DEFAULT_PORT,
    http_port: Annotated[str, Option(metavar="PORT|off", help="The HTTP port. 0 picks a free one.")] = "8000",
    api_key: Annotated[list[str] | None, keys_option("A key for inference. Alone, it also changes adapters.")] = None,
    admin_key: Annotated[list[str] | None, keys_option("A key for changing adapters, and for all else.")] = None,
    tenants: Annotated[Path | None, pem_option("The tenants' keys and limits, in TOML. SIGHUP reads it again.")] = None,
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Listen beyond loopback without --api-key.")
    ] = False,
    tls_cert: Annotated[Path | None, pem_option("Serve TLS with this certificate chain.")] = None,
    tls_key: Annotated[Path | None, pem_option("The private key of --tls-cert.")] = None,
    tls_client_ca: Annotated[
        Path | None, pem_option("Mutual TLS: admit only clients whose certificates this signed.")
    ] = None,
    adapter_root: Annotated[str | None, folder_option("Let /v1/load_lora_adapter read under this folder.")] = None,
    max_message_size: Annotated[
        str, Option(metavar="SIZE", help="The largest gRPC message. KServe's inline weights are one message.")
    ] = "1GiB",
    public_metrics: Annotated[
        bool, Option("--public-metrics", help="Serve /metrics without a key. It names the adapters.")
    ] = False,
    http_keep_alive: Annotated[
        int, Option(metavar="SECONDS", min=1, max=86_400, help="How long an idle HTTP connection stays open.")
    ] = 75,
    exclude_input_in_output: Annotated[
        bool, Option("--exclude-input-in-output", help="By default, leave the prompt out of TensorRT-LLM's answers.")
    ] = False,
) -> "Fronts":
    """Checks the flags, and returns fronts that are not listening yet."""
    from server.context import FrontOptions, ServerContext
    from server.fronts import Fronts, is_only_loopback

    http_port_number = parse_task_id(http_port)
    if http_port != "off" and (http_port_number is None or http_port_number > 65535):
        raise BadParameter(f"{http_port!r} is neither a port nor off.", param_hint="--http-port")
    if not 2**21 <= (max_message_bytes := parse_size(max_message_size, "--max-message-size")) <= 2**31:
        raise InvalidArgumentError("--max-message-size must be from 2MiB to 2GiB")
    if (root := Path(adapter_root).expanduser().resolve() if adapter_root else None) and not root.is_dir():
        raise InvalidArgumentError(f"--adapter-root {adapter_root!r} is not a folder")
    if public_metrics and tenants:
        raise InvalidArgumentError("--public-metrics cannot go with --tenants: it would show each of them the others")
    options = FrontOptions(public_metrics, http_keep_alive, exclude_input_in_output)
    context = ServerContext(Access(api_key, admin_key, tenants), root, options)
    if not (api_key or tenants or allow_unauthenticated or is_only_loopback(host)):
        raise InvalidArgumentError(
            f"--host {host} is not loopback, and without --api-key anyone who reaches it can use the server: "
            "set --api-key, or pass --allow-unauthenticated"
        )
    tls = Tls(cert=tls_cert, key=tls_key, ca=tls_client_ca) if tls_cert or tls_key else None
    if tls_client_ca and not tls:
        raise InvalidArgumentError("--tls-client-ca needs --tls-cert and --tls-key")
    return Fronts(host, port, http_port=http_port_number, context=context, tls=tls, max_message_bytes=max_message_bytes)


@with_settings
@flags_of(fronts=build_fronts)
def serve(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="A hub name or a folder. Several share the tiers.")],
    settings: Settings,
    fronts: "Fronts",
    adapter_flags: Annotated[
        list[str] | None,
        Option(
            "--adapter",
            metavar="NAME=SOURCE",
            help="Load a folder or a hub name at start. A NAME of digits is the task id. Repeatable.",
        ),
    ] = None,
    adapter_store: Annotated[
        str | None, folder_option("Keep adapters in this folder, so that they outlast eviction and restarts.")
    ] = None,
    shared_store: Annotated[
        bool, Option("--shared-store", help="Let other servers use the same --adapter-store.")
    ] = False,
    keep_versions: Annotated[
        int, Option(metavar="N", min=0, help="Keep this many replaced versions of each adapter in the store.")
    ] = 0,
    adapter_source: Annotated[
        list[str] | None,
        Option(
            metavar="FOLDER|URL",
            help="Fetch adapters from a folder, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or hf://ORG. Repeatable.",
        ),
    ] = None,
    adapter_source_refresh: Annotated[
        int, Option(metavar="SECONDS", min=0, help="How soon a change in a source is noticed.")
    ] = DEFAULT_REFRESH_SECONDS,
    adapter_source_timeout: Annotated[
        int, Option(metavar="SECONDS", min=1, help="How long one adapter's download, or one listing, may take.")
    ] = DEFAULT_TIMEOUT_SECONDS,
    grace_seconds: Annotated[
        int, Option(metavar="N", min=0, max=86_400, help="How long calls under way may take after SIGTERM.")
    ] = 25,
    log_level: Annotated[Literal["info", "warning", "error"], Option(help="info has a line a request.")] = "info",
    log_format: Annotated[Literal["text", "json"], Option(help="json writes one object a line.")] = "text",
) -> None:
    """Serve base models and their adapters over gRPC and HTTP."""
    adapters = _parse_adapters(adapter_flags or [])
    log_to_stderr(log_level.upper(), as_json=log_format == "json")
    allow_many_connections()
    tune_gc_for_startup()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if tenants := fronts.context.access.tenants:
        signal.signal(signal.SIGHUP, lambda *_: reload_tenants(tenants))

    # The fronts start before the engine, and must also stop before it. The log outlasts both.
    log, last = contextlib.ExitStack(), contextlib.ExitStack()
    with contextlib.suppress(KeyboardInterrupt), log, last, fronts:
        from lora_cache import Engine

        engine = last.enter_context(
            Engine(
                models,
                adapter_store=adapter_store,
                shared_store=shared_store,
                keep_versions=keep_versions,
                adapter_source=adapter_source,
                adapter_source_refresh=adapter_source_refresh,
                adapter_source_timeout=adapter_source_timeout,
                tenants=tenants,
                **vars(settings),
            )
        )
        _load_adapters(engine, adapters)
        tune_gc_for_serving()
        if fronts.http_url:
            logger.info("HTTP is on %s", fronts.http_url)
        log.enter_context(logging_in_background())
        _serve_until_signalled(fronts, engine, grace_seconds)


def reload_tenants(tenants: TenantsFile) -> None:
    try:
        tenants.reload()
    except LoraCacheError as error:
        logger.error("the tenants stay as they were: %s", error)
    else:
        logger.info("Tenants read again from %s: %d", tenants.path, len(tenants.current.by_name))


def allow_many_connections() -> None:
    """Raises the limit on open files to its maximum.

    Each HTTP request in the queue holds a file. The usual 1,024 would run out before the queue is full, and the store's
    reads would then fail.
    """
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _serve_until_signalled(fronts: "Fronts", engine: "Engine", grace_seconds: int) -> None:
    """Serves until a signal comes or the engine fails. The first signal starts the drain, and a second one ends it."""
    with contextlib.suppress(KeyboardInterrupt):
        fronts.serve(engine)
        print(f"lora-cache is ready on {fronts.address}", flush=True)
        while handle_of(engine).failure is None:
            # The sleep is short, because a signal that lands on another thread is handled only when this one wakes.
            time.sleep(0.1)
    if handle_of(engine).failure is None and (calls := fronts.drain(0)):
        logger.info("Calls under way: %d. They have %d s, or until a second signal", calls, grace_seconds)
        if calls := fronts.drain(grace_seconds):
            logger.warning("the grace period is over; calls cut off: %d", calls)
    if handle_of(engine).failure is not None:
        fronts.drain(_FAILURE_GRACE_SECONDS)
        logger.error("exiting, because %s", handle_of(engine).failure)
        raise Exit(1)


def _parse_adapters(flags: Sequence[str]) -> list[_StartingAdapter]:
    """Parses the --adapter flags. Those with a task id come first, so that no other is given one of their ids."""
    adapters: dict[int | str, _StartingAdapter] = {}
    for flag in flags:
        label, _, source = flag.partition("=")
        if not label or not source:
            raise InvalidArgumentError(f"--adapter takes NAME=SOURCE, such as sql=./sql-lora or 7=./lora, not {flag!r}")
        lora_task_id = parse_task_id(label)
        if (key := label if lora_task_id is None else lora_task_id) in adapters:
            raise InvalidArgumentError(f"--adapter gives {label!r} twice")
        adapters[key] = _StartingAdapter(label, source, lora_task_id)
    return sorted(adapters.values(), key=lambda adapter: adapter.lora_task_id is None)


def _load_adapters(engine: "Engine", adapters: Sequence[_StartingAdapter]) -> None:
    from lora_cache.adapters.base_model import base_model_of
    from lora_cache.adapters.sources import open_source

    loaded_ids, names = set(), {model.checkpoint.name: model.name for model in handle_of(engine).models}
    for label, source, lora_task_id in adapters:
        try:
            with open_source(source) as files:
                name, model = label if lora_task_id is None else "", names[base_model_of(files, [*names])]
                loaded = engine.upload_adapter(files, lora_task_id=lora_task_id, name=name, model=model)
        # The adapter was replaced during an earlier run, which must not stop a restart.
        except AlreadyExistsError as error:
            advice = "To change it, use `adapters upload --replace`"
            logger.warning("--adapter %s is not loaded, and the stored one stays: %s. %s", label, error, advice)
            continue
        except LoraCacheError as error:
            raise type(error)(f"--adapter {label}: {error}") from None
        loaded_ids.add(loaded.lora_task_id)
        logger.info("Loaded task %d from %s=%s", loaded.lora_task_id, label, one_line(source))
        for warning in loaded.warnings:
            logger.warning("adapter %s: %s", label, one_line(warning))
    if any(handle_of(engine).find_description(lora_task_id) is None for lora_task_id in loaded_ids):
        raise InvalidArgumentError(
            f"the {len(adapters)} adapters of --adapter do not fit in the host tier together: raise --host-cache"
        )

"""The application's two deployments. A Replica is a whole server, and a Front relays each call to one.

Ray chooses the replica, but a call's bytes go straight to that replica's own ports. So its fronts give the limits,
errors and streams that a single server's do, and no token passes through Ray's object store.
"""

import asyncio
import contextlib
import hashlib
import logging
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

import lora_cache
from lora_cache.engine import handle_of
from lora_cache.errors import LoraCacheError, NotFoundError
from server.commands.serve import allow_many_connections, build_fronts, reload_tenants
from server.context import FrontOptions
from server.gc_tuning import tune_gc_for_serving
from server.logs import log_to_stderr, logging_in_background
from server.ray.affinity import FAILED, Addresses, AffinityRouter, Report, report_of, routing_id
from server.ray.config import Config, access_flags, parse_config
from server.ray.grpc_relay import GrpcRelay
from server.ray.http_relay import HttpRelay
from server.ray.replicas import Replicas

logger = logging.getLogger("lora_cache")

_REPORT_SECONDS = 1
_HEALTH_CHECK_SECONDS = 2
_EXIT_SECONDS = 10  # Ray kills a process this long after its grace period has ended.
_MOST_CALLS_BEING_PLACED = 10_000  # This is high so that each engine's own queue sets the real limit.


def build_app(args: dict[str, Any]) -> serve.Application:
    """Builds the application. Serve's config file names this function as `server.ray:build_app`."""
    config = parse_config(args)
    on_gpus = config.device.startswith("cuda") or (config.device == "auto" and "GPU" in ray.cluster_resources())
    shared: dict[str, Any] = {
        "graceful_shutdown_timeout_s": config.grace_seconds + _EXIT_SECONDS,
        "logging_config": {"enable_access_log": False},
    }
    routing: dict[str, Any] = {
        "request_router_class": AffinityRouter,
        "request_routing_stats_period_s": _REPORT_SECONDS,
    }
    replica = serve.deployment(
        ray_actor_options={"num_gpus": config.tensor_parallel if on_gpus else 0},
        max_ongoing_requests=_MOST_CALLS_BEING_PLACED,
        max_queued_requests=_MOST_CALLS_BEING_PLACED,
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        request_router_config=RequestRouterConfig(**routing),
        **shared,
    )(Replica)
    # A node can have only one front, because a front's ports are fixed.
    front = serve.deployment(ray_actor_options={"num_cpus": 0}, max_replicas_per_node=1, **shared)(Front)
    return front.bind(config, replica.bind(config))


class _Server:
    """The base of both deployments. It logs, listens and drains as `lora-cache serve` does."""

    def __init__(self, config: Config, host: str, **flags: Any) -> None:
        self._open = contextlib.ExitStack()
        self._grace_seconds = config.grace_seconds
        log_to_stderr(config.log_level.upper(), as_json=config.log_format == "json")
        allow_many_connections()
        flags |= {name: getattr(config, name) for name in FrontOptions._fields}
        self._fronts = build_fronts(host, **access_flags(config, host), **flags)
        self._tenants, self._tenants_stamp = self._fronts.context.access.tenants, b""

    def _follow_tenants(self) -> None:
        """Reads the tenants file again if it has changed. Ray gives no way to send all its processes a SIGHUP."""
        if self._tenants:
            try:
                stamp = hashlib.sha256(self._tenants.path.read_bytes()).digest()
            except OSError:
                stamp = b"unreadable"
            if stamp != self._tenants_stamp:
                self._tenants_stamp = stamp
                reload_tenants(self._tenants)

    def __del__(self) -> None:
        """Drains and stops the server. Serve calls this once it has stopped sending new calls here."""
        with self._open:
            if hasattr(self, "_listening") and (calls := self._fronts.drain(self._grace_seconds)):
                logger.warning("the grace period is over; calls cut off: %d", calls)
            self.__dict__.pop("_listening", None)

    def _listen(self) -> None:
        tune_gc_for_serving()
        self._open.enter_context(logging_in_background())
        self._listening = self._open.enter_context(self._fronts)


class Replica(_Server):
    def __init__(self, config: Config) -> None:
        host = ray.util.get_node_ip_address()
        super().__init__(config, host=host, port=0, http_port="0", adapter_root=config.adapter_root)
        self._engine = self._open.enter_context(
            lora_cache.Engine(
                config.model,
                adapter_store=config.adapter_store,
                shared_store=True,
                keep_versions=config.keep_versions,
                adapter_source=config.adapter_source,
                adapter_source_refresh=config.adapter_source_refresh,
                adapter_source_timeout=config.adapter_source_timeout,
                tenants=self._tenants,
                **config.engine_settings,
            )
        )
        self._listen()
        self._fronts.serve(self._engine)
        logger.info("This replica is on %s, and its status page on %s", self._fronts.address, self._fronts.http_url)

    # Ray Serve calls the next three methods by name.

    async def record_replica_metadata(self) -> dict[str, str]:
        return Addresses(self._fronts.address, str(self._fronts.http_url))._asdict()

    async def record_routing_stats(self) -> Report:
        try:
            return await asyncio.to_thread(lambda: report_of(*handle_of(self._engine).held_task_ids()))
        except LoraCacheError:
            return FAILED

    async def check_health(self) -> None:
        await asyncio.to_thread(self._follow_tenants)
        if failure := handle_of(self._engine).failure:
            raise RuntimeError(str(failure))

    async def routing_id_of(self, tenant: str, id_or_name: int | str) -> int | None:
        try:
            engine = handle_of(self._engine.as_tenant(tenant))
            task_id = engine.known_task_id(id_or_name) if isinstance(id_or_name, str) else id_or_name
            if task_id is None:
                task_id = await asyncio.to_thread(engine.task_id_of, str(id_or_name))
        except NotFoundError:  # It may be in a source, which only the replica that gets the call should ask.
            task_id = engine.source_id(str(id_or_name))
        except LoraCacheError:
            return None
        return None if task_id is None else routing_id(engine.key_of(task_id))


class Front(_Server):
    """The deployment that has the public ports. It is also the `Relay` of its own `ServerContext`."""

    def __init__(self, config: Config, handle: DeploymentHandle[object]) -> None:
        super().__init__(
            config,
            host=config.host,
            port=config.port,
            http_port=str(config.http_port),
            tls_cert=config.tls_cert,
            tls_key=config.tls_key,
            tls_client_ca=config.tls_client_ca,
            max_message_size="64MiB",  # Only KServe's messages are larger, and they are not relayed.
        )
        context, self._replicas = self._fronts.context, Replicas(handle)
        self.grpc_handler = GrpcRelay(context, self._replicas).handler
        self.http_app = HttpRelay(context, self._replicas)
        context.relay = self
        self._listen()
        self._watching = asyncio.get_running_loop().create_task(self._watch())

    @property
    def ready(self) -> bool:
        return bool(self._replicas.running)

    async def check_health(self) -> None:
        if self._watching.done():
            self._watching.result()

    async def _watch(self) -> None:
        while True:
            await asyncio.to_thread(self._follow_tenants)
            was_ready = self.ready
            await self._replicas.refresh()
            if self.ready != was_ready:
                await asyncio.to_thread(self._fronts.report_health)
                logger.info(
                    "lora-cache is %s on %s", "ready" if self.ready else "without replicas", self._fronts.address
                )
            await asyncio.sleep(_REPORT_SECONDS)

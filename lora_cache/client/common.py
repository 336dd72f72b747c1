"""The code that `Client` and `AsyncClient` share, which is everything that does not wait."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import grpc

from lora_cache import wire
from lora_cache.adapters.sources import AdapterSource, open_source
from lora_cache.errors import InvalidArgumentError, LoraCacheError, UnavailableError
from lora_cache.messages import Adapter, Tier
from lora_cache.security import Tls, check_key, is_loopback
from lora_cache.v1 import lora_cache_pb2 as pb
from lora_cache.validation import REQUEST_ID_HEADER, check_digest, check_text, check_upload_target
from lora_cache.wire import whole_number

UPLOAD_CHUNK_BYTES = 1 << 20
# During a call, a silent server is pinged after this long, and has as long again to answer. A server that is frozen or
# lost closes no connection. Servers allow a ping every 10 seconds.
KEEPALIVE_SECONDS = 20

_ERRORS = {kind.status: kind for kind in LoraCacheError.__subclasses__()} | {LoraCacheError.status: LoraCacheError}


class Target:
    """A server's address and credentials. It opens channels to the server, and translates the errors of calls."""

    def __init__(self, address: str, api_key: str | None, tls: Tls | None) -> None:
        parts = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", str(address))
        if not parts or not 0 < int(parts[3]) < 1 << 16:
            raise InvalidArgumentError(f"a server's address is HOST:PORT, such as 127.0.0.1:50051, not {address!r}")
        self.address = address
        self.closed = False
        self.metadata = () if api_key is None else (("authorization", f"Bearer {check_key('api_key', api_key)}"),)
        if not isinstance(tls, Tls | None):
            raise InvalidArgumentError(f"tls must be a lora_cache.Tls, not a {type(tls).__name__}")
        self.credentials = tls and grpc.ssl_channel_credentials(*tls.read())
        self.channel_options: list[tuple[str, Any]] = [
            ("grpc.max_receive_message_length", -1),
            # Retry every second, to notice soon that a server has come up. gRPC would back off for up to two minutes.
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.keepalive_time_ms", KEEPALIVE_SECONDS * 1000),
            ("grpc.keepalive_timeout_ms", KEEPALIVE_SECONDS * 1000),
            ("grpc.http2.ping_timeout_ms", KEEPALIVE_SECONDS * 1000),
            ("grpc.http2.max_pings_without_data", 0),  # By default, the pings would stop after the second.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", int(not _is_this_machine(parts[1] or parts[2]))),
        ]

    def open_channel(self, api: Any) -> Any:
        """Opens a channel with `api`, which is the module `grpc` or `grpc.aio`."""
        if self.credentials is None:
            return api.insecure_channel(self.address, self.channel_options)
        return api.secure_channel(self.address, self.credentials, self.channel_options)

    @contextmanager
    def calling(self, request_id: str = "") -> Iterator[None]:
        """Turns gRPC's errors into those that `Engine` would raise."""
        if self.closed:
            raise UnavailableError("the client is closed")
        try:
            yield
        except grpc.RpcError as error:
            translated = self._translate(error.code(), error.details() or "")
            metadata: Any = error.trailing_metadata() or ()
            translated.request_id = next((value for name, value in metadata if name == REQUEST_ID_HEADER), request_id)
            raise translated from None

    def _translate(self, code: grpc.StatusCode, details: str) -> LoraCacheError:
        if code == grpc.StatusCode.UNAVAILABLE:
            if details.startswith("failed to connect"):
                cause = details.rpartition(": ")[2]
                if "handshake" in details.lower() and self.credentials:
                    return UnavailableError(f"TLS with {self.address} failed; check the certificates: {details}")
                if re.search("closed|reset|Broken pipe", details):
                    cause += " (check the certificates)" if self.credentials else " (does it expect TLS?)"
                return UnavailableError(f"no server answers at {self.address}: {cause}")
            details = f"{self.address} is unavailable: {details}"
        if code.name not in _ERRORS:
            return LoraCacheError(f"{self.address} answered {code.name}: {details}")
        return _ERRORS[code.name](details)


def _is_this_machine(host: str) -> bool:
    return is_loopback(host) or host in ("0.0.0.0", "::")


def pin_request(lora_task_id: int, tier: Tier) -> pb.PinAdapterRequest:
    with wire.encoding("tier"):
        return pb.PinAdapterRequest(lora_task_id=lora_task_id, tier=wire.encode_tier(Tier(tier)))


def rollback_request(lora_task_id: int, digest: str) -> pb.RollbackAdapterRequest:
    return pb.RollbackAdapterRequest(lora_task_id=lora_task_id, digest=check_digest(digest))


def rename_request(lora_task_id: int, name: str, replace: bool) -> pb.RenameAdapterRequest:
    name = check_text("name", name)
    return pb.RenameAdapterRequest(lora_task_id=lora_task_id, name=name, replace=bool(replace))


def too_old(feature: str) -> InvalidArgumentError:
    """Returns the error for a field that a server of an earlier release has passed over, as protobuf lets it."""
    return InvalidArgumentError(f"the server is of an earlier release, which does not take {feature}")


def found_adapter(request: pb.GetAdapterRequest, reply: pb.Adapter) -> Adapter:
    if request.adapter_name not in ("", reply.name):
        raise too_old("an adapter's name in place of its id")
    return wire.decode_adapter(reply)


class Listing:
    """Collects the pages of one `list_adapters` call.

    Send `next_request()` and `add` each reply, until there is no next request.
    """

    def __init__(self, after: int | None, limit: int | None, name: str) -> None:
        self._name = check_text("name", name)
        self.adapters: list[Adapter] = []
        self._page_token: str | None = "" if after is None else str(whole_number("after", after))
        self._limit = wire.MAX_TASK_ID if limit is None else whole_number("limit", limit)

    def next_request(self) -> pb.ListAdaptersRequest | None:
        wanted = min(self._limit - len(self.adapters), wire.MAX_PAGE_SIZE)
        if self._page_token is None or wanted <= 0:
            return None
        return pb.ListAdaptersRequest(page_size=wanted, page_token=self._page_token, name=self._name)

    def add(self, page: pb.ListAdaptersResponse) -> None:
        # A server of an earlier release ignores the name, and lists everything.
        self.adapters += (wire.decode_adapter(each) for each in page.adapters if self._name in ("", each.name))
        self._page_token = page.next_page_token or None
        for warning in page.warnings:
            logging.getLogger("lora_cache").warning("%s", warning)


@contextmanager
def open_upload(
    source: AdapterSource, lora_task_id: int | str | None, name: str, replace: bool, model: str
) -> Iterator[Iterator[pb.UploadAdapterRequest]]:
    """Yields an iterator over an upload's messages. The source is opened first, as gRPC hides an iterator's errors."""
    task_id, name = check_upload_target(lora_task_id, name)
    with wire.encoding("model"):
        header = pb.UploadAdapterRequest.Header(lora_task_id=task_id, name=name, replace=bool(replace), model=model)
    with ExitStack() as stack:
        files = stack.enter_context(open_source(source))
        try:
            weights = stack.enter_context(files.weights.open("rb"))
        except OSError as error:
            raise InvalidArgumentError(f"cannot read {files.weights}: {error.strerror}") from None
        header.config, header.weights_bytes = files.config, os.fstat(weights.fileno()).st_size
        header.text_files.update(files.text)
        if header.ByteSize() >= wire.MAX_REQUEST_BYTES - UPLOAD_CHUNK_BYTES:
            raise InvalidArgumentError(
                f"the adapter's config, text files and name take {header.ByteSize():,} bytes: far too many"
            )

        def messages() -> Iterator[pb.UploadAdapterRequest]:
            yield pb.UploadAdapterRequest(header=header)
            try:
                while chunk := weights.read(UPLOAD_CHUNK_BYTES):
                    yield pb.UploadAdapterRequest(weights=chunk)
            except ValueError:
                return  # The server has refused the upload, and the file is already closed.

        yield messages()

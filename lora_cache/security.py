"""The rules for keys, certificates and addresses that clients and servers share."""

import ipaddress
import re
import ssl
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from lora_cache.errors import InvalidArgumentError

MAX_KEY_CHARACTERS = 4096  # gRPC starts to drop calls whose metadata exceeds 8 KiB.


def check_key(name: str, key: object) -> str:
    """Checks an API key, and returns it without white space such as a secret file's newline.

    No error message repeats any part of the key.
    """
    if not isinstance(key, str):
        raise InvalidArgumentError(f"{name} must be text, not {type(key).__name__}")
    if not (key := key.strip()):
        raise InvalidArgumentError(f"{name} is empty")
    if len(key) > MAX_KEY_CHARACTERS or not re.fullmatch("[ -~]+", key):
        raise InvalidArgumentError(f"{name} must be at most {MAX_KEY_CHARACTERS:,} printable ASCII characters")
    return key


def is_loopback(host: str) -> bool:
    """Says whether `host` is a loopback address or name. It looks only at the text, and makes no DNS query."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


@dataclass(frozen=True, kw_only=True)
class Tls:
    """The PEM files for one end of a TLS connection.

    `cert` and `key` identify this end. `ca` is the authority that signed the other end's certificate. A client without
    `ca` trusts the public authorities, and a server without `ca` does not ask clients for a certificate.
    """

    cert: str | PathLike[str] | None = None
    key: str | PathLike[str] | None = None
    ca: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidArgumentError("a TLS certificate and its key go together: give both")

    def server_context(self) -> ssl.SSLContext:
        """Builds a server's SSL context. This also checks the files, since gRPC would not explain a fault in them."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            if self.cert is not None:
                files = f"certificate {self.cert} with the key {self.key}"
                context.load_cert_chain(self.cert, self.key, password=self._refuse_password)
            if self.ca is not None:
                files = f"authority {self.ca}"
                context.load_verify_locations(self.ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except ssl.SSLError as error:
            cause = "they do not match" if "MISMATCH" in str(error) else "not in PEM form"
            raise InvalidArgumentError(f"cannot use the TLS {files}: {cause}") from None
        except OSError as error:
            raise InvalidArgumentError(f"cannot read the TLS {files}: {error.strerror}") from None
        return context

    def read(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """Returns the contents of the authority, the key and the certificate, in the form that gRPC takes."""
        self.server_context()
        ca, key, cert = (None if path is None else Path(path).read_bytes() for path in (self.ca, self.key, self.cert))
        return ca, key, cert

    def _refuse_password(self) -> str:
        raise InvalidArgumentError(f"the TLS key {self.key} is encrypted: give one that needs no password")

"""Checks the key of each call."""

import hashlib
import hmac

from lora_cache.errors import PermissionDeniedError, UnauthenticatedError
from lora_cache.security import Tls, check_key

__all__ = ["Access", "Tls"]


class Access:
    """Decides what each key may do.

    The admin key may do everything. The API key may infer, and it may also change adapters if there is no admin key. If
    there is no API key, only changes need a key.
    """

    def __init__(self, api_key: str | None = None, admin_key: str | None = None) -> None:
        # Only the keys' digests are kept. They all have one length, so timing a comparison cannot reveal a key's
        # length.
        self._api = None if api_key is None else _digest(check_key("--api-key", api_key))
        self._admin = self._api if admin_key is None else _digest(check_key("--admin-key", admin_key))

    def needs_key(self, *, admin: bool) -> bool:
        return (self._admin if admin else self._api) is not None

    def check(self, authorization: str | None, *, admin: bool) -> None:
        """Raises unless the `authorization` header allows the call. Set `admin` for a call that changes adapters."""
        if not self.needs_key(admin=admin):
            return
        scheme, _, key = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError("this call needs a key: send it as `authorization: Bearer KEY`")
        offered = _digest(key.strip())
        is_api, is_admin = (hmac.compare_digest(offered, known or b"") for known in (self._api, self._admin))
        if not (is_api or is_admin):
            raise UnauthenticatedError("the key is not one of this server's")
        if admin and not is_admin:
            raise PermissionDeniedError("changing adapters needs the admin key")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()

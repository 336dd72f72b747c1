"""Checks the key of each call, and finds whose it is."""

from collections.abc import Sequence
from os import PathLike

from lora_cache.errors import PermissionDeniedError, UnauthenticatedError
from lora_cache.security import Tls, check_key
from lora_cache.tenants import Grant, TenantsFile, key_digest

__all__ = ["Access", "Tls"]

Keys = str | Sequence[str] | None


class Access:
    """Decides what each key may do.

    The operator's admin keys may do everything. Its API keys may infer, and they may also change adapters if there is
    no admin key. A tenant's keys do the same for that tenant. If there is neither an API key nor a tenants file, only
    changes need a key.
    """

    def __init__(
        self, api_key: Keys = None, admin_key: Keys = None, tenants: str | PathLike[str] | None = None
    ) -> None:
        api_keys, admin_keys = _checked("--api-key", api_key), _checked("--admin-key", admin_key)
        self.tenants = None if tenants is None else TenantsFile(tenants, api_keys + admin_keys)
        self._has_api_key = bool(api_keys)
        # Keys are looked up by their digests, so the time that a look-up takes says nothing about any key.
        self._grants = {key_digest(key): Grant("", admin=not admin_keys) for key in api_keys}
        self._grants |= {key_digest(key): Grant("", admin=True) for key in admin_keys}

    def needs_key(self, *, admin: bool) -> bool:
        return self._has_api_key or self.tenants is not None or (admin and bool(self._grants))

    def check(self, authorization: str | None, *, admin: bool) -> str:
        """Returns the tenant that the `authorization` header names, or "" for the operator, if it allows the call.

        Set `admin` for a call that changes adapters.
        """
        if not self.needs_key(admin=admin):
            return ""
        scheme, _, key = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError("this call needs a key: send it as `authorization: Bearer KEY`")
        digest = key_digest(key.strip())
        grant = self._grants.get(digest) or (self.tenants.current.grants.get(digest) if self.tenants else None)
        if grant is None:
            raise UnauthenticatedError("the key is not one of this server's")
        if admin and not grant.admin:
            raise PermissionDeniedError("changing adapters needs the admin key")
        return grant.tenant


def _checked(flag: str, keys: Keys) -> list[str]:
    return [check_key(flag, key) for key in ([keys] if isinstance(keys, str) else keys or ())]

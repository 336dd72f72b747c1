"""The adapters as one tenant sees them: its own, and the operator's, which are shared. The operator sees its own."""

import contextlib
import heapq
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import groupby, islice

from lora_cache.adapter_sources.naming import is_source_name, task_id_for
from lora_cache.catalog.catalog import Catalog
from lora_cache.engine.admin.admin import AdapterAdmin
from lora_cache.engine.admin.writer import Upload
from lora_cache.engine.loop import Loop
from lora_cache.engine.sourcing.listings import Listing
from lora_cache.errors import LoraCacheError, PermissionDeniedError, told_to_tenant
from lora_cache.messages import Adapter, Tier, Version
from lora_cache.owners import LAST_TASK_ID, Owner, adapter_key, owner_of, task_id_of
from lora_cache.step.plan import ScheduledModel
from lora_cache.tenants import TenantSettings, TenantsFile


class AdapterView:
    """Turns one owner's task ids into the catalog's keys, and back. It is all that an engine has of its admin.

    An id or a name means the tenant's own adapter if it has one, and otherwise the shared one. Only if neither has
    been uploaded does it mean one in the owner's part of the sources. Those are never shared.
    """

    def __init__(
        self, admin: AdapterAdmin, catalog: Catalog, loop: Loop, tenants: TenantsFile | None, tenant: str = ""
    ) -> None:
        self.tenants, self.tenant = tenants, tenant  # The operator's name is empty.
        self.lock, self.exclusive, self.catch_up = admin.lock, admin.exclusive, admin.catch_up
        self._admin, self._catalog, self._names, self._loop = admin, catalog, catalog.names, loop
        self._finder = admin.finder

    def of(self, tenant: str) -> "AdapterView":
        if self.tenant not in ("", tenant):
            raise PermissionDeniedError("a tenant cannot act as another")
        return AdapterView(self._admin, self._catalog, self._loop, self.tenants, tenant)

    def settings(self) -> TenantSettings | None:
        """Returns the tenant's limits as they are now, or None for the operator, who has none."""
        if not self.tenant:
            return None
        if self.tenants and (settings := self.tenants.current.by_name.get(self.tenant)):
            return settings
        raise PermissionDeniedError(f"there is no tenant named {self.tenant!r:.80}")

    def close(self) -> None:
        self._admin.close()

    # Looking up.

    def own_key(self, task_id: int) -> int:
        return adapter_key(self.tenant, task_id)

    def key(self, task_id: int) -> int:
        """Returns the key that a task id stands for now.

        A shared adapter never answers for a tenant's own that was evicted: that would be a wrong answer, in silence.
        """
        own = self.own_key(task_id)
        if own == task_id or not self._names.uploaded(task_id):
            return own
        known = self._catalog.known_version(own)
        return own if (known and not known.origin) or self._names.is_claimed(own) else task_id

    def needs_store_lookup(self, task_id: int) -> bool:
        return self._admin.needs_store_lookup(self.key(task_id))

    def known_id(self, name: str) -> int | None:
        """Returns the name's id without waiting for a step. The answer may lag behind other replicas."""
        if (uploaded := self._uploaded_id(name)) is not None or (task_id := self.source_id(name)) is None:
            return uploaded
        return task_id if self._names.name_of(self.key(task_id)) == name else None

    def source_id(self, name: str) -> int | None:
        """Returns the id that the name has if it is in a source, unless an upload or its loss has claimed the name."""
        if self._finder and is_source_name(name) and not self._names.is_claimed((self.tenant, name)):
            return None if name.isdecimal() else task_id_for(name)
        return None

    def look_up(self, wanted: int | str) -> Future[None] | None:
        """Has the sources asked about a task id or a name, if that is due. Returns what there is to wait for."""

        def is_uploaded_anywhere() -> bool:
            self.catch_up()
            return self._is_uploaded(wanted)

        if not self._finder or (isinstance(wanted, int) and not 0 <= wanted <= LAST_TASK_ID):
            return None
        return None if self._is_uploaded(wanted) else self._finder.look_up(self.tenant, wanted, is_uploaded_anywhere)

    def list_sources(self) -> Future[None] | None:
        """Has the sources listed, if that is due. Returns what there is to wait for."""
        return self._finder.list(self.tenant) if self._finder else None

    def listing_warnings(self) -> Sequence[str]:
        problems = self._finder.listings.problems(self.tenant) if self._finder else ()
        return [f"this list may lack some adapters: {each.told_to(self.tenant)}" for each in problems]

    def _is_uploaded(self, wanted: int | str) -> bool:
        """Whether the id or name stands for an upload, or for one that was lost. No source may answer for those."""
        if isinstance(wanted, int):
            return self.key(wanted) != (own := self.own_key(wanted)) or self._names.is_claimed(own)
        return self._uploaded_id(wanted) is not None or self._names.is_claimed((self.tenant, wanted))

    def _uploaded_id(self, name: str) -> int | None:
        if (own := self._names.known_id(name, self.tenant)) is not None:
            return task_id_of(own)
        shared = None if self._names.is_claimed((self.tenant, name)) else self._names.known_id(name)
        return shared if shared is not None and self.key(shared) == shared else None

    def id_of(self, name: str) -> int:
        def find(now: float) -> int:
            known = self.known_id(name)
            return task_id_of(self._names.id_of(name, now, self.tenant)) if known is None else known

        self.catch_up()
        return self._loop.call(find)

    def get(self, task_id: int) -> Adapter:
        self.catch_up()
        return self._as_seen(self._admin.get(self.key(task_id)))

    def history(self, task_id: int) -> Sequence[Version]:
        self.catch_up()
        return self._admin.history(self.key(task_id))

    def has_in_memory(self, task_id: int, digest: str) -> bool:
        """Whether the owner's own adapter of this id has these weights, and is in the host tier."""
        known = self._admin.get(self.own_key(task_id))
        return known.digest == digest and Tier.HOST in known.tiers

    def list(self, after: int | None, limit: int | None) -> list[Adapter]:
        """Lists the adapters in the catalog, together with those that the sources had when they were last listed."""
        listing = self._finder.listings.of(self.tenant) if self._finder else Listing()

        def describe(task_id: int, now: float) -> Adapter | None:
            version = self._names.version(key := self.key(task_id))
            if version and not version.origin:
                return self._catalog.get(key, now)
            folder = version.origin.name if version and version.origin else listing.names.get(task_id)
            if folder is None or self._is_uploaded(task_id if folder.isdecimal() else folder):
                return None
            return self._catalog.get(key, now) if version else _unfetched(key, folder, self._catalog.models)

        def page(now: float) -> Iterator[Adapter]:
            slots = (self._names.page(after, None, owner) for owner in {"", self.tenant})
            known = ((task_id_of(slot.version.lora_task_id) for slot in each) for each in slots)
            listed = islice(listing.task_ids, 0 if after is None else bisect_right(listing.task_ids, after), None)
            adapters = (describe(task_id, now) for task_id, _ in groupby(heapq.merge(*known, listed)))
            return map(self._as_seen, [*islice(filter(None, adapters), limit)])

        self.catch_up()
        with self.lock:
            return [*self._loop.call(page)]

    # Changing.

    def upload(self, upload: Upload) -> Adapter:
        with self._discreetly():
            return self._as_seen(self._admin.upload(replace(upload, owner=self._owner())))

    def delete(self, task_id: int) -> None:
        with self._discreetly(), self.exclusive():
            self._admin.delete(self._changeable_key(task_id))

    def pin(self, task_id: int, tier: Tier | None) -> Adapter:
        with self._discreetly(), self.exclusive():
            return self._as_seen(self._admin.pin(self._changeable_key(task_id), tier, self._owner()))

    def roll_back(self, task_id: int, digest: str) -> Adapter:
        with self._discreetly(), self.exclusive():
            return self._as_seen(self._admin.roll_back(self._changeable_key(task_id), digest, self._owner()))

    def rename(self, task_id: int, name: str, *, replace: bool) -> Adapter:
        with self._discreetly(), self.exclusive():
            return self._as_seen(self._admin.rename(self._changeable_key(task_id), name, replace=replace))

    def _owner(self) -> Owner:
        return Owner(self.tenant, settings.max_adapter_bytes if (settings := self.settings()) else None)

    def _changeable_key(self, task_id: int) -> int:
        if (key := self.key(task_id)) != self.own_key(task_id):
            raise PermissionDeniedError(f"adapter {task_id} is shared, and only the operator may change it")
        return key

    def _as_seen(self, adapter: Adapter) -> Adapter:
        if not self.tenant:
            return adapter
        if owner_of(adapter.lora_task_id):
            return replace(adapter, lora_task_id=task_id_of(adapter.lora_task_id))
        name = "" if self._names.is_claimed((self.tenant, adapter.name)) else adapter.name
        return replace(adapter, name=name, active_requests=0)  # The requests may be those of other tenants.

    @contextlib.contextmanager
    def _discreetly(self) -> Iterator[None]:
        try:
            yield
        except LoraCacheError as error:
            if self.tenant:
                raise told_to_tenant(error) from None
            raise


def _unfetched(key: int, folder: str, models: Sequence[ScheduledModel]) -> Adapter:
    return Adapter(
        lora_task_id=key,
        name="" if folder.isdecimal() else folder,
        model=models[0].name if len(models) == 1 else "",
        digest="",
        size_bytes=0,
        max_rank=0,
        target_modules=(),
        tiers=(),
        pinned_in=None,
        active_requests=0,
        warnings=(),
        from_source=True,
    )

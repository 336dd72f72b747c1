"""The catalog: its names, pins and residency, and the changes that touch more than one of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from kv.entry import Extent
from kv.pool import Outcome, Pool
from lora_cache.adapters.layout import AdapterDescription
from lora_cache.catalog.departures import Departures
from lora_cache.catalog.forecast import Forecast
from lora_cache.catalog.history import find_version, with_digest
from lora_cache.catalog.names import AdapterSlot, Names, check_name
from lora_cache.catalog.pins import Pins
from lora_cache.catalog.residency import Residency
from lora_cache.catalog.version import AdapterVersion
from lora_cache.errors import InvalidArgumentError, LoraCacheError, ResourceExhaustedError, TenantLimitError
from lora_cache.messages import Adapter, Tier
from lora_cache.owners import OPERATOR, Owner, adapter_key
from lora_cache.step.plan import ScheduledModel


@dataclass(frozen=True, eq=False)
class HostUpload:
    """An upload that is being written straight into the host tier, because there is no store."""

    version: AdapterVersion
    name: str
    extents: list[Extent]  # the host bytes to fill; there are none if the id already has these weights
    fallback: AdapterVersion | None  # the old version, which stays if the upload is aborted
    began_at: float


class Catalog:
    """Every adapter that the engine knows. It belongs to the engine's thread, and takes one change at a time."""

    def __init__(self, pool: Pool, models: Sequence[ScheduledModel]) -> None:
        self.models = models
        self.departures = Departures()
        self.names = Names(self.departures)
        self.forecast = Forecast(pool, min(model.block_bytes for model in models))
        self.residency = Residency(pool, self.forecast)
        self.pins = Pins(pool, self.residency, max(model.block_bytes for model in models))
        self.host_upload: HostUpload | None = None
        self.has_store = False
        self._pool = pool

    # Looking up.

    def get(self, lora_task_id: int, now: float) -> Adapter:
        return self.describe(self.names.slot(lora_task_id, now))

    def list(self, after: int | None = None, limit: int | None = None, owner: str | None = None) -> list[Adapter]:
        return [self.describe(slot) for slot in self.names.page(after, limit, owner)]

    def known_version(self, lora_task_id: int, digest: str = "") -> AdapterVersion | None:
        """Returns the version that a new request would get, even during an upload. Any thread may call this."""
        upload = self.host_upload  # read first, because an upload that ends meanwhile is among the names by then
        if upload and upload.version.lora_task_id == lora_task_id:
            return upload.version
        if digest:
            return next(iter(with_digest(self.names.versions(lora_task_id), digest)), None)
        return self.names.version(lora_task_id)

    def known_model(self, lora_task_id: int) -> ScheduledModel | None:
        version = self.known_version(lora_task_id)
        return version.model if version else None

    def usable_version(self, lora_task_id: int, now: float, digest: str = "") -> AdapterVersion:
        """Returns the id's current version, or the one with this digest, if it is in the host tier or can be read."""
        slot = self.names.slot(lora_task_id, now)
        version = find_version(slot, digest) if digest else slot.version
        if not version.resident:
            self.check_readable(version)
        return version

    # Changing.

    def id_for_upload(
        self,
        description: AdapterDescription,
        model: ScheduledModel,
        lora_task_id: int | None,
        name: str,
        owner: Owner = OPERATOR,
    ) -> int:
        """Checks an upload's name, its size and its owner's quota, and returns the key that it will have."""
        self.check_name(name)
        self.residency.check_size(description.size_bytes, model)
        key = self.names.pick_id(name, owner.name) if lora_task_id is None else adapter_key(owner.name, lora_task_id)
        self.check_quota(owner, description.size_bytes, self.names.version(key))
        return key

    def check_name(self, name: str) -> None:
        check_name(name)
        if any(name == each.name for each in self.models):
            raise InvalidArgumentError(f"{name!r} names the base model, which would answer instead: choose another")

    def check_quota(self, owner: Owner, size_bytes: int, replaced: AdapterVersion | None) -> None:
        """Refuses an upload that takes its owner past its quota. One that is past it already may still shrink.

        An adapter from a source counts only while it is pinned, so it is its pin that is checked.
        """
        pinned = [each for each in self.pins.from_sources() if each.owner == owner.name]
        held_bytes = self.names.bytes_by_owner[owner.name] + sum(each.size_bytes for each in pinned)
        growth = size_bytes - (replaced.size_bytes if replaced and (replaced in pinned or not replaced.origin) else 0)
        if owner.max_adapter_bytes is not None and growth > 0 and held_bytes + growth > owner.max_adapter_bytes:
            raise TenantLimitError(
                f"the adapter takes {size_bytes} bytes, and the tenant {owner.name!r} holds {held_bytes} of the "
                f"{owner.max_adapter_bytes} that it may (max_adapter_bytes): delete one of its adapters first"
            )

    def check_changeable(self, lora_task_id: int, now: float) -> None:
        if origin := self.names.slot(lora_task_id, now).version.origin:
            raise InvalidArgumentError(
                f"the adapter {origin.name!r} comes from an adapter source, which the server only reads: "
                "change its folder there, or upload another in its place"
            )

    def install(self, version: AdapterVersion, name: str, earlier: Sequence[AdapterVersion] = ()) -> None:
        """Makes a version the one that new requests get, and keeps only the `earlier` ones beside it.

        If the id is pinned, `pins.begin_replace` comes first.
        """
        before = self.names.versions(version.lora_task_id)
        if before and before[0].origin and not version.origin:  # No store knows of this pin, so it is not passed on.
            self.pins.unpin(version.lora_task_id)
        self.pins.finish_replace(version)
        if (lost := self.departures.lost_id((version.owner, name))) is not None and not self.names.version(lost):
            self.forecast.forget(lost)  # A larger tier would have held the adapter once, and not under both ids.
        self.names.put(version, name, earlier)
        if version not in before[:1]:
            self.forecast.forget(version.lora_task_id)
        for old in before[:1]:
            self.residency.set_aside(old)
        for old in before[1:]:
            self.residency.free_if_unused(old)

    def check_rename(self, lora_task_id: int, name: str, now: float, *, replace: bool) -> None:
        self.names.slot(lora_task_id, now)
        if not name:
            raise InvalidArgumentError("the new name is empty")
        self.check_name(name)
        self.names.check_name_is_free(lora_task_id, name, replace=replace)

    def rename(self, lora_task_id: int, name: str, now: float) -> None:
        slot = self.names.slot(lora_task_id, now)
        self.departures.record(lora_task_id, slot.name, now, f"renamed to {name!r}")
        self.names.put(slot.version, name, slot.earlier)  # This forgets the departure of all but the old name.

    def delete(self, lora_task_id: int, now: float, how: str = "deleted", why: str = "") -> None:
        """Removes an id. Accepted requests finish on its version, and later ones are told `how` and `why` it went."""
        slot = self.names.slot(lora_task_id, now)
        self.pins.unpin(lora_task_id)
        self.names.remove(lora_task_id, now, how, why)
        if not why:
            self.forecast.forget(lora_task_id)
        for version in (slot.version, *slot.earlier):
            self.residency.free_if_unused(version)

    def pin(self, lora_task_id: int, tier: Tier | None, now: float) -> None:
        """Pins an id, or unpins it if `tier` is None. A device pin starts to load before the next step."""
        version = self.names.slot(lora_task_id, now).version
        if tier:
            self.pins.pin(version, tier)
        else:
            self.pins.unpin(lora_task_id)

    # Uploading without a store.

    def begin_upload(
        self,
        description: AdapterDescription,
        model: ScheduledModel,
        *,
        lora_task_id: int | None,
        name: str,
        replace: bool,
        now: float,
        owner: Owner = OPERATOR,
    ) -> HostUpload:
        """Reserves host bytes for an upload, evicting what it must, or else raises and changes nothing."""
        lora_task_id = self.id_for_upload(description, model, lora_task_id, name, owner)
        old, version = self.names.uploaded(lora_task_id), AdapterVersion(lora_task_id, description, model)
        same_weights = old is not None and old.description.digest == description.digest
        self.names.check_upload(version, name, same_weights=same_weights, replace=replace)
        if old and same_weights:
            self.residency.retain(old)
            self.host_upload = HostUpload(old, name, [], None, now)
        else:
            fallback = self._allocate_upload(version, old)
            self.note_evictions("the upload of", version, version.size_bytes, now, name=name)
            self.host_upload = HostUpload(version, name, [*version.extents], fallback, now)
        self.names.note_id(lora_task_id)
        return self.host_upload

    def finish_upload(self, upload: HostUpload, now: float) -> Adapter:
        self.install(upload.version, upload.name)
        self._end_upload(upload)
        return self.get(upload.version.lora_task_id, now)

    def abort_upload(self, upload: HostUpload) -> None:
        """Undoes `begin_upload`. The id keeps its old version, unless the upload has overwritten that."""
        lora_task_id = upload.version.lora_task_id
        self.pins.abort_replace(lora_task_id)
        if (old := self.names.uploaded(lora_task_id)) and not old.on_host:
            self.delete(lora_task_id, upload.began_at, "lost", "a replace reused its bytes and then failed")
        self._end_upload(upload)

    def _allocate_upload(self, version: AdapterVersion, old: AdapterVersion | None) -> AdapterVersion | None:
        """Gives the new version host bytes. Returns the old version, retained, if that could stay beside it."""
        # If an adapter has to leave, the old version goes before any other, unless a request is using it.
        overwrite = old is not None and not old.requests and version.size_bytes > self._pool.host.spare_bytes
        self.residency.check_room(version.size_bytes, old if overwrite else None)
        self.residency.check_owners_room(version, old if overwrite else None)
        self.pins.begin_replace(version)
        if old and overwrite:
            self.pins.vacate(old)
            self._pool.discard(old)
        elif old:
            self.residency.retain(old)
        self.residency.allocate(version)
        return None if overwrite else old

    def _end_upload(self, upload: HostUpload) -> None:
        self.host_upload = None
        self.residency.release(upload.version)
        if upload.fallback:
            self.residency.release(upload.fallback)

    # Reading from a store into the host tier.

    def check_readable(self, version: AdapterVersion) -> None:
        """Raises if no amount of waiting would bring the version into the host tier."""
        if not (version.record or version.origin):
            raise LoraCacheError(version.read_error)
        self.residency.check_size(version.size_bytes, version.model)
        self.pins.check_fits_beside(version)
        if version.origin and not self.has_store:
            pinned_bytes = sum(each.size_bytes for each in self.pins.from_sources() if each is not version)
            held_bytes, capacity_bytes = self.names.bytes_by_owner.total(), self._pool.host.ledger.capacity_bytes
            if version.size_bytes + held_bytes + pinned_bytes > capacity_bytes:
                raise ResourceExhaustedError(
                    f"the adapter takes {version.size_bytes} bytes, but uploads, which would be lost, and pins hold "
                    f"{held_bytes + pinned_bytes} of the host tier's {capacity_bytes}. Raise --host-cache, or set "
                    "--adapter-store"
                )

    def begin_read(self, version: AdapterVersion, now: float) -> None:
        """Reserves host bytes for a read, evicting what it must, or else raises and changes nothing."""
        self.residency.check_room(version.size_bytes)
        if version.origin:
            self.residency.check_room_beside_uploads(version)
        self.residency.allocate(version)
        version.reading = True
        self.note_evictions("reading", version, version.size_bytes, now)

    def finish_read(self, version: AdapterVersion, description: AdapterDescription) -> None:
        version.set_description(description)
        version.reading, version.read_error = False, ""
        self.pins.read_finished(version)
        self.residency.release(version)

    def abort_read(self, version: AdapterVersion, error: str) -> None:
        version.reading, version.read_error = False, error
        self.pins.read_failed(version)
        self.residency.release(version)
        self._pool.discard(version)

    # In every step.

    def load_pins(self, now: float) -> Outcome:
        """Places new device pins in the device tier, in order, until one has to wait."""
        for version in [*self.pins.to_load]:
            outcome = self.pins.load(version)
            self.note_evictions("pinning", version, version.size_bytes, now)
            if outcome is not Outcome.GRANTED:
                return outcome
        return Outcome.GRANTED

    def note_evictions(
        self, work: str, cause: AdapterVersion | None, needed_bytes: int, now: float, *, name: str = ""
    ) -> None:
        """Records the adapters that the pool has just evicted. Call it after anything that may have evicted one.

        The reason reads "`work` `cause` needed so many bytes". A tenant is told it only if the cause is its own.
        """
        for version, from_host in self._pool.take_evicted_adapters():
            assert isinstance(version, AdapterVersion)
            told = "other work needed the room"
            if not version.owner or (cause and cause.owner == version.owner):
                told = f"{work}{self._label(cause, name, version.owner) if cause else ''} needed {needed_bytes} bytes"
            tier, its_name = Tier.HOST if from_host else Tier.DEVICE, self.names.name_of(version.lora_task_id)
            self.departures.list_eviction(version.lora_task_id, its_name, tier, now, told)
            if from_host and not version.outlasts_eviction:
                self.delete(version.lora_task_id, now, "evicted from the host tier", told)

    def _label(self, version: AdapterVersion, name: str, reader: str) -> str:
        label = name or self.names.name_of(version.lora_task_id) or version.lora_task_id
        return f" adapter {label!r}" + (f" of the tenant {version.owner!r}" if version.owner != reader else "")

    def describe(self, slot: AdapterSlot) -> Adapter:
        version, description, pin = slot.version, slot.version.description, self.pins.of(slot.version)
        return Adapter(
            lora_task_id=version.lora_task_id,
            name=slot.shown_name,
            model=version.model.name,
            digest=description.digest,
            size_bytes=version.size_bytes,
            max_rank=description.layout.max_rank,
            target_modules=description.target_modules,
            tiers=(Tier.DEVICE,) * version.ready + (Tier.HOST,) * version.resident + (Tier.DISK,) * version.stored,
            pinned_in=pin.tier if pin else None,
            active_requests=version.requests,
            warnings=description.warnings + (version.read_error,) * bool(version.read_error),
            from_source=version.origin is not None,
        )

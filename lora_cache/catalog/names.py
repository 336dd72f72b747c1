"""Which version each task id and name stands for, and which ids the server may still pick."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from sortedcontainers import SortedSet

from lora_cache.catalog.departures import Departures, OwnedName
from lora_cache.catalog.version import AdapterVersion
from lora_cache.errors import AlreadyExistsError, InvalidArgumentError, LoraCacheError, NotFoundError
from lora_cache.owners import LAST_TASK_ID, adapter_key, owner_of, task_id_of
from lora_cache.validation import MAX_NAME_LENGTH, is_printable

# The server picks the id after the highest that it has seen below this. Larger ids, such as hashes, do not count,
# because they would use up the range.
_SMALL_IDS = 2**32
# Picked ids start far from where clients count. A client that sends id 1 expects a miss, not someone else's upload.
FIRST_PICKED_ID = 1_000_000_001
# A tenant's picked ids start further on, so that they do not hide those of the operator's shared adapters.
FIRST_TENANT_ID = 2_000_000_001


@dataclass(eq=False)
class AdapterSlot:
    """What one task id stands for now."""

    version: AdapterVersion
    name: str = ""
    earlier: Sequence[AdapterVersion] = ()  # the kept versions, the last to have served first

    @property
    def shown_name(self) -> str:
        """Its name, which for an adapter from a source is its folder's. The table holds only the names of uploads."""
        return self.version.origin.adapter_name if self.version.origin else self.name


class Names:
    """The table of task ids and names. Each owner has its own of both, and its own count of picked ids.

    Any thread may call `version`, `uploaded`, `versions`, `name_of`, `known_id` and `is_claimed`.
    """

    def __init__(self, departures: Departures) -> None:
        self.bytes_by_owner: Counter[str] = Counter()  # the sizes of the uploads' current versions
        self.kept_bytes_by_owner: Counter[str] = Counter()  # the sizes of the earlier ones
        self._departures = departures
        self._slots: dict[int, AdapterSlot] = {}
        self._sorted_ids = SortedSet()
        self._ids_by_name: dict[OwnedName, int] = {}
        self._next_ids = {"": FIRST_PICKED_ID}  # by owner
        self._large_ids_seen: set[int] = set()
        # A store may hold adapters of base models that are not served here. Their ids and names stay taken.
        self._other_models: dict[int | OwnedName, str] = {}  # the model's name, by the adapter's id and by its name
        self._other_models_names: dict[int, str] = {}  # the adapter's name, by its id

    # Looking up.

    def slot(self, lora_task_id: int, now: float) -> AdapterSlot:
        """Returns the id's slot, or raises an error that says why there is none."""
        self._refuse_other_model(lora_task_id, NotFoundError)
        if lora_task_id not in self._slots:
            raise self._departures.not_found(lora_task_id, now)
        return self._slots[lora_task_id]

    def id_of(self, name: str, now: float, owner: str = "") -> int:
        """Returns the name's id, or raises an error that says why there is none."""
        self._refuse_other_model((owner, name), NotFoundError)
        if (owner, name) not in self._ids_by_name:
            raise self._departures.not_found((owner, name), now)
        return self._ids_by_name[owner, name]

    def version(self, lora_task_id: int) -> AdapterVersion | None:
        slot = self._slots.get(lora_task_id)
        return slot.version if slot else None

    def uploaded(self, lora_task_id: int) -> AdapterVersion | None:
        """Returns the id's version, unless that came from a source, and so gives way to any upload."""
        version = self.version(lora_task_id)
        return version if version and not version.origin else None

    def versions(self, lora_task_id: int) -> list[AdapterVersion]:
        """Returns the id's current version and then its kept ones, or none if there is no such id."""
        slot = self._slots.get(lora_task_id)
        return [slot.version, *slot.earlier] if slot else []

    def name_of(self, lora_task_id: int) -> str:
        slot = self._slots.get(lora_task_id)
        return slot.shown_name if slot else ""

    def known_id(self, name: str, owner: str = "") -> int | None:
        return self._ids_by_name.get((owner, name))

    def is_claimed(self, key: int | OwnedName) -> bool:
        """Whether the id or name stands for an upload of its owner's, or did until that was lost."""
        return (
            (isinstance(key, int) and self.uploaded(key) is not None)
            or key in self._ids_by_name
            or key in self._other_models
            or self._departures.lost_id(key) is not None
        )

    def page(self, after: int | None, limit: int | None, owner: str | None = None) -> Iterator[AdapterSlot]:
        """Gives the slots after a task id, in order: those of one owner, or by default everybody's."""
        last = None if owner is None else adapter_key(owner, LAST_TASK_ID)
        ids = self._sorted_ids.irange(adapter_key(owner or "", after or 0), last, inclusive=(after is None, True))
        return (self._slots[lora_task_id] for lora_task_id in islice(ids, limit))

    def labels(self, versions: Iterable[AdapterVersion], owner: str = "") -> list[str]:
        """Gives the name of each current version that is the owner's, or its task id if it has no name."""
        ids = (each.lora_task_id for each in dict.fromkeys(versions) if each.current and each.owner == owner)
        return [self._slots[lora_task_id].shown_name or str(lora_task_id) for lora_task_id in ids]

    # Changing.

    def check_upload(self, version: AdapterVersion, name: str, *, same_weights: bool, replace: bool) -> None:
        """Raises unless the new version may take its task id and the name."""
        lora_task_id = version.lora_task_id
        for key in (lora_task_id, (version.owner, name)):
            self._refuse_other_model(key, AlreadyExistsError)
        slot = self._slots[lora_task_id] if self.uploaded(lora_task_id) else None
        # `replace` does not allow this. A model and its fine-tune have the same shapes, so no other check would notice
        # the mistake. A damaged record is the exception, because its model is unknown.
        if slot and (old := slot.version).model is not version.model and (old.record or not old.stored):
            raise AlreadyExistsError(
                f"adapter {lora_task_id} belongs to the model {old.model.name!r}, not {version.model.name!r}: "
                "name that model (--model), or delete the adapter first"
            )
        if replace:
            return
        self.check_name_is_free(lora_task_id, name, replace=False)
        if slot and not same_weights:
            named = f" ({slot.name!r})" if slot.name else ""
            raise AlreadyExistsError(
                f"adapter {lora_task_id}{named} holds other weights: set replace (--replace) to swap them"
            )

    def check_name_is_free(self, lora_task_id: int, name: str, *, replace: bool) -> None:
        """Raises unless the id may take the name."""
        self._refuse_other_model(owned := (owner_of(lora_task_id), name), AlreadyExistsError)
        if not replace and (holder := self._ids_by_name.get(owned, lora_task_id)) != lora_task_id:
            raise AlreadyExistsError(
                f"the name {name!r} belongs to adapter {holder}: set replace (--replace) to take it over"
            )

    def put(self, version: AdapterVersion, name: str, earlier: Sequence[AdapterVersion] = ()) -> None:
        """Makes the version current. A name is taken from any id that has it; an empty one keeps the id's own."""
        lora_task_id = version.lora_task_id
        if old := self._slots.get(lora_task_id):
            self._count(old, held=False)
        slot = self._slots[lora_task_id] = AdapterSlot(version, old.name if old else "", earlier)
        self._count(slot, held=True)
        self._sorted_ids.add(lora_task_id)
        if name:
            if (holder := self.known_id(name, version.owner)) is not None:
                self._slots[holder].name = ""
            if slot.name:
                self.remove_name(lora_task_id)
            self._ids_by_name[version.owner, name], slot.name = lora_task_id, name
        self.note_id(lora_task_id)
        self._departures.forget(lora_task_id, name)

    def remove_name(self, lora_task_id: int) -> None:
        slot = self._slots[lora_task_id]
        self._ids_by_name.pop((slot.version.owner, slot.name), None)
        slot.name = ""

    def remove(self, lora_task_id: int, now: float, how: str, why: str) -> None:
        slot = self._slots.pop(lora_task_id)
        self._count(slot, held=False)
        self._sorted_ids.remove(lora_task_id)
        self._ids_by_name.pop((slot.version.owner, slot.name), None)
        self._departures.record(lora_task_id, slot.name, now, how, why)

    def _count(self, slot: AdapterSlot, *, held: bool) -> None:
        """Marks a slot's versions as they enter or leave the table, and updates their owner's sums."""
        owner, sign = slot.version.owner, 1 if held else -1
        slot.version.current = held
        self.bytes_by_owner[owner] += 0 if slot.version.origin else sign * slot.version.size_bytes
        for version in slot.earlier:
            version.kept = held
            self.kept_bytes_by_owner[owner] += sign * version.size_bytes

    # Picking ids.

    def pick_id(self, name: str, owner: str = "") -> int:
        """Returns the id for an upload that gives none: the name's own, or else one that was never used."""
        if (named := self.known_id(name, owner)) is not None:
            return named
        task_id = self._next_ids.get(owner, FIRST_TENANT_ID)
        while adapter_key(owner, task_id) in self._large_ids_seen or task_id in self._slots:
            task_id += 1
        self._next_ids[owner] = task_id
        return adapter_key(owner, task_id)

    def note_id(self, lora_task_id: int) -> None:
        """Makes sure that the id is never picked."""
        owner, task_id = owner_of(lora_task_id), task_id_of(lora_task_id)
        next_id = self._next_ids.get(owner, FIRST_TENANT_ID)
        if task_id < _SMALL_IDS or task_id == next_id:
            self._next_ids[owner] = max(next_id, task_id + 1)
        elif task_id < 2 * _SMALL_IDS:  # the server would need billions of uploads to count beyond these
            self._large_ids_seen.add(lora_task_id)

    # Stored adapters of other base models.

    def note_other_model(self, lora_task_id: int, name: str, model: str) -> None:
        self.note_id(lora_task_id)
        self._other_models |= dict.fromkeys(
            (lora_task_id, (owner_of(lora_task_id), name) if name else lora_task_id), model
        )
        self._other_models_names[lora_task_id] = name

    def forget_other_model(self, lora_task_id: int) -> None:
        for key in (lora_task_id, (owner_of(lora_task_id), self._other_models_names.pop(lora_task_id, ""))):
            self._other_models.pop(key, None)

    def _refuse_other_model(self, id_or_name: int | OwnedName, error: type[LoraCacheError]) -> None:
        if (model := self._other_models.get(id_or_name)) is not None:
            label = id_or_name[1] if isinstance(id_or_name, tuple) else id_or_name
            raise error(
                f"the store's adapter {label!r} belongs to another base model, {model!r}, "
                "and only a server of that model can use, replace or delete it"
            )


def check_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH:
        raise InvalidArgumentError(f"an adapter's name has at most {MAX_NAME_LENGTH} characters, not {len(name)}")
    if not is_printable(name):
        raise InvalidArgumentError(f"the name {name!r} has a character that cannot be printed")
    if name.isdecimal():
        raise InvalidArgumentError(f"the name {name!r} would be taken for a task id: give it as the id instead")

"""Which version each task id and name stands for, and which ids the server may still pick."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from sortedcontainers import SortedSet

from lora_cache.catalog.departures import Departures
from lora_cache.catalog.version import AdapterVersion
from lora_cache.errors import AlreadyExistsError, InvalidArgumentError, LoraCacheError, NotFoundError

# The server picks the id after the highest that it has seen below this. Larger ids, such as hashes, do not count,
# because they would use up the range.
_SMALL_IDS = 2**32
# Picked ids start far from where clients count. A client that sends id 1 expects a miss, not someone else's upload.
FIRST_PICKED_ID = 1_000_000_001
MAX_NAME_LENGTH = 256


@dataclass(eq=False)
class AdapterSlot:
    """What one task id stands for now."""

    version: AdapterVersion
    name: str = ""


class Names:
    """The table of task ids and names. Any thread may call `version` and `known_id`, which read a dict once."""

    def __init__(self, departures: Departures) -> None:
        self._departures = departures
        self._slots: dict[int, AdapterSlot] = {}
        self._sorted_ids = SortedSet()
        self._ids_by_name: dict[str, int] = {}
        self._next_id = FIRST_PICKED_ID
        self._large_ids_seen: set[int] = set()
        # A store may hold adapters of base models that are not served here. Their ids and names stay taken.
        self._other_models: dict[int | str, str] = {}  # the model's name, by the adapter's id and by its name
        self._other_models_names: dict[int, str] = {}  # the adapter's name, by its id

    # Looking up.

    def slot(self, lora_task_id: int, now: float) -> AdapterSlot:
        """Returns the id's slot, or raises an error that says why there is none."""
        self._refuse_other_model(lora_task_id, NotFoundError)
        if lora_task_id not in self._slots:
            raise self._departures.not_found(lora_task_id, now)
        return self._slots[lora_task_id]

    def id_of(self, name: str, now: float) -> int:
        """Returns the name's id, or raises an error that says why there is none."""
        self._refuse_other_model(name, NotFoundError)
        if name not in self._ids_by_name:
            raise self._departures.not_found(name, now)
        return self._ids_by_name[name]

    def version(self, lora_task_id: int) -> AdapterVersion | None:
        slot = self._slots.get(lora_task_id)
        return slot.version if slot else None

    def known_id(self, name: str) -> int | None:
        return self._ids_by_name.get(name)

    def page(self, after: int | None, limit: int | None) -> Iterator[AdapterSlot]:
        ids = self._sorted_ids.irange(after, inclusive=(False, True))
        return (self._slots[lora_task_id] for lora_task_id in islice(ids, limit))

    def labels(self, versions: Iterable[AdapterVersion]) -> list[str]:
        """Gives the name of each current version, or its task id if it has no name."""
        ids = (version.lora_task_id for version in dict.fromkeys(versions) if version.current)
        return [self._slots[lora_task_id].name or str(lora_task_id) for lora_task_id in ids]

    # Changing.

    def check_upload(self, version: AdapterVersion, name: str, *, same_weights: bool, replace: bool) -> None:
        """Raises unless the new version may take its task id and the name."""
        lora_task_id = version.lora_task_id
        for key in (lora_task_id, name):
            self._refuse_other_model(key, AlreadyExistsError)
        slot = self._slots.get(lora_task_id)
        # `replace` does not allow this. A model and its fine-tune have the same shapes, so no other check would notice
        # the mistake. A damaged record is the exception, because its model is unknown.
        if slot and (old := slot.version).model is not version.model and (old.record or not old.stored):
            raise AlreadyExistsError(
                f"adapter {lora_task_id} belongs to the model {old.model.name!r}, not {version.model.name!r}: "
                "name that model (--model), or delete the adapter first"
            )
        if replace:
            return
        if (owner := self._ids_by_name.get(name, lora_task_id)) != lora_task_id:
            raise AlreadyExistsError(
                f"the name {name!r} belongs to adapter {owner}: set replace (--replace) to take it over"
            )
        if slot and not same_weights:
            named = f" ({slot.name!r})" if slot.name else ""
            raise AlreadyExistsError(
                f"adapter {lora_task_id}{named} holds other weights: set replace (--replace) to swap them"
            )

    def put(self, version: AdapterVersion, name: str) -> None:
        """Makes the version current. A name is taken from any id that has it; an empty one keeps the id's own."""
        lora_task_id = version.lora_task_id
        slot = self._slots.setdefault(lora_task_id, AdapterSlot(version))
        slot.version.current = False
        slot.version, version.current = version, True
        self._sorted_ids.add(lora_task_id)
        if name:
            if name in self._ids_by_name:
                self._slots[self._ids_by_name[name]].name = ""
            if slot.name:
                self.remove_name(lora_task_id)
            self._ids_by_name[name], slot.name = lora_task_id, name
        self.note_id(lora_task_id)
        self._departures.forget(lora_task_id, name)

    def remove_name(self, lora_task_id: int) -> None:
        slot = self._slots[lora_task_id]
        self._ids_by_name.pop(slot.name, None)
        slot.name = ""

    def remove(self, lora_task_id: int, now: float, how: str, why: str) -> None:
        slot = self._slots.pop(lora_task_id)
        slot.version.current = False
        self._sorted_ids.remove(lora_task_id)
        self._ids_by_name.pop(slot.name, None)
        self._departures.record(lora_task_id, slot.name, now, how, why)

    # Picking ids.

    def pick_id(self, name: str) -> int:
        """Returns the id for an upload that gives none: the name's own, or else one that was never used."""
        if name in self._ids_by_name:
            return self._ids_by_name[name]
        while self._next_id in self._large_ids_seen:
            self._next_id += 1
        return self._next_id

    def note_id(self, lora_task_id: int) -> None:
        """Makes sure that the id is never picked."""
        if lora_task_id < _SMALL_IDS or lora_task_id == self._next_id:
            self._next_id = max(self._next_id, lora_task_id + 1)
        elif lora_task_id < 2 * _SMALL_IDS:  # the server would need billions of uploads to count beyond these
            self._large_ids_seen.add(lora_task_id)

    # Stored adapters of other base models.

    def note_other_model(self, lora_task_id: int, name: str, model: str) -> None:
        self.note_id(lora_task_id)
        self._other_models |= dict.fromkeys((lora_task_id, name or lora_task_id), model)
        self._other_models_names[lora_task_id] = name

    def forget_other_model(self, lora_task_id: int) -> None:
        for key in (lora_task_id, self._other_models_names.pop(lora_task_id, "")):
            self._other_models.pop(key, None)

    def _refuse_other_model(self, id_or_name: int | str, error: type[LoraCacheError]) -> None:
        if (model := self._other_models.get(id_or_name)) is not None:
            raise error(
                f"the store's adapter {id_or_name!r} belongs to another base model, {model!r}, "
                "and only a server of that model can use, replace or delete it"
            )


def check_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH:
        raise InvalidArgumentError(f"an adapter's name has at most {MAX_NAME_LENGTH} characters, not {len(name)}")
    if not name.isprintable():
        raise InvalidArgumentError(f"the name {name!r} has a character that cannot be printed")
    if name.isdecimal():
        raise InvalidArgumentError(f"the name {name!r} would be taken for a task id: give it as the id instead")

"""One version of an adapter, and an accepted request's lease on it."""

from dataclasses import dataclass

from kv.entry import Entry
from lora_cache.adapter_sources.interface import Origin
from lora_cache.adapters.layout import AdapterDescription
from lora_cache.owners import owner_of
from lora_cache.step.plan import PlacedAdapter, ScheduledModel
from lora_cache.store.record import Record


class AdapterVersion(Entry):
    """The weights of one upload. A version outlives its replace or delete for as long as a request needs it."""

    __slots__ = (
        "current",
        "description",
        "fetching",
        "host_references",
        "kept",
        "lora_task_id",
        "model",
        "origin",
        "owner",
        "placed",
        "read_error",
        "reading",
        "record",
        "requests",
        "retired_by_replica",
    )

    def __init__(
        self, lora_task_id: int, description: AdapterDescription, model: ScheduledModel, record: Record | None = None
    ) -> None:
        super().__init__(description.piece_bytes, is_adapter=True, model_index=model.index)
        self.model = model
        self.lora_task_id = lora_task_id  # its key, as owners.py explains
        self.owner = owner_of(lora_task_id)
        self.description = description
        self.placed = PlacedAdapter(description.layout, self.offsets, description.labels)
        self.current = False  # whether new requests for the task id get this version
        self.kept = False  # whether it has been replaced, but stays in the id's history
        self.requests = 0  # the accepted requests, including those in the disk queue
        self.host_references = 0  # the requests, upload, disk read and pin that keep it in the host tier

        self.record = record  # where its files are; None without a store, or if the record is damaged
        self.origin: Origin | None = None  # where its files are, if it came from a source and not from an upload
        self.fetching = False  # whether requests wait for its source to give it again
        self.reading = False  # whether its host bytes are still being filled
        self.read_error = ""  # why the last disk read failed, or that the record is damaged
        self.retired_by_replica = False  # another replica replaced or deleted it, and that one removes the files

    @property
    def resident(self) -> bool:
        """Whether the host tier holds the weights whole."""
        return self.on_host and not self.reading

    @property
    def stored(self) -> bool:
        """Whether the version is in a store, even if it is damaged there."""
        return bool(self.record or (self.read_error and not self.origin))

    @property
    def outlasts_eviction(self) -> bool:
        return self.stored or self.origin is not None

    @property
    def digests(self) -> list[str]:
        """Its digest as it is served, if that is known yet, and then the one that it had under another dtype."""
        return [*filter(None, (self.description.digest, *(self.record.digests.values() if self.record else ())))]

    def set_description(self, description: AdapterDescription) -> None:
        """Gives a stored version its layout. Until its files are read, only its size is known."""
        assert description.size_bytes == self.size_bytes and not self.on_device
        unplaced = AdapterVersion(self.lora_task_id, description, self.model)
        self.description, self.piece_bytes = description, unplaced.piece_bytes
        self.offsets, self.placed = unplaced.offsets, unplaced.placed


@dataclass(frozen=True, eq=False)
class Lease:
    """What an accepted request was promised: its adapter's version, and room for the most KV that it can need."""

    version: AdapterVersion | None
    kv_bytes: int

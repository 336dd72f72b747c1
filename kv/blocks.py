"""One sequence's KV blocks, and the keys under which they are shared."""

from array import array
from hashlib import sha256
from typing import Protocol

from kv.entry import Entry
from kv.pool import Pool


class Tokens(Protocol):
    def __getitem__(self, positions: slice, /) -> list[int]: ...


def root_key(model: str, salt: str, variant: str = "") -> bytes:
    """Returns the key that starts a chain of block keys. `variant` tells apart a model's ways of computing KV.

    Each part is prefixed with its length, so different parts never hash the same bytes.
    """
    parts = (part.encode(errors="surrogatepass") for part in (model, salt, *filter(None, [variant])))
    return sha256(b"root" + b"".join(len(part).to_bytes(8) + part for part in parts)).digest()


class BlockTable:
    """The KV blocks of one sequence.

    A block's key hashes the previous block's key and its own tokens. The block in which an adapter starts to act also
    hashes that adapter and that position. So a key covers everything that its KV depends on, and nothing else.
    """

    def __init__(
        self, pool: Pool, root: bytes, token_ids: Tokens, block_tokens: int, block_bytes: int, model_index: int
    ) -> None:
        self.blocks: list[Entry] = []
        self.offsets = array("q")  # Kernels find the blocks by these offsets.
        self.capacity_tokens = 0
        self.published = 0  # This many leading blocks are full and have been offered to the prefix cache.
        self._pool = pool
        self._keys = [root]
        self._token_ids = token_ids  # The request that owns this list appends to it.
        self._block_tokens = block_tokens
        self._piece_bytes = (block_bytes,)
        self._model_index = model_index
        self._adapter_marks: dict[int, bytes] = {}  # These are hashed into the keys of the blocks at these indexes.

    def name_adapter(self, digest: str, first_position: int) -> None:
        """Makes the keys name an adapter from this position on. It must be called before any key is needed."""
        assert len(self._keys) == 1
        self._adapter_marks[first_position // self._block_tokens] = first_position.to_bytes(8) + digest.encode()

    def adopt_keys(self, other: "BlockTable", blocks: int) -> None:
        """Takes the keys that another table has worked out, for leading blocks that are the same in both."""
        if self._keys == other._keys[:1]:  # This table has no keys yet, and the two have the same root.
            self._keys = other._keys[: blocks + 1]

    def cached_prefix(self, max_blocks: int) -> list[Entry]:
        """Returns the sequence's leading blocks that are cached in either tier."""
        found = []
        for index in range(max_blocks):
            block = self._pool.published.get(self._key(index))
            if block is None:
                break
            found.append(block)
        return found

    def keys(self, blocks: int) -> list[bytes]:
        """Returns the keys of this many leading blocks, whose tokens must all be known."""
        if blocks:
            self._key(blocks - 1)
        return self._keys[1 : blocks + 1]

    def new_block(self) -> Entry:
        return Entry(self._piece_bytes, is_adapter=False, model_index=self._model_index)

    def append(self, block: Entry) -> None:
        """Adds a block that the caller has acquired, and takes over the caller's pin."""
        block.tables[self] = len(self.blocks)
        self.blocks.append(block)
        self.offsets.append(block.offsets[0])
        self.capacity_tokens += self._block_tokens
        self.published += block.key is not None

    def publish(self, written_tokens: int) -> None:
        for index in range(self.published, written_tokens // self._block_tokens):
            own = self.blocks[index]
            shared = self._pool.publish(own, self._key(index))
            if shared is not own:
                shared.tables[self] = own.tables.pop(self)
                self.blocks[index], self.offsets[index] = shared, shared.offsets[0]
            self.published += 1

    def release(self) -> None:
        for block in self.blocks:
            del block.tables[self]
        self._pool.release(self.blocks)
        self.blocks, self.offsets, self.capacity_tokens, self.published = [], array("q"), 0, 0

    def _key(self, index: int) -> bytes:
        while (known := len(self._keys) - 1) <= index:
            tokens = self._token_ids[known * self._block_tokens : (known + 1) * self._block_tokens]
            contents = array("I", tokens).tobytes() + self._adapter_marks.get(known, b"")
            self._keys.append(sha256(b"next" + self._keys[-1] + contents).digest())
        return self._keys[index + 1]

"""The KV cache's blocks: who holds them, which prefix each stores, and which to evict."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ling.cache.host_pages import HostPages

ON_HOST = -1  # stands for a block that only the host tier has


@dataclass(eq=False, slots=True)
class BlockTable:
    """One sequence's tokens, and the blocks that store them."""

    tokens: array  # 32 bits each; only ever appended to
    salt: str | None = None
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of the leading full blocks, filled in as needed
    published: int = 0  # leading blocks that were offered for reuse
    epoch: int = 0


class KVCacheManager:
    """Hands out blocks 1 to `blocks - 1`; block 0 pads tables.

    A full block is named by a SHA-256 chain over the salt and every token up to its end, so any sequence with the
    same beginning finds it. A named block that nobody holds stays cached until its room is needed, oldest first.
    It then moves to one of `host_pages`. The caller gives `host.take_transfers()` to every batch.
    """

    def __init__(self, blocks: int, block_tokens: int, host_pages: int = 0) -> None:
        self.total = blocks - 1
        self.block_tokens = block_tokens
        self.enabled = True  # when off, prefixes are neither found nor kept
        self.host = HostPages(host_pages)
        self.pinned: dict[bytes, list[int]] = {}  # each pinned prompt's blocks, by the key of its last
        self._holders = [0] * blocks
        self._free = list(range(blocks - 1, 0, -1))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._epoch = 0  # counts resets

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    @property
    def pins(self) -> int:
        return len(self.pinned)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def find(self, table: BlockTable, limit: int) -> list[int]:
        """The blocks of the longest stored prefix within the first `limit` tokens. Some may be `ON_HOST`."""
        found = []
        if self.enabled:
            for key in self._chain(table, limit // self.block_tokens):
                block = self._block_of.get(key, ON_HOST)
                if block == ON_HOST and key not in self.host.page_of:
                    break
                found.append(block)
        return found

    def will_publish(self, writer: BlockTable, reader: BlockTable, index: int) -> bool:
        """Whether `writer` has yet to compute the very block that `reader` needs at `index`."""
        if not self.enabled or writer.epoch != self._epoch or writer.published > index:
            return False
        end = (index + 1) * self.block_tokens
        if min(len(writer.tokens), len(reader.tokens)) < end:
            return False
        return self._keys(writer, end)[index] == self._keys(reader, end)[index]

    def open(self, table: BlockTable, prefix: list[int], spare: int = 0) -> bool:
        """Give an empty table `prefix`, from `find`, and room for all its tokens, if `spare` blocks then remain."""
        absent = [index for index, block in enumerate(prefix) if block == ON_HOST]
        fresh = self.blocks_for(len(table.tokens)) - len(prefix) + len(absent)
        if fresh + spare + sum(block in self._cached for block in prefix) > self.available:
            return False
        self._hold([block for block in prefix if block != ON_HOST])
        table.blocks, table.published, table.epoch = list(prefix), len(prefix), self._epoch
        for index in absent:
            self.host.promise(table.keys[index])
        for index in absent:
            table.blocks[index] = block = self._take()
            self.host.fetch(table.keys[index], block)
            self._name(block, table.keys[index])
        self.grow(table, len(table.tokens))
        return True

    def grow(self, table: BlockTable, tokens: int) -> int:
        """Add blocks until the table has room for `tokens` or none is left. Returns the tokens it has room for."""
        for _ in range(min(self.blocks_for(tokens) - len(table.blocks), self.available)):
            table.blocks.append(self._take())
        return len(table.blocks) * self.block_tokens

    def publish(self, table: BlockTable, computed: int) -> None:
        """Offer the full blocks among the first `computed` tokens for reuse."""
        count = computed // self.block_tokens
        if count > table.published and self.enabled and table.epoch == self._epoch:
            for index, key in enumerate(self._chain(table, count, table.published), table.published):
                self._name(table.blocks[index], key)
            table.published = count

    def close(self, table: BlockTable) -> None:
        """Give back the table's blocks, tail first, so that the heads that sequences share are evicted last."""
        published = table.published if table.epoch == self._epoch else 0
        for index in reversed(range(len(table.blocks))):
            block = table.blocks[index]
            if index < published and block not in self._key_of:
                # A twin holds the name. It leads to this table's later blocks, so it has to outlive them.
                twin = self._name(block, table.keys[index])
                if twin in self._cached:
                    self._cached.move_to_end(twin)
            self._drop(block)
        table.blocks, table.published = [], 0

    def pin(self, table: BlockTable) -> int:
        """Keep the table's full blocks from eviction. Returns the tokens pinned.

        That is 0 unless all of them are stored, and all pins together take at most half of the cache.
        """
        blocks = self.find(table, len(table.tokens))
        whole = len(blocks) == len(table.tokens) // self.block_tokens and ON_HOST not in blocks
        if not blocks or not whole or len(set(blocks).union(*self.pinned.values())) > self.total // 2:
            return 0
        self._hold(blocks)
        self.unpin(table)
        self.pinned[table.keys[len(blocks) - 1]] = blocks
        return len(blocks) * self.block_tokens

    def pin_saved(self, keys: list[bytes]) -> list[int]:
        """Before any request, pin blocks of these names, for the caller to fill. Empty if there is no room."""
        if len(self._block_of.keys() | keys) > self.total // 2:
            return []
        self._hold([self._block_of[key] for key in keys if key in self._block_of])
        self.pinned[keys[-1]] = blocks = [self._block_of.get(key) or self._name(self._take(), key) for key in keys]
        return blocks

    def keys_of(self, blocks: list[int]) -> list[bytes]:
        return [self._key_of[block] for block in blocks]

    def unpin(self, table: BlockTable) -> bool:
        keys = self._keys(table, len(table.tokens))
        blocks = self.pinned.pop(keys[-1], []) if keys else []
        for block in reversed(blocks):
            self._drop(block)
        return bool(blocks)

    def reset(self) -> None:
        """Forget every prefix and pin. Open tables keep their blocks, and publish no more."""
        self._epoch += 1
        self.host = HostPages(self.host.total)
        self._block_of.clear()
        self._key_of.clear()
        self._free.extend(self._cached)
        self._cached.clear()
        while self.pinned:
            for block in self.pinned.popitem()[1]:
                self._drop(block)

    def check(self, tables: list[BlockTable]) -> None:
        """Assert that, given all open tables, each block is free, cached or held, and only one of these."""
        holders = [0] * len(self._holders)
        for blocks in [table.blocks for table in tables] + list(self.pinned.values()):
            for block in blocks:
                holders[block] += 1
        assert holders == self._holders
        held = [block for block, count in enumerate(holders) if count]
        assert sorted([*held, *self._free, *self._cached]) == list(range(1, self.total + 1))
        assert self._key_of == {block: key for key, block in self._block_of.items()}
        assert self._cached.keys() == self._key_of.keys() - set(held)

    def _keys(self, table: BlockTable, tokens: int) -> list[bytes]:
        return list(self._chain(table, tokens // self.block_tokens))

    def _chain(self, table: BlockTable, count: int, first: int = 0) -> Iterator[bytes]:
        """The keys of blocks `first` to `count`, hashed only as far as they are read. Those before are known."""
        keys, size = table.keys, self.block_tokens * table.tokens.itemsize
        yield from keys[first:count]
        # The root is a SHA-512, twice as long as a key, so no salt can pose as the middle of a chain.
        key = keys[-1] if keys else hashlib.sha512(ascii(table.salt).encode()).digest()
        data = table.tokens[len(keys) * self.block_tokens : count * self.block_tokens].tobytes()
        for start in range(0, len(data), size):
            key = hashlib.sha256(key + data[start : start + size]).digest()
            keys.append(key)
            yield key

    def _name(self, block: int, key: bytes) -> int:
        """Name `block` unless another has that name already. Returns the one that has it."""
        owner = self._block_of.setdefault(key, block)
        self._key_of[owner] = key
        return owner

    def _take(self) -> int:
        """Hold a free block, or else evict one."""
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            key = self._key_of.pop(block)
            del self._block_of[key]
            self.host.spill(key, block)
        self._holders[block] = 1
        return block

    def _hold(self, blocks: list[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._cached.pop(block, None)

    def _drop(self, block: int) -> None:
        self._holders[block] -= 1
        if not self._holders[block]:
            if block in self._key_of:
                self._cached[block] = None
            else:
                self._free.append(block)

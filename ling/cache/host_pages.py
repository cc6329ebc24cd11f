"""Which evicted block each page of the host tier holds, and the copies that are still to be made."""

from collections import OrderedDict

import numpy as np

from ling.batch import Transfers


class HostPages:
    """The least recently used page is overwritten first. A block that is fetched keeps its page, so evicting it again
    costs no copy. Pages are used in the order in which blocks are evicted, which keeps those of a prefix adjacent.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.page_of: dict[bytes, int] = {}
        self._key_of: OrderedDict[int, bytes | None] = OrderedDict.fromkeys(range(total))  # pages that may be reused
        self._promised: dict[int, bytes] = {}  # the others, which the next transfers fetch
        self._spills: dict[int, int] = {}  # blocks by page
        self._fetches: list[tuple[int, int]] = []

    def spill(self, key: bytes, block: int) -> None:
        """Keep the contents of `block`, which the next batch may overwrite."""
        if (page := self.page_of.get(key)) is None:
            if not self._key_of:
                return
            page, old = self._key_of.popitem(last=False)
            if old:
                del self.page_of[old]
            self.page_of[key], self._key_of[page], self._spills[page] = page, key, block
        elif page in self._key_of:
            self._key_of.move_to_end(page)

    def promise(self, key: bytes) -> None:
        """Keep spills off this page, while blocks are evicted to make room for it."""
        page = self.page_of[key]
        self._key_of.pop(page, None)
        self._promised[page] = key

    def fetch(self, key: bytes, block: int) -> None:
        self._fetches.append((block, self.page_of[key]))

    def take_transfers(self) -> Transfers | None:
        if not self._spills and not self._fetches:
            return None
        spills = [(block, page) for page, block in self._spills.items()]
        transfers = Transfers(*(np.array(pairs, np.int32).reshape(-1, 2) for pairs in (spills, self._fetches)))
        self._key_of.update(reversed(self._promised.items()))  # a prefix's tail goes first
        self._spills, self._fetches, self._promised = {}, [], {}
        return transfers

from array import array

import numpy as np
import pytest
import torch

from ling.batch import Transfers
from ling.cache import BlockTable, KVCacheManager, host_tier
from ling.cache.host_tier import HostTier

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "row"), [(torch.bfloat16, (2, 32)), (torch.int8, (80,))])
def test_any_transfers_act_as_spills_and_then_fetches(device, dtype, row, monkeypatch):
    random = np.random.default_rng(0)
    cache = torch.randint(100, (3, 20, 2, 16, *row), device=device).to(dtype)
    page_bytes, expected, pages = cache[:, 0].nbytes, cache.cpu().clone(), {}
    monkeypatch.setattr(host_tier, "_STAGING_BYTES", 5 * page_bytes)
    tier = HostTier(cache, 12 * page_bytes)

    def pairs(choices):
        chosen = random.permutation(choices)[: random.integers(len(choices) + 1)]
        return np.stack((random.permutation(20)[: len(chosen)], chosen), 1).astype(np.int32)

    for turn in range(200):
        spills = pairs(range(12))
        pages |= {page: expected[:, block].clone() for block, page in spills}
        fetches = pairs(list(pages))
        for block, page in fetches:
            expected[:, block] = pages[page]
        with tier.moving(Transfers(spills, fetches)):
            for layer in range(len(cache)):
                if tier.restored:
                    tier.restored[layer].wait()
                cache[layer, turn % 20] += 1
        expected[:, turn % 20] += 1
    assert torch.equal(cache.cpu(), expected)


def use(cache, word):
    """The pages that a request for `word` spills to, and those that it fetches."""
    table = BlockTable(array("i", map(ord, word)))
    assert cache.open(table, cache.find(table, len(word)))
    transfers = cache.host.take_transfers()
    cache.publish(table, len(word))
    cache.close(table)
    cache.check([])
    return transfers and tuple(sorted(pairs[:, 1].tolist()) for pairs in (transfers.spills, transfers.fetches))


def test_a_prefix_takes_adjacent_pages_and_is_copied_out_only_once():
    cache = KVCacheManager(4, 1, host_pages=6)
    moves = [use(cache, word) for word in ("abc", "def", "abc", "def")]
    assert moves == [None, ([0, 1, 2], []), ([3, 4, 5], [0, 1, 2]), ([], [3, 4, 5])]


def test_a_full_pool_keeps_heads_and_what_is_on_its_way_back():
    cache = KVCacheManager(4, 1, host_pages=2)
    assert [use(cache, word) for word in ("abc", "def", "abc")] == [None, ([0, 1], []), ([], [0, 1])]


def test_reset_forgets_the_host_tier():
    cache = KVCacheManager(4, 1, host_pages=6)
    use(cache, "abc")
    use(cache, "def")
    cache.reset()
    assert use(cache, "abc") is None

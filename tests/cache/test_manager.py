from array import array

from ling.cache import BlockTable, KVCacheManager


def table(word, salt=None):
    return BlockTable(array("i", map(ord, word)), salt)


def start(cache, word, salt=None):
    opened = table(word, salt)
    assert cache.open(opened, cache.find(opened, len(word) - 1))
    return opened


def store(cache, word, salt=None):
    opened = start(cache, word, salt)
    cache.publish(opened, len(word))
    cache.close(opened)
    cache.check([])


def found(cache, word, salt=None):
    return word[: len(cache.find(table(word, salt), len(word))) * cache.block_tokens]


def test_a_block_is_found_only_after_its_own_prefix_and_salt():
    cache = KVCacheManager(9, 2)
    store(cache, "aabbc")
    store(cache, "xxyy", "None")
    assert [found(cache, word) for word in ("aabbcc", "aabx", "bb", "xx")] == ["aabb", "aa", "", ""]
    assert [found(cache, "xxbb", salt) for salt in ("None", "", "\ud800")] == ["xx", "", ""]


def test_the_tail_of_the_least_recently_used_prefix_goes_first():
    cache = KVCacheManager(6, 2)
    for word in ("aabb", "ccdd", "aabbx", "eeff"):
        store(cache, word)
    assert [found(cache, word) for word in ("aabb", "ccdd", "eeff")] == ["aabb", "cc", "eeff"]


def test_blocks_that_are_not_computed_are_not_found():
    cache = KVCacheManager(9, 2)
    opened = start(cache, "aabbcc")
    cache.publish(opened, 3)
    cache.close(opened)
    assert (found(cache, "aabbcc"), cache.cached, cache.free) == ("aa", 1, 7)


def test_a_prefix_that_was_computed_twice_still_leads_to_what_follows():
    cache = KVCacheManager(5, 2)
    first, second = start(cache, "aa"), start(cache, "aabb")
    for opened in (first, second):
        cache.publish(opened, len(opened.tokens))
    cache.close(first)
    store_while_open = start(cache, "xxyy")  # evicts the first "aa"
    cache.close(store_while_open)
    cache.close(second)
    cache.check([])
    assert found(cache, "aabb") == "aabb"


def test_opening_counts_cached_blocks_of_its_own_prefix_as_taken():
    cache = KVCacheManager(4, 2)
    store(cache, "aabb")
    long = table("aabbccdd")
    assert not cache.open(long, cache.find(long, 7))
    cache.check([])


def test_pins_are_idempotent_and_take_at_most_half():
    cache = KVCacheManager(7, 2)
    store(cache, "aabbx")
    store(cache, "ccdd")
    assert [cache.pin(table(word)) for word in ("aabbx", "aabb", "aazz", "ccdd", "cc")] == [4, 4, 0, 0, 2]
    store(cache, "eeffgg")
    assert (found(cache, "aabb"), found(cache, "ccdd"), cache.pins) == ("aabb", "cc", 2)
    assert [cache.unpin(table(word)) for word in ("aabb", "aabb", "a")] == [True, False, False]
    cache.check([])


def test_reset_forgets_pins_and_what_open_tables_hold():
    cache = KVCacheManager(9, 2)
    store(cache, "aabb")
    cache.pin(table("aa"))
    opened = start(cache, "aabbcc")
    cache.reset()
    cache.publish(opened, 6)
    cache.close(opened)
    assert (found(cache, "aabbcc"), cache.pins, cache.free) == ("", 0, 8)


def test_switched_off_it_neither_finds_nor_keeps():
    cache = KVCacheManager(9, 2)
    store(cache, "aa")
    cache.enabled = False
    store(cache, "bb")
    assert found(cache, "aa") == ""
    cache.enabled = True
    assert (found(cache, "aa"), found(cache, "bb")) == ("aa", "")


def test_a_search_hashes_no_further_than_its_first_miss():
    cache, new = KVCacheManager(9, 2), table("aabbccdd")
    assert cache.find(new, 8) == [] and len(new.keys) == 1

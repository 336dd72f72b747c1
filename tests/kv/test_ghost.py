"""The ghost cache, against a plain LRU cache of each size."""

import random
from collections import OrderedDict

from kv import ghost
from kv.ghost import GhostLru

CAPACITIES = (20, 50, 200)


def test_a_keys_level_is_the_smallest_cache_that_holds_it():
    draw, ghosts, caches = random.Random(0), GhostLru(len(CAPACITIES)), [OrderedDict() for _ in CAPACITIES]
    sizes, levels = [draw.randint(1, 8) for _ in range(80)], set()
    for key in draw.choices(range(80), k=2000):
        levels.add(level := ghosts.level(key))
        assert [key in cache for cache in caches] == [level <= index for index in range(len(caches))]
        ghosts.add(key, sizes[key])
        ghosts.trim(CAPACITIES)
        for cache, capacity in zip(caches, CAPACITIES, strict=True):
            cache[key] = cache.pop(key, sizes[key])
            while sum(cache.values()) > capacity:
                cache.popitem(last=False)
    assert levels == {0, 1, 2, 3}


def test_it_forgets_the_coldest_keys_beyond_its_bound(monkeypatch):
    monkeypatch.setattr(ghost, "MAX_KEYS", 10)
    ghosts = GhostLru(len(CAPACITIES))
    for key in range(30):
        ghosts.add(key, 3)
        ghosts.trim(CAPACITIES)
    assert [key for key in range(30) if key in ghosts] == [*range(20, 30)]
    assert sum(ghosts.bytes_by_level) == 30


def test_a_key_that_takes_only_free_bytes_evicts_nothing_and_leaves_first():
    ghosts = GhostLru(len(CAPACITIES))
    ghosts.add("busy", 10)
    for key, size_bytes in (("small", 10), ("larger", 20), ("huge", 190)):
        ghosts.add_where_free(key, size_bytes, CAPACITIES)
    assert [*map(ghosts.level, ("busy", "small", "larger", "huge"))] == [0, 0, 1, 3]
    assert ghosts.trim(CAPACITIES, reserved_bytes=1)[0] == [("small", 10)]

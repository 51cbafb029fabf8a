"""The compiled loops that sort items into groups, and find the groups that can be drawn.

A group goes by its *head*, the slot of its first member. `table` has a row for each slot, whose
columns are named below. `buckets` is a hash table of the groups that aren't whole yet.

Each row of `trees` is a binary tree with a leaf for each slot. The leaf is positive if that slot is
the head of a whole group whose members have the late keys of that row of `views`. The node at 0
counts those leaves. With `by_age`, a leaf is larger the older its group is, and a parent is the
larger of its children. Otherwise a leaf is 1, and a parent is their sum.
"""

import numpy as np

from rlstore.kernels.jit import compiled

# Every member has the first two. `FOLLOWER` is the next member's slot.
HEAD, FOLLOWER = range(2)
# Only a head has these. `CHAIN` is 1 + the head of the bucket's next group, and `VALUE` takes two.
COUNT, LAST, CHAIN, NUMBER, VALUE = range(2, 7)
_NEVER = 1 << 62  # above any item's number


@compiled
def _set(tree: np.ndarray, slot: int, leaf: int, by_age: bool) -> None:
    node = len(tree) // 2 + slot
    if tree[node] != leaf:
        tree[0] += (leaf > 0) - (tree[node] > 0)
        tree[node] = leaf
        while node > 1:
            node >>= 1
            left, right = tree[2 * node], tree[2 * node + 1]
            tree[node] = max(left, right) if by_age else left + right


@compiled
def _bucket(buckets: np.ndarray, value: int) -> np.int64:
    mixed = np.uint64(value) * np.uint64(0xBF58476D1CE4E5B9)
    return np.int64((mixed ^ mixed >> np.uint64(32)) % np.uint64(len(buckets)))


@compiled
def _unlist(table: np.ndarray, buckets: np.ndarray, head: int) -> None:
    """Take a group out of the hash table."""
    bucket = _bucket(buckets, table[head, VALUE])
    other = buckets[bucket] - 1
    if other == head:
        buckets[bucket] = table[head, CHAIN]
        return
    while table[other, CHAIN] - 1 != head:
        other = table[other, CHAIN] - 1
    table[other, CHAIN] = table[head, CHAIN]


@compiled
def enter(
    table: np.ndarray,
    buckets: np.ndarray,
    size: int,
    slots: np.ndarray,
    values: np.ndarray,
    numbers: np.ndarray,
) -> None:
    """Put each new item in the group that its value has open, or else in a new one."""
    for i in range(len(slots)):
        slot, low, high = slots[i], values[i, 0], values[i, 1]
        bucket = _bucket(buckets, low)
        head = buckets[bucket] - 1
        while head >= 0 and (table[head, VALUE] != low or table[head, VALUE + 1] != high):
            head = table[head, CHAIN] - 1
        if head < 0:
            head = slot
            table[head, VALUE], table[head, VALUE + 1], table[head, NUMBER] = low, high, numbers[i]
            table[head, COUNT], table[head, LAST] = 0, head
            table[head, CHAIN], buckets[bucket] = buckets[bucket], head + 1
        table[table[head, LAST], FOLLOWER] = slot
        table[slot, HEAD], table[head, LAST] = head, slot
        table[head, COUNT] += 1
        if table[head, COUNT] == size:
            _unlist(table, buckets, head)


@compiled
def follow(
    table: np.ndarray,
    buckets: np.ndarray,
    size: int,
    trees: np.ndarray,
    views: np.ndarray,
    by_age: bool,
    arrived: np.ndarray,
    slots: np.ndarray,
    stay: bool,
) -> None:
    """Bring the trees up to date for the groups of `slots`, which have changed or else have left.

    `views` has 1 + the bits of each tree's late keys, or 0. `arrived` is empty if none are late.
    """
    previous = -1
    for slot in slots:
        head = table[slot, HEAD]
        if head == previous:
            continue
        previous = head
        if not stay:
            if 0 < table[head, COUNT] < size:
                _unlist(table, buckets, head)
            table[head, COUNT] = 0
        bits, member, whole = -1, head, table[head, COUNT] == size
        for _ in range(size if whole and len(arrived) else 0):
            bits, member = bits & arrived[member], table[member, FOLLOWER]
        leaf = _NEVER - table[head, NUMBER] if by_age else 1
        for view in range(len(views)):
            if views[view]:
                ready = whole and not (views[view] - 1) & ~bits
                _set(trees[view], head, leaf * ready, by_age)


@compiled
def members(table: np.ndarray, slots: np.ndarray, enough: int) -> np.ndarray:
    """The members of the groups whose heads are among `slots`, up to the group that makes `enough`.

    They come group after group, each in order of arrival.
    """
    total = 0
    for slot in slots:
        if table[slot, HEAD] == slot and total < enough:
            total += table[slot, COUNT]
    found, position = np.empty(total, np.int64), 0
    for slot in slots:
        if table[slot, HEAD] == slot and position < total:
            member = slot
            for _ in range(table[slot, COUNT]):
                found[position], member, position = member, table[member, FOLLOWER], position + 1
    return found


@compiled
def find(tree: np.ndarray, by_age: bool, ranks: np.ndarray) -> np.ndarray:
    """The heads of the groups with these ranks: by slot, or with `by_age` of as many oldest."""
    width = len(tree) // 2
    heads, leaves = np.empty(len(ranks), np.int64), np.empty(len(ranks), np.int64)
    for i in range(len(ranks)):
        node, rank = 1, ranks[i]
        while node < width:
            left = tree[2 * node]
            passed = left != tree[node] if by_age else left <= rank
            node, rank = 2 * node + passed, rank - left * passed
        heads[i], leaves[i] = node - width, tree[node]
        _set(tree, heads[i], leaves[i] * (not by_age), by_age)  # so that the next oldest shows
    for i in range(len(ranks)):
        _set(tree, heads[i], leaves[i], by_age)
    return heads

"""Every pair of features works, or is refused as the table in the docs says."""

import copy
import pickle
import random
import re
from collections import Counter
from contextlib import ExitStack
from itertools import combinations, count, pairwise, product

import pytest
import torch
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor

import rlstore
from rlstore import torchrl
from rlstore.distributed import RayReplayBuffer
from tests.buffer import features as steps
from tests.buffer import support
from tests.buffer.features import FEATURES, OFFSETS
from tests.distributed import stand_ins
from tests.support import ROOT, in_fork

SIZE, WRITTEN, CARD = 24, 40, 'device="cuda"'
CALLS = {"remove", "pickle", "state_dict", "rlstore.load"}
WORDS = {  # how an error names a feature, if not as the table does
    CARD: "storage (is )?on (cuda|cpu)",
    "compress=[()]": "compress",
    'late=["td_error"]': '"td_error" can\'t be late',
    'late=["group"]': '"group" can\'t be late',
    'time_offsets={"next":...}': "time_offsets",
    "torchrl.SliceSampler": r"torchrl\.\w*SliceSampler|slice sampler of rlstore\.torchrl",
    "torchrl.SamplerWithoutReplacement": r"sampler of rlstore\.torchrl",
    "RayReplayBuffer": "shard|RayReplayBuffer",
    "RayReplayBuffer(prefetch=...)": "prefetch",
    "num_shards=2": "num_shards",
    "rlstore.load": "checkpoint",
}


def table():
    """The pairs of names that the docs say are refused."""
    page = (ROOT / "docs" / "combinations.md").read_text().partition("\n## ")[0]
    for row in re.findall(r"^\| (.*?) \| (.*?) \|", page, re.M)[1:]:
        yield from product(*(re.findall("`(.*?)`", cell.replace(": ", ":")) for cell in row))


REFUSED = set(table())


def reasons(a, b):
    pairs = {*product(a.names, b.names), *product(b.names, a.names)} & REFUSED
    if "GroupSampler" in a.names + b.names:  # as the row of several shards says
        pairs -= {("num_shards=2", "max_uses")}
    return pairs


PAIRS = [(a, b) for a, b in combinations(FEATURES, 2) if not a.kinds & b.kinds]
ALLOWED = [pair for pair in PAIRS if not reasons(*pair)]


def covering():
    """Sets of as many features as go together, among which is every pair that is allowed."""
    left, shuffle = dict.fromkeys(ALLOWED), random.Random(0).sample
    fits = {*ALLOWED, *(pair[::-1] for pair in ALLOWED)}
    while left:
        chosen, others = list(next(iter(left))), shuffle(FEATURES, len(FEATURES))
        while others := [x for x in others if all((x, y) in fits for y in chosen)]:
            gains = [sum((x, y) in left or (y, x) in left for y in chosen) for x in others]
            if not max(gains):
                break
            chosen.append(others[gains.index(max(gains))])
        for pair in product(chosen, chosen):
            left.pop(pair, None)
        yield chosen


def cases(sets):
    """Each set, and on a real card too if it has that storage. The other runs its code here."""
    for chosen in sets:
        name = " + ".join(each.names[0] for each in chosen)
        yield pytest.param(chosen, "device", id=name)
        if any(CARD in each.names for each in chosen):
            yield pytest.param(chosen, "cuda", id=f"{name} on a card", marks=pytest.mark.cuda)


class Trial:
    """Makes buffers with some features, and holds what they give against what was written."""

    def __init__(self, chosen, card, folder, cleanup):
        self.has = {name for each in chosen for name in each.names}
        self.storage, self.buffer, self.ray = (
            {key: value for each in chosen for key, value in getattr(each, part).items()}
            for part in ("storage", "buffer", "ray")
        )
        self.sampler = next((each.sampler for each in chosen if each.sampler), lambda: None)
        self.entries, self.late = steps.ENTRIES & self.has, self.storage.get("late", [])
        self.card, self.cleanup = card, cleanup
        self.folders, self.homes = (folder / str(number) for number in count()), {}
        self.flat = "torchrl.SliceSampler" in self.has
        self.batch_size, self.updated = 4 if self.flat else 2, set()
        if "samples_per_insert" in self.has:  # enough for four batches, and no writer waits
            self.buffer["samples_per_insert"] = 4 * self.batch_size / WRITTEN

    def make(self, home=None):
        home, shards = home or next(self.folders), self.ray.get("num_shards", 1)
        kinds = {"ListStorage": "list", "LazyMemmapStorage": "memmap", CARD: self.card}
        kind = next((kinds[name] for name in kinds.keys() & self.has), "tensor")

        def one(shard):
            live = {"scratch_dir": home / str(shard), "resume": True}
            place = live if self.has & {"scratch_dir", "resume"} else {}
            storage = support.storage(
                "memmap" if place else kind, SIZE // shards, **place, **self.storage
            )
            theirs = "torchrl.TensorDictReplayBuffer" in self.has
            return (torchrl.TensorDictReplayBuffer if theirs else rlstore.ReplayBuffer)(
                storage=storage, sampler=self.sampler(), batch_size=self.batch_size, **self.buffer
            )

        rb = RayReplayBuffer(Kept(one), **self.ray) if self.ray else one(0)
        self.homes[id(rb)] = home
        return self.cleanup.enter_context(rb)

    def front(self, buffers):
        if "Mixture" not in self.has:
            return buffers[0]
        return rlstore.Mixture(dict(zip("ab", buffers, strict=True)), batch_size=self.batch_size)

    def start(self):
        buffers = [self.make() for _ in range(1 + ("Mixture" in self.has))]
        self.front(buffers)
        return buffers

    def fill(self, rb, source):
        """Write past a lap, with `extend` and `add`, and from another process if it is shared."""

        def item(n):
            whole = {**steps.step(n, self.entries), "owner": source}
            return {key: value for key, value in whole.items() if key not in self.late}

        for start in range(0, WRITTEN, 8):
            if 'eviction="wait"' in self.has and start:
                found = rb.get(["id"])
                rb.remove(found["index"][found["id"] < start - 4])
            rb.extend([item(n) for n in range(start, min(start + 8, WRITTEN - 1))])
        (in_fork if "shared" in self.has else lambda add: add())(lambda: rb.add(item(WRITTEN - 1)))
        self.check_kept(set(stored(rb).values()))
        for key in self.late:
            self.update(rb, [key], self.is_scored)
        if "update" in self.has:
            self.updated = set(range(0, WRITTEN, 3))
            keys = steps.step(0, self.entries).keys() & {"action", "map", "tool"}
            self.update(rb, keys, self.updated.__contains__)
        if "remove" in self.has:
            held = stored(rb)
            pair = sorted(held.values())[len(held) // 4 * 2] // 2
            assert rb.remove([slot for slot, n in held.items() if n // 2 == pair]).all()
            assert stored(rb) == {slot: n for slot, n in held.items() if n // 2 != pair}

    def is_scored(self, n):
        return not self.late or n // 2 % 5 != 3

    def update(self, rb, keys, wanted):
        held = {slot: n for slot, n in stored(rb).items() if wanted(n)}
        new = [steps.step(n, self.entries, True) for n in held.values()]
        assert rb.update(list(held), {key: [each[key] for each in new] for key in keys}).all()

    def check_kept(self, kept):
        if 'eviction="lowest"' in self.has:
            assert kept == set(sorted(range(WRITTEN), key=steps.rank)[-SIZE:])
        elif 'eviction="reservoir"' in self.has:
            assert len(kept) == SIZE and min(kept) < WRITTEN - SIZE <= max(kept)
        elif 'eviction="wait"' in self.has:
            assert kept == set(range(WRITTEN - 12, WRITTEN))
        elif {"GroupSampler", "num_shards=2"} <= self.has:  # groups don't spread evenly
            assert len(kept) == SIZE and kept >= set(range(WRITTEN - SIZE // 2, WRITTEN))
        else:
            assert kept == set(range(WRITTEN - SIZE, WRITTEN))

    def copied(self, rb):
        if "pickle" in self.has:  # the shards in this process can't be pickled, but copied alike
            return copy.deepcopy(rb) if self.ray else pickle.loads(pickle.dumps(rb))
        if "resume" in self.has:
            rb.close()
            return self.make(self.homes[id(rb)])
        if "state_dict" in self.has:
            state, new = rb.state_dict(), self.make()
            new.load_state_dict(state)
            return new
        rb.save(path := next(self.folders))
        if "rlstore.load" not in self.has:
            (new := self.make()).loads(path)
            return new
        code = {name: self.buffer.get(name) for name in ("transform", "hindsight")}
        code["sampler"] = self.sampler() if "Sampler" in self.has else None
        return rlstore.load(path, max_size=SIZE + 6 if "max_size" in self.has else None, **code)

    def run(self):
        buffers = self.start()
        for source, rb in enumerate(buffers):
            self.fill(rb, source)
        uses = Counter()
        self.sample(buffers, uses)
        copies = []
        for rb in buffers:
            kept = set(stored(rb).values())
            copies.append(self.cleanup.enter_context(self.copied(rb)))
            assert set(stored(copies[-1]).values()) == kept
        if not {"resume", "samples_per_insert"} <= self.has:  # whose reader waits for new writes
            self.sample(copies, uses)

    def sample(self, buffers, uses):
        held, front = [stored(rb) for rb in buffers], self.front(buffers)
        keys = ["id", "owner", "observation", "next", *self.late] if "keys" in self.has else None
        batch = front.sample(keys=keys, timeout=60)
        real = batch.get("step_mask", torch.ones(batch.shape, dtype=torch.bool)).cpu()
        labels = (batch[key].cpu()[real].flatten() for key in ("owner", "id", "index"))
        sources, numbers, slots = (each.tolist() for each in labels)
        assert numbers == [held[source][slot] for source, slot in zip(sources, slots, strict=True)]
        assert all(map(self.is_scored, numbers))
        if "Mixture" in self.has:
            assert batch["source"].cpu()[real].tolist() == sources and set(sources) == {0, 1}
        if "transform" in self.buffer | self.ray:
            assert torch.equal(batch.pop("stamp"), batch["id"] + 1)
        ready = [sorted(filter(self.is_scored, each.values())) for each in held]
        self.check_draw(batch, real, ready, numbers, sources)
        self.check_values(batch, real.flatten().tolist(), keys, set(held[0].values()))
        if keys is None and (limit := self.buffer.get("max_uses")):
            uses.update(drawn := list(zip(sources, numbers, strict=True)))
            assert len(set(drawn)) == len(drawn)
            for source, rb in enumerate(buffers):
                left = {n for n in held[source].values() if uses[source, n] < limit}
                assert set(stored(rb).values()) == left
        if "priority_weight" in batch.keys() and keys is None:  # noqa: SIM118
            front.update_tensordict_priority(batch)

    def check_draw(self, batch, real, ready, numbers, sources):
        ids, has = batch["id"].cpu(), self.has
        if "EpisodeSampler" in has:
            runs = [ids[batch["episode"].cpu() == i].tolist() for i in range(self.batch_size)]
            for run in runs:
                assert steps.ends(run[-1]) and steps.ends(steps.before(run[0]))
        elif self.flat:
            runs = ids.view(-1, 2).tolist()
        else:
            assert len(batch) == self.batch_size
            runs = [row[mask].view(-1).tolist() for row, mask in zip(ids, real, strict=True)]
        if "GroupSampler" in has:
            assert all(run == [run[0] // 2 * 2, run[0] + 1] for run in runs)
        elif self.flat or has & {"SliceSampler", "PrioritizedSliceSampler", "EpisodeSampler"}:
            assert all(len(run) > 1 or "burn_in" in has for run in runs)
            for n, following in (pair for run in runs for pair in pairwise(run)):
                assert following == steps.after(n)
                assert "cross_episodes" in has or not steps.ends(n)
        for source, among in enumerate(ready):
            own = [n for n, owner in zip(numbers, sources, strict=True) if owner == source]
            if has & {"FifoSampler", "oldest_first"} and "num_shards=2" not in has:
                assert own == among[: len(own)]
            if "Sampler" in has:
                assert own == among[-len(own) :]
        if "PrioritizedSampler" in has and not has & {"resume", "Mixture"}:
            first, second = batch["priority_weight"].tolist()
            assert first / second == pytest.approx(steps.rank(numbers[1]) / steps.rank(numbers[0]))

    def check_values(self, batch, real, keys, kept):
        def walk(n, offset):
            """The step at this offset or else at the episode's edge, and whether it is the edge."""
            for _ in range(abs(offset)):
                to = steps.after(n) if offset > 0 else steps.before(n)
                if to not in kept or steps.ends(min(n, to)):
                    return n, True
                n = to
            return n, False

        def expected(n):
            one = leaves(steps.step(n, self.entries, n in self.updated))
            if "gamma" in self.has:
                last = walk(n, "n_step" in self.has)[0]
                one |= leaves({"next": steps.step(last, self.entries)["next"]})
                one["next", "reward"] = torch.tensor([n + 0.5 * last * (last != n)])
                one["steps_to_next_obs",] = torch.tensor([1 + (last != n)])
            if "hindsight" in self.has:
                new, old = (steps.goal(steps.after(m)) for m in (walk(n, WRITTEN)[0], n))
                one["observation", "desired_goal"] = new
                one["next", "observation", "desired_goal"] = new
                one["next", "reward"] = steps.distance(old, new)[None]
                if "terminated_fn" in self.has:
                    one["next", "done"] = one["next", "terminated"] = steps.arrived(old, new)[None]
            return one

        if "keep_batch_dims" in self.has:
            for group in batch["observation"], batch["next", "observation"]:
                assert group["agents"].shape == (*group.shape, 3)
        numbers, found = batch["id"].flatten().tolist(), columns(batch)
        moved = next(iter(self.buffer.get("time_offsets", ())), None)
        wanted = {}
        for n in (n for n, is_real in zip(numbers, real, strict=True) if is_real):
            around = [walk(n, offset) for offset in OFFSETS] if moved else []
            others = [expected(m) for m, _ in around]
            for key, value in expected(n).items():
                values = [each[key] for each in others] if key[0] == moved else [value]
                wanted.setdefault(key, []).extend(map(canon, values))
            if moved:
                pads = torch.tensor([beyond for _, beyond in around])
                wanted.setdefault(("is_pad", moved), []).append(canon(pads))
        added = {*support.ADDED, "source", "owner"}
        read = {*(keys or ()), "is_pad", "steps_to_next_obs"}
        marked = {("next", "done"), ("next", "truncated")} if self.flat else set()  # by the slices
        wanted = {k: x for k, x in wanted.items() if not keys or k[0] in read}
        assert {key for key in found if key[0] not in added} - marked == wanted.keys() - marked
        for key in wanted.keys() - marked:
            each = len(found[key]) // len(real)
            assert [x for i, x in enumerate(found[key]) if real[i // each]] == wanted[key], key


class Kept:
    """A function that stays in this process when it is pickled, as the shards do."""

    def __init__(self, function):
        Kept.latest = staticmethod(function)

    def __call__(self, shard):
        return self.latest(shard)


def stored(rb):
    found = rb.get(["id"])
    return dict(zip(found["index"].tolist(), found["id"].tolist(), strict=True))


def leaves(one, prefix=()):
    found = {}
    for name, value in one.items():
        nested = isinstance(value, (dict, TensorDictBase)) and name != "tool"
        found |= leaves(value, (*prefix, name)) if nested else {(*prefix, name): value}
    return found


def canon(value):
    return value if isinstance(value, dict) else support.canon(value)


def columns(batch, prefix=(), shape=None):
    """The rows of each entry. A group with time offsets has one for each offset."""
    found, shape = {}, shape or batch.batch_size
    for name in batch.keys():  # noqa: SIM118
        entry = batch.get(name)
        if isinstance(entry, TensorDictBase) and not is_non_tensor(entry):
            own = shape if name == "agents" else entry.batch_size
            found |= columns(entry, (*prefix, name), own)
        else:
            found[*prefix, name] = list(map(canon, support.rows(entry, shape)))
    return found


@pytest.fixture
def trial(chosen, card, tmp_path, monkeypatch):
    if any(each.ray for each in chosen):
        pytest.importorskip("ray")
        stand_ins.install(monkeypatch)
    if any("compress" in each.names for each in chosen):
        pytest.importorskip("lz4")
    with ExitStack() as cleanup:
        yield Trial(chosen, card, tmp_path, cleanup)


def test_the_table_names_only_features_that_are_tried():
    every = combinations(FEATURES, 2)
    assert {reason for pair in every for reason in reasons(*pair)} == REFUSED


@pytest.mark.parametrize(("chosen", "card"), list(cases(p for p in PAIRS if reasons(*p))))
def test_a_pair_in_the_table_is_refused_at_once_and_by_name(trial, chosen, card):
    if card != "cuda" and {CARD, "compress"} <= trial.has:
        pytest.skip("needs a CUDA device")
    buffers = trial.start() if trial.has & CALLS else None
    with pytest.raises(rlstore.Error) as raised:
        if buffers is None:
            trial.start()
        elif "remove" in trial.has:
            buffers[0].remove([])
        else:
            trial.copied(buffers[0])
    assert any(
        all(re.search(WORDS.get(name, re.escape(name)), str(raised.value)) for name in pair)
        for pair in reasons(*chosen)
    ), raised.value


@pytest.mark.parametrize(("chosen", "card"), list(cases(covering())))
def test_every_other_pair_works_among_more_features(trial):
    trial.run()


@pytest.mark.slow
@pytest.mark.parametrize(("chosen", "card"), list(cases(ALLOWED)))
def test_every_other_pair_works_alone(trial):
    trial.run()


def test_a_mixture_of_groups_and_items_is_refused_when_it_is_made():
    groups, items = support.buffer(draws=steps.GROUPS(oldest_first=False)), support.buffer()
    with pytest.raises(rlstore.Error, match="draws groups of 2, but 'b' draws items"):
        rlstore.Mixture({"a": groups, "b": items})


def test_offsets_go_with_torchrls_slices_if_those_set_no_flags():
    sampler = torchrl.SliceSampler(slice_len=3, truncated_key=None)
    rb = support.buffer(draws=sampler, time_offsets={"next": [0, 1]})
    rb.extend(support.episodes(3))
    assert rb.sample(3)["next", "done"].flatten(1).tolist() == [[0, 0], [0, 1], [1, 1]]

"""`rlstore.torchrl`: the same calls are made on it and on TorchRL, and the results compared."""

import copy
import gc
import inspect
import pickle
import threading
from collections import namedtuple
from functools import partial

import pytest
import torch
from tensordict import TensorDict, TensorDictBase, is_tensorclass, tensorclass
from torch.utils._pytree import tree_map

import rlstore
import rlstore.torchrl as ours
from rlstore.errors import ArgumentError, DiskError, StateError, UnsupportedError
from rlstore.torchrl import advice
from tests.compat.support import assert_same, on_both, theirs, transforms

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torchrl", "ignore::DeprecationWarning")


def items(count=6, start=0):
    numbers = torch.arange(start, start + count)
    return TensorDict(a=numbers[:, None] * torch.ones(3), b={"c": numbers}, batch_size=[count])


def in_order(lib, kind="TensorDictReplayBuffer", storage=None, **arguments):
    """A buffer whose samples don't depend on random numbers."""
    storage = lib.LazyTensorStorage(10) if storage is None else storage
    sampler = lib.SamplerWithoutReplacement(shuffle=False)
    return getattr(lib, kind)(storage=storage, sampler=sampler, **arguments)


@pytest.mark.parametrize("name", ours.__all__)
def test_every_argument_and_method_is_known(name):
    """Each is taken, or has advice. A `**` passes its arguments on to the parent."""
    own, other = getattr(ours, name), getattr(theirs, name)
    taken = {p for base in own.__mro__ for p in inspect.signature(base.__init__).parameters}
    asked = {
        parameter.name
        for parameter in inspect.signature(other.__init__).parameters.values()
        if parameter.kind is not parameter.VAR_KEYWORD
    }
    assert asked <= taken | set(advice.ARGUMENTS)
    if name.endswith("Buffer"):
        members = {member for member in dir(other) if not member.startswith("_")}
        assert members <= {*dir(own), *advice.MEMBERS}
        for member in "sample", "empty", "append_transform", "update_", "wait_until_sampleable":
            found, wanted = (inspect.signature(getattr(cls, member)) for cls in (own, other))
            assert set(wanted.parameters) <= set(found.parameters), member


@pytest.mark.parametrize("kind", ["ReplayBuffer", "TensorDictReplayBuffer"])
@pytest.mark.parametrize("storage", ["ListStorage", "LazyTensorStorage", "LazyMemmapStorage"])
def test_writing_sampling_and_indexing(kind, storage):
    @on_both
    def script(lib):
        store = getattr(lib, storage)(10, device="cpu", compilable=False)
        rb = in_order(lib, kind, store, batch_size=4, pin_memory=False, compilable=False)
        yield rb.extend(data := items()), data
        yield int(rb.add(items(1, 6)[0]))
        yield list(rb)
        yield rb[2], rb[-1], rb[1:3], rb[-2:], rb[torch.tensor([4, 0])], rb["b", "c"]
        rb.extend(items(5, 7))
        yield len(rb), rb.write_count, rb[:], rb._storage.max_size
        batch, info = rb.sample(return_info=True)
        yield batch, info["index"]
        rb.empty(empty_write_count=False)
        rb.extend(items(2))
        yield len(rb), rb.write_count
        rb.empty()
        yield len(rb), rb.write_count


def test_changing_stored_items():
    @on_both
    def script(lib):
        rb = in_order(lib, "ReplayBuffer")
        rb.extend(items())
        rb[1] = items(1, 50)[0]
        rb[2:4] = items(2, 60)
        yield rb[...], rb.storage[1:3]
        rb.set_at_(("b", "c"), torch.tensor([7, 8]), torch.tensor([0, 5]))
        yield rb[:]
        rb.set_("a", torch.ones(6, 3))
        yield rb[:]
        rb.update_(items(6, 20), keys_to_update=[("b", "c")])
        yield rb[:]


def test_the_default_storage():
    @on_both
    def script(lib):
        rb = lib.ReplayBuffer()
        rb.extend(range(2500))
        yield len(rb), rb.write_count, sorted(int(rb[i]) for i in range(1000))


@tensorclass
class Picture:
    image: torch.Tensor
    label: torch.Tensor


Pair = namedtuple("Pair", "left right")
FORMS = {
    "tensor": lambda x: x,
    "dict": lambda x: {"a": x, "index": x + 1, "b": {"c": x}},
    "tuple": lambda x: (x, x[:, 0]),
    "namedtuple": lambda x: Pair(x, x + 1),
    "pytree": lambda x: {"a": x, "b": {"c": (x, [x + 1])}, 30: -x[:, 0]},
    "tensorclass": lambda x: Picture(image=x, label=x[:, 0], batch_size=[len(x)]),
    "own index": lambda x: TensorDict(a=x, index=x[:, 0], batch_size=[len(x)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_items_come_back_in_their_containers(form):
    data = FORMS[form](torch.arange(8.0).view(4, 2))
    whole = isinstance(data, TensorDictBase) or is_tensorclass(data)
    first = data[0] if whole else tree_map(lambda x: x[0], data)

    @on_both
    def script(lib):
        rb = in_order(lib, "ReplayBuffer")
        rb.add(first)
        rb.extend(data)
        rb.extend([first, first])
        yield rb.sample(7), rb[1]
        if lib is ours:
            rb = pickle.loads(pickle.dumps(rb))
        yield rb[1:3], rb.storage[1:3], rb.storage.ndim


def test_collate_fn():
    @on_both
    def script(lib):
        rb = in_order(lib, "ReplayBuffer", lib.ListStorage(9), collate_fn=lambda x: x)
        rb.extend(items(3))
        yield rb.sample(3)
        rb = in_order(lib, "ReplayBuffer", lib.ListStorage(), collate_fn=lambda x: x)
        rb.extend(["a", "b"])
        yield rb.sample(2)
        rb = in_order(lib, "ReplayBuffer", collate_fn=lambda batch: batch["a"].sum(1))
        rb.extend(items(3))
        yield rb.sample(3), rb[:2]


def test_items_of_mixed_kinds_as_the_error_advises():
    @on_both
    def script(lib):
        storage = lib.ListStorage(9, dtypes={(): object}) if lib is ours else lib.ListStorage(9)
        rb = in_order(lib, "ReplayBuffer", storage, collate_fn=lambda x: x)
        rb.extend([1, "foo", None])
        yield rb.sample(3)


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_pass_is_over_slots_and_starts_again_as_the_buffer_grows(drop_last):
    @on_both
    def script(lib):
        sampler = lib.SamplerWithoutReplacement(drop_last, shuffle=False)
        rb = lib.ReplayBuffer(storage=lib.LazyTensorStorage(10), sampler=sampler, batch_size=3)
        for start in range(0, 32, 4):
            rb.extend(torch.arange(start, start + 4))
            rb = copy.deepcopy(rb) if lib is ours else rb
            yield rb.sample(), rb.sample()
        yield [next(iter(rb)) for _ in range(9)], list(rb), list(rb)


def test_a_shuffled_pass_has_each_item_once():
    rb = ours.ReplayBuffer(sampler=ours.SamplerWithoutReplacement(), batch_size=8, prefetch=2)
    rb.extend(range(20))
    first, second = (torch.cat(list(rb)).tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(20)) and first != second
    begun = next(iter(rb))
    assert sorted(torch.cat([begun, *rb]).tolist()) == list(range(20))


def rollout(envs=2, steps=5):
    numbers = torch.arange(envs * steps * 3.0).view(envs, steps, 3, 1)
    agents = TensorDict(observation=numbers, td_error=numbers + 1, batch_size=[envs, steps, 3])
    data = TensorDict(agents=agents, state=numbers[:, :, 0], batch_size=[envs, steps])
    return data.refine_names(None, "time")


@pytest.mark.parametrize("flat", [True, False])
def test_benchmarl_keeps_the_dimensions_of_agents_and_of_time(flat):
    @on_both
    def script(lib):
        rb = in_order(lib, batch_size=2, priority_key=("agents", "td_error"))
        rb.extend(rollout().reshape(-1) if flat else rollout())
        batch = rb.sample()
        rb.update_tensordict_priority(batch)
        yield rb.priority_key, len(rb), batch, batch["agents"][..., 0], batch.reshape(-1)


def test_a_rollout_as_one_item_and_dim_extend():
    @on_both
    def script(lib):
        rb = in_order(lib)
        rb.add(rollout()[0])
        yield len(rb), rb.sample(1)
        rb = in_order(lib, "ReplayBuffer", dim_extend=1)
        rb.extend(rollout().rename(None))
        yield len(rb), rb.sample(3)

    rb = in_order(ours)
    rb.extend(rollout())
    assert rb.sample(2).names == [None, "time"] and rb[0].names == ["time"]


def test_two_dimensions_count_steps():
    @on_both
    def script(lib):
        rb = in_order(lib, "ReplayBuffer", lib.LazyTensorStorage(40, ndim=2))
        rb.extend(rollout())
        rb.add(rollout()[:, 0])
        yield len(rb), rb.sample(12)

    rb = in_order(ours, storage=ours.LazyTensorStorage(40, ndim=2))
    rb.extend(rollout())
    with pytest.raises(UnsupportedError, match="get"):
        rb[0]
    assert torch.equal(rb.get(["state"])["state"], rollout()["state"].transpose(0, 1).flatten(0, 1))


def test_a_sample_can_be_written_back():
    rb = ours.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=ours.LazyTensorStorage(9))
    rb.extend(data := items())
    rb.extend(rb.sample(2))
    assert len(rb) == 8 and "index" not in data and rb[7]["index"] == 7


# Transforms.


def linear(**keys):
    return transforms.ObservationNorm(loc=1.0, scale=2.0, in_keys=["a"], **keys)


TRANSFORMS = {
    "callable": lambda: lambda batch: batch.set("d", batch["a"] + 1),
    "forward": linear,
    "inverse": lambda: linear(in_keys_inv=["a"]),
    "compose": lambda: transforms.Compose(linear(in_keys_inv=["a"]), linear()),
    "select": lambda: transforms.SelectTransform("a"),
    "exclude on writes": lambda: transforms.ExcludeTransform("b", inverse=True),
    "rename": lambda: transforms.RenameTransform(
        ["z"], ["a"], in_keys_inv=["z"], out_keys_inv=["a"]
    ),
}
ON_WRITES = {"inverse", "compose", "exclude on writes", "rename"}


@pytest.mark.parametrize("kind", ["ReplayBuffer", "TensorDictReplayBuffer"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_both_halves_of_a_transform_run(name, kind):
    @on_both
    def script(lib):
        rb = in_order(lib, kind, transform=TRANSFORMS[name]())
        rb.extend(items())
        rb.add(items(1, 9)[0])
        yield rb.sample(7), rb.storage[:].exclude("index"), rb[1:3].exclude("index")


def test_appending_inserting_and_inverting():
    @on_both
    def script(lib):
        rb = in_order(lib, transform_factory=linear)
        assert rb.append_transform(lambda batch: batch.set("a", batch["a"] ** 2)) is rb
        rb.insert_transform(0, linear())
        rb.append_transform(lambda batch: batch.set("d", -batch["a"]), invert=True)
        rb.extend(items())
        yield rb.sample(6), len(rb.transform)


def test_multi_step_transform():
    following = {"observation": torch.arange(1.0, 13)[:, None], "reward": torch.ones(12, 1)}
    following |= dict.fromkeys(["done", "terminated"], torch.arange(12)[:, None] == 6)
    steps = TensorDict(observation=following["observation"] - 1, next=following, batch_size=[12])

    @on_both
    def script(lib):
        rb = in_order(lib, transform=transforms.MultiStepTransform(3, 0.5))
        for part in steps.clone().split(2):
            rb.extend(part)
            yield len(rb)
        yield rb.sample(len(rb))


def test_cat_frames_on_a_stored_rollout():
    done = torch.zeros(5, 1, dtype=torch.bool)
    steps = TensorDict(a=torch.arange(5.0)[:, None], next={"done": done}, batch_size=[5])

    @on_both
    def script(lib):
        rb = in_order(lib, transform=transforms.CatFrames(N=3, dim=-1, in_keys=["a"]))
        rb.add(steps.clone().refine_names("time"))
        yield rb.sample(1)


def root(**arguments):
    return rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(9), **arguments)


@pytest.mark.filterwarnings("error:This buffer transforms")
def test_the_root_warns_of_a_transform_that_acts_on_writes():
    loud = [TRANSFORMS[name]() for name in ON_WRITES]
    loud += [transforms.MultiStepTransform(3, 0.5), transforms.Reward2GoTransform()]
    for transform in [*loud, transforms.Compose(transforms.Compose(loud[0].clone()))]:
        with pytest.warns(UserWarning, match="rlstore.torchrl") as caught:
            root(transform=transform)
            root().append_transform(transform)
        assert [warning.filename for warning in caught] == [__file__] * 2
    quiet = [make() for name, make in TRANSFORMS.items() if name not in ON_WRITES]
    quiet += [transforms.DoubleToFloat(), transforms.ExcludeTransform("b"), transforms.Compose()]
    quiet += [transforms.DeviceCastTransform("cpu"), transforms.CatFrames(2, -1, ["a"])]
    for transform in quiet:
        root(transform=transform).append_transform(transform)
    copy.deepcopy(in_order(ours, transform=loud[0]))


def test_following_that_warning_gives_back_what_was_written():
    transform = TRANSFORMS["inverse"]()
    with pytest.warns(UserWarning, match=r"transform\.inv\(data\)"):
        rb = root(transform=transform)
    rb.extend(transform.inv(items(1, 5)))
    assert rb.sample(1)["a"].tolist() == [[5.0] * 3]


# Priorities and writers.


def weights(rb, count=400):
    """The weight of each slot that is drawn."""
    info = rb.sample(count, return_info=True)[1]
    pairs = zip(info["index"].tolist(), info["priority_weight"].tolist(), strict=True)
    return {slot: round(weight, 4) for slot, weight in sorted(pairs)}


@pytest.mark.parametrize("reduction", ["max", "mean"])
@pytest.mark.parametrize("data", [items(3), rollout(3, 3)], ids=["items", "rollouts"])
def test_priorities(reduction, data):
    @on_both
    def script(lib):
        sampler = lib.PrioritizedSampler(9, 0.7, 0.5, 1e-3, torch.float, reduction)
        rb = lib.TensorDictReplayBuffer(storage=lib.LazyTensorStorage(9), sampler=sampler)
        rb.update_priority(rb.extend(data.clone()), torch.tensor([1.0, 2.0, 3.0]))
        yield weights(rb)
        batch = rb[:]
        batch["td_error"] = torch.arange(1.0, 1 + 2 * batch.numel()).view(*batch.shape, 2)
        rb.update_tensordict_priority(batch)
        yield weights(rb)
        batch = rb.sample(5).exclude("index_generation")
        yield {key: batch[key].shape for key in sorted(batch.keys())}


def test_the_prioritized_presets():
    @on_both
    def script(lib):
        for kind in lib.PrioritizedReplayBuffer, lib.TensorDictPrioritizedReplayBuffer:
            rb = kind(alpha=0.7, beta=0.5, storage=lib.LazyTensorStorage(9), batch_size=400)
            rb.update_priority(rb.extend(items(3)), torch.tensor([3.0, 2.0, 1.0]))
            yield weights(rb), sorted(rb.sample().exclude("index_generation").keys())


def test_only_a_tensordict_buffer_takes_priorities_from_its_items():
    @on_both
    def script(lib):
        for kind in lib.PrioritizedReplayBuffer, lib.TensorDictPrioritizedReplayBuffer:
            rb = kind(alpha=1, beta=1, storage=lib.LazyTensorStorage(9))
            rb.extend(items(3).set("td_error", torch.tensor([1.0, 2.0, 4.0])))
            yield weights(rb)


def test_writers():
    @on_both
    def script(lib):
        writer = lib.TensorDictMaxValueWriter(rank_key=("b", "c"))
        rb = in_order(lib, storage=lib.LazyTensorStorage(3), writer=writer)
        for start in 5, 0, 6:
            rb.extend(items(3, start))
        yield sorted(rb["b", "c"].tolist())
        writer = partial(lib.TensorDictRoundRobinWriter, track_generations=True)
        rb = in_order(lib, storage=partial(lib.LazyTensorStorage, 3), writer=writer)
        rb.extend(items(3))
        yield sorted(rb.sample(2).keys())


def test_consume_after_n_samples():
    @on_both
    def script(lib):
        rb = lib.ReplayBuffer(storage=lib.LazyTensorStorage(9), consume_after_n_samples=1)
        rb.extend(torch.arange(4))
        yield torch.cat([rb.sample(2), rb.sample(2)]).sort().values, len(rb)


# Waiting, files, and what is refused.


def test_waiting():
    @on_both
    def script(lib):
        sampler = lib.SamplerWithoutReplacement(drop_last=True, shuffle=False)
        rb = lib.ReplayBuffer(storage=lib.LazyTensorStorage(9), sampler=sampler, batch_size=4)
        rb.extend(items(2))
        yield rb.wait_until_sampleable(timeout=0.01)
        with pytest.raises(TimeoutError):
            rb.sample(wait=True, timeout=0.01)
        (cancelled := threading.Event()).set()
        with pytest.raises(RuntimeError, match="cancelled"):
            rb.sample(wait=True, cancel_event=cancelled)
        threading.Timer(0.02, rb.extend, [items(2, 2)]).start()
        yield rb.sample(wait=True)


def test_checkpoints(tmp_path):
    @on_both
    def script(lib):
        rb, first, second = (in_order(lib) for _ in range(3))
        rb.extend(rollout())
        rb.dump(tmp_path / lib.__name__)
        first.load(tmp_path / lib.__name__)
        second.load_state_dict(rb.state_dict())
        yield first[:], second[:], first.write_count


def test_existsok_replaces_only_a_storage_that_is_not_in_use(tmp_path):
    make = partial(ours.LazyMemmapStorage, 9, scratch_dir=tmp_path / "live")
    with ours.ReplayBuffer(storage=make(existsok=True)) as rb:
        rb.extend(items())
        rb.save(tmp_path / "saved")
        with pytest.raises(DiskError, match="in use"):
            make(existsok=True)
    with pytest.raises(DiskError, match="isn't empty"):
        make()
    with pytest.raises(ArgumentError):
        make(existsok=True, device="meta")
    assert len(rlstore.load(tmp_path / "live")) == 6
    with ours.ReplayBuffer(storage=make(existsok=True)) as rb:
        rb.add(torch.ones(2))
        assert len(rb) == 1
    with pytest.raises(DiskError, match="checkpoint"):
        ours.LazyMemmapStorage(9, scratch_dir=tmp_path / "saved", existsok=True)


def test_auto_cleanup(tmp_path):
    rb = ours.ReplayBuffer(
        storage=ours.LazyMemmapStorage(9, scratch_dir=tmp_path / "live", auto_cleanup=True)
    )
    rb.extend(items())
    del rb
    gc.collect()
    assert not list(tmp_path.iterdir())


class Overriding(ours.RandomSampler):
    def sample(self, storage, batch_size):
        return torch.zeros(batch_size, dtype=torch.int64), {}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ours.TensorStorage, UnsupportedError, "LazyTensorStorage"),
        (lambda: ours.ReplayBuffer(checkpointer=object()), ArgumentError, "own format"),
        (lambda: ours.ReplayBuffer(service_backend="ray"), ArgumentError, "RayReplayBuffer"),
        (lambda: ours.ReplayBuffer(writer=theirs.RoundRobinWriter()), ArgumentError, "eviction="),
        (lambda: ours.ReplayBuffer(storage=theirs.ListStorage(3)), ArgumentError, "rlstore's"),
        (lambda: ours.ReplayBuffer(misspelt=1), TypeError, "misspelt"),
        (lambda: ours.ReplayBuffer().set_sampler, AttributeError, "extend"),
        (lambda: ours.ReplayBuffer().sample(1, include_info=True), ArgumentError, "TensorDictRep"),
        (
            lambda: rlstore.ReplayBuffer(storage=ours.LazyTensorStorage(9, ndim=2)),
            ArgumentError,
            "rlstore.torchrl",
        ),
        (lambda: setattr(ours.ReplayBuffer(), "_sampler", None), UnsupportedError, "extend"),
        (lambda: setattr(ours.ReplayBuffer(), "_batch_size", 2), UnsupportedError, "sample"),
        (lambda: ours.ReplayBuffer()._storage._storage, AttributeError, "scratch_dir"),
        (lambda: ours.ReplayBuffer(sampler=Overriding()), ArgumentError, "rlstore.Sampler"),
        (lambda: ours.H5StorageCheckpointer, UnsupportedError, "own format"),
        (lambda: ours.ReplayBuffer().share(), StateError, "shared=True"),
        (lambda: ours.PrioritizedSampler(9, 1, 1, reduction="min"), ArgumentError, '"mean"'),
        (lambda: ours.ReplayBuffer().extend(["a", 0]), rlstore.Error, "dtypes="),
        (
            lambda: ours.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1).extend(
                items().set("td_error", torch.ones(6)), update_priority=False
            ),
            ArgumentError,
            r"update_priority\(\)",
        ),
    ],
)
def test_refusals_name_our_way(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_torchrl_collects_into_it():
    from torchrl.collectors import Collector
    from torchrl.envs import GymEnv

    rb = ours.TensorDictReplayBuffer(
        storage=ours.LazyTensorStorage(1e2), sampler=ours.SliceSampler(slice_len=4), batch_size=8
    )
    collector = Collector(
        GymEnv("Pendulum-v1"), replay_buffer=rb, frames_per_batch=8, total_frames=16
    )
    list(collector)
    collector.shutdown()
    batch = rb.sample().reshape(2, 4)
    assert len(rb) == rb.write_count == 16
    assert_same(batch["observation"][:, 1:], batch["next", "observation"][:, :-1])

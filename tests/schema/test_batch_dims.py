"""`keep_batch_dims`, and lazy stacks of unlike members."""

import json

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch.utils.data import DataLoader

import rlstore
from rlstore import errors
from tests.schema.support import buffer, copies

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def team(*batch):
    count = torch.Size(batch).numel()
    agents = {
        "obs": torch.arange(count * 6.0).view(*batch, 3, 2),
        "limbs": TensorDict(angle=torch.ones(*batch, 3, 5), batch_size=[*batch, 3, 5]),
    }
    entries = {"agents": TensorDict(agents, [*batch, 3]), "t": torch.arange(count).view(batch)}
    return TensorDict(entries, batch)


def unlike():
    members = [TensorDict(obs=torch.arange(4.0 * n).view(4, n), batch_size=[4]) for n in (3, 5)]
    return TensorDict(agents=lazy_stack(members, 1), t=torch.arange(4), batch_size=[4])


@pytest.mark.parametrize("kind", ["list", "tensor", "memmap", "device"])
@pytest.mark.parametrize("how", ["extend", "add", "list", "dict", "lazy"])
def test_a_nested_batch_is_kept(kind, how):
    rb, data = buffer(kind, keep_batch_dims=True), team(4)
    for _ in range(2):
        if how == "add":
            for item in data:
                rb.add(item)
        else:
            forms = {"list": list(data), "dict": dict(data), "lazy": lazy_stack(list(data))}
            rb.extend(forms.get(how, data))
    batch = rb.sample(7)
    assert (batch.shape, batch["agents"].shape) == ((7,), (7, 3))
    assert batch["agents", "limbs"].shape == (7, 3, 5)
    assert (batch["agents"][..., 0]["obs"] == data["agents", "obs"][batch["t"], 0]).all()
    assert rb[1]["agents"].shape == (3,)
    assert rb.get([("agents", "obs")])["agents"].shape == (8, 3)


def test_by_default_it_is_not_and_the_folder_has_format_1(tmp_path):
    for keep, data, version in ((False, team(4), 1), (True, {"x": [1]}, 1), (True, team(4), 2)):
        rb = buffer(keep_batch_dims=keep)
        rb.extend(data)
        rb.save(tmp_path)
        assert json.loads((tmp_path / "manifest.json").read_text())["version"] == version
        assert keep or rb[:]["agents"].shape == (4,)


def test_it_survives_saving(tmp_path):
    for rb in copies(lambda rb: rb.extend(team(4)), tmp_path, keep_batch_dims=True):
        assert rb.sample(2)["agents"].shape == (2, 3)
    buffer(keep_batch_dims=True).save(tmp_path / "empty")
    rb = rlstore.load(tmp_path / "empty")
    rb.extend(team(4))
    assert rb[:]["agents"].shape == (4, 3)


def test_slices_and_a_loader_keep_it():
    data = team(2, 4).refine_names(None, "time")
    data["next"] = TensorDict(done=torch.zeros(2, 4, dtype=torch.bool), batch_size=[2, 4])
    rb = buffer(sampler=rlstore.SliceSampler(slice_len=2), keep_batch_dims=True)
    rb.extend(data)
    agents = rb.sample(5)["agents"]
    assert (agents.shape, agents.names) == ((5, 2, 3), [None, "time", None])
    assert next(iter(DataLoader(rb, 2)))["agents"].shape == (2, 3)
    assert next(iter(DataLoader(rb, 2, collate_fn=list)))[1]["agents"].shape == (3,)


def test_the_item_keeps_its_own_batch_and_takes_one_priority():
    sampler = rlstore.PrioritizedSampler(alpha=1, beta=1, eps=0)
    rb = buffer(sampler=sampler, keep_batch_dims=True)
    rb.extend(team(2, 4))
    batch = rb.sample(4)
    assert (batch.shape, batch["index"].shape, batch["agents"].shape) == ((4, 4), (4, 4), (4, 4, 3))
    assert (batch.reshape(-1)["t"] // 4 == batch.reshape(-1)["index"]).all()
    for size in (4, 50):
        batch = rb.sample(size)
        batch["td_error"] = (batch["index"] + 1.0) * torch.tensor([0, 1, 0, 0])
        rb.update_tensordict_priority(batch)
    batch = rb.sample(50)
    assert torch.equal(batch["priority_weight"], 1 / (batch["index"] + 1))


def test_only_fixed_sizes_are_kept_and_text_follows():
    rb = buffer(keep_batch_dims=True, ragged=["agents"])
    rb.extend(team(4))
    assert rb[:]["agents"].shape == (4,)
    rb, data = buffer(keep_batch_dims=True), team(2)
    data["agents", "name"] = [["a", "b", "c"], ["d", "e", "f"]]
    rb.extend(data)
    assert list(rb[:]["agents"][:, 1]["name"]) == ["b", "e"]
    rb = buffer(keep_batch_dims=True)
    rb.add(team(4).refine_names("time"))
    assert rb[:].shape == (1,)
    rb = buffer(keep_batch_dims=True)
    for roles in (["a", "b"], ["c"]):
        rb.add({"history": TensorDict(role=roles, batch_size=[len(roles)])})
    assert list(rb[:]["history", "role"]) == [["a", "b"], ["c"]]


@pytest.mark.parametrize("keep", [False, True])
def test_a_lazy_stack_of_unlike_members(keep, tmp_path):
    data = unlike()

    def write(rb):
        rb.extend(data)
        rb.add(data[0])
        rb.extend(list(data[1:3]))
        rb.extend(rb[3:4])

    for rb in copies(write, tmp_path, keep_batch_dims=keep):
        agents = rb[:]["agents"]
        for i in range(2):
            member = agents[:, i] if keep else agents[str(i)]
            assert torch.equal(member["obs"], data["agents"][:, i]["obs"].repeat(2, 1))
        assert rb.get([("agents", "1")])["agents", "1", "obs"].shape == (8, 5)
    ws = rlstore.Workspace()
    ws[0] = data
    assert ws["agents", "1", "obs"].shape == (1, 4, 5)


def test_a_count_may_be_a_whole_float():
    sampler = rlstore.SamplerWithoutReplacement()
    storage = rlstore.LazyTensorStorage(1e3)
    rb = rlstore.ReplayBuffer(storage=storage, sampler=sampler, batch_size=2.0, prefetch=0.0)
    rb.extend(team(4))
    assert type(storage.max_size) is int and storage.max_size == 1000
    assert (len(rb.sample()), len(rb.sample(1.0))) == (2, 1)
    assert rlstore.SliceSampler(slice_len=8.0).slice_len == 8
    for count in (1.5, float("nan"), float("inf"), True, "3", 0.0):
        with pytest.raises(errors.ArgumentError, match="max_size must be an integer"):
            rlstore.ListStorage(count)


@pytest.mark.parametrize(
    "options", [{"compress": ["agents"]}, {"frame_stack": {("agents", "obs"): (2, -1)}}]
)
def test_it_combines_with_other_layouts(options, tmp_path):
    if "compress" in options:
        pytest.importorskip("lz4")
    data = team(4).set(("next", "done"), torch.ones(4, dtype=torch.bool))
    for rb in copies(lambda rb: rb.extend(data), tmp_path, keep_batch_dims=True, **options):
        assert torch.equal(rb[:]["agents"][:, 1]["obs"], data["agents", "obs"][:, 1])


@pytest.mark.parametrize(("value", "batch"), [(torch.ones(4, 3), (4, 3)), (torch.ones(4), (4,))])
def test_a_late_key_keeps_the_dimensions_that_it_has(value, batch, tmp_path):
    def write(rb):
        rb.update(rb.extend(team(4)), {("agents", "value"): value})

    for rb in copies(write, tmp_path, keep_batch_dims=True, late=[("agents", "value")]):
        assert rb[:]["agents"].shape == batch

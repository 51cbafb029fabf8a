"""A storage on a card, through the kernels: what it gives, and what that costs."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlstore
from rlstore.buffer.twins import draws_agree, sums_agree
from rlstore.errors import EmptyError, StateError
from rlstore.storage.twins import links_agree
from rlstore.transfer.twins import agree
from tests.buffer.support import RAGGED, assert_frequencies, assert_whole, buffer, item, items_of
from tests.fused.support import TARGETS, card, compile_all, cost, kernels, traced

CPU = torch.device("cpu")
STREAMS = 6


@pytest.fixture
def seen():
    with card() as variants:
        yield variants


@pytest.fixture(params=["interpreted", pytest.param("cuda", marks=pytest.mark.cuda)])
def place(request):
    """The kind of storage that has kernels."""
    if request.param == "cuda":
        yield "cuda"
    else:
        with card():
            yield "tensor"


def on_host(draws, size, **options):
    with kernels("torch"):
        torch.manual_seed(1)
        return buffer("tensor", draws, size, **options)


def steps(time, length=1, keys=0, reward=torch.float32, streams=STREAMS):
    """`length` steps of every stream, from `time` on. A stream's episodes have 3 to 8 steps."""
    t, s = torch.meshgrid(torch.arange(time, time + length), torch.arange(streams), indexing="ij")
    now = torch.stack([t, s], -1).float()
    following = {
        "observation": now + torch.tensor([1, 0]),
        "reward": ((t + s) % 5).to(reward)[..., None],
        "done": ((t + 1) % (s % 6 + 3) == 0)[..., None],
    }
    more = {f"key{i}": now.repeat(1, 1, i + 1).half() for i in range(keys)}
    data = {"observation": now, "action": t * s, "next": following, **more}
    return TensorDict(data, [length, streams], names=["time", None])


def filled(draws, keys=0, **options):
    rb = buffer("tensor", draws, 600, **options)
    rb.extend(steps(0, 60, keys))
    rb.sample(4)
    return rb


def test_each_check_passes_and_every_kernel_compiles(seen):
    assert all(check(CPU) for check in (agree, links_agree, sums_agree, draws_agree))
    for target in TARGETS:
        built = compile_all(seen, target)
        wanted = {"move", "link", "commit", "look_ahead", "renew", "assign", "find_windows", "draw"}
        assert {name for name, _ in built} == wanted
        # 16 bytes at a time
        assert all("ld.global.v2.b64" in ptx for name, ptx in built if name == "move")


@pytest.mark.parametrize(
    ("check", "kernel"),
    [(agree, "move"), (links_agree, "commit"), (sums_agree, "look_ahead"), (draws_agree, "assign")],
)
def test_a_check_notices_a_wrong_kernel(check, kernel):
    from rlstore.kernels.fused import interpreter

    with card(watch=False):
        run = interpreter.run

        def wrong(launched, grid, arguments, warps):
            if launched.__name__ == kernel == "look_ahead":
                run(launched, grid, (*arguments[:-1], 0.4), warps)
            elif launched.__name__ != kernel:
                run(launched, grid, arguments, warps)

        with mock.patch.object(interpreter, "run", wrong):
            assert not check(CPU)


@pytest.mark.parametrize("keys", [8, 40])
def test_the_check_notices_a_wrong_kernel_for_many_keys(keys):
    from rlstore.kernels.fused import interpreter

    with card(watch=False) as used:
        rb = buffer("tensor", "random", 9)
        rb.extend({f"key{i}": torch.arange(3) for i in range(keys)})
        used.clear()
        rb.sample(2)
        ((_, (theirs, *_), _),), run = used.values(), interpreter.run

        def wrong(launched, grid, arguments, warps):
            if len(arguments[0]) != len(theirs):
                run(launched, grid, arguments, warps)

        with mock.patch.object(interpreter, "run", wrong):
            assert not agree(CPU)


# The cost of each call.


@pytest.mark.parametrize("keys", [1, 20])
@pytest.mark.parametrize(
    ("draws", "n_step", "write", "sample"),
    [
        ("random", 1, 1, 1),
        ("random", 3, 3, 2),
        ("passes", 1, 1, 2),
        ("passes", 3, 3, 3),
        ("prioritized", 1, 1, 4),
        ("prioritized", 3, 3, 5),
        ("slices", 1, 3, 5),
        ("padded", 3, 3, 6),
        ("prioritized slices", 3, 3, 6),
    ],
)
def test_launches_and_waits(draws, n_step, write, sample, keys):
    with card(watch=False):
        rb = filled(draws, keys, n_step=n_step, gamma=0.9 if n_step > 1 else None)
        rb.extend(steps(60, 1, keys))
        rb.sample(4)
        new = steps(61, 1, keys)
        assert cost(lambda: rb.extend(new)) == (write, 0)
        assert cost(lambda: rb.sample(16)) == (sample, 0)


def test_one_item_takes_one_launch_and_an_upload(seen):
    rb, one = filled("random", 3), steps(0, 1, 3)[0, 0]
    arrays = one.apply(torch.clone).numpy()
    assert cost(lambda: rb.add(one)) == (1, 0)
    assert cost(lambda: rb.add(arrays)) == (2, 0)
    many = steps(0, 1, 3)[0].numpy()
    assert cost(lambda: rb.extend(many)) == (2, 0)
    assert items_of(rb[360:363]) == items_of(one.expand(3))


@pytest.mark.parametrize("draws", ["prioritized", "prioritized slices"])
def test_an_update_waits_once(draws):
    with card(watch=False):
        rb = filled(draws)
        batch = rb.sample(8)
        batch["td_error"] = torch.rand(batch.shape)
        rb.extend(steps(60))
        launches, waits = cost(lambda: rb.update_tensordict_priority(batch))
    assert launches <= 6 and waits == 1


def test_a_write_with_priorities_waits_once(seen):
    rb, new = buffer("tensor", "prioritized", 20), {"x": torch.rand(5), "td_error": torch.rand(5)}
    rb.extend(new)
    assert cost(lambda: rb.extend(new)).waits == 1


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize(
    "repeats", [{"dedupe": ["observation"]}, {"frame_stack": {"observation": 2}}]
)
def test_a_write_that_looks_for_repeats_waits_once(repeats, length, labelled):
    writes = [steps(time, length) for time in range(0, 9, length)]
    for data in writes if labelled else ():
        data["stream"] = data["observation"][..., 1].long() * 7
    host = on_host("random", 99, **repeats)
    with card(watch=False):
        torch.manual_seed(1)
        rb = buffer("tensor", "random", 99, **repeats)
        waits = [cost(lambda data=data: rb.extend(data)).waits for data in writes]
        assert waits[0] == 1 + labelled and set(waits[1:]) == {1}
        for data in writes:
            host.extend(data)
        torch.testing.assert_close(rb.state_dict()["arrays"], host.state_dict()["arrays"])


def test_a_write_of_ragged_rows_waits_at_most_once(seen):
    def graph(n):
        return {name: item(n)[name] for name in RAGGED}

    rb, graphs = buffer("tensor", "random", 99, ragged=RAGGED), [graph(n) for n in range(4)]
    rb.extend([graph(n) for n in range(60)])
    rb.empty()
    rows = {name: [each[name] for each in graphs] for name in RAGGED}
    batch = {name: rlstore.Ragged.from_list(rows[name]) for name in RAGGED}
    calls = [lambda: rb.add(graphs[1]), lambda: rb.extend(graphs), lambda: rb.extend(batch)]
    assert [cost(call).waits for call in calls] == [0, 1, 1]


@pytest.mark.parametrize("copies", [1, 5])
def test_a_ragged_sample_takes_four_launches(seen, draws_of_items, copies):
    def graph(n):
        one = {name: item(n)[name] for name in ("nodes", "edge_index", "map", "dense")}
        return {f"copy{i}": one for i in range(copies)}

    ragged = {(f"copy{i}", name): dims for i in range(copies) for name, dims in RAGGED.items()}
    rb = buffer("tensor", draws_of_items, ragged=ragged)
    rb.extend([graph(n) for n in range(10)])
    assert cost(lambda: rb.sample(8)) == (4, 0)


@pytest.fixture(params=["random", "prioritized"])
def draws_of_items(request):
    return request.param


def test_a_linked_sample_waits_only_while_its_counts_prove_nothing():
    with card(watch=False):
        rb, waits = buffer("tensor", "random", 2000, n_step=2, gamma=0.9), []
        for time in range(0, 120, 4):
            rb.extend(steps(time, 4))
            waits.append(cost(lambda: rb.sample(2)).waits)
    assert max(waits) == 1 and sum(waits) < 8


# The results.


@pytest.mark.parametrize("size", [17, 50, 300])
@pytest.mark.parametrize(
    "draws", ["passes", "prioritized", "slices", "padded", "prioritized slices", "episodes"]
)
def test_a_seed_gives_the_samples_that_it_gives_on_the_host(place, draws, size):
    host = on_host(draws, size, n_step=3, gamma=0.5)
    torch.manual_seed(1)
    rb, time, drawn = buffer(place, draws, size, n_step=3, gamma=0.5), 0, 0
    for turn, length in enumerate([2, 7, 1, 30, 3, 4]):
        samples = []
        for each in (host, rb):
            if turn == 5:
                each.empty()
            each.extend(steps(time, length, streams=4))
            samples.append(batch := each.sample(9) if each.can_sample() else None)
            if batch is not None:
                each.update_tensordict_priority(batch.clone().set("td_error", batch["action"] % 4))
        assert (samples[0] is None) == (samples[1] is None)
        if samples[0] is not None:
            torch.testing.assert_close(samples[1].cpu().to_dict(), samples[0].to_dict())
            drawn += 1
        if turn == 2:
            rb = pickle.loads(pickle.dumps(rb))
            host.state_dict()
        time += length
    assert drawn or (draws, size) == ("episodes", 17)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int16, torch.bool, torch.uint16]
)
@pytest.mark.parametrize("n_step", [1, 4])
def test_rewards_of_any_dtype_are_summed_as_on_the_host(place, dtype, n_step):
    host = on_host("padded", 99, n_step=n_step, gamma=0.5)
    torch.manual_seed(1)
    rb, data = buffer(place, "padded", 99, n_step=n_step, gamma=0.5), steps(0, 9, reward=dtype)
    data["next", "reward"] = data["next", "reward"].expand(9, STREAMS, 2)
    host.extend(data)
    rb.extend(data)
    assert items_of(rb.sample(20), skip=()) == items_of(host.sample(20), skip=())


def test_uniform_draws_are_uniform_and_whole(place):
    rb = buffer(place, "random", 50)
    rb.extend({"x": torch.arange(30)})
    assert_frequencies(rb.sample(6000)["index"].bincount(minlength=50).cpu(), np.arange(50) < 30)
    rb.extend({"x": torch.arange(30, 80)})
    batch = rb.sample(6000)
    assert_frequencies(batch["index"].bincount().cpu(), np.ones(50))
    assert (batch["x"] % 50 == batch["index"]).all() and batch["x"].min() == 30
    rb.empty()
    rb.add({"x": 7})
    assert rb.sample(9)["x"].tolist() == [7] * 9


def test_a_uniform_sample_has_the_sums_of_its_index(place):
    host = on_host(rlstore.SamplerWithoutReplacement(shuffle=False), 70, n_step=3, gamma=0.5)
    rb = buffer(place, "random", 70, n_step=3, gamma=0.5)
    for time in (0, 10):
        host.extend(steps(time, 10))
        rb.extend(steps(time, 10))
    every, batch = host.sample(70), rb.sample(300).cpu()
    every = every[every["index"].argsort()]
    assert items_of(batch) == items_of(every[batch["index"]])


def test_uniform_draws_resume_from_a_checkpoint(place, tmp_path):
    rb = buffer(place, "random", 500)
    rb.extend({"x": torch.arange(400)})
    first = rb.sample(20)["x"].tolist()
    rb.save(tmp_path)
    second = rb.sample(20)["x"].tolist()
    assert rlstore.load(tmp_path).sample(20)["x"].tolist() == second != first


def test_every_kind_of_entry(place, draws_of_items):
    rb = buffer(place, draws_of_items, ragged=RAGGED)
    for start in (0, 7, 14):
        rb.extend([item(n) for n in range(start, start + 7)])
        assert_whole(rb.sample(6))
    rb[[3, 1]] = [item(30), item(31)]
    assert_whole(rb[:])


def test_streams_that_share_a_cell_or_have_any_name(place):
    names = torch.tensor([0, 65521, 2 * 65521, -1, -(2**63), 2**63 - 1])
    rb = buffer(place, "slices", 40)
    for time in range(9):
        order = torch.randperm(STREAMS)
        rb.extend(steps(time)[0].set("stream", names)[order].refine_names(None))
    batch = rb.sample(200).cpu()
    assert (batch["observation"].diff(dim=1) == torch.tensor([1, 0])).all()
    assert set(batch["stream"].flatten().tolist()) == set(names.tolist())


def test_environments_that_are_mixed_up_are_refused(place):
    rb = buffer(place, "random", 900, n_step=2, gamma=0.9)
    rb.extend(steps(0, 40).reshape(-1).refine_names(None))
    with pytest.raises(StateError, match="don't continue the step before"):
        rb.sample(4)


@pytest.mark.parametrize("draws", ["prioritized", "prioritized slices"])
def test_priorities_that_are_all_zero_are_refused(place, draws):
    made = rlstore.PrioritizedSampler if draws == "prioritized" else rlstore.PrioritizedSliceSampler
    rb = buffer(place, made(eps=0, **({} if draws == "prioritized" else {"slice_len": 2})), 99)
    slots = rb.extend(steps(0, 5))
    rb.update_priority(slots[1:], torch.zeros(29))
    assert set(rb.sample(9)["index"].reshape(9, -1)[:, 0].tolist()) == {0}
    rb.update_priority(slots[:1], torch.zeros(1))
    with pytest.raises(EmptyError, match="Every stored priority is 0"):
        rb.sample(1)


def test_a_shortage_of_slices_says_how_long_the_longest_is(place):
    rb = buffer(place, "slices", 99)
    rb.extend(steps(0, 2))
    with pytest.raises(EmptyError, match="the longest has 2"):
        rb.sample(1)


def test_nothing_of_float64_reaches_a_device_without_kernels():
    rb, dtypes = buffer("device", "prioritized slices", 99, n_step=2, gamma=0.9), set()

    class Dtypes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            dtypes.add(getattr(result := func(*args, **(kwargs or {})), "dtype", None))
            return result

    with Dtypes():
        rb.extend(steps(0, 9))
        batch = rb.sample(5)
        rb.update_tensordict_priority(batch.set("td_error", torch.rand(5, 3)))
    assert torch.float32 in dtypes and torch.float64 not in dtypes


# CUDA graphs.


class Graph:
    """Stands in for a CUDA graph: it notes a call's launches, and `replay` repeats just those."""

    def __init__(self, call):
        from rlstore.kernels.fused import interpreter

        self.steps, add = [], torch.Tensor.add_

        def launch(*arguments):
            self.steps.append(lambda: interpreter.run(*arguments))

        def add_(tensor, value):
            self.steps.append(lambda: add(tensor, value))
            return tensor

        def keep(tensor):  # as a graph's pool does
            self.steps.append(lambda: tensor)
            return data_ptr(tensor)

        data_ptr, yes = torch.Tensor.data_ptr, lambda: True
        with (
            mock.patch.object(interpreter, "run", launch),
            mock.patch.multiple(torch.Tensor, add_=add_, data_ptr=keep),
            mock.patch.multiple(torch.cuda, is_initialized=yes, is_current_stream_capturing=yes),
        ):
            assert traced(lambda: setattr(self, "result", call())) == ([], 0)

    def replay(self):
        for step in self.steps:
            step()


def captured(place, call):
    if place != "cuda":
        return Graph(call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graph.result = call()
    return graph


@pytest.mark.parametrize("n_step", [1, 3])
def test_each_replay_draws_anew_and_sees_later_writes(place, n_step, tmp_path):
    rb = buffer(place, "random", 300, n_step=n_step, gamma=0.5 if n_step > 1 else None)
    rb.extend(steps(0, 5))
    rb.sample(64)
    graph = captured(place, lambda: (rb.sample(64), rb.sample(64)))

    def replayed(graph):
        graph.replay()
        return [batch["index"].tolist() for batch in graph.result]

    draws = replayed(graph) + replayed(graph)
    assert len(set(map(tuple, draws))) == 4 and max(map(max, draws)) < 30
    rb.extend(steps(5, 60))
    assert max(replayed(graph)[0]) > 200
    for batch in graph.result:
        assert torch.equal(batch["observation"], rb[batch["index"]]["observation"])
        ahead = batch["next", "observation"][:, 0] - batch["observation"][:, 0]
        assert (
            ahead.max() == n_step and (ahead == batch.get("steps_to_next_obs", ahead).ravel()).all()
        )

    rb.save(tmp_path)
    loaded = rlstore.load(tmp_path)
    again = captured(place, lambda: (loaded.sample(64), loaded.sample(64)))
    assert replayed(again) == replayed(graph)
    with pytest.raises(StateError, match="would go on reading"):
        rb.loads(tmp_path)


@pytest.mark.parametrize(
    ("draws", "options"),
    [
        *((draws, {}) for draws in ("passes", "prioritized", "slices", "episodes")),
        ("random", {"prefetch": 1}),
        ("random", {"samples_per_insert": 9}),
        ("random", {"ragged": ["observation"]}),
        ("random", {"dedupe": ["observation"]}),
    ],
)
def test_a_sample_that_cannot_be_captured_refuses(seen, draws, options):
    with buffer("tensor", draws, 99, batch_size=2, **options) as rb:
        rb.extend(steps(0, 9))
        batches = iter(rb)
        for call in (rb.sample, lambda: iter(rb), lambda: next(batches)):
            with pytest.raises(StateError, match="can't be captured"):
                Graph(call)


@pytest.mark.parametrize("kind", ["list", "memmap", "tensor"])
def test_other_calls_and_storages_refuse_a_capture(seen, kind):
    rb, data = buffer(kind, "random", 99), steps(0)[0]
    rb.extend(data)
    writes = [lambda: rb.add(data[0]), lambda: rb.extend(data), rb.empty]
    writes.append(lambda: rb.__setitem__(0, data[0]))
    for call in [lambda: rb[:2], *(writes if kind == "tensor" else [lambda: rb.sample(2)])]:
        with pytest.raises(StateError, match="can't be captured"):
            Graph(call)
    assert len(rb) == STREAMS

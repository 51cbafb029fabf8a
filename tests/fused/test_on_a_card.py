"""What the interpreter can't show: the kernels on a real card, with enough work to fill it."""

import pytest
import torch

import rlstore
from rlstore.buffer.twins import draws_agree, sums_agree
from rlstore.kernels import fused
from rlstore.storage.twins import links_agree
from rlstore.transfer.twins import agree
from tests.buffer.support import assert_frequencies, buffer
from tests.fused.support import cost
from tests.fused.test_buffers import steps
from tests.fused.test_estimators import FORMS, GAE, LOOPS, VTRACE
from tests.returns.reference import assert_close, call, expected, mapped, random_steps

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:.*Triton:RuntimeWarning")]


@pytest.mark.parametrize("check", [agree, links_agree, sums_agree, draws_agree])
def test_each_check_passes(check):
    assert fused.usable(check, torch.device("cuda", 0))


def pair(draws, size, **options):
    """Two buffers with one seed: on the host, and on the card."""
    made = []
    for kind in ("tensor", "cuda"):
        torch.manual_seed(1)
        made.append(buffer(kind, draws, size, **options))
    return made


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize(
    "draws", ["passes", "prioritized", "slices", "padded", "prioritized slices"]
)
def test_thousands_of_streams_give_the_samples_of_the_host(draws, labelled):
    host, rb = pair(draws, 100_003, n_step=3, gamma=0.5)
    time = 0
    for length in [5, 1, 1, 17, 1, 40, 2, 1]:
        data = steps(time, length, keys=3, streams=4099)
        if labelled:  # some of them share a cell
            data["stream"] = data["observation"][..., 1].long() ** 2
        host.extend(data)
        rb.extend(data.cuda())
        ours, theirs = rb.sample(20_000), host.sample(20_000)
        torch.testing.assert_close(ours.cpu().to_dict(), theirs.to_dict())
        for each, batch in ((rb, ours), (host, theirs)):
            each.update_tensordict_priority(batch.set("td_error", batch["action"] % 4))
        time += length


def test_large_uniform_samples_are_uniform_and_whole():
    rb, ids = buffer("cuda", "random", 1000), torch.arange(1700, device="cuda")
    widths = {f"w{width}": width for width in (1, 2, 3, 4, 8, 12, 16, 400, 1001)}

    def rows(ids, width):
        return (ids[:, None] * 7 + torch.arange(width, device="cuda")).to(torch.uint8)

    for some in ids.split(425):
        rb.extend({"id": some, **{key: rows(some, width) for key, width in widths.items()}})
    batch = rb.sample(300_000)
    assert_frequencies(batch["index"].bincount().cpu(), [1] * 1000)
    assert torch.equal(batch["id"] % 1000, batch["index"]) and batch["id"].min() == 700
    assert all(torch.equal(batch[key], rows(batch["id"], width)) for key, width in widths.items())


def test_a_column_of_more_than_four_gibibytes():
    count, width = 4200, 2**20 + 1
    rb, ids = buffer("cuda", "random", count), torch.arange(count, device="cuda")
    for some in ids.split(600):
        rb.extend({"x": (some % 251).to(torch.uint8)[:, None].expand(-1, width)})
    for batch, index in ((drawn := rb.sample(2100), drawn["index"]), (rb[4100:], ids[4100:])):
        least, most = batch["x"].aminmax(dim=1)
        assert torch.equal(least.long(), index % 251) and torch.equal(least, most)


@pytest.mark.parametrize("prefetch", [None, 2])
def test_work_is_queued_on_the_callers_stream(prefetch):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), buffer("cuda", "random", 64, prefetch=prefetch) as rb:
        for number in range(5):
            rb.empty()
            torch.cuda._sleep(20_000_000)  # so that a kernel on another stream would run too soon
            rb.extend({"x": torch.full((64, 100), number, device="cuda")})
            assert all((rb.sample(32)["x"] == number).all() for _ in range(3))


def test_host_values_may_change_while_the_card_is_busy():
    rb, one, many = buffer("cuda", "random", 9000), torch.zeros(9), torch.zeros(2000, 9)
    rb.add({"x": one})
    torch.cuda._sleep(200_000_000)
    for number in range(1, 5):
        rb.add({"x": one.fill_(number).numpy()})
    for number in range(5, 9):
        rb.extend({"x": many.fill_(number).numpy()})
    assert rb[:]["x"][:, 8].tolist() == [*range(5), *sorted([5, 6, 7, 8] * 2000)]


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("shape", [(24, 4096), (100, 70), (9000, 2)])
def test_an_estimator_is_right_and_takes_no_torch_operation(name, shape):
    data = random_steps(*shape, ends=0.002)
    on_card = mapped(torch.Tensor.cuda, data)
    assert_close(call(name, on_card, 0), expected(name, data, 0), 1e-4)
    assert cost(lambda: call(name, on_card, 0)) == (0, 0)


@pytest.mark.parametrize("name", [GAE, VTRACE])
@pytest.mark.parametrize("form", FORMS)
def test_an_estimator_takes_each_form_of_input(name, form):
    data = FORMS[form](mapped(torch.Tensor.cuda, random_steps(3, 6, 2)))
    on_card, on_host = mapped(torch.Tensor.cuda, data), mapped(torch.Tensor.cpu, data)
    assert_close(call(name, on_card, 1), expected(name, on_host, 1))


def test_a_saved_buffer_opens_on_the_host_and_back(tmp_path):
    host, rb = pair("prioritized slices", 5000, n_step=2, gamma=0.5)
    for each in (host, rb):
        each.extend(steps(0, 30, streams=300))
    rb.save(tmp_path / "card")
    rlstore.load(tmp_path / "card", device="cpu").save(tmp_path / "host")
    loaded = rlstore.load(tmp_path / "host", device="cuda")
    for each in (host, loaded):
        each.extend(steps(30, 3, streams=300))
    ours, theirs = (each.sample(999).cpu().exclude("index_generation") for each in (loaded, host))
    torch.testing.assert_close(ours.to_dict(), theirs.to_dict())

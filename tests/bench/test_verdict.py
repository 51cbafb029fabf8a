import math
import random

import pytest

from asv_bench.compare.verdict import Estimate, is_steady, log_ratio

pytest.importorskip("asv_runner")
from asv_bench.compare.rounds import FULL


def decide(draw):
    """Follow the comparison's schedule with `draw()` as each round."""
    rounds = [draw() for _ in range(FULL.least_rounds)]
    while len(rounds) < FULL.most_rounds and not Estimate.of(rounds).settled:
        rounds.append(draw())
    return Estimate.of(rounds)


def noisy(rng, change, spread):
    """Rounds with normal noise, one in twenty of them wild."""
    return lambda: math.log1p(change) + rng.gauss(0, spread * (5 if rng.random() < 0.05 else 1))


def test_pairing_cancels_a_machine_that_changes_speed():
    base = [1, 1, 2, 2, 4, 4, 1]
    head = [1.2, 1.2, 2.4, 50, 4.8, 4.8, 1.2]
    assert math.exp(log_ratio(base, head)) == pytest.approx(1.2)


def test_a_round_goes_on_while_its_turns_disagree():
    base = [1, 2, 1, 4]
    assert FULL.is_spent(4, 0.1, is_steady(base, [1.2, 2.42, 1.19, 4.8]))
    interrupted = is_steady(base, [1.2, 2.42, 4.19, 4.8])
    assert not FULL.is_spent(4, 0.1, interrupted)
    assert FULL.is_spent(20, 0.5, interrupted)


def test_tracked_figures_may_be_zero():
    assert log_ratio([0], [0]) == 0
    assert log_ratio([0], [1]) > 1


def test_few_rounds_give_students_interval():
    estimate = Estimate.of([0.1, 0.2, 0.3, 0.4])
    assert estimate.shift == pytest.approx(0.25)
    assert estimate.noise == pytest.approx(10.21 * 0.129099 / 2, rel=1e-4)


def test_the_interval_covers_the_truth_998_times_in_1000():
    rng = random.Random(0)
    for count in (4, 7, 12):
        estimates = [Estimate.of([rng.gauss(0, 1) for _ in range(count)]) for _ in range(3000)]
        assert 1 <= sum(abs(e.shift) > e.noise for e in estimates) <= 15


@pytest.mark.parametrize(
    ("rounds", "changed"),
    [
        ([0.18, 0.19, 0.17, 0.18], True),
        ([-0.18, -0.19, -0.17, -0.18], True),
        ([0.18, 0.19, -0.9, 0.17, 0.18, 0.18], True),  # one wild round hides nothing
        ([0.0, 0.01, 0.9, -0.01, 0.0, 0.0], False),  # and invents nothing
        ([0.04] * 8, False),  # certain, but under 5%
        ([0.3, -0.1, 0.25, -0.05], False),  # over 5%, but within the noise
        ([0.18] * 3, False),  # too few rounds
    ],
)
def test_a_change_must_exceed_five_percent_and_the_noise(rounds, changed):
    assert Estimate.of(rounds).changed is changed


@pytest.mark.parametrize("spread", [0.01, 0.05, 0.15])
def test_noise_alone_is_flagged_at_most_once_in_a_hundred(spread):
    draw = noisy(random.Random(1), 0, spread)
    assert sum(decide(draw).changed for _ in range(1500)) <= 15


def test_a_slowdown_of_a_fifth_is_found_in_few_rounds():
    draw = noisy(random.Random(2), 0.2, 0.03)
    estimates = [decide(draw) for _ in range(1000)]
    assert sum(e.changed and e.shift > 0 for e in estimates) >= 998
    assert sum(e.rounds for e in estimates) / 1000 < 6

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import GraphInstance
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rlstore
from rlstore import Ragged, errors, rollout
from tests.collect.support import Counting, Sampling


class Custom(spaces.Space):
    """A space that Gymnasium doesn't know, whose values are those of `inner`."""

    def __init__(self, inner, **described):
        super().__init__(**described)
        self.inner = inner

    def sample(self):
        return self.inner.sample()

    def contains(self, value):
        return value in self.inner

    def __eq__(self, other):
        return isinstance(other, Custom)


BOX = spaces.Box(-1, 1, (3,))
SPACES = {
    "box": BOX,
    "scalar box": spaces.Box(-1, 1, ()),
    "image": spaces.Box(0, 255, (2, 2, 3), np.uint8),
    "discrete": spaces.Discrete(4, start=-1),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 5]]),
    "multi-binary": spaces.MultiBinary(5),
    "text": spaces.Text(6, min_length=0),
    "dict": spaces.Dict(a=BOX, b=spaces.Dict(c=spaces.Discrete(3), d=spaces.Text(3))),
    "tuple": spaces.Tuple([BOX, spaces.Discrete(3)]),
    "sequence": spaces.Sequence(BOX),
    "stacked sequence": spaces.Sequence(spaces.Discrete(5), stack=True),
    "sequence of dicts": spaces.Sequence(spaces.Dict(a=BOX, b=spaces.Discrete(3))),
    "graph": spaces.Graph(BOX, spaces.Discrete(3)),
    "graph without edge features": spaces.Graph(spaces.Discrete(3), None),
    "dict of ragged": spaces.Dict(g=spaces.Graph(BOX, BOX), s=spaces.Sequence(BOX), x=BOX),
    "one of": spaces.OneOf([BOX, spaces.Discrete(3, start=2), spaces.Text(3)]),
    "one of ragged": spaces.Dict(x=spaces.OneOf([spaces.Sequence(BOX), spaces.Dict(a=BOX)])),
    "custom strings": spaces.Dict(mission=Custom(spaces.Text(5), dtype=str), x=BOX),
    "custom strings with no dtype": Custom(spaces.Text(5)),
    "custom arrays": Custom(BOX, shape=(3,), dtype=np.float32),
    "custom dicts": Custom(spaces.Dict(a=BOX, b=spaces.Discrete(3))),
}
every_space = pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)


def leaves(space, value, key):
    """A value of Gymnasium's, as the lists that should stand under each key."""
    if isinstance(space, Custom):
        return leaves(space.inner, value, key)
    if isinstance(space, spaces.OneOf):
        index, chosen = value
        return {(*key, "index"): index} | leaves(space[index], chosen, (*key, str(index)))
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        found = [leaves(part, value[name], (*key, str(name))) for name, part in parts]
        return {k: v for each in found for k, v in each.items()}
    if isinstance(space, spaces.Graph):
        links = [[], []] if value.edge_links is None else value.edge_links.T.tolist()
        found = {(*key, "nodes"): value.nodes.tolist(), (*key, "edge_index"): links}
        if space.edge_space is not None:
            found[*key, "edges"] = [] if value.edges is None else value.edges.tolist()
        return found
    if isinstance(space, spaces.Sequence):
        each = [leaves(space.feature_space, element, key) for element in value]
        return {k: [element[k] for element in each] for k in each[0]}
    return {key: value if isinstance(value, str) else np.asarray(value).tolist()}


def element(steps, key, t, column):
    value = steps[key]
    if isinstance(value, Ragged):
        return value.rows()[t * steps.batch_size() + column].tolist()
    return value[t][column] if isinstance(value, list) else value[t, column].tolist()


@every_space
@pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.value)
def test_observations_and_random_actions_are_recorded_as_they_were(space, mode):
    singles = [Sampling(space), Sampling(space)]
    env = SyncVectorEnv([lambda single=single: single for single in singles], autoreset_mode=mode)
    steps = rollout(env, 7, seed=0)
    for column, single in enumerate(singles):
        logs = {
            ("observation",): single.before,
            ("action",): single.actions,
            ("next", "observation"): single.after,
        }
        for root, log in logs.items():
            assert len(log) == 7
            for t, value in enumerate(log):
                for key, expected in leaves(space, value, root).items():
                    assert element(steps, key, t, column) == expected
        assert all(action in space for action in single.actions)


@every_space
def test_a_policy_that_echoes_gives_the_environment_its_own_observation(space):
    singles = [Sampling(space), Sampling(space)]
    echo = lambda data: data.set("action", data.get("observation"))  # noqa: E731
    steps = rollout(iter(singles).__next__, 5, echo, num_envs=2, seed=1)
    for single in singles:
        for seen, action in zip(single.before, single.actions, strict=True):
            assert leaves(space, action, ()) == leaves(space, seen, ())
            assert action in space
    buffer = rlstore.ReplayBuffer(storage=rlstore.LazyTensorStorage(10))
    assert buffer.extend(steps).tolist() == list(range(10))


class Showing(Counting):
    def __init__(self, space, value):
        super().__init__()
        self.observation_space, self.seen = space, lambda: value


def test_a_graph_without_edges_has_empty_rows_and_equal_sizes_stay_ragged():
    graph = GraphInstance(np.ones((2, 3), np.float32), None, None)
    given = []

    def policy(data):
        given.append(data["observation", "nodes"])
        return {"action": torch.zeros(1, dtype=torch.long)}

    steps = rollout(Showing(spaces.Graph(BOX, BOX), graph), 2, policy)
    shapes = [steps["observation", n].rows()[1].shape for n in ("nodes", "edges", "edge_index")]
    assert shapes == [(2, 3), (0, 3), (2, 0)]
    assert steps["observation", "edge_index"].dtype is torch.int64
    assert given[0].layout is torch.jagged


@pytest.mark.parametrize("stack", [False, True])
def test_a_sequence_changed_in_place_is_kept_as_it_was(stack):
    env = Counting(in_place=True)
    env.observation_space = spaces.Sequence(spaces.Box(0, 9, (), np.float64), stack=stack)
    rows = rollout(env, 4)["next", "observation"].rows()
    assert [row.tolist() for row in rows] == [[0, 1], [0, 2], [0, 3], [1, 1]]


def test_an_empty_sequence_is_an_empty_row():
    steps = rollout(Showing(spaces.Sequence(BOX), ()), 2)
    assert [row.shape for row in steps["observation"].rows()] == [(0, 3)] * 2


def test_the_members_of_a_one_of_that_werent_chosen_are_blank():
    members = [BOX, spaces.Discrete(3, start=2), spaces.Text(3), spaces.Sequence(BOX), BOX]
    steps = rollout(Showing(spaces.OneOf(members), (4, NODES[0])), 1)
    found = [element(steps, ("observation", name), 0, 0) for name in ("index", *"01234")]
    assert found == [4, [0, 0, 0], 2, "", [], [1, 1, 1]]


def test_a_custom_space_needs_no_equality_and_no_sample():
    steps = rollout(lambda: Showing(spaces.Space(), "go left"), 2, num_envs=2)
    assert steps["observation"] == [["go left"] * 2] * 2


def test_a_policy_may_give_ragged_actions_as_a_list():
    env = Sampling(spaces.Sequence(spaces.Discrete(5), stack=True))
    rollout(env, 1, lambda data: {"action": [torch.tensor([4, 0])]})
    assert data_equivalence(env.actions, [np.array([4, 0])])


NODES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.OneOf([BOX, BOX]), None, '"observation" is None, but its space is OneOf'),
        (spaces.OneOf([BOX, BOX]), (2, NODES[0]), "has the index 2, but its space has 2 members"),
        (spaces.Space(), 7, "needs a shape and a dtype, or a sample"),
        (spaces.Dict(), {}, "can't be collected"),
        (spaces.Sequence(spaces.Sequence(BOX)), (), "vary in size themselves"),
        (spaces.Sequence(BOX), (np.ones(2),), r"shape \(1, 2\), but its space calls for \(n, 3\)"),
        (spaces.Sequence(BOX), (np.ones(3), np.ones(2)), "several shapes"),
        (spaces.Sequence(spaces.Discrete(2)), (0.5,), "0.5"),
        (spaces.Text(3), 7, "is a int, but its space is Text"),
        (spaces.Graph(BOX, None), NODES, "GraphInstance"),
        (spaces.Graph(BOX, BOX), GraphInstance(NODES, NODES, np.array([[0, 1]])), "2 edges, but 1"),
        (spaces.Graph(BOX, None), GraphInstance(NODES, NODES, None), "its space has none"),
    ],
)
def test_what_doesnt_fit_its_space_is_refused(space, value, message):
    with pytest.raises(errors.Error, match=message):
        rollout(Showing(space, value), 1)
